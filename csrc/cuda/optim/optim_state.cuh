// The two ways that optimizer state is stored: as fp32, or as a byte an element and an absmax a block.
//
// All threads of a CTA construct one for each chunk. Then come `fetch`, which starts the loads, then `decode`, then
// `store`. All lanes of a warp call them together. Elements that do not exist read as zero. `kDense` promises that all
// exist, aligned, and `allows_dense`.
#pragma once

#include "common/nearest.cuh"
#include "optim/optim_tensors.cuh"

namespace bnb {

template <int kStates>
struct FloatState {
  using Element = f32;
  struct Fetched {
    f32 values[kStates][8];
  };

  DEVICE FloatState(const volatile Operands&, bool) {}

  static constexpr bool allows_dense = true;

  template <bool kDense>
  DEVICE Fetched fetch(const volatile Operands& row, i64 first, u32 exists) const {
    Fetched fetched;
#pragma unroll
    for (int k = 0; k < kStates; ++k) {
      const f32* at = global<f32>(row.states[k]) + first;
      if constexpr (kDense) {
        load_dense(at, fetched.values[k]);
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) fetched.values[k][i] = exists >> i & 1 ? at[lane_offset(i)] : 0.f;
      }
    }
    return fetched;
  }

  DEVICE f32 decode(const Fetched& fetched, int k, int i) const { return fetched.values[k][i]; }

  template <bool kDense, int k>
  DEVICE void store(const volatile Operands& row, i64 first, u32 exists, f32 (&x)[8]) const {
    f32* at = global<f32>(row.states[k]) + first;
    if constexpr (kDense) {
      store_dense(at, x);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (exists >> i & 1) at[lane_offset(i)] = x[i];
      }
    }
  }
};

// An ascending codebook in shared memory.
template <bool kSigned>
struct Codebook {
  f32 values[256];
  i32 boundaries[256];
  BucketTable<kSigned ? 6 : 7, kSigned> table;
  bool is_exact;

  static DEVICE Codebook& shared() {
    __shared__ Codebook codebook;
    return codebook;
  }

  // All threads of the CTA call this. Returns whether the table is exact, as it is for the dynamic codebooks.
  DEVICE bool become(const f32* from, bool is_first) {
    const auto differs = [&] { return __float_as_uint(values[threadIdx.x]) != __float_as_uint(from[threadIdx.x]); };
    if (!is_first && !__syncthreads_or(threadIdx.x < 256 && differs())) return is_exact;
    if (threadIdx.x < 256) {
      values[threadIdx.x] = from[threadIdx.x];
      if (threadIdx.x > 0) boundaries[threadIdx.x] = boundary(from, threadIdx.x);
    }
    __syncthreads();
    const bool exact = table.build(boundaries);
    if (threadIdx.x == 0) is_exact = exact;
    return exact;
  }
};

DEVICE u32 warp_maximum(u32 x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, x);
#else
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) x = max(x, __shfl_xor_sync(kAllLanes, x, distance));
  return x;
#endif
}

// Only state number 1 has the unsigned codebook.
template <int kStates>
struct ByteState {
  using Element = u8;
  struct Fetched {
    u32 codes[kStates][2];
    f32 absmax[kStates];
    u32 exists;
  };

  bool allows_dense;
  u32 last_negative;  // the highest code of the signed codebook that is below zero

  // Each row names its own codebooks, which are nearly always equal to the last row's, whose tables then serve.
  DEVICE ByteState(const volatile Operands& row, bool is_first) {
    auto& with_sign = Codebook<true>::shared();
    allows_dense = with_sign.become(global<f32>(row.codebooks[0]), is_first);
    if constexpr (kStates > 1)
      allows_dense &= Codebook<false>::shared().become(global<f32>(row.codebooks[1]), is_first);
    last_negative = __syncthreads_count(threadIdx.x < 256 && with_sign.values[threadIdx.x] < 0.f) - 1;
  }

  template <bool kDense>
  DEVICE Fetched fetch(const volatile Operands& row, i64 first, u32 exists) const {
    Fetched fetched = {{}, {}, exists};
#pragma unroll
    for (int k = 0; k < kStates; ++k) {
      const u8* at = global<u8>(row.states[k]) + first;
      fetched.absmax[k] = global<f32>(row.absmax[k])[u64(first) / kBlock];
#pragma unroll
      for (int i = 0; i < 8; i += kDense ? 4 : 1) {
        if (kDense) {
          fetched.codes[k][i / 4] = *reinterpret_cast<const u32*>(at + lane_offset(i));
        } else if (exists >> i & 1) {
          fetched.codes[k][i / 4] |= u32(at[lane_offset(i)]) << 8 * (i % 4);
        }
      }
    }
    return fetched;
  }

  DEVICE f32 decode(const Fetched& fetched, int k, int i) const {
    const f32* values = k == 1 ? Codebook<false>::shared().values : Codebook<true>::shared().values;
    const u32 code = __byte_perm(fetched.codes[k][i / 4], 0, 0x4440 + i % 4);
    return fetched.exists >> i & 1 ? __fmul_rn(values[code], fetched.absmax[k]) : 0.f;
  }

  // Needs zeros in the elements that do not exist.
  template <bool kDense, int k>
  DEVICE void store(const volatile Operands& row, i64 first, u32 exists, f32 (&x)[8]) const {
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) bits = max(bits, magnitude_bits(x[i]));
    const f32 absmax = __uint_as_float(warp_maximum(bits));
    if (threadIdx.x % kWarp == 0) global<f32>(row.absmax[k])[u64(first) / kBlock] = absmax;
    Normalizer{absmax}(x);

    const auto& codebook = Codebook<k != 1>::shared();
    const auto encode = [&](f32 value) {
      const u32 code = kDense ? codebook.table(value) : search(codebook.boundaries, ordered(value));
      // A negative value never rounds up to zero, so momentum keeps its direction.
      return k != 1 && value < 0.f ? min(code, last_negative) : code;
    };
    u8* at = global<u8>(row.states[k]) + first;
    if constexpr (kDense) {
#pragma unroll
      for (int i = 0; i < 8; i += 4) {
        *reinterpret_cast<u32*>(at + lane_offset(i)) =
            ((encode(x[i + 3]) * 256 + encode(x[i + 2])) * 256 + encode(x[i + 1])) * 256 + encode(x[i]);
      }
    } else {
      map_rolled(x, [&](int i, f32 value) {
        if (exists >> i & 1) at[lane_offset(i)] = encode(value);
        return value;
      });
    }
  }
};

}  // namespace bnb
