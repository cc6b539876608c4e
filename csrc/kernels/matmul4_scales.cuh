// Brings a tile's scales into shared memory. They pass through registers, so that each is decoded once.
#pragma once

#include "matmul4_tile.cuh"

namespace bnb {

// For the multiplying warps. A thread keeps one column of every stage, and steps down its rows.
template <typename Tile>
struct ScaleStream {
  static constexpr int kColumns = Tile::kWarpGranules;
  static constexpr int kSweeps = Tile::kWarpRows * kColumns / kWarp;

  const Tile& tile;
  const u32 stage_granules = kColumns << tile.g.k_shift;
  u32 granule[kSweeps], end[kSweeps];
  Scales::Stored fetched[kSweeps] = {};
  u32 to;
  f32 offset;

  DEVICE explicit ScaleStream(const Tile& tile) : tile(tile) {
    const u32 row = threadIdx.x / kColumns >> tile.g.k_shift, column = threadIdx.x & (stage_granules - 1);
    to = pinned(column / kColumns * tile.g.scale_plane + (row * kColumns + column % kColumns) * 4);
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      const int mine = row + sweep * (kWarp / kColumns) * tile.g.row_warps;
      const u32 first = (tile.first_row + mine) * (u32(tile.k) / Tile::kGranule) + u32(tile.first_k) / Tile::kGranule;
      granule[sweep] = first + column;
      end[sweep] = pinned(mine < tile.rows ? first + u32(tile.length) / Tile::kGranule : 0);
    }
  }

  DEVICE u32 block(int sweep) const {
    return granule[sweep] >> (tile.scales.block_shift - (Tile::kGranule == 64 ? 6 : 5));
  }

  DEVICE void prefetch() const {
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      if (granule[sweep] < end[sweep]) tile.scales.prefetch(block(sweep));
    }
    if (tile.scales.codes && threadIdx.x <= 16) {
      prefetch_to_l2(threadIdx.x < 16 ? tile.scales.book + 16 * threadIdx.x : tile.scales.offset_pointer);
    }
    if (tile.bias && 16 * threadIdx.x < tile.rows) prefetch_to_l2(tile.bias + tile.first_row + 16 * threadIdx.x);
  }

  // Fetches the first stage's scales, and commits a group of copies that brings the book.
  // Plain scales decode like nested ones, with code 0 standing for 1 and no offset.
  DEVICE void begin() {
    fetch_next();
    offset = tile.scales.offset();
    if (tile.scales.codes) {
#pragma unroll 1
      for (u32 i = threadIdx.x; i < 256; i += kWarp * tile.multiplying_warps) {
        copy_word_async(shared_at(kScaleBookOffset + 4 * i), tile.scales.book + i);
      }
    } else if (threadIdx.x == 0) {
      store_shared(shared_at(kScaleBookOffset), 1.f);
    }
    commit_copies();
  }

  // Decodes what was fetched into a buffer, and fetches the following stage's.
  DEVICE void advance(u32 buffer) {
    f32 entries[kSweeps];
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      entries[sweep] = __uint_as_float(load_shared(shared_at(kScaleBookOffset) + 4 * fetched[sweep].code));
    }
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      const f32 scale = Scales::combine(entries[sweep], fetched[sweep].absmax, offset);
      store_shared(buffer + to + sweep * tile.g.row_warps * kWarp * 4, scale);
    }
    fetch_next();
  }

  // Past the end of K a row keeps its last scale, which meets zero activations.
  DEVICE void fetch_next() {
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      tile.scales.fetch_if(granule[sweep] < end[sweep], block(sweep), fetched[sweep]);
      granule[sweep] += stage_granules;
    }
  }
};

}  // namespace bnb
