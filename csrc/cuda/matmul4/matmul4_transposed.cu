// The transposed 4-bit product for few tokens, by cp.async and mma.sync: out = x * W + bias.
//
// Columns of W are the instruction's A operand, and tokens its narrow side. A CTA owns kColumns columns, a tile of
// tokens and a range of rows. Its warps are four across, with one block of scales each, by two that halve a stage.
//
// Layout   x         T[m, n], 16-byte aligned
//          packed    u8[experts, n, k / 2], 16-byte aligned
//          out       T[m, k], 8-byte aligned
//          partials  f32[gridDim.z, m, k] if the rows are split across CTAs, else null. It is written in place of
//                    `out`, for `sum_partials` to finish.
// Launch   256 threads; grid (token tiles, k / kColumns, splits), with `stages` of 64 rows dealt to the splits. Allows
//          programmatic dependent launch. For the token tiles and the experts, see token_tile.cuh.
// Needs    k and the block size are multiples of 64, and n of 8; experts * n * k < 2^37.
// Ensures  sums run in a fixed order, so results repeat bit for bit.
#include "matmul4/pair_table.cuh"

namespace bnb {

using table::Deal;

// After the tables come kSlots slots, each with
//   weights  u8[64][128], and
//   input    T[kTokens][64], both with the 16-byte chunks of a row swizzled by row % 8
//   scales   T[4][64]. Of every 32 rows, the four pairs that a lane needs lie together.
template <typename T, int kTokens>
struct Transposed {
  static constexpr int kInputOffset = 64 * 128, kScalesOffset = kInputOffset + kTokens * 128;
  static constexpr int kSlotBytes = kScalesOffset + 4 * 64 * 2;
  // sums[c][t] is the fragment of 16 columns and 8 tokens. A lane has columns 4g to 4g + 3 of each 32.
  using Sums = f32[4][kTokens / 8][4];

  const Product<T>& p;
  const TokenTile tokens;
  const int first_row, rows;
  const ScaleTable scales{{p.weight.scales}};
  const PairTable table{};
  const u32 lane = threadIdx.x % kWarp, across = threadIdx.x / kWarp % 4, half = threadIdx.x / 128;
  const int first_column = blockIdx.y * kColumns;
  const u32 stacked_row = tokens.expert * p.n + first_row;

  static DEVICE u32 slot(u32 stage) {
    return shared_address(dynamic_shared()) + kTablesBytes + stage % kSlots * kSlotBytes;
  }
  static DEVICE u32 chunk_at(u32 row, u32 chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

  // What lies outside the operands arrives as zeros.
  DEVICE void start_copies(const T* x, const u8* packed, int stage) const {
    const int row = threadIdx.x / 8, chunk = threadIdx.x % 8, left = rows - 64 * stage;
    const u32 to = slot(stage) + chunk_at(row, chunk);
    const u8* const weights = packed + u64(stacked_row + row) * (p.k / 2) + first_column / 2 + 16 * chunk;
    const T* const input = x + i64(tokens.first + row) * p.n + first_row + 8 * chunk;
    if (left > 0) {
#pragma unroll
      for (int down = 0; down < 64; down += 32) {
        copy_async(to + 128 * down, weights + u64(64 * stage + down) * (p.k / 2),
                   row + down < left && first_column + 32 * chunk < p.k);
        if (row + down < kTokens) {
          copy_async(to + kInputOffset + 128 * down, input + i64(down) * p.n + 64 * stage,
                     row + down < tokens.count && 8 * chunk < left);
        }
      }
    }
    commit_copies();
  }

  // A thread has one scale of every stage.
  DEVICE bool has_scale(int stage) const {
    return int(64 * stage + threadIdx.x / 4) < rows && int(first_column + lane % 4 * 64) < p.k;
  }

  DEVICE u32 block(int stage) const {
    return scales.block_of((stacked_row + 64 * stage + threadIdx.x / 4) * (u32(p.k) / 64) + first_column / 64 +
                           lane % 4);
  }

  DEVICE void store_scale(int stage, f32 scale) const {
    const u32 row = threadIdx.x / 4, place = row / 32 * 64 + row % 8 / 2 * 16 + row % 32 / 8 * 4 + row % 2 * 2;
    asm volatile("st.shared.u16 [%0], %1;" ::"r"(slot(stage) + kScalesOffset + lane % 4 * 128 + place),
                 "h"(narrow<T>(scale).bits)
                 : "memory");
  }

  DEVICE void multiply(u32 at, Sums& sums) const {
    u32 words[2][4], b[kTokens / 8][4];
#pragma unroll
    for (int i = 0; i < 2; ++i) load_columns(words[i], at + chunk_at(32 * half + lane, 2 * across + i));
    const uint4 four = load_shared_vector(at + kScalesOffset + 128 * across + 64 * half + lane % 4 * 16);
    const u32 pairs[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int t = 0; t < kTokens / 8; ++t) {
      load_matrices(b[t], at + kInputOffset + 8 * t * 128 + chunk_at(lane % 8, 4 * half + lane / 8));
    }
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      u32 a[4][4];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int eight = 2 * step + i % 4 / 2;
        a[i / 4][i % 4] =
            multiply_pairs<T>(table.along_column(words[i / 8][eight], i / 4 % 2 * 2 + i % 2), pairs[eight]);
      }
#pragma unroll
      for (int c = 0; c < 4; ++c) {
#pragma unroll
        for (int t = 0; t < kTokens / 8; ++t) mma_16x8x16<T>(sums[c][t], a[c], b[t][2 * step], b[t][2 * step + 1]);
      }
    }
  }

  // Stages the sums of both halves as f32[kTokens][kColumns], one after the other, and writes their total.
  DEVICE void finish(const Sums& sums, f32 undo_gain, f32* partials) const {
    constexpr int kPitch = kColumns / 4 + 1;
    static_assert(kTokens * kPitch * 16 <= kTablesBytes + kSlots * kSlotBytes);
    float4* const staged = reinterpret_cast<float4*>(dynamic_shared());
#pragma unroll 1
    for (int turn = 0; turn < 2; ++turn) {
      __syncthreads();
      if (turn != half) continue;
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) {
        const int c = i % 2 * 2, odd = i / 2 % 2, t = i / 4;
        float4& to = staged[(8 * t + lane % 4 * 2 + odd) * kPitch + 16 * across + 4 * c + lane / 4];
        const float4 before = turn ? to : float4{};
        to = {before.x + sums[c][t][odd], before.y + sums[c][t][2 + odd], before.z + sums[c + 1][t][odd],
              before.w + sums[c + 1][t][2 + odd]};
      }
    }
    __syncthreads();
    const int quad = threadIdx.x % 64, column = first_column + 4 * quad;
    if (column >= p.k) return;
    f32 shift[4] = {};
    if (p.weight.bias.values && !partials) read_four_biases<T>(p.weight.bias, column, 4, shift);
#pragma unroll 2
    for (int token = threadIdx.x / 64; token < tokens.count; token += 4) {
      const float4 sum = staged[token * kPitch + quad];
      const float4 v = {sum.x * undo_gain + shift[0], sum.y * undo_gain + shift[1], sum.z * undo_gain + shift[2],
                        sum.w * undo_gain + shift[3]};
      const i64 at = i64(tokens.first + token) * p.k + column;
      if (partials) {
        *reinterpret_cast<float4*>(partials + i64(blockIdx.z) * p.m * p.k + at) = v;
      } else {
        *reinterpret_cast<uint2*>(p.out + at) = make_uint2(narrow_pair<T>(v.x, v.y), narrow_pair<T>(v.z, v.w));
      }
    }
  }
};

template <typename T, int kTokens>
DEVICE void matmul4_transposed(const T* x, const u8* packed, const Product<T>& p, const Array<f32, 16>& codebook,
                               f32 gain, f32* partials, const Deal& stages) {
  const TokenTile tokens = find_token_tile<kTokens>(blockIdx.x, p.m, p.starts, p.experts);
  if (tokens.count == 0) return;
  const auto start = [&](int split) { return min(p.n, 64 * (split * stages.each + min(split, stages.extra))); };
  const Transposed<T, kTokens> tile{p, tokens, start(blockIdx.z), start(blockIdx.z + 1) - start(blockIdx.z)};
  const ScaleTable& scales = tile.scales;
  PairTable::build<T>(p.weight, codebook, gain, 8);
  wait_for_previous_kernel();
  admit_next_kernel();

  Scales::Stored fetched = {};
  scales.fetch_if(tile.has_scale(0), tile.block(0), fetched);
  const f32 offset = scales.offset();
#pragma unroll 1
  for (int stage = 0; stage < kSlots - 1; ++stage) {
    tile.start_copies(x, packed, stage);
    if (tile.has_scale(stage + 1)) scales.prefetch(tile.block(stage + 1));
  }
  scales.build();
  __syncthreads();

  typename Transposed<T, kTokens>::Sums sums = {};
#pragma unroll 1
  for (int stage = 0; 64 * stage < tile.rows; ++stage) {
    // Rows beyond the end keep their last scales, which meet zeros of the input.
    tile.store_scale(stage, scales.decode(fetched, offset));
    scales.fetch_if(tile.has_scale(stage + 1), tile.block(stage + 1), fetched);
    wait_for_copies<kSlots - 2>();
    __syncthreads();
    tile.start_copies(x, packed, stage + kSlots - 1);
    if (tile.has_scale(stage + kSlots)) scales.prefetch(tile.block(stage + kSlots));
    tile.multiply(tile.slot(stage), sums);
  }
  tile.finish(sums, __fdividef(1.f, gain), partials);
}

}  // namespace bnb
