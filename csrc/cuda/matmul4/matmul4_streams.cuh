// What each thread copies of a stage, in the kernels where all warps copy.
//
// In both streams, a thread keeps one 16-byte column of every stage and steps down its rows in sweeps.
// `at` is where a stage begins, in elements from the start of the CTA's range of K.
#pragma once

#include "matmul4/matmul4_tile.cuh"

namespace bnb {

template <typename Tile>
struct WeightStream {
  static constexpr int kSweeps = Tile::kWarpRows / 8;
  const Tile& tile;
  const u8* from[kSweeps];
  int end[kSweeps];  // the first `at` from which this thread has nothing to copy
  u32 to;

  DEVICE WeightStream(const Tile& tile, const u8* packed) : tile(tile) {
    const int row = threadIdx.x >> (2 + tile.g.k_shift), column = 32 * threadIdx.x & (tile.stage_k - 1);
    to = pinned(column / kWarpK * tile.g.w_plane + swizzle_weights(row * 64 + column % kWarpK / 2));
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      const int mine = row + sweep * 8 * tile.g.row_warps;
      from[sweep] = packed + (u64(tile.first_stacked_row + mine) * u32(tile.k) + u32(tile.first_k + column)) / 2;
      end[sweep] = pinned(mine < tile.rows ? tile.length - column : 0);
    }
  }

  DEVICE const u8* source(int at, int sweep) const { return from[sweep] + u32(at) / 2; }
  DEVICE u32 place(u32 slot, int sweep) const { return slot + to + sweep * 8 * tile.g.row_warps * 64; }
};

template <typename Tile>
struct ActivationStream {
  const Tile& tile;
  const typename Tile::T* from;
  u32 to, to_end;  // before the swizzle
  int end;

  DEVICE ActivationStream(const Tile& tile, const typename Tile::T* x) : tile(tile) {
    const u32 token = threadIdx.x >> (4 + tile.g.k_shift), column = 8 * threadIdx.x & (tile.stage_k - 1);
    const u32 plane = tile.g.x_offset + column / 64 * tile.g.x_plane;
    from = x + u64(tile.first_token + token) * u32(tile.k) + u32(tile.first_k + column);
    to = pinned(plane + token * 128 + column % 64 * 2);
    to_end = pinned(plane + tile.tokens * 128);
    end = pinned(tile.length - column);
  }

  DEVICE u32 sweep_tokens() const { return 2 * tile.g.row_warps; }
};

}  // namespace bnb
