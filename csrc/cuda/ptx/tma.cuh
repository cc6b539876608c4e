// Hopper's Tensor Memory Accelerator (TMA), and the shared-memory barriers that it signals.
#pragma once

#include "common/types.cuh"

namespace bnb {

// A CUtensorMap. It must be a __grid_constant__ parameter.
struct __align__(64) TensorMap {
  u64 opaque[16];
};

DEVICE void init_barrier(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes initialised barriers visible to TMA.
DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Predicated, because a branch among running wgmma instructions makes ptxas serialize them.
DEVICE void arrive_if(bool wanted, u32 barrier) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(barrier),
               "r"(u32(wanted))
               : "memory");
}

// Arrives, and makes the phase wait for `bytes` more to be copied.
DEVICE void arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Waits until the phase of this parity has completed. On a new barrier, parity 1 returns at once.
DEVICE void wait_for_phase(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}" ::"r"(
          barrier),
      "r"(parity)
      : "memory");
}

// Copies the box at (byte, row, plane) of a 3-D map. What lies outside the tensor arrives as zeros.
DEVICE void copy_box(u32 to, const TensorMap& map, int row, int plane, u32 barrier, int byte = 0) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%5, %2, %3}], [%4];" ::
          "r"(to),
      "l"(&map), "r"(row), "r"(plane), "r"(barrier), "r"(byte)
      : "memory");
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

}  // namespace bnb
