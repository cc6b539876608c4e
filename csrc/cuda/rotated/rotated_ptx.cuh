// The PTX instructions that only rotated_wgmma.cu uses (sm_90a).
#pragma once

#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace bnb {

// sums (64 x 8 kTiles) += a * b^T over 16 values of type T in shared memory.
template <typename T, int kTiles>
DEVICE void wgmma_16_values(f32 (&sums)[kTiles][4], u64 a, u64 b) {
#define BNB_WGMMA(type, n, count, inputs)                                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" BNB_SUMS_##count \
               "}, " inputs ", 1, 1, 1, 0, 0;"                                                       \
               : BNB_BIND_##count("+f", sums, 0)                                                     \
               : "l"(a), "l"(b))
#define BNB_WGMMA_OF(type)                   \
  if constexpr (kTiles == 16) {              \
    BNB_WGMMA(type, 128, 64, "%64, %65");    \
  } else {                                   \
    BNB_WGMMA(type, 256, 128, "%128, %129"); \
  }
  if constexpr (kSame<T, f16>) {
    BNB_WGMMA_OF("f16")
  } else {
    BNB_WGMMA_OF("bf16")
  }
#undef BNB_WGMMA_OF
#undef BNB_WGMMA
}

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

// Waits until all but the last `kPending` of this thread's boxes have been read from shared memory.
template <int kPending>
DEVICE void wait_for_stored_boxes() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace bnb
