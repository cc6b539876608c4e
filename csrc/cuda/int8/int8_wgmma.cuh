// What Hopper's int8 products share: their ring of stages, and some PTX instructions (sm_90a).
#pragma once

#include "ptx/ptx.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace bnb {

// A place in the ring of stages. The producers and the consumers each keep their own.
template <int kStages, int kStageBytes>
struct Ring {
  u8* memory;
  u32 barriers;  // kStages that tell of a full stage, then kStages that tell of an empty one
  u32 index, lap;

  DEVICE u8* pointer() const { return memory + index * kStageBytes; }
  DEVICE u32 stage() const { return shared_address(pointer()); }
  DEVICE u32 full() const { return barriers + 8 * index; }
  DEVICE u32 empty() const { return barriers + 8 * (kStages + index); }
  DEVICE void wait_until_full() const { wait_for_phase(full(), lap); }
  DEVICE void wait_until_empty() const { wait_for_phase(empty(), lap ^ 1); }
  DEVICE void advance() {
    index = index + 1 == kStages ? 0 : index + 1;
    lap ^= index == 0;
  }
};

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
