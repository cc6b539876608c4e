// What all kernels of the LLM.int8 product share. For token t and weight row r,
//
//   out[t, r] = (codes[t] . weight[r] * row_scales[t] / 127 + sum over outlier columns c of x[t, c] * weight[r, c])
//               * weight.scales[r] / 127 + weight.bias[r],
//
// summed in a fixed order and rounded once. For T = i32 it is just codes[t] . weight[r].
//
// Layout   codes i8[m, k]; row_scales f32[m]; x T[m, k]
//          outliers  a count and then that many columns, or null, in which case `x` is not read
//          weight: codes i8[n, k], scales f32[n] and a bias of n values; out T[m, n]
#pragma once

#include "common/bias.cuh"

namespace bnb {

using table::Weight;

template <typename T>
constexpr bool kScaled = !kSame<T, i32>;

// Its readers clamp tokens and rows to the last one, so that a tile may overhang.
template <typename T>
struct Product : table::Product<T> {
  using Fields = table::Product<T>;
  using Fields::codes, Fields::row_scales, Fields::x, Fields::outliers, Fields::weight, Fields::out;
  using Fields::m, Fields::n, Fields::k;

  DEVICE const i8* codes_of(i32 token) const { return codes + i64(min(token, m - 1)) * k; }
  DEVICE const i8* weights_of(i32 row) const { return weight.codes + i64(min(row, n - 1)) * k; }
  DEVICE T* output(i32 token, i32 row) const { return out + i64(token) * n + row; }

  DEVICE f32 token_factor(i32 token) const { return kScaled<T> ? row_scales[min(token, m - 1)] * (1.f / 127) : 0.f; }
  DEVICE f32 row_factor(i32 row) const { return kScaled<T> ? weight.scales[min(row, n - 1)] * (1.f / 127) : 0.f; }
  DEVICE u32 stored_bias(i32 row) const { return kScaled<T> ? fetch_bias(weight.bias, min(row, n - 1)) : 0; }
  DEVICE f32 bias_from(u32 stored) const { return decode_bias<T>(weight.bias, stored); }

  DEVICE i32 outlier_count() const { return kScaled<T> && outliers ? outliers[0] : 0; }
  // Past the end of the list comes column -1, which is zero in both operands.
  DEVICE i32 outlier_column(i32 index, i32 count) const { return index < count ? outliers[1 + index] : -1; }
  DEVICE T input_at(i32 token, i32 column) const { return column < 0 ? T{} : x[i64(min(token, m - 1)) * k + column]; }
  DEVICE i8 weight_at(i32 row, i32 column) const { return column < 0 ? 0 : weights_of(row)[column]; }
};

}  // namespace bnb
