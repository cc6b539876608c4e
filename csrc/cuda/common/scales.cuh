// Block scales, plain or nested. The counterpart of `bnb_core.formats.scales.Scales`.
#pragma once

#include "ptx/ptx.cuh"
#include "table.cuh"

namespace bnb {

struct Scales : table::Scales {
  // What memory holds for one block. Fetching and decoding are apart so that work can hide the latency.
  struct Stored {
    f32 absmax;
    u32 code;
  };

  DEVICE f32 offset() const { return codes ? *offset_pointer : 0.f; }

  template <typename Index>
  DEVICE Stored fetch(Index block) const {
    return {absmax[block >> group_shift], codes ? codes[block] : 0u};
  }

  // What is not fetched stays as it was.
  DEVICE void fetch_if(bool wanted, u32 block, Stored& stored) const {
    load_global_if(wanted, absmax + (block >> group_shift), stored.absmax);
    load_global_if(wanted && codes, codes + block, stored.code);
  }

  DEVICE void prefetch(u32 block) const {
    if (codes) prefetch_to_l2(codes + block);
    prefetch_to_l2(absmax + (block >> group_shift));
  }

  // The stored format rounds the product before the sum, so this must not become an FMA.
  static DEVICE f32 combine(f32 entry, f32 absmax, f32 offset) { return __fadd_rn(__fmul_rn(entry, absmax), offset); }

  DEVICE f32 decode(Stored stored, f32 offset) const {
    return codes ? combine(codebook[stored.code], stored.absmax, offset) : stored.absmax;
  }
};

}  // namespace bnb
