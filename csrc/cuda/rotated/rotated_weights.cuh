// Decodes a 4-bit weight, rotates it along its rows or its columns, and rounds it to int8.
//
// Layout   packed u8[n, k / 2], 8-byte aligned
// Needs    k and the block size are multiples of kGroup; n * k < 2^37.
// Ensures  bytes of a row of `codes` beyond its values stay as they were.
#pragma once

#include "common/scales.cuh"
#include "rotated/rotation.cuh"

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

// A warp shows `visit` each piece of the `groups` from `start` on, with its block's scale and its number among them.
// Pieces past the end repeat the last group.
template <typename Visit>
DEVICE void walk(const PairTable& table, const u8* packed, const Scales& scales, f32 offset, u32 start, u32 groups,
                 Visit visit) {
  const u32 lane = threadIdx.x % kWarp;
  const uint2* pieces = reinterpret_cast<const uint2*>(packed) + u64(start) * 4 + lane % 4;
#pragma unroll 1
  for (u32 first = 0; first < groups; first += kWarp) {
    const Scales::Stored stored = scales.fetch(block_of(scales, start + min(first + lane, groups - 1)));
    uint2 words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = pieces[4 * min(first + 8 * i + lane / 4, groups - 1)];
    const f32 scale = scales.decode(stored, offset);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Piece piece;
#pragma unroll
      for (int byte = 0; byte < 8; ++byte) piece[byte] = table(byte < 4 ? words[i].x : words[i].y, byte % 4);
      visit(piece, __shfl_sync(kAllLanes, scale, 8 * i + lane / 4), 4 * first + kWarp * i + lane);
    }
  }
}

// Writes codes i8[n, pitch], 16-byte aligned, and row_scales f32[n]. A warp reads a row twice: first for its scale.
//
// Launch   whole warps, in any number.
DEVICE void rotate_4bit_rows(const u8* packed, const Scales& scales, const Array<f32, 16>& codebook, i8* codes,
                             f32* row_scales, i32 n, i32 k, i32 pitch) {
  const u32 lane = threadIdx.x % kWarp, warps = blockDim.x / kWarp, groups = k / kGroup;
  const auto prefetch = [&](u32 row) {
#pragma unroll 1
    for (u32 group = 4 * lane; group < groups && row < n; group += 4 * kWarp) {
      prefetch_to_l2(packed + u64(row * groups + group) * (kGroup / 2));
      scales.prefetch(block_of(scales, row * groups + group));
    }
  };
  u32 row = blockIdx.x * warps + threadIdx.x / kWarp;
  prefetch(row);
  const PairTable table(codebook);
  const Rotation<f16> rotation;
  admit_next_kernel();
  wait_for_previous_kernel();
  const f32 offset = scales.offset();

#pragma unroll 1
  for (; row < n; row += gridDim.x * warps) {
    u32 largest = 0;
    walk(table, packed, scales, offset, row * groups, groups, [&](const Piece& piece, f32 scale, u32) {
      largest = max(largest, magnitude_bits(__uint_as_float(rotation.largest(piece)) * scale));
    });
    prefetch(row + gridDim.x * warps);
    const f32 row_scale = stored_scale(__reduce_max_sync(kAllLanes, largest)), factor = factor_for(row_scale);
    if (lane == 0) row_scales[row] = row_scale;
    uint4* to = reinterpret_cast<uint4*>(codes + i64(row) * pitch);
    walk(table, packed, scales, offset, row * groups, groups, [&](const Piece& piece, f32 scale, u32 number) {
      const uint4 rounded = rotation.codes(piece, factor * scale);
      if (number < 4 * groups) to[number] = rounded;
    });
  }
}

// A warp's square of kGroup rows and columns. Lane l holds rows 16 * (l % 4) on, of the columns 8 * (l / 4) on.
struct Square {
  // Each byte has the codes of one column in two rows: even[w] for the even columns of rows 2 * w and 2 * w + 1.
  u32 even[8], odd[8];
  // Those rows' scales in float16, as fractions of `top`, the square's largest.
  u32 fractions[8];
  f32 top;

  // `group` starts the square's first row, and each row has `groups` of them.
  DEVICE Square(const u8* packed, const Scales& scales, f32 offset, u32 group, u32 groups) {
    const u32 lane = threadIdx.x % kWarp;
    const Scales::Stored first = scales.fetch(block_of(scales, group + 2 * lane * groups));
    const Scales::Stored second = scales.fetch(block_of(scales, group + (2 * lane + 1) * groups));
    const u32* from = reinterpret_cast<const u32*>(packed) + u64(group + lane % 4 * kPiece * groups) * 8 + lane / 4;
    u32 words[kPiece];
#pragma unroll
    for (int row = 0; row < kPiece; ++row) words[row] = from[row * groups * 8];

    const f32 low = scales.decode(first, offset), high = scales.decode(second, offset);
    constexpr u32 kLeastNormal = 1 << 23;
    top = __uint_as_float(
        __reduce_max_sync(kAllLanes, max(max(magnitude_bits(low), magnitude_bits(high)), kLeastNormal)));
    const u32 own = narrow_pair<f16>(__fdividef(low, top), __fdividef(high, top));
#pragma unroll
    for (int w = 0; w < 8; ++w) {
      fractions[w] = __shfl_sync(kAllLanes, own, lane % 4 * 8 + w);
      even[w] = words[2 * w] & 0xf0f0f0f0u | words[2 * w + 1] >> 4 & 0x0f0f0f0fu;
      odd[w] = words[2 * w] << 4 & 0xf0f0f0f0u | words[2 * w + 1] & 0x0f0f0f0fu;
    }
  }

  DEVICE void decode(const PairTable& table, int column, Piece& piece) const {
#pragma unroll
    for (int w = 0; w < 8; ++w)
      piece[w] = multiply_pairs<f16>(table(column % 2 ? odd[w] : even[w], column / 2), fractions[w]);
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
  const auto prefetch = [&](u32 square) {
    if (square >= squares || lane >= kGroup / kStripSquares) return;
    const u32 row = first_row(square) + warp % kStripSquares * (kGroup / kStripSquares) + lane;
    const u32 group = row * groups + blockIdx.x * kStripSquares;
    prefetch_to_l2(packed + u64(group) * (kGroup / 2));
    scales.prefetch(block_of(scales, group));
  };
  u32 square = blockIdx.y * down + warp / kStripSquares;
  prefetch(square);
  for (u32 i = threadIdx.x; i < kStrip; i += blockDim.x) of_strip[i] = 0;
  const PairTable table(codebook);
  const Rotation<f16> rotation;
  admit_next_kernel();
  wait_for_previous_kernel();
  const f32 offset = scales.offset();
  const u32 first_column = blockIdx.x * kStrip, columns = min(kStrip, k - first_column);

  if constexpr (kWrites) {
    for (u32 i = threadIdx.x; i < columns; i += blockDim.x) {
      u32 largest = 0;
#pragma unroll 8
      for (u32 part = 0; part < gridDim.y; ++part) largest = max(largest, maxima[part * k + first_column + i]);
      const f32 scale = stored_scale(largest);
      if (blockIdx.y == 0) column_scales[first_column + i] = scale;
      of_strip[i] = __float_as_uint(factor_for(scale));
    }
    __syncthreads();
  }

  u32 largest[8] = {};
#pragma unroll 1
  for (; square < squares; square += step) {
    prefetch(square + step);
    const Square values(packed, scales, offset, first_row(square) * groups + across, groups);
    i8* to = codes + i64(first_column + own_columns) * pitch + first_row(square) + lane % 4 * kPiece;
#pragma unroll
    for (int column = 0; column < 8; ++column, to += pitch) {
      Piece piece;
      values.decode(table, column, piece);
      if constexpr (kWrites) {
        *reinterpret_cast<uint4*>(to) =
            rotation.codes(piece, __uint_as_float(of_strip[own_columns + column]) * values.top);
      } else {
        largest[column] = max(largest[column], magnitude_bits(__uint_as_float(rotation.largest(piece)) * values.top));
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
