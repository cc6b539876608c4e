// Moves eight consecutive elements between global memory and fp32 registers.
#pragma once

#include "common/types.cuh"

namespace bnb {

DEVICE bool is_aligned(const void* pointer, u32 bytes) { return (u64(pointer) & (bytes - 1)) == 0; }

// Eight elements as stored. Keeping them so lets several loads be in flight in few registers.
template <typename T>
struct Eight {
  static constexpr int kVectors = sizeof(T) / 2;
  uint4 vectors[kVectors];

  // Needs a 16-byte aligned address.
  DEVICE void load(const T* from) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) vectors[v] = reinterpret_cast<const uint4*>(from)[v];
  }

  DEVICE void unpack(f32 (&x)[8]) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const u32 words[4] = {vectors[v].x, vectors[v].y, vectors[v].z, vectors[v].w};
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        if constexpr (kSame<T, f32>) {
          x[4 * v + w] = __uint_as_float(words[w]);
        } else {
          widen_pair<T>(words[w], x[2 * w], x[2 * w + 1]);
        }
      }
    }
  }
};

// Needs a 16-byte aligned address.
template <typename T>
DEVICE void store_eight(T* to, const f32 (&x)[8]) {
  if constexpr (kSame<T, f32>) {
    reinterpret_cast<float4*>(to)[0] = make_float4(x[0], x[1], x[2], x[3]);
    reinterpret_cast<float4*>(to)[1] = make_float4(x[4], x[5], x[6], x[7]);
  } else {
    *reinterpret_cast<uint4*>(to) = make_uint4(narrow_pair<T>(x[0], x[1]), narrow_pair<T>(x[2], x[3]),
                                               narrow_pair<T>(x[4], x[5]), narrow_pair<T>(x[6], x[7]));
  }
}

// For tails and unaligned data: reads the first `count` elements, and gives zeros for the rest.
template <typename T>
DEVICE void load_some(const T* from, i64 count, f32 (&x)[8]) {
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] = i < count ? widen(from[i]) : 0.f;
}

template <typename T>
DEVICE void store_some(T* to, i64 count, const f32 (&x)[8]) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (i < count) to[i] = narrow<T>(x[i]);
  }
}

}  // namespace bnb
