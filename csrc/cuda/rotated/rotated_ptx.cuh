// The PTX instructions that only rotated_wgmma.cu uses (sm_90a).
#pragma once

#include "ptx/tma.cuh"

namespace bnb {

// The inverse of `load_matrices`.
DEVICE void store_matrices(u32 address, const u32 (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Starts to write a box of a matrix, or to add it to what is there. What lies outside the matrix is dropped.
DEVICE void store_box(bool adds, const TensorMap& map, int row, int column, u32 from) {
#define BNB_STORE(instruction, operation)                                       \
  asm volatile(instruction ".async.bulk.tensor.3d.global.shared::cta" operation \
                           ".bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map), \
               "r"(column), "r"(row), "r"(0), "r"(from)                         \
               : "memory")
  if (adds) {
    BNB_STORE("cp.reduce", ".add");
  } else {
    BNB_STORE("cp", "");
  }
#undef BNB_STORE
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until this thread's boxes have been read from shared memory.
DEVICE void wait_for_stored_boxes() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

}  // namespace bnb
