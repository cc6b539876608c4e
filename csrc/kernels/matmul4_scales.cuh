// Brings a tile's scales into its slots. They pass through registers, a stage ahead, so that each is decoded once.
#pragma once

#include "matmul4_tile.cuh"

namespace bnb {

// Each of `threads` threads keeps one column of every stage, and steps down its rows in at most `kSweeps` steps.
template <typename Tile, int kSweeps>
struct ScaleStream {
  static constexpr int kColumns = Tile::kWarpGranules;

  const Tile& tile;
  const u32 thread, threads;
  const u32 stage_granules = kColumns << tile.g.k_shift;
  const u32 column = thread & (stage_granules - 1);
  const int sweep_rows = threads / kColumns >> tile.g.k_shift;
  const u32 row_granules = u32(tile.k) / Tile::kGranule;
  u32 granule, to;
  int rows_left, granules_left;
  Scales::Stored fetched[kSweeps] = {};
  f32 offset;

  DEVICE ScaleStream(const Tile& tile, u32 thread, u32 threads) : tile(tile), thread(thread), threads(threads) {
    const u32 row = thread / kColumns >> tile.g.k_shift;
    granule = (tile.first_stacked_row + row) * row_granules + u32(tile.first_k) / Tile::kGranule + column;
    to = pinned(tile.g.scales_offset + column / kColumns * tile.g.scale_plane +
                (row * kColumns + column % kColumns) * 4);
    rows_left = pinned(tile.rows - row);
    granules_left = u32(tile.length) / Tile::kGranule - column;
  }

  DEVICE u32 block(int sweep) const {
    const u32 mine = granule + sweep * sweep_rows * row_granules;
    return mine >> (tile.scales.block_shift - (Tile::kGranule == 64 ? 6 : 5));
  }

  // Warms L2 with the small things that the start and the end would otherwise wait for.
  DEVICE void prefetch() const {
#pragma unroll 1
    for (int sweep = 0; granules_left > 0 && sweep * sweep_rows < rows_left; ++sweep)
      tile.scales.prefetch(block(sweep));
    if (tile.scales.codes && thread <= 16) {
      prefetch_to_l2(thread < 16 ? tile.scales.book + 16 * thread : tile.scales.offset_pointer);
    }
    if (tile.bias && 16 * thread < tile.rows) prefetch_to_l2(tile.bias + tile.first_row + 16 * thread);
  }

  // Fetches the first stage's scales, and commits a group of copies that brings the book.
  // Plain scales decode like nested ones, with code 0 standing for 1 and no offset.
  DEVICE void begin() {
    fetch_next();
    offset = tile.scales.offset();
    if (tile.scales.codes) {
#pragma unroll 1
      for (u32 i = thread; i < 256; i += threads)
        copy_word_async(shared_at(kScaleBookOffset + 4 * i), tile.scales.book + i);
    } else if (thread == 0) {
      store_shared(shared_at(kScaleBookOffset), 1.f);
    }
    commit_copies();
  }

  DEVICE void decode_into(u32 slot) const {
    f32 entries[kSweeps];
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      entries[sweep] = __uint_as_float(load_shared(shared_at(kScaleBookOffset) + 4 * fetched[sweep].code));
    }
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      const f32 scale = Scales::combine(entries[sweep], fetched[sweep].absmax, offset);
      if (sweep * sweep_rows < rows_left) store_shared(slot + to + sweep * sweep_rows * kColumns * 4, scale);
    }
  }

  // Past the end of K a row keeps its last scale, which meets zero activations.
  DEVICE void fetch_next() {
    const int rows = granules_left > 0 ? rows_left : 0;
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep)
      tile.scales.fetch_if(sweep * sweep_rows < rows, block(sweep), fetched[sweep]);
    granule += stage_granules;
    granules_left -= stage_granules;
  }
};

}  // namespace bnb
