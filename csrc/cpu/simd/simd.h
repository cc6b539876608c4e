// Vectors of the widest kind that this level has. Kernels are written once on these, and compiled for each level.
//
// Arithmetic uses the compiler's vector operators, and a comparison gives all ones in each lane where it holds.
// The build forbids contraction, so only `fmadd` rounds once. Loads and stores need no alignment.
#pragma once

#include "table.h"

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline, unused))
#define UNROLLED _Pragma("GCC unroll 128") for

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

#define VECTOR(type, count) type __attribute__((vector_size(sizeof(type) * (count)), aligned(1)))
typedef VECTOR(f32, LANES) Floats;
typedef VECTOR(i32, LANES) Ints;
typedef VECTOR(u32, LANES) Uints;
typedef VECTOR(u16, LANES) Halves;
typedef i32 __attribute__((aligned(1))) Unaligned32;

// A unit is 32 weights in 16 bytes, which never straddles two blocks. A vector of packed bytes holds STEP weights.
enum { UNIT = 32, STEP = 8 * LANES };

#if LANES == 16
#include "simd/avx512.h"
#elif LANES == 8
#include "simd/avx2.h"
#else
#include "simd/neon.h"
#endif

INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 max(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

INLINE Floats load(const f32* p) { return *(const Floats*)p; }
INLINE void store(f32* p, Floats v) { *(Floats*)p = v; }
INLINE Ints load_ints(const void* p) { return *(const Ints*)p; }
INLINE Ints splat_int(i32 x) { return x + (Ints){0}; }
INLINE Floats splat(f32 x) { return x - (Floats){0}; }  // adding would lose the sign of -0
INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
INLINE Ints choose_ints(Ints mask, Ints yes, Ints no) { return (mask & yes) | (~mask & no); }
INLINE Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)choose_ints(mask, (Ints)yes, (Ints)no); }
INLINE Floats magnitude(Floats v) { return (Floats)((Ints)v & 0x7fffffff); }
INLINE Ints are_finite(Floats v) { return (Ints)magnitude(v) < 0x7f800000; }
INLINE bool is_finite(f32 x) { return __builtin_fabsf(x) <= 0x1.fffffep127f; }

INLINE Ints lane_numbers(void) {
  static const i32 numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_ints(numbers);
}

// Magnitudes order as their bits do, with NaN on top, so a running maximum of bits keeps a NaN.
INLINE Ints widen_absmax(Ints absmax, Floats v) { return max_ints(absmax, (Ints)magnitude(v)); }
INLINE f32 finish_absmax(Ints absmax) { return ((Floats)splat_int(largest_lane(absmax)))[0]; }

INLINE void copy_bytes(void* to, const void* from, i64 count) { __builtin_memcpy(to, from, count); }
INLINE void clear_bytes(void* to, i64 count) { __builtin_memset(to, 0, count); }
