// The tensor-core 4-bit product for sm_75, which has no cp.async, no bf16 and 64 KB of shared memory.
// See matmul4_tile.cuh for its contract.
//
// The pair table leaves 30 KB for slots, so the stage in flight waits in registers, and one slot is enough.
// A second one saves a barrier in every stage.
//
// Launch   32 * row_warps << k_shift threads; 1 or 2 stages.
// Needs    enough warps to hold a stage's activations: 2 * row_warps * kTokenSweeps >= the tile's tokens.
#include "matmul4/matmul4_mma.cuh"
#include "matmul4/matmul4_scales.cuh"
#include "matmul4/matmul4_streams.cuh"

namespace bnb {

template <typename Tile>
struct RegisterFeed {
  static constexpr int kWeightSweeps = WeightStream<Tile>::kSweeps;
  static constexpr int kTokenSweeps = Tile::kTokens <= 8 ? 2 : Tile::kTokens <= 32 ? 4 : 8;

  const Tile& tile;
  const WeightStream<Tile> weights;
  const ActivationStream<Tile> x;
  ScaleStream<SingleScales<Tile, Tile::kWarpGranules>> scales{tile, threadIdx.x, blockDim.x};
  u32 slot = shared_at(kSlotsOffset);
  int at = 0;  // of the stage in the registers
  uint4 held_weights[kWeightSweeps] = {}, held_x[kTokenSweeps] = {};

  DEVICE u32 x_offset(int sweep) const { return x.to + sweep * x.sweep_tokens() * 128; }

  // Past the end of K, activations are zeros.
  DEVICE void fetch() {
#pragma unroll
    for (int sweep = 0; sweep < kWeightSweeps; ++sweep) {
      load_global_if(at < weights.end[sweep], weights.source(at, sweep), held_weights[sweep]);
    }
#pragma unroll
    for (int sweep = 0; sweep < kTokenSweeps; ++sweep) {
      const auto* source = x.from + u32(at) + u64(sweep * x.sweep_tokens()) * u32(tile.k);
      held_x[sweep] = {};
      load_global_if(at < x.end && x_offset(sweep) < x.to_end, source, held_x[sweep]);
    }
  }

  // What is not stored stays as it was: any byte is a finite weight, and surplus tokens reach no output.
  DEVICE void store() const {
#pragma unroll
    for (int sweep = 0; sweep < kWeightSweeps; ++sweep) {
      if (at < weights.end[sweep]) store_shared(weights.place(slot, sweep), held_weights[sweep]);
    }
#pragma unroll
    for (int sweep = 0; sweep < kTokenSweeps; ++sweep) {
      if (x_offset(sweep) < x.to_end) store_shared(slot + swizzle_activations(x_offset(sweep)), held_x[sweep]);
    }
  }

  DEVICE void begin() {
    scales.prefetch();
    fetch();
    tile.build_pair_table();
    scales.begin();
    __syncthreads();
  }

  DEVICE u32 acquire() {
    store();
    at += tile.stage_k;
    scales.decode_into(slot);
    fetch();
    scales.fetch_next();
    __syncthreads();
    return slot;
  }

  DEVICE void release() {
    if (tile.g.stages == 1) {
      __syncthreads();
    } else {
      slot = 2 * shared_at(kSlotsOffset) + tile.g.slot_bytes - slot;
    }
  }
};

template <typename T, int kTokens, int kGranule, int kWarpRows>
DEVICE void matmul4_turing(const T* x, const u8* packed, const Product<T>& p, const Array<f32, 16>& codebook, f32 gain,
                           f32* partials, const Geometry& g) {
  static_assert(kWarpRows == kWarp);  // so that a thread has one row's scales
  using Shape = Tile<T, kTokens, kGranule, kWarpRows, 1>;
  const Shape tile{p, codebook, gain, partials, g};
  if (tile.tokens == 0) return;
  RegisterFeed<Shape> feed{tile, {tile, packed}, {tile, x}};
  const MmaMultiplier<Shape> multiplier{tile};
  typename Shape::Sums sums = {};
  feed.begin();
  multiplier.multiply(feed, sums);
  tile.finish(sums);
}

}  // namespace bnb
