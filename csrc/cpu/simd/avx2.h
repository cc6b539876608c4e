// AVX2 with FMA and F16C. avx512.h explains these names.
#pragma once

#include <immintrin.h>

enum { ROWS_AT_ONCE = 1, TILE_ROWS = 4, FLOAT_TILE_VECTORS = 3, INTEGER_TILE_VECTORS = 2, INT8_TILE_TOKENS = 2 };
#define HAS_WORD_TILES 1
// Its product of bytes saturates, and avoiding that costs as much as the product of words.
#define HAS_BYTE_DOT 0
#define HAS_WIDE_PERMUTES 0

INLINE Floats fmadd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats root(Floats v) { return _mm256_sqrt_ps(v); }
INLINE Ints round_to_ints(Floats v) { return (Ints)_mm256_cvtps_epi32(v); }
INLINE Ints max_ints(Ints a, Ints b) { return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE Ints min_ints(Ints a, Ints b) { return (Ints)_mm256_min_epi32((__m256i)a, (__m256i)b); }
INLINE bool any_lane(Ints mask) { return _mm256_movemask_ps((__m256)mask); }
INLINE Floats from_f16(Halves v) { return _mm256_cvtph_ps((__m128i)v); }
INLINE Halves to_f16(Floats v) { return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
INLINE Floats permute(Floats v, Ints lanes) { return _mm256_permutevar8x32_ps(v, (__m256i)lanes); }

#define SWAP_4(v) __builtin_shufflevector(v, v, 4, 5, 6, 7, 0, 1, 2, 3)
#define SWAP_2(v) __builtin_shufflevector(v, v, 2, 3, 0, 1, 6, 7, 4, 5)
#define SWAP_1(v) __builtin_shufflevector(v, v, 1, 0, 3, 2, 5, 4, 7, 6)
INLINE f32 sum_lanes(Floats v) { return v += SWAP_4(v), v += SWAP_2(v), v[0] + v[1]; }
INLINE i32 sum_int_lanes(Ints v) { return v += SWAP_4(v), v += SWAP_2(v), v[0] + v[1]; }
INLINE i32 largest_lane(Ints v) {
  return v = max_ints(v, SWAP_4(v)), v = max_ints(v, SWAP_2(v)), max_ints(v, SWAP_1(v))[0];
}

INLINE Ints load_u8(const u8* p) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)p)); }
INLINE Ints load_i8(const i8* p) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)p)); }
INLINE void store_bytes(void* p, Ints v) {
  const __m256i low = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
  _mm_storel_epi64(p, _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
// Two signed bytes for each lane, as words.
INLINE Ints load_i8_as_words(const i8* p) { return (Ints)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)p)); }

INLINE Ints load_units(const u8* p, int units) {
  return (Ints)_mm256_zextsi128_si256(_mm_loadu_si128((const __m128i*)p));
}
INLINE Floats spread_units(const f32* p) { return _mm256_blend_ps(_mm256_set1_ps(p[0]), _mm256_set1_ps(p[1]), 0xf0); }
INLINE Ints load_codes(const u8* p) {
  return (Ints)((Uints)_mm256_set1_epi32(*(const Unaligned32*)p) >> (Uints){4, 0, 12, 8, 20, 16, 28, 24});
}

typedef struct {
  Floats low, high;
} Table16;
INLINE Table16 table16(const f32* values) { return (Table16){_mm256_loadu_ps(values), _mm256_loadu_ps(values + 8)}; }
INLINE Floats look_up16(Table16 table, Ints codes) {
  return _mm256_blendv_ps(permute(table.low, codes), permute(table.high, codes), (__m256)((Uints)codes << 28));
}
INLINE Floats look_up8(const f32* table, Ints codes) { return permute(_mm256_loadu_ps(table), codes); }

INLINE Ints gather(const void* table, Ints indices) { return (Ints)_mm256_i32gather_epi32(table, (__m256i)indices, 4); }
INLINE Floats look_up(const f32* table, int size, Ints codes) { return (Floats)gather(table, codes); }
INLINE Ints count_at_least(Ints count, Ints a, Ints b) { return count - (a >= b); }

INLINE Ints byte_table(const u8* p) { return (Ints)_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)p)); }
INLINE Ints look_up_bytes(Ints table, Ints codes) { return (Ints)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes); }
INLINE void zip_bytes(Ints a, Ints b, Ints out[2]) {
  out[0] = (Ints)_mm256_unpacklo_epi8((__m256i)a, (__m256i)b);
  out[1] = (Ints)_mm256_unpackhi_epi8((__m256i)a, (__m256i)b);
}
INLINE void zip_words(Ints a, Ints b, Floats out[2]) {
  out[0] = (Floats)_mm256_unpacklo_epi16((__m256i)a, (__m256i)b);
  out[1] = (Floats)_mm256_unpackhi_epi16((__m256i)a, (__m256i)b);
}

#include "simd/planes.h"

INLINE void group_to_words(WordTable table, const u8* packed, void* out) {
  // Zips work within each half of a vector, which this swap of the middle quarters undoes.
  expand_words(table, (Ints)_mm256_permute4x64_epi64(_mm256_loadu_si256((const __m256i*)packed), 0xd8), out);
}

INLINE Ints dot_words(Ints sums, Ints a, Ints b) {
  sums += (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  __asm__("" : "+x"(sums));  // or compilers regroup a loop's additions, and run out of registers
  return sums;
}
INLINE Ints dot_units(const Ints a[4], const Ints b[4]) {
  Ints sums = {0};
  UNROLLED(int i = 0; i < 4; ++i) sums += (Ints)_mm256_madd_epi16((__m256i)a[i], (__m256i)b[i]);
  return sums;
}
