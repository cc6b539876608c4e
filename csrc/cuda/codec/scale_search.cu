// Quantizes blocks to 4 bits, each with the best of 16 scales, as bnb_core/formats/scale_search.py defines it.
//
// Layout   x       T[n], any alignment
//          absmax  f32[ceil(n / blocksize)], the scales; blocksize = 1 << block_shift, from 32 to 4096
//          packed  u8[ceil(n / 2)], 4-byte aligned; even elements are the high nibbles
//          errors  u16[kBins][16], 16-byte aligned
// Launch   kThreads threads, any 1-D grid. Each CTA first copies `errors`, so few should share the work.
// Needs    errors below 1024, and none in the bin of zero.
// Ensures  the reference's bits. A NaN or an infinity shows in its block's scale and changes no other block.
#include "codec/encode_4bit.cuh"
#include "codec/quantize_blocks.cuh"

namespace bnb {

constexpr int kBins = 2 * kHalfBins + 1;

// Lives in shared memory, whose bandwidth sets the pace. A bin has four copies of its errors, in halves of eight
// candidates. So the eight lanes that are served together each have banks of their own, whichever bins they read.
struct ErrorTable {
  uint4 halves[kBins][8];

  DEVICE void build(const u16* errors) {
    for (int i = threadIdx.x; i < kBins * 8; i += kThreads) {
      halves[i / 8][i % 8] = reinterpret_cast<const uint4*>(errors)[i / 8 * 2 + i % 2];
    }
  }

  // Sums over this lane's values and its neighbour's, two to a word: an even lane gets candidates 0 to 7, an odd one
  // the others.
  DEVICE void sum_pair(const f32 (&values)[8], u32 (&sums)[4]) const {
    u32 both[2][4] = {};
#pragma unroll
    for (f32 value : values) {
      const u32 bin = __float_as_uint(__fadd_rn(__fmul_rn(value, kHalfBins), 0x1.8p23f)) - (0x4b400000u - kHalfBins);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 row = halves[bin][threadIdx.x % 8 ^ half];
        both[half][0] += row.x, both[half][1] += row.y, both[half][2] += row.z, both[half][3] += row.w;
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = both[0][i] + __shfl_xor_sync(kAllLanes, both[1][i], 1);
  }
};

// Adds the sums of the lanes at distances from `first` up to, but not including, `end`.
template <int kCount>
DEVICE void add_across(u32 (&sums)[kCount], int first, int end) {
#pragma unroll 1
  for (int distance = first; distance < end; distance *= 2) {
#pragma unroll
    for (u32& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
}

// The first candidate with the least error over this thread's block. All threads of the CTA call this.
DEVICE u32 best_candidate(const ErrorTable& table, const f32 (&values)[8], i32 block_shift) {
  const int threads = 1 << (block_shift - 3);
  const u32 first = threadIdx.x % 2 * 8;
  u32 pairs[4], sums[8];
  table.sum_pair(values, pairs);
  add_across(pairs, 2, min(threads, 8));  // 16 bits hold 64 errors
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] = pairs[i / 2] >> i % 2 * 16 & 0xffff;
  add_across(sums, 8, min(threads, kWarp));

  if (threads > kWarp) {
    __shared__ u32 of_warp[kThreads / kWarp][16];
    const u32 warp = threadIdx.x / kWarp;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (threadIdx.x % kWarp < 2) of_warp[warp][first + i] = sums[i];
    }
    __syncthreads();
#pragma unroll 1
    for (int other = 1; other < threads / kWarp; ++other) {
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] += of_warp[warp ^ other][first + i];
    }
  }
  u32 least = ~0u;
#pragma unroll
  for (int i = 0; i < 8; ++i) least = min(least, sums[i] * 16 + first + i);
  return min(least, __shfl_xor_sync(kAllLanes, least, 1)) % 16;
}

// `ratios` and `inverses` are those of `Candidates`. The rest are as for `quantize_4bit`.
template <typename T>
DEVICE void search_4bit(const T* x, u8* packed, f32* absmax, i64 n, i32 block_shift, const Array<f32, 16>& thresholds,
                        const Array<u32, 16>& codes, i32 sign_magnitude, const u16* errors,
                        const Array<f32, 16>& ratios, const Array<f32, 16>& inverses) {
  __shared__ ErrorTable table;
  __shared__ Encoder4 encoder;
  __shared__ float2 factors[16];
  table.build(errors);
  if (threadIdx.x < 16) factors[threadIdx.x] = make_float2(ratios[threadIdx.x], inverses[threadIdx.x]);
  encoder.build(thresholds, codes);

  for (i64 tile = i64(blockIdx.x) * kTile; tile < n; tile += i64(gridDim.x) * kTile) {
    const i64 first = tile + 8 * threadIdx.x;
    f32 values[8];
    if (first + 8 <= n && is_aligned(x, 16)) {
      Eight<T> stored;
      stored.load(x + first);
      stored.unpack(values);
    } else {
      load_some(x + first, n - first, values);
    }
    u32 bits[1] = {largest_of(values)};
    block_maxima(bits, block_shift);
    const f32 largest = __uint_as_float(bits[0]);
    Normalizer{largest}(values);
    const u32 best = best_candidate(table, values, block_shift);
    if (first >= n) continue;

    const float2 factor = factors[largest < kLargest ? best : 0];
    if ((first & ((1 << block_shift) - 1)) == 0) absmax[first >> block_shift] = __fmul_rn(largest, factor.x);
#pragma unroll
    for (f32& value : values) value = fminf(fmaxf(__fmul_rn(value, factor.y), -1.f), 1.f);
    encoder.store(packed + (first >> 1), n - first, values, sign_magnitude);
  }
}

}  // namespace bnb
