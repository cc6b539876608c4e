// Quantizes blocks: absmax[b] = max |x| over block b, and each x / absmax[b] becomes its nearest code.
//
// Layout   x       T[n], any alignment
//          absmax  f32[ceil(n / blocksize)], blocksize = 1 << block_shift, from 32 to 4096
//          packed  u8[ceil(n / 2)], 4-byte aligned; even elements are the high nibbles
//          codes   u8[n], 8-byte aligned
// Launch   kThreads threads, any 1-D grid.
// Ensures  a NaN or an infinity shows in its block's absmax and changes no other block.
#include "codec/encode_4bit.cuh"
#include "codec/quantize_blocks.cuh"

namespace bnb {

// `thresholds` (padded with infinity), `codes` and `sign_magnitude` are those of a `FourBitType`.
template <typename T>
DEVICE void quantize_4bit(const T* x, u8* packed, f32* absmax, i64 n, i32 block_shift, const Array<f32, 16>& thresholds,
                          const Array<u32, 16>& codes, i32 sign_magnitude) {
  __shared__ Encoder4 encoder;
  encoder.build(thresholds, codes);
  quantize_blocks(x, absmax, n, block_shift, Unchanged{}, [&](i64 first, i64 count, f32(&values)[8]) {
    encoder.store(packed + (first >> 1), count, values, sign_magnitude);
  });
}

// For unusual codebooks. Kept out of line, since inlining it forty times would double the kernel's size.
__device__ __noinline__ u32 by_search(const i32* boundaries, const u8* position_in_codebook, f32 value) {
  return position_in_codebook[search(boundaries, ordered(value))];
}

// `codebook` is any 256 values, in any order. amend(first, count, words) may change eight codes before they are stored.
template <typename T, typename Adjust, typename Amend>
DEVICE void quantize_by_codebook(const T* x, u8* codes, f32* absmax, i64 n, i32 block_shift, const f32* codebook,
                                 Adjust adjust, Amend amend) {
  __shared__ f32 sorted[256];
  __shared__ u8 position_in_codebook[256];
  __shared__ i32 boundaries[256];
  __shared__ BucketTable<6, true> table;

  const int entry = threadIdx.x;
  const bool ascending = __syncthreads_and(entry >= 255 || codebook[entry] <= codebook[entry + 1]);
  if (entry < 256) {
    int rank = entry;
    if (!ascending) {
      const i32 mine = ordered(codebook[entry] + 0.f);
      rank = 0;
#pragma unroll 1
      for (int other = 0; other < 256; ++other) {
        const i32 theirs = ordered(codebook[other] + 0.f);
        rank += theirs < mine || (theirs == mine && other < entry);
      }
    }
    sorted[rank] = codebook[entry];
    position_in_codebook[rank] = entry;
  }
  __syncthreads();
  if (entry > 0 && entry < 256) boundaries[entry] = boundary(sorted, entry);
  __syncthreads();
  const bool by_table = table.build(boundaries) && ascending;

  quantize_blocks(x, absmax, n, block_shift, adjust, [&](i64 first, i64 count, const f32(&values)[8]) {
    u32 words[2] = {};
    if (by_table) {
#pragma unroll
      for (int i = 0; i < 8; ++i) words[i / 4] += table(values[i]) << 8 * (i % 4);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) words[i / 4] += by_search(boundaries, position_in_codebook, values[i]) << 8 * (i % 4);
    }
    amend(first, count, words);
    if (count >= 8) {
      *reinterpret_cast<uint2*>(codes + first) = make_uint2(words[0], words[1]);
    } else {
      for (int i = 0; i < count; ++i) codes[first + i] = (i < 4 ? words[0] : words[1]) >> 8 * (i % 4);
    }
  });
}

template <typename T>
DEVICE void quantize_8bit(const T* x, u8* codes, f32* absmax, i64 n, i32 block_shift, const f32* codebook) {
  quantize_by_codebook(x, codes, absmax, n, block_shift, codebook, Unchanged{}, [](i64, i64, u32(&)[2]) {});
}

DEVICE bool is_finite(f32 x) { return magnitude_bits(x) < 0x7f800000u; }

// The mean with non-finite values as zero. Every CTA adds in the same order, so all get the same bits.
__device__ __noinline__ f32 finite_mean(const f32* x, i64 n) {
  __shared__ f64 sums[kThreads];
  f64 sum = 0;
#pragma unroll 4
  for (i64 i = threadIdx.x; i < n; i += kThreads) sum += is_finite(x[i]) ? x[i] : 0.f;
  sums[threadIdx.x] = sum;
#pragma unroll 1
  for (int half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
  }
  __syncthreads();
  return f32(sums[0] / f64(n));
}

// Gives `nan_code` to the values that are not finite, and its neighbour to those that had it.
__device__ __noinline__ u32 mark_spoilt(u32 word, const f32* x, i64 count, u32 nan_code) {
  u32 marked = 0;
  for (int i = 0; i < 4; ++i) {
    const u32 code = word >> 8 * i & 255;
    marked |= (i < count && !is_finite(x[i]) ? nan_code : code + (code == nan_code)) << 8 * i;
  }
  return marked;
}

// Quantizes scales about their `mean`, and writes the offset and the codebook that decode them.
// If the mean is not finite, that codebook has a NaN at `nan_code`, so that a scale spoils no other.
DEVICE void quantize_scales(const f32* x, u8* codes, f32* absmax, i64 n, i32 block_shift, const f32* codebook,
                            const f32* mean, u32 nan_code, f32* offset_out, f32* codebook_out) {
  const bool spoilt = !is_finite(*mean);
  const f32 offset = spoilt ? finite_mean(x, n) : *mean;
  if (blockIdx.x == 0 && threadIdx.x < 256) {
    codebook_out[threadIdx.x] =
        spoilt && threadIdx.x == nan_code ? __uint_as_float(0x7fc00000u) : codebook[threadIdx.x];
    if (threadIdx.x == 0) *offset_out = offset;
  }
  const auto centre = [&](f32 value) { return is_finite(value) ? value - offset : 0.f; };
  quantize_by_codebook(x, codes, absmax, n, block_shift, codebook, centre, [&](i64 first, i64 count, u32(&words)[2]) {
    if (!spoilt) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) words[i] = mark_spoilt(words[i], x + first + 4 * i, count - 4 * i, nan_code);
  });
}

}  // namespace bnb
