// Decodes a 4-bit weight, rotates it along its rows, and rounds it to int8.
//
// Layout   packed u8[n, k / 2], 16-byte aligned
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

}  // namespace bnb
