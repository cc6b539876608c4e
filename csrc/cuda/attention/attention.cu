// One token's attention over the filled part of a cache, whose length only the device knows. It also stores the token.
//
// The query heads that share keys are the rows of mma's A operand. A dot product ignores the order of its terms, so
// lanes read keys and values straight from memory, 16 bytes at a time. A warp takes 16 places in a turn.
//
// Layout   query, out    T[sequences, group, kWidth], where a sequence is one head of keys of one item of the batch
//          key, value    T[sequences, kWidth]
//          keys, values  T[sequences, places, kWidth]; all of these 16-byte aligned
//          mask          bool[batch, places], with `mask_pitch` between its rows
//          partials      f32[gridDim.z, sequences * group, kWidth + 4] if gridDim.z > 1, else null: weighted sums, the
//                        largest score and the sum of weights. It is written in place of `out`, for `merge_attention`.
// Launch   grid (sequences, ceil(group / 8), splits), kWarps warps, and 4 * kWarps * min(group, 8) * (kWidth + 4) bytes
//          of shared memory. Allows programmatic dependent launch.
// Ensures  no place from `*place` on is read, and sums run in a fixed order.
#include "common/vector.cuh"
#include "ptx/ptx.cuh"
#include "table.cuh"

namespace bnb {

// The score of no place. It is finite, so that a difference of two is not NaN.
constexpr f32 kNothing = -1e30f;

// A softmax over some places, for four columns of the values. Scores are in powers of two.
struct Weighted {
  float4 sum = {};
  f32 most = kNothing, weight = 0;

  // `row` holds kWidth sums, then `most` and `weight`.
  template <int kWidth>
  static DEVICE Weighted at(const f32* row, int column) {
    const float2 rest = *reinterpret_cast<const float2*>(row + kWidth);
    return {*reinterpret_cast<const float4*>(row + column), rest.x, rest.y};
  }

  DEVICE void merge(const Weighted& other) {
    const f32 both = fmaxf(most, other.most), a = exp2f(most - both), b = exp2f(other.most - both);
    sum = {a * sum.x + b * other.sum.x, a * sum.y + b * other.sum.y, a * sum.z + b * other.sum.z,
           a * sum.w + b * other.sum.w};
    most = both, weight = a * weight + b * other.weight;
  }

  template <typename T>
  DEVICE void store_mean(T* to) const {
    const f32 factor = weight == 0 ? 0 : __fdividef(1, weight);
    *reinterpret_cast<uint2*>(to) =
        make_uint2(narrow_pair<T>(sum.x * factor, sum.y * factor), narrow_pair<T>(sum.z * factor, sum.w * factor));
  }
};

DEVICE u32 word_of(const uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

template <typename T, int kWidth>
DEVICE void attend(const T* query, const T* key, const T* value, T* keys, T* values, const i64* place, const u8* mask,
                   T* out, f32* partials, i32 mask_pitch, i32 heads, i32 group, i32 places, f32 scale) {
  constexpr int kPitch = kWidth + 4, kVectors = kWidth / 8;
  extern __shared__ __align__(16) f32 staged[];
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const int first_row = blockIdx.x * group + 8 * blockIdx.y, rows = min(8, group - 8 * int(blockIdx.y));
  const auto* const new_key = reinterpret_cast<const uint4*>(key) + blockIdx.x * kVectors;
  const auto* const new_value = reinterpret_cast<const uint4*>(value) + blockIdx.x * kVectors;
  auto* const old_keys = reinterpret_cast<uint4*>(keys) + i64(blockIdx.x) * places * kVectors;
  auto* const old_values = reinterpret_cast<uint4*>(values) + i64(blockIdx.x) * places * kVectors;
  mask += i64(blockIdx.x / heads) * mask_pitch;

  const int start = 16 * (blockIdx.z * kWarps + warp);
  admit_next_kernel();
  for (int at = start * kVectors + threadIdx.x % kWarp * 8; at < min(start + 16, places) * kVectors; at += 8 * kWarp) {
    prefetch_to_l2(old_keys + at);
    prefetch_to_l2(old_values + at);
  }
  wait_for_previous_kernel();
  if (u64(*place) >= places) __trap();
  const int last = *place;

  uint4 q[kWidth / 32] = {};
#pragma unroll
  for (int c = 0; c < kWidth / 32; ++c) {
    if (g < rows) q[c] = reinterpret_cast<const uint4*>(query)[(first_row + g) * kVectors + 4 * c + t];
  }

  // sums[c][i][j] is for row g and column 64 c + 16 t + 8 i + j.
  f32 sums[kWidth / 64][2][8] = {}, most = kNothing, weight = 0;
#pragma unroll 1
  for (int first = start; first <= last; first += 16 * kWarps * gridDim.z) {
    // Places beyond the last read the new token too, and get no weight.
    uint4 k[2][kWidth / 32], v[4][kWidth / 64];
    bool is_seen[4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int at = first + 8 * half + g;
      const uint4* const from = at < last ? old_keys + at * kVectors : new_key;
#pragma unroll
      for (int c = 0; c < kWidth / 32; ++c) k[half][c] = from[4 * c + t];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int at = first + i / 2 * 8 + 2 * t + i % 2;
      const uint4* const from = at < last ? old_values + at * kVectors : new_value;
#pragma unroll
      for (int c = 0; c < kWidth / 64; ++c) v[i][c] = from[8 * c + g];
      is_seen[i] = (mask[min(at, last)] != 0) & (at <= last);
    }

    f32 scores[2][4] = {};
#pragma unroll
    for (int i = 0; i < kWidth / 16; ++i) {
      const uint4 &a = q[i / 2], &b = k[i % 2][i / 2];
      mma_16x8x16<T>(scores[i % 2], {a.x, 0, a.y, 0}, b.x, b.y);
      mma_16x8x16<T>(scores[i % 2], {a.z, 0, a.w, 0}, b.z, b.w);
    }
    f32 p[4], next = most;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      p[i] = is_seen[i] ? scale * scores[i / 2][i % 2] : kNothing;
      next = fmaxf(next, p[i]);
    }
    next = fmaxf(next, __shfl_xor_sync(kAllLanes, next, 1));
    next = fmaxf(next, __shfl_xor_sync(kAllLanes, next, 2));
    const f32 fade = exp2f(most - next);
    most = next, weight *= fade;
#pragma unroll
    for (int i = 0; i < 4; ++i) weight += p[i] = is_seen[i] ? exp2f(p[i] - most) : 0;

    const u32 a[4] = {narrow_pair<T>(p[0], p[1]), 0, narrow_pair<T>(p[2], p[3]), 0};
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i) {
      const int c = i / 8, j = i % 8;
      const u32 halves = j % 2 ? 0x7632 : 0x5410;
      f32 sum[4] = {fade * sums[c][0][j], fade * sums[c][1][j]};
      mma_16x8x16<T>(sum, a, __byte_perm(word_of(v[0][c], j / 2), word_of(v[1][c], j / 2), halves),
                     __byte_perm(word_of(v[2][c], j / 2), word_of(v[3][c], j / 2), halves));
      sums[c][0][j] = sum[0], sums[c][1][j] = sum[1];
    }
  }

  weight += __shfl_xor_sync(kAllLanes, weight, 1);
  weight += __shfl_xor_sync(kAllLanes, weight, 2);
  if (g < rows) {
    f32* const row = staged + (warp * rows + g) * kPitch;
#pragma unroll
    for (int i = 0; i < kWidth / 32; ++i) store_eight(row + i / 2 * 64 + 16 * t + i % 2 * 8, sums[i / 2][i % 2]);
    if (t == 0) *reinterpret_cast<float2*>(row + kWidth) = make_float2(most, weight);
  }
  if (blockIdx.y + blockIdx.z == 0 && warp == kWarps - 1 && threadIdx.x % kWarp < kVectors) {
    const int at = threadIdx.x % kWarp;
    const uint4 stored_key = new_key[at], stored_value = new_value[at];
    old_keys[last * kVectors + at] = stored_key, old_values[last * kVectors + at] = stored_value;
  }
  __syncthreads();

#pragma unroll 1
  for (int at = 4 * threadIdx.x; at < rows * kWidth; at += 4 * kWarps * kWarp) {
    const int row = at / kWidth, column = at % kWidth;
    Weighted total;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) total.merge(Weighted::at<kWidth>(staged + (w * rows + row) * kPitch, column));
    if (partials) {
      f32* const to = partials + (i64(blockIdx.z) * gridDim.x * group + first_row + row) * kPitch;
      *reinterpret_cast<float4*>(to + column) = total.sum;
      if (column == 0) *reinterpret_cast<float2*>(to + kWidth) = make_float2(total.most, total.weight);
    } else {
      total.store_mean(out + i64(first_row + row) * kWidth + column);
    }
  }
}

// Finishes `attend`'s partials.
//
// Launch   a CTA for each row of `out`, with kWidth / 4 threads. Allows programmatic dependent launch.
template <typename T, int kWidth>
DEVICE void merge_attention(const f32* partials, T* out, i32 splits) {
  constexpr int kAtOnce = 8;
  admit_next_kernel();
  wait_for_previous_kernel();
  Weighted total;
#pragma unroll 1
  for (int first = 0; first < splits; first += kAtOnce) {
    Weighted parts[kAtOnce];
#pragma unroll
    for (int s = 0; s < kAtOnce; ++s) {
      const f32* const row = partials + (i64(first + s) * gridDim.x + blockIdx.x) * (kWidth + 4);
      if (first + s < splits) parts[s] = Weighted::at<kWidth>(row, 4 * threadIdx.x);
    }
#pragma unroll
    for (const Weighted& each : parts) total.merge(each);
  }
  total.store_mean(out + i64(blockIdx.x) * kWidth + 4 * threadIdx.x);
}

}  // namespace bnb
