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

// The largest of `bits` among the threads that share a block. All threads of the CTA call this.
DEVICE u32 block_maximum(u32 bits, i32 block_shift) {
  const int threads = 1 << (block_shift - 3);
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance < 4 || distance < threads) bits = max(bits, __shfl_xor_sync(kAllLanes, bits, distance));
  }
  if (threads <= kWarp) return bits;

  constexpr int kWarps = kThreads / kWarp;
  __shared__ u32 of_warp[kWarps];
  __syncthreads();
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = bits;
  __syncthreads();
  const int warps = threads / kWarp;
  bits = of_warp[threadIdx.x / kWarp ^ threadIdx.x & (warps - 1)];
#pragma unroll
  for (int distance = 1; distance < kWarps; distance *= 2) bits = max(bits, __shfl_xor_sync(kAllLanes, bits, distance));
  return bits;
}

// Calls encode(first, count, values) with x[first ...] - offset, normalized, eight at a time.
// `count` of them exist, if that is under eight; the rest are zero.
template <typename T, typename Encode>
DEVICE void quantize_blocks(const T* x, f32* absmax, i64 n, i32 block_shift, f32 offset, Encode encode) {
  const auto quantize = [&](i64 first, i64 count, f32(&values)[8]) {
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i < count) values[i] -= offset;
      bits = max(bits, magnitude_bits(values[i]));
    }
    const f32 largest = __uint_as_float(block_maximum(bits, block_shift));
    if (count <= 0) return;
    if ((8 * threadIdx.x & ((1 << block_shift) - 1)) == 0) absmax[first >> block_shift] = largest;
    Normalizer{largest}(values);
    encode(first, count, values);
  };

  constexpr i64 kSpan = kTile * kTilesInFlight;
  for (i64 span = blockIdx.x * kSpan; span < n; span += gridDim.x * kSpan) {
    const i64 first = span + 8 * threadIdx.x;
    f32 values[8];
    if (span + kSpan <= n && is_aligned(x, 16)) {
      Eight<T> stored[kTilesInFlight];
#pragma unroll
      for (int tile = 0; tile < kTilesInFlight; ++tile) stored[tile].load(x + first + tile * kTile);
#pragma unroll
      for (int tile = 0; tile < kTilesInFlight; ++tile) {
        stored[tile].unpack(values);
        quantize(first + tile * kTile, 8, values);
      }
    } else {
#pragma unroll 1
      for (i64 at = first; at < span + kSpan; at += kTile) {
        load_some(x + at, n - at, values);
        quantize(at, n - at, values);
      }
    }
  }
}

// `thresholds` (padded with infinity), `codes` and `sign_magnitude` are those of a `FourBitType`.
// Needs: no two thresholds fall in one of the 31 buckets round(15 x + 15).
template <typename T>
DEVICE void quantize_4bit(const T* x, u8* packed, f32* absmax, i64 n, i32 block_shift,
                          const Array<f32, 16>& thresholds, const Array<u32, 16>& codes, i32 sign_magnitude) {
  // Adding 2^23 leaves the rounded integer in the low bits. Data and thresholds share this
  // monotone function, so a value needs comparing only with its own bucket's threshold.
  const auto bucket = [](f32 value) { return __float_as_uint(__fmaf_rn(value, 15.f, 0x1p23f + 15.f)) & 31; };
  struct __align__(8) Entry {
    f32 threshold;
    u32 codes;  // low byte: at or below the threshold; next byte: above it
  };
  __shared__ Entry entries[32];
  if (threadIdx.x < 32) {
    int rank = 0;
#pragma unroll
    for (int i = 0; i < 15; ++i) rank += thresholds[i] <= 1.f && bucket(thresholds[i]) < threadIdx.x;
    entries[threadIdx.x] = {thresholds[rank], codes[rank] | codes[min(rank + 1, 15)] << 8};
  }
  __syncthreads();

  const u32 ranked_bits = sign_magnitude ? 0x7fffffffu : 0xffffffffu;
  quantize_blocks(x, absmax, n, block_shift, 0.f, [&](i64 first, i64 count, const f32(&values)[8]) {
    // Nibbles enter at the bottom, so the word ends up big-endian.
    u32 word = 0, signs = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const f32 ranked = __uint_as_float(__float_as_uint(values[i]) & ranked_bits);
      const Entry entry = entries[bucket(ranked)];
      word = word * 16 + (ranked > entry.threshold ? entry.codes >> 8 : entry.codes & 15);
      signs = __funnelshift_l(__float_as_uint(values[i]), signs, 4);
    }
    word = __byte_perm(word | signs & (sign_magnitude ? 0x88888888u : 0), 0, 0x0123);
    if (count >= 8) {
      *reinterpret_cast<u32*>(packed + (first >> 1)) = word;
    } else {
      for (int i = 0; 2 * i < count; ++i) packed[(first >> 1) + i] = word >> 8 * i;
    }
  });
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
      for (int i = 0; i < 8; ++i) words[i / 4] += position_in_book[search(boundaries, ordered(values[i]))] << 8 * (i % 4);
    }
    if (count >= 8) {
      *reinterpret_cast<uint2*>(codes + first) = make_uint2(words[0], words[1]);
    } else {
      for (int i = 0; i < count; ++i) codes[first + i] = (i < 4 ? words[0] : words[1]) >> 8 * (i % 4);
    }
  });
}

}  // namespace bnb
