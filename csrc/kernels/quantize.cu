// Quantizes blocks: absmax[b] = max |x| over block b, and each x / absmax[b] becomes its nearest code.
//
// Layout   x       T[n], any alignment
//          absmax  f32[ceil(n / blocksize)], blocksize = 1 << block_shift, from 32 to 4096
//          packed  u8[ceil(n / 2)], 4-byte aligned; even elements are the high nibbles
//          codes   u8[n], 8-byte aligned
// Launch   512 threads, any 1-D grid.
// Ensures  a NaN or an infinity shows in its block's absmax and changes no other block.
#include "nearest.cuh"
#include "vector.cuh"

namespace bnb {

constexpr int kThreads = 512;
constexpr int kTile = 8 * kThreads;  // holds whole blocks of every size
constexpr int kTilesInFlight = 4;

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

// Calls encode(first, count, values) with x[first ...] - offset, normalized, eight at a time.
// `count` of them exist, if that is under eight; the rest are zero.
template <typename T, typename Encode>
DEVICE void quantize_blocks(const T* x, f32* absmax, i64 n, i32 block_shift, f32 offset, Encode encode) {
  const bool starts_block = (8 * threadIdx.x & ((1 << block_shift) - 1)) == 0;
  const auto subtract_offset = [&](i64 count, f32(&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] -= i < count ? offset : 0.f;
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
        subtract_offset(8, values[tile]);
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
        subtract_offset(n - at, values);
        u32 largest[1] = {largest_of(values)};
        block_maxima(largest, block_shift);
        if (at < n) finish(at, n - at, largest[0], values);
      }
    }
  }
}

// `thresholds` (padded with infinity), `codes` and `sign_magnitude` are those of a `FourBitType`.
// Needs: no two thresholds fall in one of the 31 buckets round(15 x + 15).
template <typename T>
DEVICE void quantize_4bit(const T* x, u8* packed, f32* absmax, i64 n, i32 block_shift, const Array<f32, 16>& thresholds,
                          const Array<u32, 16>& codes, i32 sign_magnitude) {
  // Adding 2^23 leaves the rounded integer in the low bits. Data and thresholds share this
  // monotone function, so a value needs comparing only with its own bucket's threshold.
  const auto bucket = [](f32 value) { return __float_as_uint(__fmaf_rn(value, 15.f, 0x1p23f + 15.f)) - 0x4b000000u; };
  struct __align__(8) Entry {
    f32 threshold;
    u32 codes;  // low half: at or below the threshold; high half: above it
  };
  __shared__ Entry entries[32];
  if (threadIdx.x < 32) {
    int rank = 0;
#pragma unroll
    for (int i = 0; i < 15; ++i) rank += thresholds[i] <= 1.f && bucket(thresholds[i]) < threadIdx.x;
    entries[threadIdx.x] = {thresholds[rank], codes[rank] | codes[min(rank + 1, 15)] << 16};
  }
  __syncthreads();

  // Comparisons and selects are the scarce instructions here, so all eight nibbles are chosen at once.
  // Nibbles enter words at the bottom, which makes those big-endian.
  quantize_blocks(x, absmax, n, block_shift, 0.f, [&](i64 first, i64 count, f32(&values)[8]) {
    u32 signs = 0, above = 0, both[2] = {};
    if (sign_magnitude) {
#pragma unroll
      for (f32& value : values) {
        signs = __funnelshift_l(__float_as_uint(value), signs, 4);
        value = fabsf(value);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Entry entry = entries[bucket(values[i])];
      above = __funnelshift_l(__float_as_uint(entry.threshold - values[i]), above, 4);
      both[i / 4] = both[i / 4] * 16 + entry.codes;
    }
    const u32 take_upper = (above >> 3 & 0x11111111u) * 15;
    const u32 chosen =
        __byte_perm(both[1], both[0], 0x5410) & ~take_upper | __byte_perm(both[1], both[0], 0x7632) & take_upper;
    const u32 word = __byte_perm(chosen | signs & 0x88888888u, 0, 0x0123);
    if (count >= 8) {
      *reinterpret_cast<u32*>(packed + (first >> 1)) = word;
    } else {
      for (int i = 0; 2 * i < count; ++i) packed[(first >> 1) + i] = word >> 8 * i;
    }
  });
}

// For unusual books. Kept out of line, since inlining it forty times would double the kernel's size.
__device__ __noinline__ u32 by_search(const i32* boundaries, const u8* position_in_book, f32 value) {
  return position_in_book[search(boundaries, ordered(value))];
}

// `book` is any 256 values, in any order. `offset` may be null.
template <typename T>
DEVICE void quantize_8bit(const T* x, u8* codes, f32* absmax, i64 n, i32 block_shift, const f32* book,
                          const f32* offset) {
  __shared__ f32 sorted[256];
  __shared__ u8 position_in_book[256];
  __shared__ i32 boundaries[256];
  __shared__ BucketTable<6, true> table;

  const int entry = threadIdx.x;
  const bool ascending = __syncthreads_and(entry >= 255 || book[entry] <= book[entry + 1]);
  if (entry < 256) {
    int rank = entry;
    if (!ascending) {
      const i32 mine = ordered(book[entry] + 0.f);
      rank = 0;
#pragma unroll 1
      for (int other = 0; other < 256; ++other) {
        const i32 theirs = ordered(book[other] + 0.f);
        rank += theirs < mine || (theirs == mine && other < entry);
      }
    }
    sorted[rank] = book[entry];
    position_in_book[rank] = entry;
  }
  __syncthreads();
  if (entry > 0 && entry < 256) boundaries[entry] = boundary(sorted, entry);
  __syncthreads();
  const bool by_table = table.build(boundaries) && ascending;

  quantize_blocks(x, absmax, n, block_shift, offset ? *offset : 0.f, [&](i64 first, i64 count, const f32(&values)[8]) {
    u32 words[2] = {};
    if (by_table) {
#pragma unroll
      for (int i = 0; i < 8; ++i) words[i / 4] += table(values[i]) << 8 * (i % 4);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) words[i / 4] += by_search(boundaries, position_in_book, values[i]) << 8 * (i % 4);
    }
    if (count >= 8) {
      *reinterpret_cast<uint2*>(codes + first) = make_uint2(words[0], words[1]);
    } else {
      for (int i = 0; i < count; ++i) codes[first + i] = (i < 4 ? words[0] : words[1]) >> 8 * (i % 4);
    }
  });
}

}  // namespace bnb
