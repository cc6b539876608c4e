// Brings a tile's scales into shared memory. They pass through registers, so that each is decoded once.
//
// A load costs shared-memory bandwidth for every row that it touches, and that bandwidth limits the
// product. So scales move in spans of 1 << span_shift stages: while one span is multiplied, each of
// its stages prepares a part of the rows for the whole next span, in the other of two buffers.
#pragma once

#include "matmul4_tile.cuh"

namespace bnb {

// For the multiplying warps. A thread keeps one column of every span, and steps down the rows.
template <typename Tile>
struct ScaleStream {
  static constexpr int kColumns = Tile::kWarpGranules;
  static constexpr int kSweeps = Tile::kWarpRows * kColumns / kWarp;  // in a part
  static constexpr int kMostParts = 8 / kSweeps;
  using Part = Scales::Stored[kSweeps];

  const Tile& tile;
  const int shift = tile.g.span_shift;
  const u32 last_part = (1 << shift) - 1;
  const u32 span_granules = kColumns << (tile.g.k_shift + shift);
  const u32 sweep_rows = kWarp / kColumns * tile.g.row_warps >> shift;
  const u32 row_granules = u32(tile.k) / Tile::kGranule;
  u32 first_granule, to;
  int rows_left, granules_left;

  u32 stage = 0;
  Part fetched;
  f32 offset;

  DEVICE explicit ScaleStream(const Tile& tile) : tile(tile) {
    const u32 row = threadIdx.x / kColumns >> (tile.g.k_shift + shift), column = threadIdx.x & (span_granules - 1);
    first_granule = pinned((tile.first_row + row) * row_granules + u32(tile.first_k) / Tile::kGranule + column);
    to = pinned(column / kColumns * tile.g.scale_plane + (row * kColumns + column % kColumns) * 4);
    rows_left = pinned(tile.rows - row);
    granules_left = pinned(u32(tile.length) / Tile::kGranule - column);
  }

  // Parts are numbered through all spans, like the stages.
  DEVICE u32 row_of(u32 part, int sweep) const { return ((part & last_part) * kSweeps + sweep) * sweep_rows; }

  DEVICE bool exists(u32 part, int sweep) const {
    return int(row_of(part, sweep)) < rows_left && int((part >> shift) * span_granules) < granules_left;
  }

  DEVICE u32 block(u32 part, int sweep) const {
    const u32 granule = first_granule + (row_of(part, sweep) * row_granules + (part >> shift) * span_granules);
    return granule >> (tile.scales.block_shift - (Tile::kGranule == 64 ? 6 : 5));
  }

  DEVICE u32 buffer(u32 part) const {
    return shared_at(tile.g.scales_offset) + ((part >> shift & 1) * tile.g.scale_plane << (tile.g.k_shift + shift));
  }

  // Past the end of K a scale is finite, and meets zero activations.
  DEVICE void fetch(u32 part, Part& into) const {
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) into[sweep] = tile.scales.fetch_if(exists(part, sweep), block(part, sweep));
  }

  DEVICE void decode(u32 part, const Part& stored) const {
    f32 entries[kSweeps];
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      entries[sweep] = __uint_as_float(load_shared(shared_at(kScaleBookOffset) + 4 * stored[sweep].code));
    }
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      const f32 scale = Scales::combine(entries[sweep], stored[sweep].absmax, offset);
      store_shared(to + (buffer(part) + row_of(part, sweep) * kColumns * 4), scale);
    }
  }

  // Warms L2 with the small things that the start and the end would otherwise wait for.
  DEVICE void prefetch() const {
#pragma unroll 1
    for (u32 part = 0; part <= last_part; ++part) {
#pragma unroll
      for (int sweep = 0; sweep < kSweeps; ++sweep) {
        if (exists(part, sweep)) tile.scales.prefetch(block(part, sweep));
      }
    }
    if (tile.scales.codes && threadIdx.x <= 16) {
      prefetch_to_l2(threadIdx.x < 16 ? tile.scales.book + 16 * threadIdx.x : tile.scales.offset_pointer);
    }
    if (tile.bias && 16 * threadIdx.x < tile.rows) prefetch_to_l2(tile.bias + tile.first_row + 16 * threadIdx.x);
  }

  // Prepares the first span. `synchronise` must wait for the group of copies that was committed
  // just before it is called, and then for the other warps.
  // Plain scales decode like nested ones, with code 0 standing for 1 and no offset.
  template <typename Synchronise>
  DEVICE void begin(Synchronise synchronise) {
    Part first_span[kMostParts];
#pragma unroll
    for (int part = 0; part < kMostParts && part <= last_part; ++part) fetch(part, first_span[part]);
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
    fetch(last_part + 1, fetched);
    synchronise();
#pragma unroll
    for (int part = 0; part < kMostParts && part <= last_part; ++part) decode(part, first_span[part]);
  }

  DEVICE bool starts_span() const { return (stage & last_part) == 0; }

  // The shared address of this stage's planes.
  DEVICE u32 planes() const { return buffer(stage) + ((stage & last_part) * tile.g.scale_plane << tile.g.k_shift); }

  // Does this stage's part for the next span, and moves on to the next stage.
  DEVICE void advance() {
    ++stage;
    decode(stage + last_part, fetched);
    fetch(stage + last_part + 1, fetched);
  }
};

}  // namespace bnb
