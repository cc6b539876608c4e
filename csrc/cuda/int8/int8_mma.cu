// The LLM.int8 product for many tokens, by mma. See int8_tile.cuh.
#include "int8/int8_tile.cuh"

namespace bnb {

// Starts to copy 128 bytes of 128 rows into a stage, with zeros beyond the matrix.
DEVICE void fetch_rows(u32 to, const i8* matrix, i32 first_row, i32 rows, i32 first_column, i32 k) {
  const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
  const i32 column = first_column + 16 * chunk, present = column < k ? rows - first_row - row : 0;
  const i8* from = matrix + i64(first_row + row) * k + column;
#pragma unroll
  for (int i = 0; i < 128; i += 32) {
    copy_async(to + swizzled(row, chunk) + i * kTileDepth, from + i64(i) * k, i < present);
  }
}

// Multiplies bytes 32 * step to 32 * step + 31 of a stage: as codes or as tf32, by the type of the sums.
template <typename Part, typename Sum, int kTokenTiles, int kRowTiles>
DEVICE void multiply_step(Sum (&sums)[kTokenTiles][kRowTiles][4], u32 stage, int step) {
  const int lane = threadIdx.x % kWarp;
  const u32 tokens = stage + swizzled(Part::warp_token() + lane % 16, 2 * step + lane / 16);
  const u32 rows = stage + swizzled(kTileTokens + Part::warp_row() + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2);
  u32 inputs[kTokenTiles][4], weights[4];
#pragma unroll
  for (int t = 0; t < kTokenTiles; ++t) load_matrices(inputs[t], tokens + 16 * t * kTileDepth);
#pragma unroll
  for (int r = 0; r < kRowTiles; r += 2) {
    load_matrices(weights, rows + 8 * r * kTileDepth);
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      mma_32_bytes(sums[t][r], inputs[t], weights[0], weights[1]);
      mma_32_bytes(sums[t][r + 1], inputs[t], weights[2], weights[3]);
    }
  }
}

// Launch   kTileWarps warps; a CTA for each tile of 128 by 128; kStages stages of shared memory.
// Needs    k % 16 == 0, k < 2^17; `codes` and `weight` 16-byte aligned.
template <typename T>
DEVICE void int8_mma(const Product<T>& p) {
  using Part = Tile<T, 2, 8>;
  __shared__ __align__(16) float2 rows[Part::kWidth];
  const i32 m = p.m, n = p.n, k = p.k;
  const Part tile(p, blockIdx.x);
  u8* const memory = first_stage();
  const auto stage = [&](int step) { return shared_address(memory) + step % kStages * Part::kStageBytes; };
  const auto fetch = [&](int step) {
    if (step * kTileDepth < k) {
      fetch_rows(stage(step), p.codes, tile.first_token, m, step * kTileDepth, k);
      fetch_rows(stage(step) + kTileTokens * kTileDepth, p.weight.codes, tile.first_row, n, step * kTileDepth, k);
    }
    commit_copies();
  };

  admit_next_kernel();
  wait_for_previous_kernel();
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) fetch(step);
  const i32 count = p.outlier_count();
  const typename Part::Factors factors = tile.read_factors();
  if (threadIdx.x < Part::kWidth) rows[threadIdx.x] = tile.factor_and_bias(factors);

  i32 sums[2][8][4] = {};
#pragma unroll 1
  for (int step = 0; step * kTileDepth < k; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      multiply_step<Part>(sums, stage(step), quarter);
      if (quarter == 0) fetch(step + kStages - 1);
    }
  }

  f32 values[2][8][4];
  Part::scale_by_token(values, sums, factors);
#pragma unroll 1
  for (i32 first = 0; first < count; first += kWarp) {
    const i32 column = p.outlier_column(first + threadIdx.x % kWarp, count);
    __syncthreads();
    tile.template gather_outliers<kTileWarps>(memory, column);
    __syncthreads();
#pragma unroll 1
    for (int step = 0; step < 4 && first + 8 * step < count; ++step) multiply_step<Part>(values, stage(0), step);
  }
  tile.store(values, rows);
}

}  // namespace bnb
