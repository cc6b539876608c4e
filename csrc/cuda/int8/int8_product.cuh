// What all kernels of the LLM.int8 product share. For token t and weight row r,
//
//   out[t, r] = (codes[t] . weight[r] * row_scales[t] / 127 + sum over outlier columns c of x[t, c] * weight[r, c])
//               * weight_scales[r] / 127 + bias[r],
//
// summed in a fixed order and rounded once. For T = i32 it is just codes[t] . weight[r].
//
// Layout   codes i8[m, k]; row_scales f32[m]; x T[m, k]
//          outliers  a count and then that many columns, or null, in which case `x` is not read
//          weight i8[n, k]; weight_scales f32[n]; bias T[n] or null; out T[m, n]
#pragma once

#include "common/types.cuh"

// The parameters of every product in the kernel table, and the `Product` they make.
#define PRODUCT_PARAMS                                                                                                 \
  const i8 *codes, const f32 *row_scales, const T *x, const i32 *outliers, const i8 *weight, const f32 *weight_scales, \
      const T *bias, T *out, i32 m, i32 n, i32 k
#define PRODUCT_ARGS codes, row_scales, x, outliers, weight, weight_scales, bias, out, m, n, k

namespace bnb {

template <typename T>
constexpr bool kScaled = !kSame<T, i32>;

// Its readers clamp tokens and rows to the last one, so that a tile may overhang.
template <typename T>
struct Product {
  const i8* codes;
  const f32* row_scales;
  const T* x;
  const i32* outliers;
  const i8* weight;
  const f32* weight_scales;
  const T* bias;
  T* out;
  i32 m, n, k;

  DEVICE const i8* codes_of(i32 token) const { return codes + i64(min(token, m - 1)) * k; }
  DEVICE const i8* weights_of(i32 row) const { return weight + i64(min(row, n - 1)) * k; }
  DEVICE T* output(i32 token, i32 row) const { return out + i64(token) * n + row; }

  DEVICE f32 token_factor(i32 token) const { return kScaled<T> ? row_scales[min(token, m - 1)] * (1.f / 127) : 0.f; }
  DEVICE f32 row_factor(i32 row) const { return kScaled<T> ? weight_scales[min(row, n - 1)] * (1.f / 127) : 0.f; }
  DEVICE f32 row_bias(i32 row) const {
    if constexpr (kScaled<T>) {
      if (bias) return widen(bias[min(row, n - 1)]);
    }
    return 0.f;
  }

  DEVICE i32 outlier_count() const { return kScaled<T> && outliers ? outliers[0] : 0; }
  // Past the end of the list comes column -1, which is zero in both operands.
  DEVICE i32 outlier_column(i32 index, i32 count) const { return index < count ? outliers[1 + index] : -1; }
  DEVICE T input_at(i32 token, i32 column) const { return column < 0 ? T{} : x[i64(min(token, m - 1)) * k + column]; }
  DEVICE i8 weight_at(i32 row, i32 column) const { return column < 0 ? 0 : weights_of(row)[column]; }
};

}  // namespace bnb
