// The PTX instructions of the int8 tensor-core kernels (sm_75 and later).
//
// Both products take 32 bytes of each operand's rows, in the same registers, and lay out their sums alike.
// So one piece of code can multiply codes and then, into the same sums, outlier columns. Those are
// tf32, which holds every code, fp16 and bf16 value exactly. sm_75 has no tf32, and uses fp32.
#pragma once

#include "common/types.cuh"

namespace bnb {

#if __CUDA_ARCH__ >= 800

// sum (16x8) += a (16x32, int8) * b (32x8)
DEVICE void mma_32_bytes(i32 (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// sum (16x8) += a (16x8, tf32) * b (8x8)
DEVICE void mma_32_bytes(f32 (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
      " {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE u32 as_tf32(f32 value) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

#else

// sum (8x8) += a (8x16, int8) * b (16x8). `sum` is a lane's two neighbouring ones.
DEVICE void mma_16_bytes(i32* sum, u32 a, u32 b) {
  asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
               : "+r"(sum[0]), "+r"(sum[1])
               : "r"(a), "r"(b));
}

// sum (16x8) += a (16x32, int8) * b (32x8)
DEVICE void mma_32_bytes(i32 (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#pragma unroll
  for (int i = 0; i < 4; ++i) mma_16_bytes(sum + i % 2 * 2, a[i], i < 2 ? b0 : b1);
}

// sum (16x8) += a (16x8, fp32) * b (8x8), without tensor cores.
// Lane 4 * g + j has columns j and j + 4 of each operand's row g.
DEVICE void mma_32_bytes(f32 (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const auto of = [](u32 word, int row, int j) { return __uint_as_float(__shfl_sync(kAllLanes, word, 4 * row + j)); };
  const int group = threadIdx.x % kWarp / 4, member = threadIdx.x % 4;
#pragma unroll 1
  for (int j = 0; j < 4; ++j) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const f32 upper = of(a[2 * half], group, j), lower = of(a[2 * half + 1], group, j);
      const f32 left = of(half ? b1 : b0, 2 * member, j), right = of(half ? b1 : b0, 2 * member + 1, j);
      sum[0] += upper * left, sum[1] += upper * right, sum[2] += lower * left, sum[3] += lower * right;
    }
  }
}

DEVICE u32 as_tf32(f32 value) { return __float_as_uint(value); }

#endif  // __CUDA_ARCH__ >= 800

DEVICE u32 as_tf32(i8 code) { return __float_as_uint(f32(code)); }
DEVICE u32 as_tf32(f16 value) { return __float_as_uint(widen(value)); }
DEVICE u32 as_tf32(bf16 value) { return __float_as_uint(widen(value)); }

// What a load does with L1.
enum class Caching {
  kKeep,
  kOnce,    // leaves it to other data
  kBypass,  // is slower, but cannot meet a stale line before `wait_for_previous_kernel`
};

template <Caching kCaching>
DEVICE uint4 load_vector(const void* from) {
  uint4 v;
#define BNB_LOAD(policy)                                                     \
  asm volatile("ld.global" policy ".L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];" \
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)                  \
               : "l"(from))
  if constexpr (kCaching == Caching::kOnce) {
    BNB_LOAD(".L1::no_allocate");
  } else if constexpr (kCaching == Caching::kBypass) {
    BNB_LOAD(".cg");
  } else {
    v = *static_cast<const uint4*>(from);
  }
#undef BNB_LOAD
  return v;
}

}  // namespace bnb
