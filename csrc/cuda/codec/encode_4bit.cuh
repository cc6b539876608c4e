// Turns eight normalized values into their nearest 4-bit codes.
#pragma once

#include "common/types.cuh"

namespace bnb {

// Lives in shared memory.
struct Encoder4 {
  struct __align__(8) Entry {
    f32 threshold;
    u32 codes;  // low half: at or below the threshold; high half: above it
  };
  Entry entries[32];

  // Adding 2^23 leaves the rounded integer in the low bits. Data and thresholds share this
  // monotone function, so a value needs comparing only with its own bucket's threshold.
  static DEVICE u32 bucket(f32 value) { return __float_as_uint(__fmaf_rn(value, 15.f, 0x1p23f + 15.f)) - 0x4b000000u; }

  // All threads of the CTA call this, and it synchronises them.
  // `thresholds` (padded with infinity) and `codes` are those of a `FourBitType`.
  // Needs: no two thresholds fall in one of the 31 buckets round(15 x + 15).
  DEVICE void build(const Array<f32, 16>& thresholds, const Array<u32, 16>& codes) {
    if (threadIdx.x < 32) {
      int rank = 0;
#pragma unroll
      for (int i = 0; i < 15; ++i) rank += thresholds[i] <= 1.f && bucket(thresholds[i]) < threadIdx.x;
      entries[threadIdx.x] = {thresholds[rank], codes[rank] | codes[min(rank + 1, 15)] << 16};
    }
    __syncthreads();
  }

  // Stores the codes of the first `count` values, or of all eight. They are in [-1, 1], give or take rounding.
  // Comparisons and selects are the scarce instructions here, so all eight nibbles are chosen at once.
  // Nibbles enter words at the bottom, which makes those big-endian.
  DEVICE void store(u8* to, i64 count, f32 (&values)[8], bool sign_magnitude) const {
    u32 signs = 0, above = 0, both[2] = {};
    if (sign_magnitude) {
#pragma unroll
      for (f32& value : values) {
        signs = __funnelshift_l(__float_as_uint(value), signs, 4);
        value = fabsf(value);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Entry entry = entries[bucket(values[i])];
      above = __funnelshift_l(__float_as_uint(entry.threshold - values[i]), above, 4);
      both[i / 4] = both[i / 4] * 16 + entry.codes;
    }
    const u32 take_upper = (above >> 3 & 0x11111111u) * 15;
    const u32 chosen =
        __byte_perm(both[1], both[0], 0x5410) & ~take_upper | __byte_perm(both[1], both[0], 0x7632) & take_upper;
    const u32 word = __byte_perm(chosen | signs & 0x88888888u, 0, 0x0123);
    if (count >= 8) {
      *reinterpret_cast<u32*>(to) = word;
    } else {
      for (int i = 0; 2 * i < count; ++i) to[i] = word >> 8 * i;
    }
  }
};

}  // namespace bnb
