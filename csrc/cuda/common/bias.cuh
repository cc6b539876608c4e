// The bias of a product whose result has the type T. It is stored as T or as f32, and used as if first cast to T.
#pragma once

#include "ptx/ptx.cuh"
#include "table.cuh"

namespace bnb {

template <typename T>
DEVICE void prefetch_bias(const table::Bias& bias, u32 index) {
  if (bias.values) prefetch_to_l2(static_cast<const u8*>(bias.values) + u64(index) * (bias.is_f32 ? 4 : sizeof(T)));
}

// Fetching and decoding are apart so that work can hide the latency. Without a bias, the value is zero.
template <typename T>
DEVICE u32 fetch_bias(const table::Bias& bias, i64 index) {
  u32 bits = 0;
  if (bias.values) {
    bits = sizeof(T) == 4 || bias.is_f32 ? static_cast<const u32*>(bias.values)[index]
                                         : static_cast<const u16*>(bias.values)[index];
  }
  return bits;
}

template <typename T>
DEVICE f32 decode_bias(const table::Bias& bias, u32 bits) {
  if constexpr (sizeof(T) == 4) {
    return __uint_as_float(bits);
  } else {
    return widen(bias.is_f32 ? narrow<T>(__uint_as_float(bits)) : T{u16(bits)});
  }
}

template <typename T>
DEVICE f32 read_bias(const table::Bias& bias, i64 index) {
  return decode_bias<T>(bias, fetch_bias<T>(bias, index));
}

// Reads four values from `first` on, with the loads in flight together. Those beyond `count` are zero.
template <typename T>
DEVICE void read_four_biases(const table::Bias& bias, i64 first, int count, f32 (&values)[4]) {
  u32 bits[4] = {};
  if (bias.is_f32) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < count) bits[i] = static_cast<const u32*>(bias.values)[first + i];
    }
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < count) bits[i] = static_cast<const u16*>(bias.values)[first + i];
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] = decode_bias<T>(bias, bits[i]);
}

}  // namespace bnb
