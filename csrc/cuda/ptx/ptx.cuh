// Named wrappers for the PTX instructions that more than one family uses.
#pragma once

#include "common/types.cuh"

namespace bnb {

// Under programmatic dependent launch, a kernel must call this before it reads or writes global memory: the previous
// kernel may still be writing its inputs, or reading the memory that became its output.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets a following kernel with programmatic dependent launch take whatever room the multiprocessors have.
DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Safe before `wait_for_previous_kernel`, since L2 is coherent.
DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Predicated, so that they do not split the caller's loop into branches. Unless `wanted`, `to` stays as it was.
DEVICE void load_global_if(bool wanted, const f32* from, f32& to) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.f32 %0, [%1];}"
               : "+f"(to)
               : "l"(from), "r"(u32(wanted)));
}

DEVICE void load_global_if(bool wanted, const u8* from, u32& to) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.L2::128B.u8 %0, [%1];}"
               : "+r"(to)
               : "l"(from), "r"(u32(wanted)));
}

DEVICE void load_global_if(bool wanted, const void* from, uint2& to) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.L2::128B.v2.u32 {%0, %1}, [%2];}"
               : "+r"(to.x), "+r"(to.y)
               : "l"(from), "r"(u32(wanted)));
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

DEVICE u32 load_shared(u32 address) {
  u32 word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address));
  return word;
}

DEVICE void store_shared(u32 address, f32 value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

DEVICE void store_shared(u32 address, float2 v) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(v.x), "f"(v.y) : "memory");
}

DEVICE float2 load_shared_floats(u32 address) {
  float2 v;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(v.x), "=f"(v.y) : "r"(address));
  return v;
}

DEVICE uint4 load_shared_vector(u32 address) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(address));
  return v;
}

DEVICE void store_shared(u32 address, uint4 v) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

#if __CUDA_ARCH__ >= 800

// Starts a 16-byte copy into shared memory that bypasses L1. Unless `valid`, it writes zeros and reads nothing.
DEVICE void copy_async(u32 to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0)
               : "memory");
}

DEVICE void copy_word_async(u32 to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `kPending` of this thread's committed groups are unfinished.
template <int kPending>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

#else

// Without cp.async, a copy has ended when it returns.
DEVICE void copy_word_async(u32 to, const void* from) { store_shared(to, *static_cast<const f32*>(from)); }
DEVICE void commit_copies() {}

#endif  // __CUDA_ARCH__ >= 800

#if __CUDA_ARCH__ >= 750

// The first half of a copy into shared memory that passes through registers. It leaves L1 to other data.
DEVICE void load_global_if(bool wanted, const void* from, uint4& to) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(to.x), "+r"(to.y), "+r"(to.z), "+r"(to.w)
      : "l"(from), "r"(u32(wanted)));
}

// Loads four 8x16-byte matrices. Lane l gives the address of row l % 8 of matrix l / 8, and
// receives word l % 4 of row l / 4 of each.
DEVICE void load_matrices(u32 (&words)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address));
}

// `sum` plus each byte of `word` times the same byte of `factors`.
DEVICE u32 add_bytes(u32 word, u32 factors, u32 sum) {
  asm("dp4a.u32.u32 %0, %1, %2, %3;" : "=r"(sum) : "r"(word), "r"(factors), "r"(sum));
  return sum;
}

template <typename T>
DEVICE u32 multiply_pairs(u32 a, u32 b) {
  if constexpr (kSame<T, f16>) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    // Before sm_90 there is no `mul` for this type, so it adds -0.
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000u));
  }
  return a;
}

// sum (16x8, fp32) += a (16x16) * b (16x8), for T = f16 or, from sm_80 on, bf16.
template <typename T>
DEVICE void mma_16x8x16(f32 (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ < 800
  static_assert(kSame<T, f16>);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
  }
#else
#define BNB_MMA(type)                                          \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type   \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"               \
      " {%8, %9}, {%0, %1, %2, %3};"                           \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<T, f16>) {
    BNB_MMA("f16");
  } else {
    BNB_MMA("bf16");
  }
#undef BNB_MMA
#endif
}

#endif  // __CUDA_ARCH__ >= 750

}  // namespace bnb
