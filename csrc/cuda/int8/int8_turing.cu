// The LLM.int8 product for many tokens on sm_75, which has no cp.async, no tf32 and 64 KB of shared memory.
// See int8_tile.cuh.
//
// A CTA has one stage, so that two fit on a multiprocessor. Its halves take turns: while one is multiplied, the next
// 64 bytes of each row are on their way to the other, through registers.
#include "int8/int8_tile.cuh"

namespace bnb {

constexpr int kHalf = kTileDepth / 2, kSweepRows = kTileWarps * 8;

// This thread's share of half a stage of one operand, with zeros past the end of K. Rows beyond the matrix repeat its
// last, and reach no output.
template <int kRows>
struct HalfStage {
  static constexpr int kSweeps = kRows / kSweepRows;
  const i8* first;
  u32 offsets[kSweeps];
  uint4 held[kSweeps];

  // Eight lanes store at once. They take rows four apart, whose swizzles put them in different banks.
  static DEVICE int row() { return threadIdx.x / kWarp * 8 + threadIdx.x % kWarp / 8 + (threadIdx.x & 4); }
  static DEVICE int chunk() { return threadIdx.x % 4; }

  DEVICE HalfStage(const i8* matrix, i32 first_row, i32 rows, i32 k) : first(matrix + i64(first_row) * k) {
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      offsets[sweep] = min(row() + sweep * kSweepRows, rows - 1 - first_row) * k + 16 * chunk();
    }
  }

  // `left` counts the columns from this half on.
  DEVICE void fetch_next(i32 left) {
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      held[sweep] = {};
      load_global_if(16 * chunk() < left, first + offsets[sweep], held[sweep]);
      offsets[sweep] += kHalf;
    }
  }

  DEVICE void store(u32 to, int half) const {
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      store_shared(to + swizzled(row(), 4 * half + chunk()) + sweep * kSweepRows * kTileDepth, held[sweep]);
    }
  }
};

// Multiplies one chunk of the stage. No instruction waits for another's sum.
template <typename Part, int kRowTiles>
DEVICE void multiply_chunk(i32 (&sums)[2][kRowTiles][4], u32 stage, int chunk) {
  const int lane = threadIdx.x % kWarp;
  const u32 rows = stage + swizzled(kTileTokens + Part::warp_row() + lane, chunk);
  u32 inputs[4], weights[4];
  load_matrices(inputs, stage + swizzled(Part::warp_token() + lane, chunk));
#pragma unroll
  for (int r = 0; r < kRowTiles; ++r) {
    if (r % 4 == 0) load_matrices(weights, rows + 8 * r * kTileDepth);
#pragma unroll
    for (int t = 0; t < 4; ++t) mma_16_bytes(sums[t / 2][r] + t % 2 * 2, inputs[t], weights[r % 4]);
  }
}

// Adds the products of four outlier columns, which are one chunk of the stage.
template <typename Part, int kTokenTiles, int kRowTiles>
DEVICE void add_outliers(f32 (&values)[kTokenTiles][kRowTiles][4], const u8* stage, int chunk) {
  const auto four = [&](int row) { return *reinterpret_cast<const float4*>(stage + swizzled(row, chunk)); };
  float4 inputs[2 * kTokenTiles];
#pragma unroll
  for (int t = 0; t < 2 * kTokenTiles; ++t) inputs[t] = four(Part::warp_token() + 8 * t + threadIdx.x % kWarp / 4);
#pragma unroll
  for (int r = 0; r < 2 * kRowTiles; ++r) {
    const float4 w = four(kTileTokens + Part::warp_row() + r / 2 * 8 + threadIdx.x % 4 * 2 + r % 2);
#pragma unroll
    for (int t = 0; t < 2 * kTokenTiles; ++t) {
      f32& value = values[t / 2][r / 2][t % 2 * 2 + r % 2];
      value = value + inputs[t].x * w.x + inputs[t].y * w.y + inputs[t].z * w.z + inputs[t].w * w.w;
    }
  }
}

// Launch   kTileWarps warps; a CTA for each tile of 128 by 128; one stage of shared memory, with nothing to spare.
// Needs    k % 16 == 0, k < 2^17; `codes` and `weight` 16-byte aligned.
template <typename T>
DEVICE void int8_turing(const Product<T>& p) {
  using Part = Tile<T, 2, 8>;
  extern __shared__ __align__(128) u8 memory[];
  const u32 stage = shared_address(memory);
  const Part tile(p, blockIdx.x);
  HalfStage<kTileTokens> tokens(p.codes, tile.first_token, p.m, p.k);
  HalfStage<Part::kWidth> weights(p.weight.codes, tile.first_row, p.n, p.k);
  tokens.fetch_next(p.k);
  weights.fetch_next(p.k);

  typename Part::template Sums<i32> sums = {};
#pragma unroll 1
  for (i32 left = p.k, half = 0; left > 0; half ^= 1) {
    tokens.store(stage, half);
    weights.store(stage + kTileTokens * kTileDepth, half);
    left -= kHalf;
    tokens.fetch_next(left);
    weights.fetch_next(left);
    __syncthreads();
#pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk) multiply_chunk<Part>(sums, stage, 4 * half + chunk);
  }

  // The main loop has no registers to spare for these.
  const i32 count = p.outlier_count();
  const typename Part::Factors factors = tile.read_factors();
  typename Part::template Sums<f32> values;
  Part::scale_by_token(values, sums, factors);
#pragma unroll 1
  for (i32 first = 0; first < count; first += kWarp) {
    const i32 column = p.outlier_column(first + threadIdx.x % kWarp, count);
    __syncthreads();
    tile.template gather_outliers<kTileWarps>(memory, column);
    __syncthreads();
#pragma unroll 1
    for (int chunk = 0; chunk < 8 && first + 4 * chunk < count; ++chunk) add_outliers<Part>(values, memory, chunk);
  }

  float2* const rows = reinterpret_cast<float2*>(memory);
  __syncthreads();
  if (threadIdx.x < Part::kWidth) rows[threadIdx.x] = tile.factor_and_bias(factors);
  __syncthreads();
  tile.store(values, rows);
}

}  // namespace bnb
