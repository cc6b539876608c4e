// How the optimizer kernels find tensors, and move their elements to and from registers.
#pragma once

#include "table.cuh"

// Runs the statements with T as a row's type. That changes only a few loads and stores, so choosing at run
// time saves tripling the kernels. A macro, because NVRTC takes a generic lambda for a host function.
#define WITH_TYPE(type, ...)     \
  if (type == kTypeBf16) {       \
    using T = bf16;              \
    __VA_ARGS__;                 \
  } else if (type == kTypeF32) { \
    using T = f32;               \
    __VA_ARGS__;                 \
  } else {                       \
    using T = f16;               \
    __VA_ARGS__;                 \
  }

namespace bnb {

using table::Row;

// What a step needs of a row, with the states in the order of a rule's: state1, state2, second half of state1.
struct Operands {
  i64 n;
  u64 param;
  u64 states[3], absmax[3];
  u64 codebooks[2];
  i32 type, param_layout, grad_layout;
  u32 id;
};

template <typename Element>
DEVICE Operands operands_of(const Row& row) {
  return {row.n,
          row.param,
          {row.state1, row.state2, row.state1 + row.n * sizeof(Element)},
          {row.absmax1, row.absmax2, row.absmax1 + u64(row.n + kBlock - 1) / kBlock * sizeof(f32)},
          {row.qmap1, row.qmap2},
          row.type,
          row.param_layout,
          row.grad_layout,
          row.id};
}

// A plain cast: with __cvta_global_to_generic here, NVRTC 13.0 never finishes.
template <typename T>
DEVICE T* global(u64 address) {
  return reinterpret_cast<T*>(address);
}

// A lane holds eight elements of a block: four in each half, so that a warp's accesses leave no gaps in any type.
DEVICE int lane_offset(int i) { return i % 4 + i / 4 * (kBlock / 2); }

// x[i] = f(i, x[i]) in a loop that stays rolled, for rare paths. Rotating keeps x in registers.
template <typename F>
DEVICE void map_rolled(f32 (&x)[8], F f) {
#pragma unroll 1
  for (int i = 0; i < 8; ++i) {
    const f32 mapped = f(i, x[0]);
#pragma unroll
    for (int j = 0; j < 7; ++j) x[j] = x[j + 1];
    x[7] = mapped;
  }
}

// These two need `at` aligned to four elements.
template <typename T>
DEVICE void load_dense(const T* at, f32 (&x)[8]) {
#pragma unroll
  for (int i = 0; i < 8; i += 4) {
    if constexpr (kSame<T, f32>) {
      const float4 four = *reinterpret_cast<const float4*>(at + lane_offset(i));
      x[i] = four.x, x[i + 1] = four.y, x[i + 2] = four.z, x[i + 3] = four.w;
    } else {
      const uint2 four = *reinterpret_cast<const uint2*>(at + lane_offset(i));
      widen_pair<T>(four.x, x[i], x[i + 1]);
      widen_pair<T>(four.y, x[i + 2], x[i + 3]);
    }
  }
}

template <typename T>
DEVICE void store_dense(T* at, const f32 (&x)[8]) {
#pragma unroll
  for (int i = 0; i < 8; i += 4) {
    if constexpr (kSame<T, f32>) {
      *reinterpret_cast<float4*>(at + lane_offset(i)) = make_float4(x[i], x[i + 1], x[i + 2], x[i + 3]);
    } else {
      *reinterpret_cast<uint2*>(at + lane_offset(i)) =
          make_uint2(narrow_pair<T>(x[i], x[i + 1]), narrow_pair<T>(x[i + 2], x[i + 3]));
    }
  }
}

// A parameter or a gradient of any strides and alignment, reached one element at a time.
// `mask` has a bit for each of the lane's eight elements, the first of which is number `first`.
struct Strided {
  u64 address;
  i32 type;
  const u64* table;
  i32 layout;

  DEVICE u64 offset(u64 index) const {
    if (!layout) return index;
    u64 sum = 0;
    const u64* dimension = table + layout;
#pragma unroll 1
    for (; dimension[0]; dimension += 2) {
      const u64 outer = index / dimension[0];
      sum += (index - outer * dimension[0]) * dimension[1];
      index = outer;
    }
    return sum + index * dimension[1];
  }

  // Leaves alone the elements of x outside `mask`.
  DEVICE void load(i64 first, u32 mask, f32 (&x)[8]) const {
    map_rolled(x, [&](int i, f32 value) {
      if (mask >> i & 1) {
        const u64 at = offset(first + lane_offset(i));
        WITH_TYPE(type, value = widen(global<T>(address)[at]))
      }
      return value;
    });
  }

  DEVICE void store(i64 first, u32 mask, f32 (&x)[8]) const {
    map_rolled(x, [&](int i, f32 value) {
      if (mask >> i & 1) {
        const u64 at = offset(first + lane_offset(i));
        WITH_TYPE(type, global<T>(address)[at] = narrow<T>(value))
      }
      return value;
    });
  }
};

}  // namespace bnb
