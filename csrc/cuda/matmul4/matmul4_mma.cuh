// Multiplies a tile with mma.sync.
//
// A dot product ignores the order of K, so a lane decodes eight consecutive weights and reads the
// eight matching activations; nothing is repacked.
//
// In a tile of up to 16 tokens, a granule is summed unscaled and its fp32 scale goes on that sum, so the only rounding
// before the last is that of the codebook. In a wider one, scaling the weights takes fewer registers, and no more work.
#pragma once

#include "matmul4/matmul4_tile.cuh"

namespace bnb {

template <typename Tile>
struct MmaMultiplier {
  static constexpr int kRuns = Tile::kGranule / 32;  // a run is the 32 weights of one 16-byte chunk
  static constexpr int kTokenTiles = Tile::kTokens / 8, kMostRowTiles = Tile::kWarpRows / 16;
  using T = typename Tile::T;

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
    bool has[kMostRowTiles];
#pragma unroll
    for (int r = 0; r < kMostRowTiles; ++r) has[r] = __any_sync(kAllLanes, tile.warp_rows > 16 * r);
#pragma unroll 1
    for (int left = tile.length; left > 0; left -= tile.stage_k) {
      add_stage<kMostRowTiles>(has, feed.acquire(), sums);
      feed.release();
    }
  }

  template <int kRowTiles>
  DEVICE void add_stage(const bool (&has)[kMostRowTiles], u32 slot, typename Tile::Sums& sums) const {
    if (!has[kRowTiles - 1]) {
      if constexpr (kRowTiles > 1) add_stage<kRowTiles - 1>(has, slot, sums);
    } else if constexpr (kTokenTiles < 4) {
      add_scaling_sums<kRowTiles>(slot, sums);
    } else {
      add_scaling_weights<kRowTiles>(slot, sums);
    }
  }

  // The scales of an even granule and of the next, for row g of the warp's `eight`-th eight rows.
  DEVICE float2 load_scales(u32 slot, int eight, int granule) const {
    return load_shared_floats(slot + scales + 4 * (8 * eight * Tile::kWarpGranules + granule));
  }

  DEVICE uint4 load_activations(u32 slot, int plane, int run, int token_tile) const {
    return load_shared_vector(slot + (x[plane] ^ 64 * run) + 8 * token_tile * 128);
  }

  template <int kRowTiles>
  DEVICE void add_scaling_sums(u32 slot, typename Tile::Sums& sums) const {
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
            if (granule % 2 == 0) two_scales[r][half] = load_scales(slot, 2 * r + half, granule);
          }
        }

#pragma unroll
        for (int t = 0; t < kTokenTiles; ++t) {
          f32 unscaled[kRowTiles][4] = {};
#pragma unroll
          for (int run = 0; run < kRuns; ++run) {
            const uint4 b = load_activations(slot, plane, first_run + run, t);
#pragma unroll
            for (int r = 0; r < kRowTiles; ++r) {
              mma_16x8x16<T>(unscaled[r], a[r][2 * run], b.x, b.y);
              mma_16x8x16<T>(unscaled[r], a[r][2 * run + 1], b.z, b.w);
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

  template <int kRowTiles>
  DEVICE void add_scaling_weights(u32 slot, typename Tile::Sums& sums) const {
    u32 two_scales[kRowTiles][2];
#pragma unroll
    for (int plane = 0; plane < 2; ++plane) {
      u32 words[kRowTiles][4];
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) {
        if (plane > 0 && kRuns == 2) break;
        const float2 two = load_scales(slot, i, 2 * plane);
        two_scales[i / 2][i % 2] = narrow_pair<T>(two.x, two.y);
      }
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) load_matrices(words[r], slot + w[plane] + 16 * r * 64);

#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const u32 scale_twice = (2 * plane + run) / kRuns % 2 ? 0x3232 : 0x1010;
        uint4 b[kTokenTiles];
#pragma unroll
        for (int t = 0; t < kTokenTiles; ++t) b[t] = load_activations(slot, plane, run, t);
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) {
          u32 a[2][4];
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            a[i / 4][i % 4] = multiply_pairs<T>(tile.pair(words[r][2 * run + i % 2], 128u << i / 2 * 8),
                                                __byte_perm(two_scales[r][i % 2], 0, scale_twice));
          }
#pragma unroll
          for (int t = 0; t < kTokenTiles; ++t) mma_16x8x16<T>(sums[r][t], a[0], b[t].x, b[t].y);
#pragma unroll
          for (int t = 0; t < kTokenTiles; ++t) mma_16x8x16<T>(sums[r][t], a[1], b[t].z, b[t].w);
        }
      }
    }
  }
};

}  // namespace bnb
