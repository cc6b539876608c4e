// The PTX instructions that only int8_wgmma.cu uses (sm_90a).
#pragma once

#include "ptx/wgmma.cuh"

namespace bnb {

// sums (64 x 8 kTiles) += a * b^T over 32 bytes of shared memory: as codes or as tf32, by the type of the sums.
template <typename Sum, int kTiles>
DEVICE void wgmma_32_bytes(Sum (&sums)[kTiles][4], u64 a, u64 b) {
#define BNB_WGMMA(types, kind, options)                                                                   \
  if constexpr (kTiles == 16) {                                                                           \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128" types " {" BNB_SUMS_64 "}, %64, %65, " options    \
                 : BNB_BIND_64(kind, sums, 0)                                                             \
                 : "l"(a), "l"(b));                                                                       \
  } else {                                                                                                \
    asm volatile("wgmma.mma_async.sync.aligned.m64n256" types " {" BNB_SUMS_128 "}, %128, %129, " options \
                 : BNB_BIND_128(kind, sums, 0)                                                            \
                 : "l"(a), "l"(b));                                                                       \
  }
  if constexpr (kSame<Sum, i32>) {
    BNB_WGMMA("k32.s32.s8.s8", "+r", "1;")
  } else {
    BNB_WGMMA("k8.f32.tf32.tf32", "+f", "1, 1, 1;")
  }
#undef BNB_WGMMA
}

// A barrier for `kThreads` threads in whole warps. `__syncthreads` has number 0.
template <int kNumber, int kThreads>
DEVICE void synchronize_some() {
  asm volatile("bar.sync %0, %1;" ::"n"(kNumber), "n"(kThreads) : "memory");
}

// TMA and wgmma take another route to shared memory, and could overtake this thread's stores.
DEVICE void publish_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Move registers between warpgroups. Each names how many a thread has afterwards.
template <int kRegisters>
DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace bnb
