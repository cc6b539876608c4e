// The bias of a product whose result has the type T. It is stored as any float type, and used as if first cast to T.
#pragma once

#include "ptx/ptx.cuh"
#include "table.cuh"

namespace bnb {

DEVICE void prefetch_bias(const table::Bias& bias, u32 index) {
  if (bias.values) prefetch_to_l2(static_cast<const u8*>(bias.values) + u64(index) * (bias.is_f32 ? 4 : 2));
}

// Fetching and decoding are apart so that work can hide the latency. Without a bias, the value is zero.
DEVICE u32 fetch_bias(const table::Bias& bias, i64 index) {
  u32 bits = 0;
  if (bias.values) {
    bits = bias.is_f32 ? static_cast<const u32*>(bias.values)[index] : static_cast<const u16*>(bias.values)[index];
  }
  return bits;
}

template <typename T>
DEVICE f32 decode_bias(const table::Bias& bias, u32 bits) {
  const f32 value = bias.is_f32 ? __uint_as_float(bits) : bias.is_f16 ? widen(f16{u16(bits)}) : widen(bf16{u16(bits)});
  if constexpr (sizeof(T) == 4) {
    return value;
  } else {
    return widen(narrow<T>(value));
  }
}

template <typename T>
DEVICE f32 read_bias(const table::Bias& bias, i64 index) {
  return decode_bias<T>(bias, fetch_bias(bias, index));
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
