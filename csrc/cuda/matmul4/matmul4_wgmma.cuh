// Multiplies a tile with Hopper's warpgroup instruction.
//
// The tensor cores read the activations from shared memory themselves, in K order, so lane t of a
// quad picks bytes t and t + 4 of every eight. The accumulators are busy while the products run,
// so here the scale goes on the weights.
//
// Needs    row_warps is a multiple of 4.
#pragma once

#include "matmul4/matmul4_tile.cuh"
#include "ptx/wgmma.cuh"

namespace bnb {

template <typename Tile>
struct WgmmaMultiplier {
  static_assert(Tile::kGranule == 64 && Tile::kWarpRows == 16);
  using T = typename Tile::T;

  const Tile& tile;
  const u32 selector = pinned(128u << tile.lane % 4 * 8);
  const u32 w = pinned(tile.warp_weights() + swizzle_weights(tile.lane / 4 * 64));
  const u32 scales = pinned(tile.warp_scales() + tile.lane / 4 * 8);

  template <typename Feed>
  DEVICE void multiply(Feed& feed, typename Tile::Sums& sums) const {
    // A run of 32 weights is decoded into one set of registers while the other set is multiplied.
    u32 a[2][2][4];
#pragma unroll 1
    for (int left = tile.length; left > 0; left -= tile.stage_k) {
      const u32 slot = feed.acquire();
      const u64 activations = describe_operand(slot + tile.warp_activations());
      u32 scale[2][2];  // of rows g and g + 8, by plane
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float2 two = load_shared_floats(slot + scales + 64 * half);
        scale[half][0] = narrow_pair<T>(two.x, two.x);
        scale[half][1] = narrow_pair<T>(two.y, two.y);
      }

#pragma unroll
      for (int run = 0; run < 4; ++run) {
        uint4 chunks[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) chunks[half] = load_shared_vector(slot + (w ^ 16 * run) + half * 8 * 64);
        wait_for_products<1>();
        // Only now have the previous stage's products all ended.
        if (run == 1) feed.release(left < tile.length);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const u32 words[4] = {chunks[half].x, chunks[half].y, chunks[half].z, chunks[half].w};
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            a[run % 2][i / 2][i % 2 * 2 + half] =
                multiply_pairs<T>(tile.pair(words[i], selector), scale[half][run / 2]);
          }
        }
        begin_products();
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          const u32 offset = run / 2 * Tile::kTokens * 128 + run % 2 * 64 + step * 32;
          wgmma_64xNx16<T>(sums[0], a[run % 2][step], activations + offset / 16);
        }
        commit_products();
      }
    }
    wait_for_sums(sums[0]);
  }
};

}  // namespace bnb
