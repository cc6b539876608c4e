// Quantizes and dequantizes the rows of a matrix, and finds its outlier columns.
#include "ptx/ptx.cuh"
#include "common/vector.cuh"

namespace bnb {

// Reads a matrix in groups of eight columns. Columns past the end read as zero.
template <typename T, bool kAligned>
struct Rows {
  const T* x;
  i32 k;

  DEVICE void read(i32 row, i32 column, f32 (&values)[8]) const {
    const T* from = x + i64(row) * k + column;
    if constexpr (kAligned) {
      Eight<T> stored;
      stored.load(from);
      stored.unpack(values);
    } else {
      load_some(from, k - column, values);
    }
  }

  // Shows `visit` the groups at (row, column) + i * (down, across) that lie in the first m rows.
  // Up to `kBatch` loads are in flight at once.
  template <int kBatch, typename Visit>
  DEVICE void walk(i32 row, i32 column, i32 down, i32 across, i32 m, Visit visit) const {
    constexpr int kCount = kAligned ? kBatch * 2 / sizeof(T) : 1;
#pragma unroll 1
    for (; row < m && column < k; row += kCount * down, column += kCount * across) {
      const auto present = [&](int i) { return row + i * down < m && column + i * across < k; };
      f32 values[8];
      if constexpr (kAligned) {
        const T* from = x + i64(row) * k + column;
        Eight<T> stored[kCount] = {};
#pragma unroll
        for (int i = 0; i < kCount; ++i, from += i64(down) * k + across) {
          if (present(i)) stored[i].load(from);
        }
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          if (!present(i)) break;
          stored[i].unpack(values);
          visit(values);
        }
      } else {
        read(row, column, values);
        visit(values);
      }
    }
  }

  // Bit i is set if column + i holds an outlier in one of the rows first, first + step, ... below m.
  DEVICE u32 scan(i32 first, i32 step, i32 m, i32 column, f32 threshold) const {
    f32 largest[8] = {};
    walk<8>(first, column, step, 0, m, [&](const f32(&values)[8]) {
#pragma unroll
      for (int i = 0; i < 8; ++i) largest[i] = fmaxf(largest[i], fabsf(values[i]));
    });
    u32 mask = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) mask |= u32(largest[i] >= threshold && column + i < k) << i;
    return mask;
  }
};

// Sets bit c % 32 of flags[c / 32] if |x[r, c]| >= threshold in any row r.
//
// Layout   x T[m, k]; flags u32[ceil(k / 32)], zero on entry
// Launch   a thread for every eight columns along x; the CTAs along y share out the rows.
template <typename T>
DEVICE void int8_flag(const T* x, u32* flags, i32 m, i32 k, f32 threshold) {
  admit_next_kernel();
  const i32 column = 8 * (blockIdx.x * blockDim.x + threadIdx.x);
  if (column >= k) return;
  const u32 mask = k % 8 == 0 && is_aligned(x, 16)
                       ? Rows<T, true>{x, k}.scan(blockIdx.y, gridDim.y, m, column, threshold)
                       : Rows<T, false>{x, k}.scan(blockIdx.y, gridDim.y, m, column, threshold);
  if (mask) atomicOr(flags + column / 32, mask << column % 32);
}

// The sum of `value` over this lane and all lower ones.
DEVICE i32 running_sum(i32 value) {
#pragma unroll
  for (int apart = 1; apart < kWarp; apart *= 2) {
    const i32 before = __shfl_up_sync(kAllLanes, value, apart);
    if (threadIdx.x % kWarp >= apart) value += before;
  }
  return value;
}

// Appends the columns in each thread's `mask` to the list, in thread order, and returns its new length.
DEVICE i32 append_columns(i32* list, i32 length, i32 column, u32 mask) {
  __shared__ i32 warp_totals[kWarp];
  if (!__syncthreads_or(mask)) return length;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const i32 end = running_sum(__popc(mask));
  if (lane == kWarp - 1) warp_totals[warp] = end;
  __syncthreads();
  const i32 total = lane < blockDim.x / kWarp ? warp_totals[lane] : 0, ends = running_sum(total);
  i32 position = length + __shfl_sync(kAllLanes, ends - total, warp) + end - __popc(mask);
  for (; mask; mask &= mask - 1) list[position++] = column + __ffs(mask) - 1;
  return length + __shfl_sync(kAllLanes, ends, kWarp - 1);
}

DEVICE u32 block_maximum(u32 value) {
  __shared__ u32 warp_maxima[kWarp];
  const auto across_warp = [](u32 mine) {
#pragma unroll
    for (int apart = kWarp / 2; apart; apart /= 2) mine = max(mine, __shfl_xor_sync(kAllLanes, mine, apart));
    return mine;
  };
  const int lane = threadIdx.x % kWarp;
  warp_maxima[threadIdx.x / kWarp] = across_warp(value);
  __syncthreads();
  return across_warp(lane < blockDim.x / kWarp ? warp_maxima[lane] : 0);
}

template <typename T, bool kAligned>
DEVICE void quantize_row(Rows<T, kAligned> rows, const u32* flags, i8* codes, f32* scales, i32* outliers, i32 m,
                         f32 threshold) {
  const i32 row = blockIdx.x, k = rows.k, stride = 8 * blockDim.x;
  u32 largest = 0;
  rows.template walk<4>(row, 8 * threadIdx.x, 0, stride, m, [&](const f32(&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = max(largest, fabsf(values[i]) >= threshold ? 0 : magnitude_bits(values[i]));
  });
  const f32 scale = __uint_as_float(block_maximum(largest));
  if (threadIdx.x == 0) scales[row] = scale;
  // Lifting keeps 127 / scale finite. Other unusable scales give NaN, which converts to code 0.
  const f32 lift = scale < 0x1p-100f ? 0x1p64f : 1.f;
  const f32 factor = __fdiv_rn(127.f, scale * lift);

  i32 length = 0;
#pragma unroll 1
  for (i32 first = 0; first < k; first += stride) {
    const i32 column = first + 8 * threadIdx.x;
    u32 mask = 0;
    if (column < k) {
      if (flags) {
        mask = flags[column / 32] >> column % 32 & 0xff;
      } else if (outliers) {
        mask = rows.scan(0, 1, m, column, threshold);
      }
      f32 values[8];
      rows.read(row, column, values);
      i8* to = codes + i64(row) * k + column;
      u32 words[2] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const i32 code = mask >> i & 1 ? 0 : __float2int_rn(values[i] * lift * factor);
        words[i / 4] |= u32(code & 0xff) << 8 * (i % 4);
        if (!kAligned && column + i < k) to[i] = i8(code);
      }
      if (kAligned) *reinterpret_cast<uint2*>(to) = make_uint2(words[0], words[1]);
    }
    if (outliers && row == 0) length = append_columns(outliers + 1, length, column, mask);
  }
  if (outliers && row == 0 && threadIdx.x == 0) outliers[0] = length;
}

// scales[r] = the largest |x[r, c]| below the threshold, and codes[r, c] = round(x[r, c] * (127 / scales[r])),
// or 0 in a column that holds an outlier.
//
// Layout   x T[m, k]; codes i8[m, k], 8-byte aligned; scales f32[m]
//          flags     from `int8_flag`, or null to have every CTA scan all rows itself
//          outliers  i32[1 + k], receives their count and then the columns, ascending
// Launch   a CTA of whole warps for each row.
// Needs    for no outliers: `flags` and `outliers` null, and a NaN threshold.
template <typename T>
DEVICE void int8_quantize(const T* x, const u32* flags, i8* codes, f32* scales, i32* outliers, i32 m, i32 k,
                          f32 threshold) {
  // In this order, so that the next kernel starts only when all before this one have ended.
  wait_for_previous_kernel();
  admit_next_kernel();
  if (k % 8 == 0 && is_aligned(x, 16)) {
    quantize_row(Rows<T, true>{x, k}, flags, codes, scales, outliers, m, threshold);
  } else {
    quantize_row(Rows<T, false>{x, k}, flags, codes, scales, outliers, m, threshold);
  }
}

// out[r, c] = codes[r, c] * scales[r] / 127.
//
// Layout   codes i8[m, k]; scales f32[m]; out T[m, k], 16-byte aligned
// Launch   a CTA for each row.
template <typename T>
DEVICE void int8_dequantize(const i8* codes, const f32* scales, T* out, i32 k) {
  const f32 scale = scales[blockIdx.x];
  const auto decode = [scale](i8 code) { return f32(code) * scale * (1.f / 127); };
  const i8* __restrict__ from = codes + i64(blockIdx.x) * k;
  T* __restrict__ to = out + i64(blockIdx.x) * k;
  if (k % 8 == 0 && is_aligned(codes, 8)) {
#pragma unroll 4
    for (i32 column = 8 * threadIdx.x; column < k; column += 8 * blockDim.x) {
      const uint2 words = __ldg(reinterpret_cast<const uint2*>(from + column));
      f32 values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = decode(i8((i < 4 ? words.x : words.y) >> 8 * (i % 4)));
      store_eight(to + column, values);
    }
  } else {
#pragma unroll 1
    for (i32 column = threadIdx.x; column < k; column += blockDim.x) to[column] = narrow<T>(decode(from[column]));
  }
}

}  // namespace bnb
