// Finds the nearest entry of a sorted 256-entry code codebook by one table read and one addition.
#pragma once

#include "common/types.cuh"

namespace bnb {

// Maps a block's values into [-1, 1] by multiplying with the reciprocal of its absmax.
// A block whose absmax is zero maps to zeros, and so does one whose absmax is not finite.
struct Normalizer {
  f32 lift;  // brings a subnormal absmax to where its reciprocal is finite
  f32 reciprocal;
  bool usable;

  DEVICE explicit Normalizer(f32 absmax)
      : lift(absmax < 0x1p-126f ? 0x1p64f : 1.f),
        reciprocal(__frcp_rn(absmax * lift)),
        usable(absmax > 0.f && absmax <= 0x1.fffffep127f) {}

  // Adding zero turns -0 into +0.
  DEVICE void operator()(f32 (&x)[8]) const {
    if (usable && lift == 1.f) {
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = __fmaf_rn(x[i], reciprocal, 0.f);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = usable ? __fmaf_rn(x[i] * lift, reciprocal, 0.f) : 0.f;
    }
  }
};

// An integer that orders as the float does.
DEVICE i32 ordered(f32 x) {
  const i32 bits = __float_as_int(x);
  return bits ^ (bits >> 31 & 0x7fffffff);
}

// The lowest `ordered` value that is nearer to codebook[upper] than to codebook[upper - 1]. A tie goes to the even
// index.
DEVICE i32 boundary(const f32* codebook, int upper) {
  return ordered(__fmaf_rn(__fadd_rn(codebook[upper - 1], codebook[upper]), 0.5f, 0.f)) + (upper & 1);
}

// How many of boundaries[1..255], which ascend, are at most `key`.
DEVICE u32 search(const i32* boundaries, i32 key) {
  u32 code = 0;
#pragma unroll
  for (u32 step = 128; step > 0; step /= 2) code += boundaries[code + step] <= key ? step : 0;
  return code;
}

// Lives in shared memory. A bucket holds the floats that share a sign, an exponent and `kMantissa`
// leading bits; magnitudes below 2^kLowest count as 2^kLowest. Its entry is the code of its lowest
// value, shifted up, plus what carries into the next code at the bucket's boundary.
//
// This is exact when no bucket holds two boundaries. The signed dynamic codebook needs 6 bits, the unsigned one 7.
template <int kMantissa, bool kSigned, int kLowest = -23>
struct BucketTable {
  static constexpr int kShift = 23 - kMantissa;
  static constexpr i32 kFloor = (127 + kLowest) << 23;  // the bits of 2^kLowest
  // One bucket more, for 1 and for what rounding leaves just above it.
  static constexpr int kPerSign = (-kLowest << kMantissa) + 1;
  static constexpr int kZero = kSigned ? kPerSign : 0;
  u32 entries[kZero + kPerSign];

  // All threads of the block call this, with `boundaries` visible to them. It synchronises them,
  // and returns whether the table is exact.
  DEVICE bool build(const i32* boundaries) {
    bool exact = search(boundaries, kSigned ? ~kFloor : 0) == search(boundaries, kFloor);
    for (int i = threadIdx.x; i < kZero + kPerSign; i += blockDim.x) {
      const i32 key = (i - kZero) * (1 << kShift);
      const i32 first = key < 0 ? key - kFloor : key + kFloor;
      const i32 end = first + (1 << kShift);
      const u32 code = search(boundaries, first);
      const i32 next = code < 255 ? min(boundaries[code + 1], end) : end;
      exact &= code >= 254 || boundaries[code + 2] >= end;
      entries[i] = (code << kShift) + u32(end - next) - u32(key);
    }
    return __syncthreads_and(exact);
  }

  // Needs x in [-1, 1], give or take rounding, and not negative unless `kSigned`.
  DEVICE u32 operator()(f32 x) const {
    i32 key = __float_as_int(fmaxf(fabsf(x), __int_as_float(kFloor))) - kFloor;
    if (kSigned) key ^= __float_as_int(x) >> 31;
    return (entries[kZero + (key >> kShift)] + u32(key)) >> kShift;
  }
};

}  // namespace bnb
