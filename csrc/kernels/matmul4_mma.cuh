// Multiplies a tile with mma.sync.
//
// A dot product ignores the order of K, so a lane decodes eight consecutive weights and reads the
// eight matching activations; nothing is repacked. A granule is summed unscaled, and its fp32 scale
// goes on that sum, so the only rounding before the last is that of the book.
#pragma once

#include "matmul4_tile.cuh"

namespace bnb {

template <typename Tile>
struct MmaMultiplier {
  static constexpr int kRuns = Tile::kGranule / 32;  // a run is the 32 weights of one 16-byte chunk
  static constexpr int kTokenTiles = Tile::kTokens / 8;

  const Tile& tile;
  // This lane's offsets, for each 64 elements of the warp's 128.
  u32 x[2], w[2], scales;

  DEVICE explicit MmaMultiplier(const Tile& tile) : tile(tile) {
    int token = tile.token_of(tile.lane / 4);
    // The narrowest tile stores only the tokens that exist.
    if (kTokenTiles == 1 && token >= tile.tokens) token = min(token % 4, tile.tokens - 1);
#pragma unroll
    for (int plane = 0; plane < 2; ++plane) {
      x[plane] = pinned(
          swizzle_activations(tile.warp_activations() + plane * tile.g.x_plane + token * 128 + tile.lane % 4 * 16));
      w[plane] = pinned(tile.warp_weights() + swizzle_weights(tile.lane % 16 * 64 + plane * 32 + tile.lane / 16 * 16));
    }
    scales = pinned(tile.warp_scales() + tile.lane / 4 * Tile::kWarpGranules * 4);
  }

  template <typename Feed>
  DEVICE void multiply(Feed& feed, typename Tile::Sums& sums) const {
    // Votes keep these in predicates. As a count they would take a register, and spill.
    const int rows = tile.rows - tile.warp_row;
    const bool has_two = __any_sync(kAllLanes, rows > 16), has_one = __any_sync(kAllLanes, rows > 0);
#pragma unroll 1
    for (int left = tile.length; left > 0; left -= tile.stage_k) {
      const u32 slot = feed.acquire();
      if (has_two) {
        add_stage<2>(slot, sums);
      } else if (has_one) {
        add_stage<1>(slot, sums);
      }
      feed.release();
    }
  }

  template <int kRowTiles>
  DEVICE void add_stage(u32 slot, typename Tile::Sums& sums) const {
    float2 two_scales[kRowTiles][2];  // of rows g and g + 8
#pragma unroll
    for (int plane = 0; plane < 2; ++plane) {
      u32 words[kRowTiles][4];  // rows g and g + 8 of the first run, then of the second
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) load_matrices(words[r], slot + w[plane] + 16 * r * 64);

#pragma unroll
      for (int first_run = 0; first_run < 2; first_run += kRuns) {
        const int granule = (2 * plane + first_run) / kRuns;
        u32 a[kRowTiles][2 * kRuns][4];
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
          for (int i = 0; i < 8 * kRuns; ++i) {
            a[r][i / 4][i % 4] = tile.pair(words[r][2 * (first_run + i / 8) + i % 2], 128u << i / 2 % 4 * 8);
          }
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const u32 at = 4 * ((16 * r + 8 * half) * Tile::kWarpGranules + granule);
            if (granule % 2 == 0) two_scales[r][half] = load_shared_floats(slot + scales + at);
          }
        }

#pragma unroll
        for (int t = 0; t < kTokenTiles; ++t) {
          f32 unscaled[kRowTiles][4] = {};
#pragma unroll
          for (int run = 0; run < kRuns; ++run) {
            const uint4 b = load_shared_vector(slot + (x[plane] ^ 64 * (first_run + run)) + 8 * t * 128);
#pragma unroll
            for (int r = 0; r < kRowTiles; ++r) {
              mma_16x8x16<typename Tile::T>(unscaled[r], a[r][2 * run], b.x, b.y);
              mma_16x8x16<typename Tile::T>(unscaled[r], a[r][2 * run + 1], b.z, b.w);
            }
          }
#pragma unroll
          for (int i = 0; i < 4 * kRowTiles; ++i) {
            const float2 two = two_scales[i / 4][i / 2 % 2];
            sums[i / 4][t][i % 4] += unscaled[i / 4][i % 4] * (granule % 2 ? two.y : two.x);
          }
        }
      }
    }
  }
};

}  // namespace bnb
