// The LLM.int8 product for any GPU, size and alignment.
#include "int8/int8_product.cuh"
#include "common/vector.cuh"

namespace bnb {

static_assert(kTokens * kRows == kWarp);  // a lane ends with one sum

DEVICE i32 add_dot(i32 sum, u32 a, u32 b) {
#if __CUDA_ARCH__ >= 610
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
#else
#pragma unroll
  for (int shift = 0; shift < 32; shift += 8) sum += i8(a >> shift) * i8(b >> shift);
#endif
  return sum;
}

DEVICE i32 add_dot(i32 sum, uint4 a, uint4 b) {
  return add_dot(add_dot(add_dot(add_dot(sum, a.x, b.x), a.y, b.y), a.z, b.z), a.w, b.w);
}

DEVICE i32 add_dot(i32 sum, i8 a, i8 b) { return sum + a * b; }

// Sums this lane's share of the columns, read as `Unit`s, for every pair of a token and a row.
template <typename Unit, typename T>
DEVICE void sweep(const Product<T>& p, i32 first_token, i32 first_row, i32 (&sums)[kTokens * kRows]) {
#pragma unroll 1
  for (i32 column = threadIdx.x % kWarp * sizeof(Unit); column < p.k; column += kWarp * sizeof(Unit)) {
    Unit weights[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) weights[r] = *reinterpret_cast<const Unit*>(p.weights_of(first_row + r) + column);
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const Unit inputs = *reinterpret_cast<const Unit*>(p.codes_of(first_token + t) + column);
#pragma unroll
      for (int r = 0; r < kRows; ++r) sums[t * kRows + r] = add_dot(sums[t * kRows + r], inputs, weights[r]);
    }
  }
}

// Adds up each of the 32 values across the warp, and gives lane l the total of value l.
template <typename Sum>
DEVICE Sum scatter_totals(const i32 (&partial)[kWarp]) {
  Sum sums[kWarp];
#pragma unroll
  for (int i = 0; i < kWarp; ++i) sums[i] = Sum(partial[i]);
#pragma unroll
  for (int level = 4; level >= 0; --level) {
    const int half = 1 << level;
    const bool upper = threadIdx.x & half;
#pragma unroll
    for (int i = 0; i < kWarp / 2; ++i) {
      if (i < half) {
        const Sum kept = upper ? sums[i + half] : sums[i], given = upper ? sums[i] : sums[i + half];
        sums[i] = kept + __shfl_xor_sync(kAllLanes, given, half);
      }
    }
  }
  return sums[0];
}

// A warp takes kTokens tokens and kRows weight rows, and its lanes share out the columns.
//
// Launch   kWarps warps; ceil(m / kTokens) * ceil(n / (kWarps * kRows)) CTAs.
// Needs    k < 2^22, so that a lane's sums fit in 32 bits.
template <typename T>
DEVICE void int8_general(const Product<T>& p) {
  const i32 m = p.m, n = p.n, k = p.k;
  const int lane = threadIdx.x % kWarp;
  const i32 token_groups = (m + kTokens - 1) / kTokens;
  const i32 first_token = blockIdx.x % token_groups * kTokens;
  const i32 first_row = (blockIdx.x / token_groups * kWarps + threadIdx.x / kWarp) * kRows;

  i32 sums[kTokens * kRows] = {};
  if (k % 16 == 0 && is_aligned(p.codes, 16) && is_aligned(p.weight.codes, 16)) {
    sweep<uint4>(p, first_token, first_row, sums);
  } else {
    sweep<i8>(p, first_token, first_row, sums);
  }

  const i32 token = first_token + lane / kRows, row = first_row + lane % kRows;
  T result;
  if constexpr (kScaled<T>) {
    f32 sum = scatter_totals<f32>(sums) * p.token_factor(token);
    const i32 count = p.outlier_count();
#pragma unroll 2
    for (i32 index = 0; index < count; ++index) {
      const i32 column = p.outlier_column(index, count);
      sum += widen(p.input_at(token, column)) * p.weight_at(row, column);
    }
    result = narrow<T>(sum * p.row_factor(row) + p.bias_from(p.stored_bias(row)));
  } else {
    result = scatter_totals<i32>(sums);
  }
  if (token < m && row < n) *p.output(token, row) = result;
}

}  // namespace bnb
