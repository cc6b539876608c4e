// The 4-bit product without tensor cores, for any GPU, dtype, shape and alignment, and the last
// step of a tensor-core product that was split along K.
#include "common/codes.cuh"
#include "common/vector.cuh"
#include "matmul4/product.cuh"

namespace bnb {

// out = x * W^T + bias, in fp32 throughout.
//
// Layout   x T[m, k]; packed u8[ceil(experts * n * k / 2)]; out T[m, n]. Blocks and bytes may cross rows.
// Launch   1-D grid of ceil(n / warps) CTAs for each tile of token_tile.cuh; a warp takes one row of W.
template <typename T, int kTokens>
DEVICE void matmul4_general(const T* x, const u8* packed, const Product<T>& p, const Array<f32, 16>& codebook) {
  const i32 n = p.n, k = p.k;
  const f32* const custom_codebook = p.weight.custom_codebook;
  __shared__ f32 shared_codebook[16];
  if (threadIdx.x < 16)
    shared_codebook[threadIdx.x] = custom_codebook ? custom_codebook[threadIdx.x] : codebook[threadIdx.x];
  __syncthreads();

  const int lane = threadIdx.x % kWarp;
  const u32 warps = blockDim.x / kWarp, row_groups = (n + warps - 1) / warps;
  const i64 row = blockIdx.x % row_groups * warps + threadIdx.x / kWarp;
  const TokenTile tokens = find_token_tile<kTokens>(blockIdx.x / row_groups, p.m, p.starts, p.experts);
  if (row >= n || tokens.count == 0) return;
  const i64 first = (i64(tokens.expert) * n + row) * k;
  // Surplus tokens repeat the last one, and are not stored.
  const auto activations = [&](int t) { return x + i64(tokens.first + min(t, tokens.count - 1)) * k; };
  const Scales scales{p.weight.scales};
  const f32 offset = scales.offset();
  f32 sums[kTokens] = {};

  if (k % 8 == 0 && is_aligned(packed, 4) && is_aligned(x, 16)) {
    constexpr int kInFlight = 4, kStride = 8 * kWarp;
    for (u32 at = 8 * lane; at < k; at += kInFlight * kStride) {
      EightCodes<4> codes[kInFlight];
      Scales::Stored stored[kInFlight];
#pragma unroll
      for (int g = 0; g < kInFlight; ++g) {
        const i64 element = first + min(at + g * kStride, k - 8);
        codes[g].load(packed + (element >> 1));
        stored[g] = scales.fetch(element >> scales.block_shift);
      }
#pragma unroll
      for (int g = 0; g < kInFlight; ++g) {
        if (at + g * kStride >= k) break;
        const f32 scale = scales.decode(stored[g], offset);
        f32 weights[8], values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) weights[i] = shared_codebook[codes[g][i]];
#pragma unroll
        for (int t = 0; t < kTokens; ++t) {
          Eight<T> loaded;
          loaded.load(activations(t) + at + g * kStride);
          loaded.unpack(values);
          f32 dot = 0.f;
#pragma unroll
          for (int i = 0; i < 8; ++i) dot += weights[i] * values[i];
          sums[t] += dot * scale;
        }
      }
    }
  } else {
#pragma unroll 2
    for (u32 at = lane; at < k; at += kWarp) {
      const i64 element = first + at;
      const u32 code = packed[element >> 1] >> (element & 1 ? 0 : 4) & 15;
      const f32 weight = shared_codebook[code] * scales.decode(scales.fetch(element >> scales.block_shift), offset);
#pragma unroll
      for (int t = 0; t < kTokens; ++t) sums[t] += weight * widen(activations(t)[at]);
    }
  }

#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) sums[t] += __shfl_xor_sync(kAllLanes, sums[t], distance);
    if (lane == 0 && t < tokens.count) {
      p.out[i64(tokens.first + t) * n + row] = narrow<T>(sums[t] + read_bias<T>(p.weight.bias, row));
    }
  }
}

// out = the sum of `partials` over its first dimension, in order, + the weight's bias.
//
// Layout   partials f32[splits, m, n], 16-byte aligned; out T[m, n], 8-byte aligned
// Launch   1-D grid, four outputs per thread. Allows programmatic dependent launch.
// Needs    n % 4 == 0, and count = m * n.
template <typename T>
DEVICE void sum_partials(const f32* partials, const Weight& weight, T* out, i32 splits, i32 count, i32 n) {
  static_assert(kSumOutputs == 4);
  const u32 at = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
  admit_next_kernel();
  wait_for_previous_kernel();
  if (at >= count) return;
  f32 total[4] = {};
  if (weight.bias.values) read_four_biases<T>(weight.bias, at % n, 4, total);
#pragma unroll 1
  for (int first = 0; first < splits; first += 8) {
    float4 parts[8] = {};
#pragma unroll
    for (int s = 0; s < 8; ++s) {
      if (first + s < splits) parts[s] = *reinterpret_cast<const float4*>(partials + i64(first + s) * count + at);
    }
#pragma unroll
    for (const float4& v : parts) total[0] += v.x, total[1] += v.y, total[2] += v.z, total[3] += v.w;
  }
  *reinterpret_cast<uint2*>(out + at) =
      make_uint2(narrow_pair<T>(total[0], total[1]), narrow_pair<T>(total[2], total[3]));
}

}  // namespace bnb
