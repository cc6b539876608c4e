// Expands codes: out[i] = codebook[code(first + i)] * scale(first + i).
//
// Layout   packed  u8[ceil((first + n) / 2)], or codes u8[n]; any alignment
//          out     T[n], any alignment
// Launch   kThreads threads, each with kTilesInFlight groups of eight elements; a 1-D grid that covers n.
// Needs    blocksize and `first` are multiples of 8, so a group has one scale and starts on a byte.
// Ensures  one rounding, from fp32; nothing is written past out[n - 1].
#include "common/codes.cuh"
#include "common/scales.cuh"
#include "common/vector.cuh"

namespace bnb {

constexpr int kTile = 8 * kThreads;

// `codebook` is in shared memory. The caller has written it, but has not synchronised.
template <int kBits, typename T>
DEVICE void dequantize_blocks(const u8* codes, T* out, i64 first, i64 n, const Scales& scales, const f32* codebook) {
  const i64 span = blockIdx.x * i64(kTile * kTilesInFlight);
  const i64 mine = span + 8 * threadIdx.x;
  const f32 offset = scales.offset();
  codes += first / 8 * kBits;

  const auto decode = [&](const EightCodes<kBits>& group, Scales::Stored stored, f32(&values)[8]) {
    const f32 scale = scales.decode(stored, offset);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = codebook[group[i]] * scale;
  };

  f32 values[8];
  if (span + kTile * kTilesInFlight <= n && is_aligned(codes, kBits) && is_aligned(out, 16)) {
    EightCodes<kBits> groups[kTilesInFlight];
    Scales::Stored stored[kTilesInFlight];
#pragma unroll
    for (int tile = 0; tile < kTilesInFlight; ++tile) {
      groups[tile].load(codes + (mine >> 3) * kBits + tile * kThreads * kBits);
      stored[tile] = scales.fetch((first + mine + tile * kTile) >> scales.block_shift);
    }
    __syncthreads();
#pragma unroll
    for (int tile = 0; tile < kTilesInFlight; ++tile) {
      decode(groups[tile], stored[tile], values);
      store_eight(out + mine + tile * kTile, values);
    }
  } else {
    __syncthreads();
#pragma unroll 1
    for (i64 at = mine; at < min(n, span + kTile * kTilesInFlight); at += kTile) {
      EightCodes<kBits> group;
      group.load_some(codes + (at >> 3) * kBits, n - at);
      decode(group, scales.fetch((first + at) >> scales.block_shift), values);
      store_some(out + at, n - at, values);
    }
  }
}

template <typename T>
DEVICE void dequantize_4bit(const u8* packed, T* out, i64 first, i64 n, const Scales& scales,
                            const Array<f32, 16>& codebook) {
  // Sixteen entries lie in sixteen banks, so look-ups never conflict.
  __shared__ f32 shared_codebook[16];
  if (threadIdx.x < 16) shared_codebook[threadIdx.x] = codebook[threadIdx.x];
  dequantize_blocks<4>(packed, out, first, n, scales, shared_codebook);
}

// Its scales are plain. If they might be nested, ptxas waits for the first codes before it loads the other scales.
template <typename T>
DEVICE void dequantize_8bit(const u8* codes, T* out, i64 n, const f32* absmax, i32 block_shift, const f32* codebook) {
  static_assert(kThreads == 256);  // one for each entry
  __shared__ f32 shared_codebook[kThreads];
  shared_codebook[threadIdx.x] = codebook[threadIdx.x];
  Scales scales{};
  scales.absmax = absmax;
  scales.block_shift = block_shift;
  dequantize_blocks<8>(codes, out, 0, n, scales, shared_codebook);
}

}  // namespace bnb
