// The PTX instructions that only int8_wgmma.cu uses (sm_90a).
#pragma once

#include "wgmma.cuh"

#define BNB_SUMS_128                                                                                               \
  BNB_SUMS_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87"   \
              ",%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109" \
              ",%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

namespace bnb {

// sums (64 x 8 kTiles) += a (64x32, int8) * b^T, both described in shared memory.
template <int kTiles>
DEVICE void wgmma_64xNx32(i32 (&sums)[kTiles][4], u64 a, u64 b) {
  if constexpr (kTiles == 16) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" BNB_SUMS_64 "}, %64, %65, 1;"
                 : BNB_BIND_64("+r", sums, 0)
                 : "l"(a), "l"(b));
  } else {
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k32.s32.s8.s8 {" BNB_SUMS_128 "}, %128, %129, 1;"
                 : BNB_BIND_64("+r", sums, 0), BNB_BIND_64("+r", sums, 16)
                 : "l"(a), "l"(b));
  }
}

// Waits for all products, and keeps the compiler from reading the sums any earlier.
template <int kTiles>
DEVICE void wait_for_sums(i32 (&sums)[kTiles][4]) {
  wait_for_products<0>();
#pragma unroll
  for (int i = 0; i < kTiles; ++i) asm volatile("" : BNB_BIND_4("+r", sums, i)::"memory");
}

// A barrier for `kThreads` threads in whole warps. `__syncthreads` has number 0.
template <int kNumber, int kThreads>
DEVICE void synchronize_some() {
  asm volatile("bar.sync %0, %1;" ::"n"(kNumber), "n"(kThreads) : "memory");
}

// The copy engine takes another route to shared memory, and could overtake this thread's stores.
DEVICE void order_before_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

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
