// Clusters: CTAs that run at the same time and reach each other's shared memory (sm_90). A lone CTA is one too.
#pragma once

#include "ptx/tma.cuh"

namespace bnb {

// Every thread of the cluster calls both, in this order.
DEVICE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Where the CTA of this `rank` has what lies at `address` here.
DEVICE u32 address_in(u32 rank, u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// `arrive_if` for a barrier from `address_in`.
DEVICE void arrive_there_if(bool wanted, u32 barrier) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(barrier),
               "r"(u32(wanted))
               : "memory");
}

// `copy_box` to the same place, and with the same barrier, in each CTA whose bit is set in `ranks`.
DEVICE void broadcast_box(u16 ranks, u32 to, const TensorMap& map, int row, int plane, u32 barrier, int byte) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%5, %2, %3}], [%4], %6;" ::"r"(to),
      "l"(&map), "r"(row), "r"(plane), "r"(barrier), "r"(byte), "h"(ranks)
      : "memory");
}

}  // namespace bnb
