// The LLM.int8 product for few tokens, where reading the weights is all that counts.
#include "int8_product.cuh"
#include "int8_ptx.cuh"
#include "ptx.cuh"

namespace bnb {

// A CTA takes 32 weight rows and `kTokens` tokens, and its warps take turns at 128 columns.
// Weights go straight from memory into operand A. A dot product ignores the order of its terms,
// so each lane simply reads 16 consecutive bytes of both operands.
//
// Launch   whole warps; ceil(m / kTokens) * ceil(n / 32) CTAs; 144 * kTokens bytes of shared memory a warp.
//          The first `prefetched` bytes of each row are asked for before the previous kernel has ended.
// Needs    k % 16 == 0, k < 2^17; `codes` and `weight` 16-byte aligned; `prefetched` a multiple of 16, at most k.
template <typename T, int kTokens>
DEVICE void int8_stream(PRODUCT_PARAMS, i32 prefetched) {
  constexpr int kRowTiles = 2, kRows = 16 * kRowTiles, kTokenTiles = kTokens / 8, kLoads = 2, kStep = 64 * kLoads;
  constexpr int kPitch = kRows + 4;  // spreads a warp's partial sums over all banks
  extern __shared__ u32 partial_sums[];
  const Product<T> p{PRODUCT_ARGS};
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const int group = lane / 4, member = lane % 4;
  const i32 token_groups = (m + kTokens - 1) / kTokens;
  const i32 first_token = blockIdx.x % token_groups * kTokens, first_row = blockIdx.x / token_groups * kRows;

  admit_next_kernel();
  if (threadIdx.x < kRows && first_token == 0 && prefetched) {
    prefetch_span_to_l2(p.weights_of(first_row + threadIdx.x), prefetched);
  }
  wait_for_previous_kernel();

  // Read here so that the main loop hides their latency.
  const i32 count = p.outlier_count(), own_row = first_row + lane % kRows;
  const f32 row_factor = p.row_factor(own_row), row_bias = p.row_bias(own_row);
  const f32 token_factor = p.token_factor(first_token + lane % kTokens);

  i32 sums[kRowTiles][kTokenTiles][4] = {};
#pragma unroll 1
  for (i32 column = warp * kStep + 16 * member; column - 16 * member < k; column += warps * kStep) {
    uint4 weights[kLoads][2 * kRowTiles], inputs[kLoads][kTokenTiles];
#pragma unroll
    for (int r = 0; r < 2 * kRowTiles; ++r) {
#pragma unroll
      for (int l = 0; l < kLoads; ++l) {
        weights[l][r] = load_once(p.weights_of(first_row + 8 * r + group) + min(column + 64 * l, k - 16));
      }
    }
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
#pragma unroll
      for (int l = 0; l < kLoads; ++l) {
        const uint4* from = reinterpret_cast<const uint4*>(p.codes_of(first_token + 8 * t + group) + column + 64 * l);
        inputs[l][t] = column + 64 * l < k ? *from : uint4{};
      }
    }
#pragma unroll
    for (int l = 0; l < kLoads; ++l) {
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        const uint4 upper = weights[l][2 * r], lower = weights[l][2 * r + 1];
#pragma unroll
        for (int t = 0; t < kTokenTiles; ++t) {
          mma_32_bytes(sums[r][t], {upper.x, lower.x, upper.y, lower.y}, inputs[l][t].x, inputs[l][t].y);
          mma_32_bytes(sums[r][t], {upper.z, lower.z, upper.w, lower.w}, inputs[l][t].z, inputs[l][t].w);
        }
      }
    }
  }

  f32 values[kRowTiles][kTokenTiles][4];
  if constexpr (kScaled<T>) {
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const f32 factor = __shfl_sync(kAllLanes, token_factor, 8 * t + 2 * member + i % 2);
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) values[r][t][i] = sums[r][t][i] * factor;
      }
    }
#pragma unroll 1
    for (i32 first = 8 * warp; first < count; first += 8 * warps) {
      const i32 left = p.outlier_column(first + member, count), right = p.outlier_column(first + member + 4, count);
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        u32 weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          weights[i] = as_tf32(p.weight_at(first_row + 16 * r + 8 * (i % 2) + group, i < 2 ? left : right));
        }
#pragma unroll
        for (int t = 0; t < kTokenTiles; ++t) {
          const i32 token = first_token + 8 * t + group;
          mma_32_bytes(values[r][t], weights, as_tf32(p.input_at(token, left)), as_tf32(p.input_at(token, right)));
        }
      }
    }
  }

#pragma unroll
  for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = 8 * t + 2 * member + i % 2, row = 16 * r + 8 * (i / 2) + group;
        partial_sums[(warp * kTokens + token) * kPitch + row] =
            kScaled<T> ? __float_as_uint(values[r][t][i]) : u32(sums[r][t][i]);
      }
    }
  }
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
      *p.output(first_token + token, own_row) = narrow<T>(value * row_factor + row_bias);
    } else {
      *p.output(first_token + token, own_row) = i32(integer);
    }
  }
}

}  // namespace bnb
