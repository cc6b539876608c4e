// Turns a stage of packed weights into wgmma's A operand, for x * W^T and for x * W.
//
// A stage is 64 long in the reduction. A warp has `kTiles` tiles of 16 outputs, and the two that a lane holds of each
// (the instruction's rows g and g + 8) are neighbours in the result.
#pragma once

#include "matmul4/large_schedule.cuh"
#include "matmul4/pair_table.cuh"

namespace bnb {

constexpr int kSteps = 2;  // of 16 in the reduction, which are decoded together

// Outputs are rows of W. A slot has u8[outputs][32], in TMA's 32-byte swizzle.
//
// Each warp fetches its own scales, four stages at a time and as far ahead: one stage in each lane of a quad.
template <typename T, int kTiles>
struct RowOperand {
  static constexpr int kRun = 4;  // stages between calls of `begin_run`

  const Product<T>& p;
  const u32 warp;
  const ScaleTable scales{{p.weight.scales}};
  const PairTable table{};
  const u32 lane = threadIdx.x % kWarp, selector = kept(128u << lane % 4 * 8);
  const u32 weights = kept(output(0) * 32 + (lane & 8) * 2);
  f32 offset;
  u32 granule;
  int rows_left;
  Scales::Stored fetched[kTiles][2];
  u32 run_scales[kTiles], stage_scales[kTiles];

  // The first of this lane's two outputs in a tile.
  DEVICE int output(int tile) const { return (warp * kTiles + tile) * 16 + lane / 4 * 2; }

  DEVICE void begin_piece(const Piece& piece) {
    const int row = piece.first_output + output(0);
    granule = (piece.tokens.expert * p.n + row) * (u32(p.k) / 64) + piece.first + lane % 4;
    rows_left = p.n - row;
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) fetched[i / 2][i % 2] = {};
    fetch(piece.end - piece.first);
  }

  DEVICE void fetch(int stages_left) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const u32 block = scales.block_of(granule + (i / 2 * 16 + i % 2) * (u32(p.k) / 64));
      scales.fetch_if(i / 2 * 16 < rows_left && int(lane % 4) < stages_left, block, fetched[i / 2][i % 2]);
    }
    granule += kRun;
  }

  DEVICE void begin_run(int stages_left) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      run_scales[tile] =
          narrow_pair<T>(scales.decode(fetched[tile][0], offset), scales.decode(fetched[tile][1], offset));
    }
    fetch(stages_left - kRun);
  }

  DEVICE void begin_stage(int in_run) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) stage_scales[tile] = __shfl_sync(kAllLanes, run_scales[tile], in_run, 4);
  }

  // The unscaled weights of `kSteps` steps of 16, from step `first` on. Lane t of a quad picks byte t of every word.
  DEVICE void look_up(u32 slot, int first, u32 (&a)[kSteps][kTiles][4]) const {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const uint4 four = load_shared_vector(slot + (weights ^ first * 8) + (i / 2 * 16 + i % 2) * 32);
      const u32 words[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int w = 0; w < 2 * kSteps; ++w) a[w / 2][i / 2][w % 2 * 2 + i % 2] = table.along_row(words[w], selector);
    }
  }

  // What multiplies register `i` of a tile.
  DEVICE u32 scale(int step, int tile, int i) const {
    return __byte_perm(stage_scales[tile], 0, i % 2 ? 0x3232 : 0x1010);
  }
};

// Outputs are columns of W. A slot has u8[64][outputs / 2], swizzled by TMA as widely, and then T[outputs / 64][64]
// of scales. Those change along the reduction, so other warps decode them once for all (`fill_scales`).
template <typename T, int kTiles, int kOutputs>
struct ColumnOperand {
  static constexpr int kRun = 1 << 30, kPitch = kOutputs / 2, kBlocks = kOutputs / 64;
  static_assert(kPitch == 64 || kPitch == 128);

  const Product<T>& p;
  const u32 warp;
  const PairTable table{};
  const u32 lane = threadIdx.x % kWarp;
  const u32 weights = kept(swizzle(lane * kPitch + warp * kTiles / 2 * 16));
  const u32 scales = kept(64 * kPitch + warp * kTiles / 4 * 128 + lane % 4 * 16);
  f32 offset;
  u32 pairs[4];  // the scales of both steps

  static DEVICE u32 swizzle(u32 at) { return at ^ (at >> 3 & (kPitch - 16)); }

  DEVICE int output(int tile) const { return warp * kTiles / 2 * 32 + lane / 4 * 4 + (warp * kTiles + tile) % 2 * 2; }
  DEVICE void begin_piece(const Piece&) {}
  DEVICE void begin_run(int) {}
  DEVICE void begin_stage(int) {}

  DEVICE void look_up(u32 slot, int first, u32 (&a)[kSteps][kTiles][4]) {
    u32 words[4];
    load_columns(words, slot + weights + first * 16 * kPitch);
    const uint4 four = load_shared_vector(slot + scales + first * 32);
    pairs[0] = four.x, pairs[1] = four.y, pairs[2] = four.z, pairs[3] = four.w;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const u32 low = words[2 * step], high = words[2 * step + 1];
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) {
        if constexpr (kTiles == 2) {
          a[step][i / 4][i % 4] = table.along_column(i % 4 / 2 ? high : low, i / 4 * 2 + i % 2);
        } else {
          a[step][0][i] = table.along_column(__byte_perm(low, high, warp % 2 ? 0x7351 : 0x6240), i);
        }
      }
    }
  }

  DEVICE u32 scale(int step, int, int i) const { return pairs[step % 2 * 2 + i / 2]; }

  // One warp's work for a stage. It calls `wait` when it needs the slot. Rows beyond n get finite scales.
  template <typename Wait>
  static DEVICE void fill_scales(const Product<T>& p, const Piece& piece, int stage, f32 offset, u32 slot, Wait wait) {
    constexpr int kSweepRows = kWarp / kBlocks;
    const ScaleTable scales{{p.weight.scales}};
    const u32 lane = threadIdx.x % kWarp, row_granules = u32(p.k) / 64,
              column = piece.first_output / 64 + lane % kBlocks;
    const int row = lane / kBlocks, rows_left = column < row_granules ? p.n - 64 * stage - row : 0;
    const u32 granule = (piece.tokens.expert * p.n + 64 * stage + row) * row_granules + column;
    Scales::Stored fetched[64 / kSweepRows] = {};
#pragma unroll
    for (int down = 0; down < 64; down += kSweepRows) {
      scales.fetch_if(down < rows_left, scales.block_of(granule + down * row_granules), fetched[down / kSweepRows]);
    }
    wait();
    // Of every 32 rows, the four pairs that a lane needs lie together.
    const auto place = [](int row) { return row / 32 * 64 + row % 8 / 2 * 16 + row % 32 / 8 * 4 + row % 2 * 2; };
    const u32 to = slot + 64 * kPitch + lane % kBlocks * 128 + place(row);
#pragma unroll
    for (int down = 0; down < 64; down += kSweepRows) {
      const T scale = narrow<T>(scales.decode(fetched[down / kSweepRows], offset));
      asm volatile("st.shared.u16 [%0], %1;" ::"r"(to + place(down)), "h"(scale.bits) : "memory");
    }
  }
};

}  // namespace bnb
