// The tables by which the large and the transposed 4-bit products decode. They begin a CTA's shared memory:
//   pairs           u32[256][32]: the two weights that a byte stands for, once for each lane so that banks never
//   conflict scale codebook  f32[256]
#pragma once

#include "matmul4/product.cuh"
#include "ptx/ptx.cuh"

namespace bnb {

constexpr u32 kPairsBytes = 256 * kWarp * 4;
static_assert(kTablesBytes == kPairsBytes + 256 * 4);

DEVICE u8* dynamic_shared() {
  extern __shared__ __align__(1024) u8 bytes[];
  return bytes;
}

// Makes a value opaque, so that it stays in a register and is not worked out again in every stage.
DEVICE u32 kept(u32 value) { return __shfl_sync(kAllLanes, value, threadIdx.x); }

// Loads four 8x8 matrices of 16-bit units. Lane l gives the address of row l % 8 of matrix l / 8, and receives
// unit l / 4 of rows l % 4 * 2 and l % 4 * 2 + 1 of each.
DEVICE void load_columns(u32 (&words)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address));
}

struct PairTable {
  const u32 mine = kept(shared_address(dynamic_shared()) + threadIdx.x % kWarp * 4);

  // The first `warps` warps call this. The table holds the codebook times `gain`, chosen so that it rounds well.
  template <typename T>
  static DEVICE void build(const Weight& weight, const Array<f32, 16>& codebook, f32 gain, u32 warps) {
    const u32 lane = threadIdx.x % kWarp;
    if (weight.custom_codebook) wait_for_previous_kernel();
    const f32 value = gain * (weight.custom_codebook ? weight.custom_codebook[lane % 16] : codebook[lane % 16]);
#pragma unroll 2
    for (u32 first = threadIdx.x / kWarp * 4; first < 256; first += 4 * warps) {
      const u32 byte = first + lane / 8;
      const u32 entry =
          narrow_pair<T>(__shfl_sync(kAllLanes, value, byte / 16), __shfl_sync(kAllLanes, value, byte % 16));
      reinterpret_cast<uint4*>(dynamic_shared())[8 * first + lane] = make_uint4(entry, entry, entry, entry);
    }
  }

  // Two neighbours in a row: those of the byte of `word` where `selector` has 128. One dp4a yields the address.
  DEVICE u32 along_row(u32 word, u32 selector) const { return load_shared(add_bytes(word, selector, mine)); }

  // Two neighbours in a column. `word` is from `load_columns`, so it has four columns of two rows.
  DEVICE u32 along_column(u32 word, int column) const {
    return along_row((column % 2 ? word << 4 : word) & 0xf0f0f0f0, 0x00080080u << column / 2 * 8);
  }
};

// Decodes scales by the codebook in shared memory. Plain ones decode like nested ones, with code 0 standing for 1.
struct ScaleTable : Scales {
  // The first 256 threads call this, after `wait_for_previous_kernel`.
  DEVICE void build() const {
    reinterpret_cast<f32*>(dynamic_shared() + kPairsBytes)[threadIdx.x] = codes ? codebook[threadIdx.x] : 1.f;
  }

  // The block of the `granule`-th 64 weights.
  DEVICE u32 block_of(u32 granule) const { return granule >> (block_shift - 6); }

  DEVICE f32 decode(Stored stored, f32 offset) const {
    const u32 entry = load_shared(shared_address(dynamic_shared()) + kPairsBytes + 4 * stored.code);
    return combine(__uint_as_float(entry), stored.absmax, offset);
  }
};

}  // namespace bnb
