// Makes the operands of a 4-bit product on int8 tensor cores. rotated_wgmma.cu multiplies them, or else the
// kernels of LLM.int8 do.
#include "rotated/rotated_columns.cuh"
#include "rotated/rotated_weights.cuh"
#include "rotated/rotation.cuh"

namespace bnb {

// The type in which tensor cores see an input.
template <typename T>
struct Narrowed {
  using Type = T;
};
template <>
struct Narrowed<f32> {
  using Type = bf16;
};

template <typename T>
DEVICE void load_piece(const T* from, Piece& piece) {
#pragma unroll
  for (int v = 0; v < sizeof(T); ++v) {
    if constexpr (kSame<T, f32>) {
      const float4 four = reinterpret_cast<const float4*>(from)[v];
      piece[2 * v] = narrow_pair<bf16>(four.x, four.y);
      piece[2 * v + 1] = narrow_pair<bf16>(four.z, four.w);
    } else {
      reinterpret_cast<uint4*>(piece)[v] = reinterpret_cast<const uint4*>(from)[v];
    }
  }
}

// Rotates each row of x and rounds it to int8. A row stays in registers while its scale is found.
//
// Layout   x T[m, k] and codes i8[m, pitch], both 16-byte aligned; scales f32[m]
// Launch   a CTA of whole warps for each row, with a thread for every kPiecesHeld * kPiece bytes of `pitch`.
// Needs    k and pitch are multiples of kGroup.
// Ensures  a row of codes has zeros beyond k.
template <typename T>
DEVICE void rotate_input(const T* x, i8* codes, f32* scales, i32 k, i32 pitch) {
  __shared__ u32 warp_maxima[kWarp];
  const Rotation<typename Narrowed<T>::Type> rotation{};
  const auto column = [](int i) { return i32(i * blockDim.x + threadIdx.x) * kPiece; };
  admit_next_kernel();
  wait_for_previous_kernel();

  __align__(16) Piece pieces[kPiecesHeld] = {};
#pragma unroll
  for (int i = 0; i < kPiecesHeld; ++i) {
    if (column(i) < k) load_piece(x + i64(blockIdx.x) * k + column(i), pieces[i]);
  }
  u32 largest = 0;
#pragma unroll
  for (int i = 0; i < kPiecesHeld; ++i) largest = max(largest, rotation.largest(pieces[i]));
  const u32 lane = threadIdx.x % kWarp;
  largest = __reduce_max_sync(kAllLanes, largest);
  if (lane == 0) warp_maxima[threadIdx.x / kWarp] = largest;
  __syncthreads();
  const f32 scale = stored_scale(__reduce_max_sync(kAllLanes, lane < blockDim.x / kWarp ? warp_maxima[lane] : 0));
  if (threadIdx.x == 0) scales[blockIdx.x] = scale;

#pragma unroll
  for (int i = 0; i < kPiecesHeld; ++i) {
    // The sums take twice the registers of the values, so the compiler must not keep them from the first pass.
#pragma unroll
    for (u32& pair : pieces[i]) asm volatile("" : "+r"(pair));
    const uint4 rounded = rotation.codes(pieces[i], factor_for(scale));
    if (column(i) < pitch) *reinterpret_cast<uint4*>(codes + i64(blockIdx.x) * pitch + column(i)) = rounded;
  }
}

}  // namespace bnb
