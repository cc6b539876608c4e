// The tensor-core 4-bit product for every GPU from sm_80 on: all warps copy with cp.async, and
// multiply with mma.sync. See matmul4_tile.cuh for its contract.
//
// Launch   32 * row_warps << k_shift threads; 2 to 4 stages.
#include "matmul4/matmul4_mma.cuh"
#include "matmul4/matmul4_scales.cuh"
#include "matmul4/matmul4_streams.cuh"

namespace bnb {

// Waits until at most `pending` (up to 3) groups of copies are unfinished.
DEVICE void wait_for_copies(int pending) {
  if (pending < 2) {
    pending == 0 ? wait_for_copies<0>() : wait_for_copies<1>();
  } else {
    pending == 2 ? wait_for_copies<2>() : wait_for_copies<3>();
  }
}

// What is not copied stays as it was: any byte is a finite weight.
template <typename Tile>
DEVICE void copy(const WeightStream<Tile>& weights, int at, u32 slot) {
#pragma unroll
  for (int sweep = 0; sweep < WeightStream<Tile>::kSweeps; ++sweep) {
    if (at < weights.end[sweep]) copy_async(weights.place(slot, sweep), weights.source(at, sweep), true);
  }
}

// Past the end of K it writes zeros. Surplus tokens are left alone: they reach no output.
template <typename Tile>
DEVICE void copy(const ActivationStream<Tile>& x, int at, u32 slot) {
  const u32 step = x.sweep_tokens();
  const typename Tile::T* source = x.from + u32(at);
#pragma unroll 1
  for (u32 offset = x.to; offset < x.to_end; offset += step * 128, source += u64(step) * u32(x.tile.k)) {
    copy_async(slot + swizzle_activations(offset), source, at < x.end);
  }
}

template <typename Tile>
struct CopyFeed {
  const Tile& tile;
  const WeightStream<Tile> weights;
  const ActivationStream<Tile> activations;
  // Pairs of scales would be no quicker here.
  ScaleStream<SingleScales<Tile, Tile::kWarpGranules>> scales{tile, threadIdx.x, blockDim.x};
  u32 slot = shared_at(kSlotsOffset), free_slot = slot;
  int copied = 0;

  DEVICE u32 after(u32 at) const {
    const u32 first = shared_at(kSlotsOffset);
    return at == first + (tile.g.stages - 1) * tile.g.slot_bytes ? first : at + tile.g.slot_bytes;
  }

  // The table is built during a wait: for the previous kernel where a dependent launch can overlap it, else for the
  // copies.
  DEVICE void begin() {
    constexpr bool kOverlapsPrevious = __CUDA_ARCH__ >= 900;
    scales.prefetch();
    if (kOverlapsPrevious) tile.build_pair_table();
    wait_for_previous_kernel();
    admit_next_kernel();

    scales.begin();
#pragma unroll 1
    for (int i = 1; i < tile.g.stages; ++i) copy_next();
    if (!kOverlapsPrevious) tile.build_pair_table();
    wait_for_copies(tile.g.stages - 1);
    __syncthreads();
  }

  DEVICE void copy_next() {
    if (copied < tile.length) {
      copy(weights, copied, free_slot);
      copy(activations, copied, free_slot);
    }
    commit_copies();
    copied += tile.stage_k;
    free_slot = after(free_slot);
  }

  // One barrier says both that this stage has arrived and that the previous one is done with.
  DEVICE u32 acquire() {
    scales.decode_into(slot);
    scales.fetch_next();
    wait_for_copies(tile.g.stages - 2);
    __syncthreads();
    copy_next();
    return slot;
  }

  DEVICE void release() { slot = after(slot); }
};

template <typename T, int kTokens, int kGranule, int kWarpRows>
DEVICE void matmul4_portable(const T* x, const u8* packed, const Product<T>& p, const Array<f32, 16>& codebook,
                             f32 gain, f32* partials, const Geometry& g) {
  static_assert(kWarpRows == kWarp);  // so that a thread has one row's scales
  using Shape = Tile<T, kTokens, kGranule, kWarpRows, 1>;
  const Shape tile{p, codebook, gain, partials, g};
  if (tile.tokens == 0) return;
  CopyFeed<Shape> feed{tile, {tile, packed}, {tile, x}};
  const MmaMultiplier<Shape> multiplier{tile};
  typename Shape::Sums sums = {};
  feed.begin();
  multiplier.multiply(feed, sums);
  tile.finish(sums);
}

}  // namespace bnb
