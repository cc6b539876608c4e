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

// sums (64 x 8 kTiles) += a * b^T over 32 bytes of shared memory, which hold values of type T. For f32 they are tf32.
template <typename T, typename Sum, int kTiles>
DEVICE void wgmma_32_bytes(Sum (&sums)[kTiles][4], u64 a, u64 b) {
#define BNB_WGMMA(n, count, inputs, types, kind, options)                                              \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types " {" BNB_SUMS_##count "}, " inputs options \
               : BNB_BIND_##count(kind, sums, 0)                                                       \
               : "l"(a), "l"(b))
#define BNB_WGMMA_OF(types, kind, options)                     \
  if constexpr (kTiles == 16) {                                \
    BNB_WGMMA(128, 64, "%64, %65, ", types, kind, options);    \
  } else if constexpr (kTiles == 24) {                         \
    BNB_WGMMA(192, 96, "%96, %97, ", types, kind, options);    \
  } else if constexpr (kTiles == 28) {                         \
    BNB_WGMMA(224, 112, "%112, %113, ", types, kind, options); \
  } else {                                                     \
    static_assert(kTiles == 32);                               \
    BNB_WGMMA(256, 128, "%128, %129, ", types, kind, options); \
  }
  if constexpr (kSame<T, i8>) {
    BNB_WGMMA_OF("k32.s32.s8.s8", "+r", "1;")
  } else if constexpr (kSame<T, f32>) {
    BNB_WGMMA_OF("k8.f32.tf32.tf32", "+f", "1, 1, 1;")
  } else if constexpr (kSame<T, f16>) {
    BNB_WGMMA_OF("k16.f32.f16.f16", "+f", "1, 1, 1, 0, 0;")
  } else {
    BNB_WGMMA_OF("k16.f32.bf16.bf16", "+f", "1, 1, 1, 0, 0;")
  }
#undef BNB_WGMMA_OF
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
