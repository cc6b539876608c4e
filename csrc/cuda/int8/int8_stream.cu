// The LLM.int8 product for few tokens, where reading the weights is all that counts.
#include "int8/int8_product.cuh"
#include "int8/int8_ptx.cuh"
#include "ptx/ptx.cuh"

namespace bnb {

constexpr int kLoads = kStep / 64;

// Moves along `kCount` rows. Four lanes read 64 consecutive bytes at a time, with zeros past the end of a row.
template <int kCount>
struct Reader {
  const i8* from[kCount];
  uint4 bytes[kCount][kLoads];

  template <Caching kCaching>
  DEVICE void read(i32 remaining, i32 stride) {
#pragma unroll
    for (int i = 0; i < kCount; from[i++] += stride) {
#pragma unroll
      for (int l = 0; l < kLoads; ++l) {
        bytes[i][l] = uint4{};
        if (64 * l < remaining) bytes[i][l] = load_vector<kCaching>(from[i] + 64 * l);
      }
    }
  }
};

// Adds the products of eight outlier columns, from the list's entry `first` on.
template <typename T, int kRowTiles, int kTokenTiles>
DEVICE void add_outliers(f32 (&values)[kRowTiles][kTokenTiles][4], const Product<T>& p, i32 first_token, i32 first_row,
                         i32 first, i32 count) {
  const int group = threadIdx.x % kWarp / 4, member = threadIdx.x % 4;
  const i32 columns[2] = {p.outlier_column(first + member, count), p.outlier_column(first + member + 4, count)};
  i8 weights[kRowTiles][4];
  T inputs[kTokenTiles][2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int r = 0; r < 2 * kRowTiles; ++r) {
      weights[r / 2][2 * half + r % 2] = p.weight_at(first_row + 8 * r + group, columns[half]);
    }
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) inputs[t][half] = p.input_at(first_token + 8 * t + group, columns[half]);
  }
#pragma unroll
  for (int r = 0; r < kRowTiles; ++r) {
    const u32 a[4] = {as_tf32(weights[r][0]), as_tf32(weights[r][1]), as_tf32(weights[r][2]), as_tf32(weights[r][3])};
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) mma_32_bytes(values[r][t], a, as_tf32(inputs[t][0]), as_tf32(inputs[t][1]));
  }
}

// Calls visit(r, t, i, slot) for each of a lane's sums, with its place in the warp's u32[tokens][kPitch].
template <int kRowTiles, int kTokenTiles, int kPitch, typename Visit>
DEVICE void for_each_sum(u32* slots, Visit visit) {
  slots += threadIdx.x % 4 * 2 * kPitch + threadIdx.x % kWarp / 4;
#pragma unroll
  for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(r, t, i, slots[(8 * t + i % 2) * kPitch + 16 * r + 8 * (i / 2)]);
    }
  }
}

// A CTA takes `kTokens` tokens and kRows = max(16, kTokens) weight rows, and its warps take turns at kStep columns.
// Weights go straight from memory into operand A. A dot product ignores the order of its terms,
// so each lane simply reads 16 consecutive bytes of both operands.
//
// Launch   whole warps; ceil(m / kTokens) * ceil(n / kRows) CTAs;
//          4 * kTokens * (kRows + kPadding) bytes of shared memory a warp.
// Needs    k % 16 == 0, k < 2^17; `codes` and `weight` 16-byte aligned.
//          It starts on the weights without waiting, so a programmatic dependent launch must follow `int8_quantize`.
template <typename T, int kTokens>
DEVICE void int8_stream(const Product<T>& p) {
  constexpr int kRowTiles = kTokens > 16 ? 2 : 1, kRows = 16 * kRowTiles, kTokenTiles = kTokens / 8;
  constexpr int kPitch = kRows + kPadding;  // spreads a warp's partial sums over all banks
  extern __shared__ u32 partial_sums[];
  const i32 m = p.m, n = p.n, k = p.k;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const int group = lane / 4, member = lane % 4;
  const i32 token_groups = (m + kTokens - 1) / kTokens;
  const i32 first_token = blockIdx.x % token_groups * kTokens, first_row = blockIdx.x / token_groups * kRows;

  i32 column = warp * kStep + 16 * member;
  Reader<2 * kRowTiles> weights;
  Reader<kTokenTiles> inputs;
#pragma unroll
  for (int r = 0; r < 2 * kRowTiles; ++r) weights.from[r] = p.weights_of(first_row + 8 * r + group) + column;
#pragma unroll
  for (int t = 0; t < kTokenTiles; ++t) inputs.from[t] = p.codes_of(first_token + 8 * t + group) + column;

  admit_next_kernel();
  weights.template read<Caching::kBypass>(k - column, warps * kStep);
  wait_for_previous_kernel();
  inputs.template read<Caching::kKeep>(k - column, warps * kStep);

  const i32 count = p.outlier_count();
  u32* const own_sums = partial_sums + warp * kTokens * kPitch;

  // Outliers come first, so that the main loop finds their weights in L2. Afterwards they would be read twice.
  const bool has_outliers = 8 * warp < count;
  if constexpr (kScaled<T>) {
    if (has_outliers) {
      f32 values[kRowTiles][kTokenTiles][4] = {};
#pragma unroll 1
      for (i32 first = 8 * warp; first < count; first += 8 * warps) {
        add_outliers(values, p, first_token, first_row, first, count);
      }
      for_each_sum<kRowTiles, kTokenTiles, kPitch>(
          own_sums, [&](int r, int t, int i, u32& slot) { slot = __float_as_uint(values[r][t][i]); });
      // Reading these again is cheaper than keeping them in registers.
#pragma unroll
      for (const i8*& from : inputs.from) from -= warps * kStep;
      inputs.template read<Caching::kKeep>(k - column, warps * kStep);
    }
  }

  // What the end needs is read now, so that the main loop hides its latency.
  const i32 own_row = first_row + lane % kRows;
  const f32 row_factor = p.row_factor(own_row);
  const u32 stored_bias = p.stored_bias(own_row);
  const f32 token_factor = p.token_factor(first_token + lane % kTokens);

  i32 sums[kRowTiles][kTokenTiles][4] = {};
#pragma unroll 1
  while (true) {
#pragma unroll
    for (int l = 0; l < kLoads; ++l) {
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        const uint4 upper = weights.bytes[2 * r][l], lower = weights.bytes[2 * r + 1][l];
#pragma unroll
        for (int t = 0; t < kTokenTiles; ++t) {
          const uint4 token = inputs.bytes[t][l];
          mma_32_bytes(sums[r][t], {upper.x, lower.x, upper.y, lower.y}, token.x, token.y);
          mma_32_bytes(sums[r][t], {upper.z, lower.z, upper.w, lower.w}, token.z, token.w);
        }
      }
    }
    column += warps * kStep;
    if (column - 16 * member >= k) break;
    weights.template read<Caching::kOnce>(k - column, warps * kStep);
    inputs.template read<Caching::kKeep>(k - column, warps * kStep);
  }

  for_each_sum<kRowTiles, kTokenTiles, kPitch>(own_sums, [&](int r, int t, int i, u32& slot) {
    if constexpr (kScaled<T>) {
      const f32 factor = __shfl_sync(kAllLanes, token_factor, 8 * t + 2 * member + i % 2);
      slot = __float_as_uint(sums[r][t][i] * factor + (has_outliers ? __uint_as_float(slot) : 0.f));
    } else {
      slot = sums[r][t][i];
    }
  });
  __syncthreads();
  if (own_row >= n) return;
#pragma unroll 1
  for (int token = threadIdx.x / kRows; token < min(kTokens, m - first_token); token += blockDim.x / kRows) {
    u32 integer = 0;
    f32 value = 0.f;
#pragma unroll 4
    for (int other = 0; other < warps; ++other) {
      const u32 bits = partial_sums[(other * kTokens + token) * kPitch + lane % kRows];
      integer += bits;
      value += __uint_as_float(bits);
    }
    if constexpr (kScaled<T>) {
      *p.output(first_token + token, own_row) = narrow<T>(value * row_factor + p.bias_from(stored_bias));
    } else {
      *p.output(first_token + token, own_row) = i32(integer);
    }
  }
}

}  // namespace bnb
