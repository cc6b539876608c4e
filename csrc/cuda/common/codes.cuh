// Eight consecutive codes, as stored.
#pragma once

#include "common/types.cuh"

namespace bnb {

template <int kBits>
struct EightCodes {
  static constexpr int kBytes = kBits;
  u32 words[kBytes / 4];

  // Needs an address aligned to `kBytes`.
  DEVICE void load(const u8* from) {
    if constexpr (kBits == 4) {
      words[0] = *reinterpret_cast<const u32*>(from);
    } else {
      const uint2 both = *reinterpret_cast<const uint2*>(from);
      words[0] = both.x;
      words[1] = both.y;
    }
  }

  // For tails and unaligned data: reads only the bytes that hold the first `count` codes.
  DEVICE void load_some(const u8* from, i64 count) {
#pragma unroll
    for (int i = 0; i < kBytes; ++i) {
      if (i % 4 == 0) words[i / 4] = 0;
      if (i * 8 / kBits < count) words[i / 4] |= u32(from[i]) << 8 * (i % 4);
    }
  }

  // An even 4-bit code is its byte's high nibble.
  DEVICE u32 operator[](int i) const {
    return kBits == 4 ? words[0] >> 4 * (i ^ 1) & 15 : words[i / 4] >> 8 * (i % 4) & 255;
  }
};

}  // namespace bnb
