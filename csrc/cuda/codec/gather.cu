// Decodes chosen rows of a quantized table: out[t, c] = table[rows[t], c].
//
// Layout   rows    i32[count], or i64[count] if `wide`
//          packed  u8[ceil(n * k / 2)], or codes i8[n, k]; any alignment
//          out     T[count, k], any alignment
// Launch   a 1-D grid of any size, with 32 to 256 threads. A CTA takes one row at a time.
// Ensures  one rounding, from fp32. A row outside [0, n) trips a device-side assertion, as in torch's own look-up.
#include "common/codes.cuh"
#include "common/scales.cuh"
#include "common/vector.cuh"

namespace bnb {

// `eight(row, at, values)` decodes from element `at` of the table, a multiple of 8; `one(row, at)` decodes any element.
template <typename T, typename DecodeEight, typename DecodeOne>
DEVICE void gather_rows(const u8* rows, i32 wide, i64 count, i64 n, i64 k, bool aligned, T* out, DecodeEight eight,
                        DecodeOne one) {
  const bool in_groups = aligned && k % 8 == 0 && is_aligned(out, 16);
  for (i64 token = blockIdx.x; token < count; token += gridDim.x) {
    const i64 row = wide ? reinterpret_cast<const i64*>(rows)[token] : reinterpret_cast<const i32*>(rows)[token];
    if (row < 0 || row >= n) {
      assert(threadIdx.x != 0 && "an index of a quantized embedding is outside [0, num_embeddings)");
      return;
    }
    T* to = out + token * k;
    if (in_groups) {
#pragma unroll 2
      for (i64 column = 8 * threadIdx.x; column < k; column += 8 * blockDim.x) {
        f32 values[8];
        eight(row, row * k + column, values);
        store_eight(to + column, values);
      }
    } else {
#pragma unroll 1
      for (i64 column = threadIdx.x; column < k; column += blockDim.x)
        to[column] = narrow<T>(one(row, row * k + column));
    }
  }
}

// Blocks cross the ends of rows. Their size is a multiple of 8, so a group still has one scale.
template <typename T>
DEVICE void gather_4bit(const u8* rows, i32 wide, i64 count, i64 n, i64 k, const u8* packed, T* out,
                        const Scales& scales, const Array<f32, 16>& codebook) {
  __shared__ f32 shared_codebook[16];
  if (threadIdx.x < 16) shared_codebook[threadIdx.x] = codebook[threadIdx.x];
  __syncthreads();

  const f32 offset = scales.offset();
  const auto scale_at = [&](i64 at) { return scales.decode(scales.fetch(at >> scales.block_shift), offset); };
  const auto eight = [&](i64, i64 at, f32(&values)[8]) {
    EightCodes<4> group;
    group.load(packed + (at >> 1));
    const f32 scale = scale_at(at);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = shared_codebook[group[i]] * scale;
  };
  const auto one = [&](i64, i64 at) {
    return shared_codebook[packed[at >> 1] >> (at & 1 ? 0 : 4) & 15] * scale_at(at);
  };
  gather_rows(rows, wide, count, n, k, is_aligned(packed, 4), out, eight, one);
}

template <typename T>
DEVICE void gather_int8(const u8* rows, i32 wide, i64 count, i64 n, i64 k, const u8* codes, T* out, const f32* scales) {
  const auto decode = [&](i64 row, u32 code) { return f32(i8(code)) * scales[row] * (1.f / 127); };
  const auto eight = [&](i64 row, i64 at, f32(&values)[8]) {
    EightCodes<8> group;
    group.load(codes + at);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = decode(row, group[i]);
  };
  const auto one = [&](i64 row, i64 at) { return decode(row, codes[at]); };
  gather_rows(rows, wide, count, n, k, is_aligned(codes, 8), out, eight, one);
}

}  // namespace bnb
