// Rotates groups of 64 values on tensor cores, and rounds them to int8. See `bnb_core.formats.rotation`.
//
// A warp takes eight groups at a time. Lane l holds piece l % 4 of group l / 4, 16 consecutive values, both before
// and after. The tensor cores combine five bits of a value's index, and one addition or subtraction does bit 1.
#pragma once

#include "ptx/ptx.cuh"
#include "table.cuh"

namespace bnb {

static_assert(kGroup == 64);
constexpr int kPiece = 16;

// A lane's values as 16-bit pairs.
using Piece = u32[kPiece / 2];

// The sign bits of the two entries of the matrix that this lane gives to an mma, up to `signed_for`.
DEVICE u32 own_signs() {
  const u32 piece = threadIdx.x % 4, column = threadIdx.x % kWarp / 4;
  const u32 negative = (__popc(piece & column / 2) ^ (piece == 3)) & 1;
  return negative << 15 | (negative ^ column & 1) << 31;
}

// Negates `entries` as the matrix does between a piece's values from 4 * `quarter` on and its results from 4 * `word`
// on.
DEVICE u32 signed_for(u32 entries, int quarter, int word) {
  const int both = quarter & word;
  return (both ^ both >> 1 ^ (quarter == 3)) & 1 ? entries ^ 0x80008000u : entries;
}

// Has float32 sums, for values of any size. T is f16 or bf16. Results are sqrt(kGroup) times too large, until
// `stored_scale`. Whole warps must call the methods.
template <typename T>
struct Rotation {
  const u32 ones = (kSame<T, f16> ? 0x3c003c00u : 0x3f803f80u) | own_signs();

  // Results 4 * word to 4 * word + 3 are sums[0] + sums[2], sums[1] + sums[3], and then the two differences.
  DEVICE void halves(const Piece& piece, int word, f32 (&sums)[4]) const {
    sums[0] = sums[1] = sums[2] = sums[3] = 0;
#pragma unroll
    for (int quarter = 0; quarter < 4; quarter += 2) {
      const u32* four = piece + 2 * quarter;
      mma_16x8x16<T>(sums, {four[0], four[1], four[2], four[3]}, signed_for(ones, quarter, word),
                     signed_for(ones, quarter + 1, word));
    }
  }

  // The `magnitude_bits` of this lane's largest result.
  DEVICE u32 largest(const Piece& piece) const {
    u32 found = 0;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      f32 sums[4];
      halves(piece, word, sums);
#pragma unroll
      for (int i = 0; i < 2; ++i) found = max(found, __float_as_uint(fabsf(sums[i]) + fabsf(sums[i + 2])));
    }
    return found;
  }

  // This lane's results times `factor`, which must bring them within 127, rounded to nearest.
  DEVICE uint4 codes(const Piece& piece, f32 factor) const {
    const auto in_low_byte = [factor](f32 value) { return __float_as_uint(fmaf(value, factor, 0x1.8p23f)); };
    u32 words[4];
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      f32 sums[4];
      halves(piece, word, sums);
      const u32 low = __byte_perm(in_low_byte(sums[0] + sums[2]), in_low_byte(sums[1] + sums[3]), 0x40);
      const u32 high = __byte_perm(in_low_byte(sums[0] - sums[2]), in_low_byte(sums[1] - sums[3]), 0x40);
      words[word] = __byte_perm(low, high, 0x5410);
    }
    return make_uint4(words[0], words[1], words[2], words[3]);
  }
};

// A row's scale, from the bits of its largest result. A NaN or an infinity stays one.
DEVICE f32 stored_scale(u32 largest) {
  constexpr u32 kLeast = (127 + kLeastScaleExponent + 3) << 23;
  return __uint_as_float(max(largest, kLeast)) * 0.125f;
}

DEVICE f32 factor_for(f32 scale) { return __fdividef(127 * 0.125f, scale); }

}  // namespace bnb
