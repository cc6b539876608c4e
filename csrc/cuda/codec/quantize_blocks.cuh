// Walks over a tensor's blocks: finds each one's absmax, and hands its normalized values to an encoder.
#pragma once

#include "common/nearest.cuh"
#include "common/vector.cuh"
#include "table.cuh"

namespace bnb {

constexpr int kTile = 8 * kThreads;  // holds whole blocks of every size

// The largest magnitude, as `magnitude_bits`.
DEVICE u32 largest_of(const f32 (&x)[8]) {
#if __CUDA_ARCH__ >= 800
  f32 largest = fabsf(x[0]);
#pragma unroll
  for (int i = 1; i < 8; ++i) asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(x[i])));
  return __float_as_uint(largest);
#else
  u32 largest = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) largest = max(largest, magnitude_bits(x[i]));
  return largest;
#endif
}

DEVICE u32 warp_maximum(u32 bits) {
#if __CUDA_ARCH__ >= 800
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(bits));
#else
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) bits = max(bits, __shfl_xor_sync(kAllLanes, bits, distance));
#endif
  return bits;
}

// Makes each of `bits` the largest among the threads that share its block. All threads of the CTA call this.
template <int kCount>
DEVICE void block_maxima(u32 (&bits)[kCount], i32 block_shift) {
  const int threads = 1 << (block_shift - 3);
  if (threads < kWarp) {
#pragma unroll 1
    for (int distance = 1; distance < threads; distance *= 2) {
#pragma unroll
      for (u32& mine : bits) mine = max(mine, __shfl_xor_sync(kAllLanes, mine, distance));
    }
    return;
  }
#pragma unroll
  for (u32& mine : bits) mine = warp_maximum(mine);
  if (threads == kWarp) return;

  __shared__ u32 of_warp[kCount][kThreads / kWarp];
  const u32 warp = threadIdx.x / kWarp, other_warp = warp ^ threadIdx.x & (threads / kWarp - 1);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (threadIdx.x % kWarp == 0) of_warp[i][warp] = bits[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) bits[i] = warp_maximum(of_warp[i][other_warp]);
}

struct Unchanged {
  DEVICE f32 operator()(f32 value) const { return value; }
};

// Calls encode(first, count, values) with adjust(x[first ...]), normalized, eight at a time.
// `count` of them exist, if that is under eight; the rest are zero.
template <typename T, typename Adjust, typename Encode>
DEVICE void quantize_blocks(const T* x, f32* absmax, i64 n, i32 block_shift, Adjust adjust, Encode encode) {
  const bool starts_block = (8 * threadIdx.x & ((1 << block_shift) - 1)) == 0;
  const auto adjust_all = [&](i64 count, f32(&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = i < count ? adjust(values[i]) : values[i];
  };
  const auto finish = [&](i64 first, i64 count, u32 largest, f32(&values)[8]) {
    if (starts_block) absmax[first >> block_shift] = __uint_as_float(largest);
    Normalizer{__uint_as_float(largest)}(values);
    encode(first, count, values);
  };

  constexpr i64 kSpan = kTile * kTilesInFlight;
  for (i64 span = blockIdx.x * kSpan; span < n; span += gridDim.x * kSpan) {
    const i64 first = span + 8 * threadIdx.x;
    if (span + kSpan <= n && is_aligned(x, 16)) {
      Eight<T> stored[kTilesInFlight];
      f32 values[kTilesInFlight][8];
      u32 largest[kTilesInFlight];
#pragma unroll
      for (int tile = 0; tile < kTilesInFlight; ++tile) stored[tile].load(x + first + tile * kTile);
#pragma unroll
      for (int tile = 0; tile < kTilesInFlight; ++tile) {
        stored[tile].unpack(values[tile]);
        adjust_all(8, values[tile]);
        largest[tile] = largest_of(values[tile]);
      }
      block_maxima(largest, block_shift);
#pragma unroll
      for (int tile = 0; tile < kTilesInFlight; ++tile) finish(first + tile * kTile, 8, largest[tile], values[tile]);
    } else {
#pragma unroll 1
      for (i64 at = first; at < span + kSpan; at += kTile) {
        f32 values[8];
        load_some(x + at, n - at, values);
        adjust_all(n - at, values);
        u32 largest[1] = {largest_of(values)};
        block_maxima(largest, block_shift);
        if (at < n) finish(at, n - at, largest[0], values);
      }
    }
  }
}

}  // namespace bnb
