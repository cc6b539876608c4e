// NEON, as every 64-bit Arm CPU has it. avx512.h explains these names.
#pragma once

#include <arm_neon.h>

enum { ROWS_AT_ONCE = 1, TILE_ROWS = 8, FLOAT_TILE_VECTORS = 3, INTEGER_TILE_VECTORS = 2, INT8_TILE_TOKENS = 4 };
// An instruction multiplies no more words than floats.
#define HAS_WORD_TILES 0
#define HAS_BYTE_DOT 0
#define HAS_WIDE_PERMUTES 0

INLINE Floats fmadd(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats root(Floats v) { return vsqrtq_f32(v); }
INLINE Ints round_to_ints(Floats v) { return vcvtnq_s32_f32(v); }
INLINE Ints max_ints(Ints a, Ints b) { return vmaxq_s32(a, b); }
INLINE Ints min_ints(Ints a, Ints b) { return vminq_s32(a, b); }
INLINE bool any_lane(Ints mask) { return vmaxvq_u32((uint32x4_t)mask); }
INLINE f32 sum_lanes(Floats v) { return vaddvq_f32(v); }
INLINE i32 sum_int_lanes(Ints v) { return vaddvq_s32(v); }
INLINE i32 largest_lane(Ints v) { return vmaxvq_s32(v); }
INLINE Floats from_f16(Halves v) { return vcvt_f32_f16((float16x4_t)v); }
INLINE Halves to_f16(Floats v) { return (Halves)vcvt_f16_f32(v); }

// The numbers of the four bytes of each of these 32-bit entries.
INLINE uint8x16_t entry_bytes(Ints entries) { return (uint8x16_t)(entries * 0x04040404 + 0x03020100); }
INLINE Floats permute(Floats v, Ints lanes) { return (Floats)vqtbl1q_u8((uint8x16_t)v, entry_bytes(lanes)); }

INLINE Ints load_u8(const u8* p) {
  return (Ints)vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_s32(*(const Unaligned32*)p))));
}
INLINE Ints load_i8(const i8* p) {
  return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(*(const Unaligned32*)p))));
}
INLINE void store_bytes(void* p, Ints v) {
  *(Unaligned32*)p = ((Ints)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)vdupq_n_u32(0x0c080400)))[0];
}
INLINE Ints load_i8_as_words(const i8* p) { return (Ints)vmovl_s8(vld1_s8(p)); }

// A vector is one unit, so no row ends inside one.
INLINE Ints load_units(const u8* p, int units) { return (Ints){0}; }
INLINE Floats spread_units(const f32* p) { return vld1q_dup_f32(p); }
INLINE Ints load_codes(const u8* p) { return vdupq_n_s32(p[0] | p[1] << 8) >> (Ints){4, 0, 12, 8}; }

typedef uint8x16x4_t Table16;
INLINE Table16 table16(const f32* values) { return vld1q_u8_x4((const u8*)values); }
INLINE Floats look_up16(Table16 table, Ints codes) { return (Floats)vqtbl4q_u8(table, entry_bytes(codes & 15)); }
INLINE Floats look_up8(const f32* table, Ints codes) {
  return (Floats)vqtbl2q_u8(vld1q_u8_x2((const u8*)table), entry_bytes(codes & 7));
}

INLINE Ints gather(const void* table, Ints indices) {
  const i32* entries = table;
  return (Ints){entries[indices[0]], entries[indices[1]], entries[indices[2]], entries[indices[3]]};
}
INLINE Floats look_up(const f32* table, int size, Ints codes) { return (Floats)gather(table, codes); }
INLINE Ints count_at_least(Ints count, Ints a, Ints b) { return count - (a >= b); }

INLINE Ints byte_table(const u8* p) { return (Ints)vld1q_u8(p); }
INLINE Ints look_up_bytes(Ints table, Ints codes) { return (Ints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes); }
INLINE void zip_bytes(Ints a, Ints b, Ints out[2]) {
  out[0] = (Ints)vzip1q_u8((uint8x16_t)a, (uint8x16_t)b);
  out[1] = (Ints)vzip2q_u8((uint8x16_t)a, (uint8x16_t)b);
}
INLINE void zip_words(Ints a, Ints b, Floats out[2]) {
  out[0] = (Floats)vzip1q_u16((uint16x8_t)a, (uint16x8_t)b);
  out[1] = (Floats)vzip2q_u16((uint16x8_t)a, (uint16x8_t)b);
}

#include "simd/planes.h"

// Words i and i + 4 go to lane i here. No caller on this level minds which lane a product goes to.
INLINE Ints dot_words(Ints sums, Ints a, Ints b) {
  sums = vmlal_s16(sums, vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
  return vmlal_high_s16(sums, (int16x8_t)a, (int16x8_t)b);
}
INLINE Ints dot_units(const Ints a[4], const Ints b[4]) {
  Ints sums = {0};
  UNROLLED(int i = 0; i < 4; ++i) sums = dot_words(sums, a[i], b[i]);
  return sums;
}
