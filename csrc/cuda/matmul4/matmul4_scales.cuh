// Brings a tile's scales into its slots. They pass through registers, a stage ahead, so that each is decoded once.
//
// Each of `threads` threads keeps its columns of every stage, and steps down the rows in sweeps. Past the end of K
// a row keeps its last scales, which meet zero activations.
#pragma once

#include "matmul4/matmul4_tile.cuh"

namespace bnb {

// For any format. A thread has one column, and at most `kSweeps` rows.
template <typename Tile, int kSweeps>
struct SingleScales {
  static constexpr int kColumns = Tile::kWarpGranules;

  const Tile& tile;
  const u32 stage_granules = kColumns << tile.g.k_shift;
  const u32 row_granules = u32(tile.k) / Tile::kGranule;
  const int sweep_rows;
  u32 granule, to;
  int rows_left, granules_left;
  Scales::Stored fetched[kSweeps] = {};

  DEVICE SingleScales(const Tile& tile, u32 thread, u32 threads)
      : tile(tile), sweep_rows(threads / kColumns >> tile.g.k_shift) {
    const u32 row = thread / kColumns >> tile.g.k_shift, column = thread & (stage_granules - 1);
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

  DEVICE void prefetch() const {
#pragma unroll 1
    for (int sweep = 0; granules_left > 0 && sweep * sweep_rows < rows_left; ++sweep)
      tile.scales.prefetch(block(sweep));
  }

  DEVICE void fetch() {
    const int rows = granules_left > 0 ? rows_left : 0;
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep)
      tile.scales.fetch_if(sweep * sweep_rows < rows, block(sweep), fetched[sweep]);
  }

  DEVICE void fetch_next() {
    granule += stage_granules;
    granules_left -= stage_granules;
    fetch();
  }

  // Plain scales decode like nested ones, with code 0 standing for 1 and no offset.
  DEVICE void decode_into(u32 slot, f32 offset) const {
    f32 entries[kSweeps];
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      entries[sweep] = __uint_as_float(load_shared(shared_at(kScaleCodebookOffset) + 4 * fetched[sweep].code));
    }
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      const f32 scale = Scales::combine(entries[sweep], fetched[sweep].absmax, offset);
      if (sweep * sweep_rows < rows_left) store_shared(slot + to + sweep * sweep_rows * kColumns * 4, scale);
    }
  }
};

// For the usual format: blocks of 64, an even number to a row. A thread has two columns, and at most `kSweeps` rows.
// A load takes shared-memory time for every row that it touches, however few its bytes. So nested codes come eight
// at a time, which may last for several stages.
template <typename Tile, int kSweeps>
struct PairedScales {
  static_assert(Tile::kGranule == 64);

  static DEVICE bool serves(const Tile& tile) {
    const Scales& scales = tile.scales;
    // Eight codes must lie within their tensor, and within one group.
    const bool whole_loads = scales.codes ? u64(scales.codes) % 8 == 0 && tile.n % 4 == 0 && scales.group_shift >= 3
                                          : u64(scales.absmax) % 8 == 0;
    return scales.block_shift == 6 && tile.k % kWarpK == 0 && whole_loads;
  }

  const Tile& tile;
  const u32 stage_blocks = 2 << tile.g.k_shift;
  const int sweep_rows;
  const u32 sweep_blocks = sweep_rows * (u32(tile.k) / 64);  // a multiple of 8
  u32 block, to;
  int rows_left, blocks_left;
  uint2 fetched[kSweeps] = {};  // eight codes, or two plain scales
  f32 absmax[kSweeps] = {};

  DEVICE PairedScales(const Tile& tile, u32 thread, u32 threads) : tile(tile), sweep_rows(threads >> tile.g.k_shift) {
    const u32 row = thread >> tile.g.k_shift, warp_k = thread - (row << tile.g.k_shift);
    block = (tile.first_stacked_row + row) * (u32(tile.k) / 64) + u32(tile.first_k) / 64 + 2 * warp_k;
    to = pinned(tile.g.scales_offset + warp_k * tile.g.scale_plane + row * 8);
    rows_left = pinned(tile.rows - row);
    blocks_left = u32(tile.length) / 64 - 2 * warp_k;
  }

  DEVICE bool has(int sweep) const { return sweep * sweep_rows < rows_left; }

  DEVICE void prefetch() const {
#pragma unroll 1
    for (int sweep = 0; blocks_left > 0 && has(sweep); ++sweep) tile.scales.prefetch(block + sweep * sweep_blocks);
  }

  DEVICE void fetch() {
    if (blocks_left <= 0) return;
    const Scales& scales = tile.scales;
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      const u32 mine = block + sweep * sweep_blocks;
      const void* from = scales.codes ? scales.codes + (mine & ~7u) : static_cast<const void*>(scales.absmax + mine);
      load_global_if(has(sweep), from, fetched[sweep]);
      load_global_if(has(sweep) && scales.codes, scales.absmax + (mine >> scales.group_shift), absmax[sweep]);
    }
  }

  DEVICE void fetch_next() {
    blocks_left -= stage_blocks;
    if (blocks_left <= 0) return;
    block += stage_blocks;
    if (!tile.scales.codes || block % 8 < stage_blocks) fetch();
  }

  DEVICE void decode_into(u32 slot, f32 offset) const {
    float2 pairs[kSweeps];
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      pairs[sweep] = {__uint_as_float(fetched[sweep].x), __uint_as_float(fetched[sweep].y)};
    }
    if (tile.scales.codes) {
#pragma unroll
      for (int sweep = 0; sweep < kSweeps; ++sweep) {
        const u32 codes = __byte_perm(fetched[sweep].x, fetched[sweep].y, block % 8 * 0x11 + 0x10);
        if (has(sweep)) pairs[sweep] = {entry(codes, 0), entry(codes, 1)};
      }
#pragma unroll
      for (int sweep = 0; sweep < kSweeps; ++sweep) {
        pairs[sweep] = {Scales::combine(pairs[sweep].x, absmax[sweep], offset),
                        Scales::combine(pairs[sweep].y, absmax[sweep], offset)};
      }
    }
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      if (has(sweep)) store_shared(slot + to + sweep * sweep_rows * 8, pairs[sweep]);
    }
  }

  static DEVICE f32 entry(u32 codes, int byte) {
    return __uint_as_float(load_shared(add_bytes(codes, 4u << 8 * byte, shared_at(kScaleCodebookOffset))));
  }
};

// Adds what the two share to `Columns`, which is one of them.
template <typename Columns>
struct ScaleStream : Columns {
  using Columns::tile;
  const u32 thread, threads;
  f32 offset;

  template <typename Tile>
  DEVICE ScaleStream(const Tile& tile, u32 thread, u32 threads)
      : Columns(tile, thread, threads), thread(thread), threads(threads) {}

  // Warms L2 with the small things that the start and the end would otherwise wait for.
  DEVICE void prefetch() const {
    Columns::prefetch();
    if (tile.scales.codes && thread <= 16) {
      prefetch_to_l2(thread < 16 ? tile.scales.codebook + 16 * thread : tile.scales.offset_pointer);
    }
    if (16 * thread < tile.rows) tile.prefetch_bias_of(16 * thread);
  }

  // Fetches the first stage's scales, and commits a group of copies that brings the codebook.
  DEVICE void begin() {
    Columns::fetch();
    offset = tile.scales.offset();
    if (tile.scales.codes) {
#pragma unroll 1
      for (u32 i = thread; i < 256; i += threads)
        copy_word_async(shared_at(kScaleCodebookOffset + 4 * i), tile.scales.codebook + i);
    } else if (thread == 0) {
      store_shared(shared_at(kScaleCodebookOffset), 1.f);
    }
    commit_copies();
  }

  DEVICE void decode_into(u32 slot) const { Columns::decode_into(slot, offset); }
};

}  // namespace bnb
