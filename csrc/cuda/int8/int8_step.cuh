// Multiplies a stage of int8_tile.cuh with mma.sync.
#pragma once

#include "int8/int8_tile.cuh"

namespace bnb {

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

}  // namespace bnb
