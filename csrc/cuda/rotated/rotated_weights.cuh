// Decodes a 4-bit weight, rotates it along its rows or its columns, and rounds it to int8.
//
// Layout   packed u8[n, k / 2], 8-byte aligned
// Needs    k and the block size are multiples of kGroup; n * k < 2^37.
// Ensures  bytes of a row of `codes` beyond its values stay as they were.
#pragma once

#include "common/scales.cuh"
#include "rotated/half_rotation.cuh"

namespace bnb {

// The two float16 values of every byte, with a copy for each lane so that look-ups never conflict.
struct PairTable {
  u32 address;

  // All threads call this.
  DEVICE explicit PairTable(const Array<f32, 16>& codebook) {
    __shared__ uint4 table[256 * kWarp / 4];
    __shared__ f32 values[16];
    if (threadIdx.x < 16) values[threadIdx.x] = codebook[threadIdx.x];
    __syncthreads();
#pragma unroll 2
    for (int i = threadIdx.x; i < 256 * kWarp / 4; i += blockDim.x) {
      const u32 byte = i / (kWarp / 4), pair = narrow_pair<f16>(values[byte / 16], values[byte % 16]);
      table[i] = make_uint4(pair, pair, pair, pair);
    }
    __syncthreads();
    address = shared_address(table) + threadIdx.x % kWarp * 4;
  }

  DEVICE u32 operator()(u32 word, int byte) const {
    return load_shared(add_bytes(word, 4 * kWarp << 8 * byte, address));
  }
};

// Groups are numbered through the whole weight, row by row.
DEVICE u32 block_of(const Scales& scales, u32 group) { return group >> (scales.block_shift - 6); }

// Writes codes i8[n, pitch], 16-byte aligned, and row_scales f32[n]. A row stays in registers while its scale is found.
//
// Launch   any number of CTAs, each of so many `teams`. A team takes one row at a time, with a warp for every kWarp
//          of its groups.
DEVICE void rotate_4bit_rows(const u8* packed, const Scales& scales, const Array<f32, 16>& codebook, i8* codes,
                             f32* row_scales, i32 n, i32 k, i32 pitch, u32 teams) {
  __shared__ u32 warp_maxima[2][kWarp];  // a warp may be a row ahead of another
  const u32 lane = threadIdx.x % kWarp, groups = k / kGroup;
  // This tells the compiler that all lanes agree, so what follows from it takes none of their registers.
  const u32 warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const u32 team_warps = (groups + kWarp - 1) / kWarp, team = warp / team_warps;
  const u32 first = warp % team_warps * kWarp, step = gridDim.x * teams;
  const i32 left = groups - first;  // of the row's groups, from this warp's first
  struct {
    Scales::Stored scale;
    uint2 words[4];
  } next{};
  const auto fetch = [&](u32 row) {
    const u32 group = row * groups + first;
    scales.fetch_if(row < n && lane < left, block_of(scales, group + lane), next.scale);
    const uint2* from = reinterpret_cast<const uint2*>(packed) + u64(group) * 4 + lane;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      load_global_if(row < n && i32(lane / 4) < left - 8 * i, from + kWarp * i, next.words[i]);
  };
  u32 row = blockIdx.x * teams + team;
  if (row < n && lane < left) {
    prefetch_to_l2(packed + u64(row * groups + first + lane) * (kGroup / 2));
    scales.prefetch(block_of(scales, row * groups + first + lane));
  }
  const PairTable table(codebook);
  admit_next_kernel();
  wait_for_previous_kernel();
  const f32 offset = scales.offset();

  fetch(row);
#pragma unroll 1
  for (u32 turn = 0; row - team < n; row += step, turn ^= 1) {
    const f32 scale = lane < left ? scales.decode(next.scale, offset) : 0;

    Rotated pieces[4];
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Piece piece;
#pragma unroll
      for (int byte = 0; byte < 8; ++byte) piece[byte] = table(byte < 4 ? next.words[i].x : next.words[i].y, byte % 4);
      pieces[i] = rotate(piece);
      largest = max(largest, magnitude_bits(pieces[i].largest() * __shfl_sync(kAllLanes, scale, 8 * i + lane / 4)));
    }
    fetch(row + step);
    largest = __reduce_max_sync(kAllLanes, largest);
    if (lane == 0) warp_maxima[turn][warp] = largest;
    __syncthreads();
    if (row >= n) continue;
    largest = __reduce_max_sync(kAllLanes, warp_maxima[turn][team * team_warps + min(lane, team_warps - 1)]);
    const f32 row_scale = stored_scale(largest), factor = factor_for(row_scale);
    if (first + lane == 0) row_scales[row] = row_scale;
    uint4* to = reinterpret_cast<uint4*>(codes + i64(row) * pitch + first * kGroup) + lane;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 rounded = pieces[i].codes(factor * __shfl_sync(kAllLanes, scale, 8 * i + lane / 4));
      if (i32(lane / 4) < left - 8 * i) to[kWarp * i] = rounded;
    }
  }
}

// The word `count` strides of bytes after `first`. In C++ the compiler would spend a register on each offset.
DEVICE u32 load_strided(const u32* first, u32 count, u32 stride) {
  u32 word;
  asm volatile("{.reg .u64 at; mad.wide.u32 at, %2, %3, %1; ld.global.u32 %0, [at];}"
               : "=r"(word)
               : "l"(first), "r"(stride), "r"(count));
  return word;
}

// What memory holds of a warp's square of kGroup rows and columns. Lane l has rows 16 * (l % 4) on, of the columns
// 8 * (l / 4) on, and the scales of rows 2 * l and 2 * l + 1.
struct StoredSquare {
  Scales::Stored scales[2];
  u32 words[kPiece];

  // `group` starts the square's first row, and each row has `groups` of them.
  DEVICE void fetch(const u8* packed, const Scales& from, u32 group, u32 groups) {
    const u32 lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < 2; ++i) from.fetch_if(true, block_of(from, group + (2 * lane + i) * groups), scales[i]);
    const u32* first = reinterpret_cast<const u32*>(packed) + u64(group + lane % 4 * kPiece * groups) * 8 + lane / 4;
#pragma unroll
    for (int row = 0; row < kPiece; ++row) words[row] = load_strided(first, row, groups * (kGroup / 2));
  }
};

struct Square {
  // Each byte has the codes of one column in two rows: codes[0][w] for the even columns of rows 2 * w and 2 * w + 1.
  u32 codes[2][8];
  // Those rows' scales for `rotate_scaled`, in multiples of `unit`.
  Piece entries;
  f32 unit;

  DEVICE Square(const StoredSquare& stored, const Scales& scales, f32 offset) {
    // The largest scale becomes kTop, which leaves the others most of float16's range, and keeps sums within it.
    constexpr f32 kTop = 32768 / kGroup;
    constexpr u32 kLeast = (127 - 100) << 23;
    const f32 low = scales.decode(stored.scales[0], offset), high = scales.decode(stored.scales[1], offset);
    const u32 top = __reduce_max_sync(kAllLanes, max(max(magnitude_bits(low), magnitude_bits(high)), kLeast));
    unit = __uint_as_float(top) * (1 / kTop);
    const u32 own = narrow_pair<f16>(__fdividef(low, unit), __fdividef(high, unit));
#pragma unroll
    for (int w = 0; w < 8; ++w) {
      const u32 upper = stored.words[2 * w], lower = stored.words[2 * w + 1];
      entries[w] = __shfl_sync(kAllLanes, own, threadIdx.x % 4 * 8 + w) ^ own_signs();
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

// Rotates along the columns, in two launches of one grid. The first writes maxima u32[gridDim.y, k]. The second, with
// `kWrites`, reads them and writes the transposed codes i8[k, pitch], 16-byte aligned, and column_scales f32[k].
//
// Launch   a multiple of kStripSquares warps; a CTA along x for each strip of kStripSquares * kGroup columns.
//          The CTAs along y share out the rows.
// Needs    n % kGroup == 0.
template <bool kWrites>
DEVICE void rotate_4bit_columns(const u8* packed, const Scales& scales, const Array<f32, 16>& codebook, u32* maxima,
                                i8* codes, f32* column_scales, i32 n, i32 k, i32 pitch) {
  constexpr int kStrip = kStripSquares * kGroup;
  __shared__ u32 of_strip[kStrip];  // each column's largest result, or with `kWrites` its factor
  const u32 lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, down = blockDim.x / kWarp / kStripSquares;
  const u32 groups = k / kGroup, across = blockIdx.x * kStripSquares + warp % kStripSquares;
  const u32 own_columns = warp % kStripSquares * kGroup + lane / 4 * 8;
  // The second launch starts from the rows that the first one left in the cache.
  const auto first_row = [&](u32 square) { return kWrites ? n - kGroup - square * kGroup : square * kGroup; };
  const u32 squares = across < groups ? n / kGroup : 0, step = gridDim.y * down;
  const auto first_group = [&](u32 square) { return first_row(square) * groups + across; };
  u32 square = blockIdx.y * down + warp / kStripSquares;
  if (square < squares && lane < kGroup / kStripSquares) {
    const u32 group = first_group(square) + (warp % kStripSquares * (kGroup / kStripSquares) + lane) * groups;
    prefetch_to_l2(packed + u64(group) * (kGroup / 2));
    scales.prefetch(block_of(scales, group));
  }
  for (u32 i = threadIdx.x; i < kStrip; i += blockDim.x) of_strip[i] = 0;
  const PairTable table(codebook);
  admit_next_kernel();
  wait_for_previous_kernel();
  const f32 offset = scales.offset();
  const u32 first_column = blockIdx.x * kStrip, columns = min(kStrip, k - first_column);
  StoredSquare next{};
  if (square < squares) next.fetch(packed, scales, first_group(square), groups);

  if constexpr (kWrites) {
    for (u32 i = threadIdx.x; i < columns; i += blockDim.x) {
      u32 largest = 0;
#pragma unroll 1
      for (u32 first = 0; first < gridDim.y; first += 16) {
#pragma unroll
        for (u32 part = 0; part < 16; ++part) {  // all in flight together
          largest = max(largest, maxima[min(first + part, gridDim.y - 1) * k + first_column + i]);
        }
      }
      const f32 scale = stored_scale(largest);
      if (blockIdx.y == 0) column_scales[first_column + i] = scale;
      of_strip[i] = __float_as_uint(factor_for(scale));
    }
    __syncthreads();
  }

  u32 largest[8] = {};
#pragma unroll 1
  for (; square < squares; square += step) {
    const Square values(next, scales, offset);
    if (square + step < squares) next.fetch(packed, scales, first_group(square + step), groups);
    i8* to = codes + i64(first_column + own_columns) * pitch + first_row(square) + lane % 4 * kPiece;
    Rotated rotated[2];
#pragma unroll
    for (int column = 0; column < 8; ++column, to += pitch) {
      if (column % 2 == 0) values.rotate(table, column / 2, rotated);
      const Rotated& own = rotated[column % 2];
      if constexpr (kWrites) {
        *reinterpret_cast<uint4*>(to) = own.codes(__uint_as_float(of_strip[own_columns + column]) * values.unit);
      } else {
        largest[column] = max(largest[column], __float_as_uint(own.largest() * values.unit));
      }
    }
  }

  if constexpr (!kWrites) {
#pragma unroll
    for (int column = 0; column < 8; ++column) atomicMax(of_strip + own_columns + column, largest[column]);
    __syncthreads();
    for (u32 i = threadIdx.x; i < columns; i += blockDim.x) maxima[blockIdx.y * k + first_column + i] = of_strip[i];
  }
}

}  // namespace bnb
