// What the tiled LLM.int8 products share: a tile is 128 tokens by `kWidth` weight rows, computed by eight warps.
//
// A stage of shared memory is 1024-byte aligned. It holds 128 bytes of each token and then of each weight row,
// with the 16-byte chunks of a row swizzled by row % 8. Those bytes are 128 codes, or 32 outlier columns as tf32.
#pragma once

#include "int8/int8_product.cuh"
#include "int8/int8_ptx.cuh"
#include "ptx/ptx.cuh"
#include "common/vector.cuh"

namespace bnb {

static_assert(kTileTokens == 128 && kTileDepth == 128 && kTileWarps == 8);  // as the instructions and swizzles assume

DEVICE u32 swizzled(int row, int chunk) { return row * kTileDepth + (chunk ^ row % 8) * 16; }

// The launch must allow kStageAlignment more bytes.
DEVICE u8* first_stage() {
  extern __shared__ u8 unaligned[];
  return unaligned + (-shared_address(unaligned) & (kStageAlignment - 1));
}

// Lane j of each four receives word j of all four.
DEVICE uint4 transpose_in_fours(u32 (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; ++distance) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      const u32 received = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[low | distance], distance);
      words[low] = upper ? received : words[low];
      words[low | distance] = upper ? words[low | distance] : received;
    }
  }
  return make_uint4(words[0], words[1], words[2], words[3]);
}

// Reads `kCount` rows of a column as tf32, with zeros beyond the matrix and for column -1.
template <int kCount, typename T>
DEVICE void read_column(u32 (&words)[kCount], const T* matrix, i32 first_row, i32 rows, i32 column, i32 k) {
  const i32 present = column < 0 ? 0 : rows - first_row;
  const T* from = matrix + i64(first_row) * k + column;
  T values[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i, from += k) values[i] = i < present ? *from : T{};
#pragma unroll
  for (int i = 0; i < kCount; ++i) words[i] = as_tf32(values[i]);
}

// The same, into this lane's word of as many rows of a stage.
template <int kCount, typename T>
DEVICE void gather_rows(u8* to, const T* matrix, i32 first_row, i32 rows, i32 column, i32 k) {
  const int lane = threadIdx.x % kWarp;
  u32 words[kCount];
  read_column(words, matrix, first_row, rows, column, k);
#pragma unroll
  for (int i = 0; i < kCount; ++i) reinterpret_cast<u32*>(to + swizzled(i, lane / 4))[lane % 4] = words[i];
}

// Each warp holds 16 * kTokenTiles tokens by 8 * kRowTiles weight rows.
template <typename T, int kTokenTiles, int kRowTiles>
struct Tile {
  static constexpr int kWarpsDown = kTileTokens / (16 * kTokenTiles), kWidth = kTileWarps / kWarpsDown * 8 * kRowTiles;
  static constexpr int kStageBytes = (kTileTokens + kWidth) * kTileDepth;
  template <typename Sum>
  using Sums = Sum[kTokenTiles][kRowTiles][4];

  // What the sums are scaled by. Each thread reads its part early, so that the main loop hides the latency.
  struct Factors {
    f32 tokens[2 * kTokenTiles];
    f32 row;  // of weight row threadIdx.x, like the bias
    u32 stored_bias;
  };

  const Product<T>& p;
  i32 first_token, first_row;

  DEVICE static u32 down(const Product<T>& p) { return (p.m + kTileTokens - 1) / kTileTokens; }
  DEVICE static u32 across(const Product<T>& p) { return (p.n + kWidth - 1) / kWidth; }

  // Indices run down a band of tokens and then across, so that the tiles in progress together share their reads.
  DEVICE Tile(const Product<T>& product, u32 index) : p(product) {
    constexpr u32 kBand = 16;
    const u32 band = index / (kBand * across(p)), within = index % (kBand * across(p));
    const u32 height = min(kBand, down(p) - band * kBand);
    first_token = (band * kBand + within % height) * kTileTokens;
    first_row = within / height * kWidth;
  }

  DEVICE static int warp_token() { return threadIdx.x / kWarp % kWarpsDown * 16 * kTokenTiles; }
  DEVICE static int warp_row() { return threadIdx.x / kWarp / kWarpsDown * 8 * kRowTiles; }
  DEVICE i32 own_token(int eighth) const { return first_token + warp_token() + 8 * eighth + threadIdx.x % kWarp / 4; }

  DEVICE Factors read_factors() const {
    Factors factors;
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) factors.tokens[i] = p.token_factor(own_token(i));
    const i32 row = first_row + threadIdx.x % kWidth;
    factors.row = p.row_factor(row);
    factors.stored_bias = p.stored_bias(row);
    return factors;
  }

  // What `store` finds in shared memory for this thread's weight row.
  DEVICE float2 factor_and_bias(const Factors& factors) const {
    return make_float2(factors.row, p.bias_from(factors.stored_bias));
  }

  // For T = i32 the values just carry the bits of the sums.
  DEVICE static void scale_by_token(Sums<f32>& values, const Sums<i32>& sums, const Factors& factors) {
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          values[t][r][i] = kScaled<T> ? sums[t][r][i] * factors.tokens[2 * t + i / 2] : __int_as_float(sums[t][r][i]);
        }
      }
    }
  }

  // `kWarps` consecutive warps fill a stage with outlier columns. Each lane brings the one it has been given.
  template <int kWarps>
  DEVICE void gather_outliers(u8* stage, i32 column) const {
    constexpr int kBatch = kTileTokens / kWarps;
    const int first = threadIdx.x / kWarp % kWarps * kBatch;
    if constexpr (kScaled<T>) {
      gather_rows<kBatch>(stage + first * kTileDepth, p.x, first_token + first, p.m, column, p.k);
#pragma unroll 1
      for (int row = first; row < kWidth; row += kTileTokens) {
        gather_rows<kBatch>(stage + (kTileTokens + row) * kTileDepth, p.weight.codes, first_row + row, p.n, column,
                            p.k);
      }
    }
  }

  // `rows` holds every thread's `factor_and_bias`.
  DEVICE void store(const Sums<f32>& values, const float2* rows) const {
    if (p.n % 8 == 0 && is_aligned(p.out, 16)) {
      store_as<true>(values, rows);
    } else {
      store_as<false>(values, rows);
    }
  }

  template <bool kAligned>
  DEVICE void store_as(const Sums<f32>& values, const float2* rows) const {
    const int member = threadIdx.x % 4;
    u32 pairs[2 * kTokenTiles][4];
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      const int row = 8 * r + 2 * member;
      const uint4 both = kScaled<T> ? load_shared_vector(shared_address(rows + warp_row() + row)) : uint4{};
#pragma unroll
      for (int eighth = 0; eighth < 2 * kTokenTiles; ++eighth) {
        T* to = p.output(own_token(eighth), first_row + warp_row());
        const i32 room = own_token(eighth) < p.m ? p.n - first_row - warp_row() : 0;
        f32 low = values[eighth / 2][r][eighth % 2 * 2], high = values[eighth / 2][r][eighth % 2 * 2 + 1];
        if constexpr (kScaled<T>) {
          low = low * __uint_as_float(both.x) + __uint_as_float(both.y);
          high = high * __uint_as_float(both.z) + __uint_as_float(both.w);
        }
        if constexpr (!kAligned) {
          if (row < room) to[row] = as_result(low);
          if (row + 1 < room) to[row + 1] = as_result(high);
        } else if constexpr (sizeof(T) == 4) {
          if (row < room) *reinterpret_cast<float2*>(to + row) = make_float2(low, high);
        } else {
          // Lanes trade pairs until each has 16 consecutive bytes, so that whole sectors are written.
          pairs[eighth][r % 4] = narrow_pair<T>(low, high);
          if (r % 4 == 3) {
            const uint4 eight = transpose_in_fours(pairs[eighth]);
            const int first = 8 * (r - 3 + member);
            if (first < room) *reinterpret_cast<uint4*>(to + first) = eight;
          }
        }
      }
    }
  }

  DEVICE static T as_result(f32 value) {
    if constexpr (kScaled<T>) {
      return narrow<T>(value);
    } else {
      return __float_as_int(value);
    }
  }
};

}  // namespace bnb
