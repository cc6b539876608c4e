// AVX-512 with BW, DQ, VL and VNNI. The other levels define the same names, which are explained here.
#pragma once

#include <immintrin.h>

enum {
  ROWS_AT_ONCE = 2,  // weight rows that share each load of activations in the row kernels
  TILE_ROWS = 8,     // a tile's accumulators: weight rows, by vectors of tokens
  FLOAT_TILE_VECTORS = 3,
  INTEGER_TILE_VECTORS = 3,
  INT8_TILE_TOKENS = 4,
};
#define HAS_WORD_TILES 1
#define HAS_BYTE_DOT 1
#define HAS_WIDE_PERMUTES 1

INLINE Floats fmadd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats root(Floats v) { return _mm512_sqrt_ps(v); }
INLINE Ints round_to_ints(Floats v) { return (Ints)_mm512_cvtps_epi32(v); }
INLINE Ints max_ints(Ints a, Ints b) { return (Ints)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE Ints min_ints(Ints a, Ints b) { return (Ints)_mm512_min_epi32((__m512i)a, (__m512i)b); }
INLINE bool any_lane(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }
INLINE f32 sum_lanes(Floats v) { return _mm512_reduce_add_ps(v); }
INLINE i32 sum_int_lanes(Ints v) { return _mm512_reduce_add_epi32((__m512i)v); }
INLINE i32 largest_lane(Ints v) { return _mm512_reduce_max_epi32((__m512i)v); }
INLINE Floats from_f16(Halves v) { return _mm512_cvtph_ps((__m256i)v); }
INLINE Halves to_f16(Floats v) { return (Halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
INLINE Floats permute(Floats v, Ints lanes) { return _mm512_permutexvar_ps((__m512i)lanes, v); }

// One byte for each lane. A store keeps each lane's low byte.
INLINE Ints load_u8(const u8* p) { return (Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)p)); }
INLINE Ints load_i8(const i8* p) { return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)p)); }
INLINE void store_bytes(void* p, Ints v) { _mm_storeu_si128(p, _mm512_cvtepi32_epi8((__m512i)v)); }

// The first `units` of a vector of packed bytes, which are fewer than all, and then zeros.
INLINE Ints load_units(const u8* p, int units) { return (Ints)_mm512_maskz_loadu_epi32((1 << 4 * units) - 1, p); }

// One scale for each unit of a vector of packed bytes, in all four lanes of that unit.
INLINE Floats spread_units(const f32* p) {
  return _mm512_permutevar_ps(_mm512_broadcast_f32x4(_mm_loadu_ps(p)),
                              _mm512_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3));
}

// The next LANES 4-bit codes in their order, each in the low bits of a lane. Higher bits are arbitrary.
INLINE Ints load_codes(const u8* p) {
  const __m512i halves =
      _mm512_mask_set1_epi32(_mm512_set1_epi32(*(const Unaligned32*)p), 0xff00, *(const Unaligned32*)(p + 4));
  return (Ints)((Uints)halves >> (Uints){4, 0, 12, 8, 20, 16, 28, 24, 4, 0, 12, 8, 20, 16, 28, 24});
}

// Sixteen floats, looked up by the low four bits of each lane.
typedef Floats Table16;
INLINE Table16 table16(const f32* values) { return _mm512_loadu_ps(values); }
INLINE Floats look_up16(Table16 table, Ints codes) { return permute(table, codes); }

// Eight floats, looked up by the low three bits of each lane. The table holds them twice.
INLINE Floats look_up8(const f32* table, Ints codes) { return permute(_mm512_loadu_ps(table), codes); }

INLINE Ints gather(const void* table, Ints indices) { return (Ints)_mm512_i32gather_epi32((__m512i)indices, table, 4); }

// In a table whose `size` is a power of two up to 256. Even eight permutes and their blends are quicker than a gather.
INLINE Floats look_up(const f32* table, int size, Ints codes) {
  if (size == 1) return _mm512_set1_ps(*table);
  if (size <= 16) return permute(_mm512_maskz_loadu_ps((1 << size) - 1, table), codes);
  __m512 found[8];
  UNROLLED(int i = 0; i < size / 32; ++i) {
    found[i] =
        _mm512_permutex2var_ps(_mm512_loadu_ps(table + 32 * i), (__m512i)codes, _mm512_loadu_ps(table + 32 * i + 16));
  }
  UNROLLED(int bit = 32; bit < size; bit *= 2) {
    const __mmask16 upper = _mm512_test_epi32_mask((__m512i)codes, _mm512_set1_epi32(bit));
    UNROLLED(int i = 0; i < size / bit / 2; ++i) found[i] = _mm512_mask_blend_ps(upper, found[2 * i], found[2 * i + 1]);
  }
  return found[0];
}

// Adds one to `count` in the lanes where a >= b.
INLINE Ints count_at_least(Ints count, Ints a, Ints b) {
  __asm__("vpaddd %2, %0, %0 %{%1%}"
          : "+v"(count)
          : "Yk"(_mm512_cmpge_epi32_mask((__m512i)a, (__m512i)b)), "v"(_mm512_set1_epi32(1)));
  return count;
}

// `expand_floats` and `expand_words` decode a vector of packed bytes in whatever order is quickest, but no weight
// leaves the four lanes of its unit. Place p of what they write holds weight `float_order(p)` or `word_order(p)`.
typedef Floats FloatTable;
INLINE FloatTable float_table(const f32* values) { return table16(values); }
INLINE int float_order(int place) { return place % 16 * 8 + (place / 16 ^ 1); }
INLINE void expand_floats(FloatTable table, Ints packed, Floats out[8]) {
  UNROLLED(int i = 0; i < 8; ++i) out[i] = look_up16(table, (Ints)((Uints)packed >> 4 * i));
}

// The permute reads five bits, so the table is there twice.
typedef __m512i WordTable;
INLINE WordTable word_table(const i16* values) {
  return _mm512_broadcast_i64x4(_mm256_loadu_si256((const __m256i*)values));
}
INLINE int word_order(int place) { return place % 32 * 4 + (place / 32 ^ 1); }
INLINE void expand_words(WordTable table, Ints packed, Ints out[4]) {
  UNROLLED(int i = 0; i < 4; ++i) out[i] = (Ints)_mm512_permutexvar_epi16((__m512i)((Uints)packed >> 4 * i), table);
}

// These decode 64 weights: the even ones, then the odd ones.
INLINE void group_to_words(WordTable table, const u8* packed, void* out) {
  const __m512i bytes = _mm512_cvtepu8_epi16(_mm256_loadu_si256((const __m256i*)packed));
  _mm512_storeu_si512(out, _mm512_permutexvar_epi16(_mm512_srli_epi16(bytes, 4), table));
  _mm512_storeu_si512((__m512i*)out + 1, _mm512_permutexvar_epi16(bytes, table));
}
INLINE void group_to_bytes(const u8* table, const u8* packed, void* out) {
  const Uints twice = (Uints)_mm512_broadcast_i64x4(_mm256_loadu_si256((const __m256i*)packed));
  const Uints codes = twice >> (Uints){4, 4, 4, 4, 4, 4, 4, 4} & 0x0f0f0f0f;
  const __m512i values = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table));
  _mm512_storeu_si512(out, _mm512_shuffle_epi8(values, (__m512i)codes));
}

// Each lane gains the products of its two signed words, or of its four bytes, of which those of `a` are unsigned.
// In assembly, because compilers otherwise split the first in two and copy the accumulators.
INLINE Ints dot_words(Ints sums, Ints a, Ints b) {
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
INLINE Ints dot_bytes(Ints sums, Ints a, Ints b) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

// The products of four vectors of words, each added to some lane of its unit.
INLINE Ints dot_units(const Ints a[4], const Ints b[4]) {
  Ints sums = (Ints)_mm512_madd_epi16((__m512i)a[0], (__m512i)b[0]);
  UNROLLED(int i = 1; i < 4; ++i) sums = dot_words(sums, a[i], b[i]);
  return sums;
}
