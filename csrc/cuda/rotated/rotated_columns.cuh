// Decodes a 4-bit weight, rotates it along its columns, and rounds it to int8. rotated_weights.cuh's terms apply.
//
// A CTA keeps to one strip of columns. In each turn it takes kTurnRows rows of that, a square of them for each warp.
#pragma once

#include "rotated/rotated_weights.cuh"

namespace bnb {

constexpr int kStrip = kStripSquares * kGroup, kTurnRows = 2 * kGroup, kRowWords = kStrip / 8;
static_assert(kStripSquares == 4);

// A turn's part of the weight. Reading a square straight from memory would touch four times as many cache lines.
struct Stage {
  u32 words[kTurnRows][kStripSquares][kGroup / 8];  // a row's groups are swizzled by row / kPiece % 4
  f32 scales[kStripSquares][kTurnRows + 8];         // padded, so that banks do not conflict
};
static_assert(sizeof(Stage) == kStageBytes);

// A warp's square of kGroup rows and columns. Lane l has rows 16 * (l % 4) on, of the columns 8 * (l / 4) on.
struct Square {
  // Each byte has the codes of one column in two rows: codes[0][w] for the even columns of rows 2 * w and 2 * w + 1.
  u32 codes[2][8];
  // Those rows' scales for `rotate_scaled`, in multiples of `unit`.
  Piece entries;
  f32 unit;

  DEVICE explicit Square(const Stage& stage) {
    // The largest scale becomes kTop, which leaves the others most of float16's range, and keeps sums within it.
    constexpr f32 kTop = 32768 / kGroup;
    constexpr u32 kLeast = (127 - 100) << 23;
    const u32 lane = threadIdx.x % kWarp, across = threadIdx.x / kWarp % kStripSquares;
    const u32 first_row = threadIdx.x / kWarp / kStripSquares * kGroup, own_row = first_row + lane % 4 * kPiece;
    const auto [low, high] = *reinterpret_cast<const float2*>(&stage.scales[across][first_row + 2 * lane]);
    const u32* words = stage.words[own_row][across ^ lane % 4] + lane / 4;
    const u32 top = __reduce_max_sync(kAllLanes, max(max(magnitude_bits(low), magnitude_bits(high)), kLeast));
    unit = __uint_as_float(top) * (1 / kTop);
    const u32 own = narrow_pair<f16>(__fdividef(low, unit), __fdividef(high, unit));
#pragma unroll
    for (int w = 0; w < 8; ++w) {
      const u32 upper = words[2 * w * kRowWords], lower = words[(2 * w + 1) * kRowWords];
      entries[w] = __shfl_sync(kAllLanes, own, lane % 4 * 8 + w) ^ own_signs();
      codes[0][w] = mix_nibbles(upper, lower >> 4);
      codes[1][w] = mix_nibbles(upper << 4, lower);
    }
  }

  DEVICE static u32 mix_nibbles(u32 highs, u32 lows) {
    asm("lop3.b32 %0, %0, %1, 0xf0f0f0f0, 0xe4;" : "+r"(highs) : "r"(lows));
    return highs;
  }

  // The lane's columns 2 * byte and 2 * byte + 1.
  DEVICE void rotate(const PairTable& table, int byte, Rotated (&rotated)[2]) const {
    Piece pieces[2];
#pragma unroll
    for (int i = 0; i < 16; ++i) pieces[i / 8][i % 8] = table(codes[i / 8][i % 8], byte);
    rotate_scaled(pieces, entries, rotated);
  }
};

// Takes two launches of one grid. The first writes maxima u32[gridDim.y, k]. The second, with `kWrites`, reads them and
// writes the transposed codes i8[k, pitch], 16-byte aligned, and column_scales f32[k].
//
// Launch   kStrip threads and kStageBytes of shared memory; a CTA along x for each strip. Those along y share out its
//          turns, and each has at least one.
// Needs    n % kGroup == 0.
template <bool kWrites>
DEVICE void rotate_4bit_columns(const u8* packed, const Scales& scales, const Array<f32, 16>& codebook, u32* maxima,
                                i8* codes, f32* column_scales, i32 n, i32 k, i32 pitch) {
  extern __shared__ __align__(16) Stage stage[];
  __shared__ u32 of_strip[kStrip];  // each column's largest result, or with `kWrites` its factor
  const u32 thread = threadIdx.x, lane = thread % kWarp, warp = thread / kWarp;
  const u32 groups = k / kGroup, first_group = blockIdx.x * kStripSquares, turns = (n + kTurnRows - 1) / kTurnRows;
  const u32 first_column = blockIdx.x * kStrip, own_columns = warp % kStripSquares * kGroup + lane / 4 * 8;
  // The second launch starts from the rows that the first one left in the cache.
  const auto first_row = [&](u32 turn) { return (kWrites ? turns - 1 - turn : turn) * kTurnRows; };

  Scales::Stored stored[2] = {};
  const auto fetch = [&](u32 turn) {
    const u32 top = first_row(turn), group = thread % 8 / 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 row = 32 * i + thread / 8;
      const u8* from = packed + u64((top + row) * groups + first_group) * (kGroup / 2) + thread % 8 * 16;
      copy_async(shared_address(stage->words[row][group ^ row / kPiece % 4] + thread % 2 * 4), from,
                 top + row < n && first_group + group < groups);
    }
    commit_copies();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 row = top + kGroup * i + thread / 4, across = first_group + thread % 4;
      scales.fetch_if(row < n && across < groups, block_of(scales, row * groups + across), stored[i]);
    }
  };
  if (const u32 row = first_row(blockIdx.y) + thread; thread < kTurnRows && row < n) {
    prefetch_to_l2(packed + u64(row * groups + first_group) * (kGroup / 2));
    scales.prefetch(block_of(scales, row * groups + first_group));
  }
  of_strip[thread] = 0;
  const PairTable table(codebook);
  admit_next_kernel();
  wait_for_previous_kernel();
  const f32 offset = scales.offset();
  fetch(blockIdx.y);

  if (kWrites && first_column + thread < k) {
    u32 largest = 0;
#pragma unroll 1
    for (u32 first = 0; first < gridDim.y; first += 16) {
#pragma unroll
      for (u32 part = 0; part < 16; ++part) {  // all in flight together
        largest = max(largest, maxima[min(first + part, gridDim.y - 1) * k + first_column + thread]);
      }
    }
    const f32 scale = stored_scale(largest);
    if (blockIdx.y == 0) column_scales[first_column + thread] = scale;
    of_strip[thread] = __float_as_uint(factor_for(scale));
  }

  u32 largest[8] = {};
#pragma unroll 1
  for (u32 turn = blockIdx.y; turn < turns; turn += gridDim.y) {
#pragma unroll
    for (int i = 0; i < 2; ++i) stage->scales[thread % 4][kGroup * i + thread / 4] = scales.decode(stored[i], offset);
    wait_for_copies<0>();
    __syncthreads();
    const Square square(*stage);
    __syncthreads();
    if (turn + gridDim.y < turns) fetch(turn + gridDim.y);

    const u32 row = first_row(turn) + warp / kStripSquares * kGroup;
    if (row >= n || first_group + warp % kStripSquares >= groups) continue;
    i8* to = codes + i64(first_column + own_columns) * pitch + row + lane % 4 * kPiece;
    Rotated rotated[2];
#pragma unroll
    for (int column = 0; column < 8; ++column, to += pitch) {
      if (column % 2 == 0) square.rotate(table, column / 2, rotated);
      const Rotated& own = rotated[column % 2];
      if constexpr (kWrites) {
        *reinterpret_cast<uint4*>(to) = own.codes(__uint_as_float(of_strip[own_columns + column]) * square.unit);
      } else {
        largest[column] = max(largest[column], __float_as_uint(own.largest() * square.unit));
      }
    }
  }

  if constexpr (!kWrites) {
#pragma unroll
    for (int column = 0; column < 8; ++column) atomicMax(of_strip + own_columns + column, largest[column]);
    __syncthreads();
    if (first_column + thread < k) maxima[blockIdx.y * k + first_column + thread] = of_strip[thread];
  }
}

}  // namespace bnb
