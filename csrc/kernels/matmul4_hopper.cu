// The tensor-core 4-bit product for sm_90a: one extra warp drives the tensor copy engine, so the
// others only multiply, each at its own pace. See matmul4_tile.cuh for its contract.
//
// Launch   32 * (row_warps << k_shift) + 32 threads; up to 32 stages.
// Needs    k % 128 == 0. The maps see x as [k / 64][m][64] and packed as [k / 128][n][64], and
//          their boxes are the planes of one stage.
#include "matmul4_mma.cuh"
#include "matmul4_scales.cuh"
#include "matmul4_wgmma.cuh"
#include "tma.cuh"

namespace bnb {

// One barrier says that a span's scales are decoded; then each slot has a pair, `full` and `empty`.
DEVICE u32 scaled_barrier() { return shared_at(kBarriersOffset); }
DEVICE u32 full_barrier(int slot) { return shared_at(kBarriersOffset + 16 + 16 * slot); }
DEVICE u32 empty_barrier(int slot) { return full_barrier(slot) + 8; }

// Unlike __syncthreads, this may be reached through different branches.
DEVICE void meet_other_warps() { asm volatile("barrier.sync 1;" ::: "memory"); }

// Walks the ring of slots.
struct Cursor {
  int index = 0;
  u32 parity = 0;

  DEVICE void advance(int stages, int steps = 1) {
    index += steps;
    parity ^= index == stages;
    index = index == stages ? 0 : index;
  }
};

template <typename Tile>
struct TensorProducer {
  const Tile& tile;
  const TensorMap& x;
  const TensorMap& packed;
  Cursor cursor{};
  int copied = 0;

  // Fills the ring. One thread calls this, and then `refill`.
  DEVICE void begin() {
    const int ring_k = min(tile.length, tile.g.stages * tile.stage_k);
    // Until the previous kernel has ended, only L2 and our own shared memory may be touched.
    prefetch_map(x);
    prefetch_map(packed);
    init_barrier(scaled_barrier(), tile.multiplying_warps);
#pragma unroll 1
    for (int slot = 0; slot < tile.g.stages; ++slot) {
      init_barrier(full_barrier(slot), 1);
      init_barrier(empty_barrier(slot), tile.multiplying_warps);
    }
    publish_barriers();
    wait_for_previous_kernel();
#pragma unroll 1
    while (copied < ring_k) copy_next();
  }

  DEVICE void refill() {
#pragma unroll 1
    while (copied < tile.length) {
      wait_for_phase(empty_barrier(cursor.index), cursor.parity ^ 1);
      copy_next();
    }
  }

  DEVICE void copy_next() {
    const u32 slot = shared_at(kSlotsOffset + cursor.index * tile.g.slot_bytes), full = full_barrier(cursor.index);
    const u32 at = tile.first_k + copied;
    arrive_expecting(full, (tile.g.w_plane + 2 * tile.g.x_plane) << tile.g.k_shift);
    copy_box(slot, packed, tile.first_row, at / kWarpK, full);
    copy_box(slot + tile.g.x_offset, x, tile.first_token, at / 64, full);
    copied += tile.stage_k;
    cursor.advance(tile.g.stages);
  }
};

template <typename Tile>
struct TensorFeed {
  const Tile& tile;
  ScaleStream<Tile> scales{tile};
  Cursor acquired{}, released{};

  DEVICE void arrive_as_warp(u32 barrier, bool wanted = true) const {
    __syncwarp();
    arrive_if(wanted && tile.lane == 0, barrier);
  }

  // Waits for the next stage, and returns its slot. A warp reports on the scales as soon as it holds
  // the last of this span's and has written its last for the next, so the warps may drift a stage apart.
  DEVICE u32 acquire(typename Tile::LaneScales& into) {
    if (scales.starts_span()) wait_for_phase(scaled_barrier(), scales.stage >> scales.shift & 1);
    tile.load_scales(scales.planes(), into);
    scales.advance();
    arrive_as_warp(scaled_barrier(), scales.starts_span());

    const u32 slot = shared_at(kSlotsOffset + acquired.index * tile.g.slot_bytes);
    wait_for_phase(full_barrier(acquired.index), acquired.parity);
    acquired.advance(tile.g.stages);
    return slot;
  }

  // Gives back the oldest slot that this warp holds.
  DEVICE void release(bool holds_one = true) {
    arrive_as_warp(empty_barrier(released.index), holds_one);
    released.advance(tile.g.stages, holds_one);
  }
};

template <template <typename> class Multiplier, typename Tile>
DEVICE void multiply_tile(const Tile& tile, const TensorMap& x, const TensorMap& packed) {
  const bool produces = threadIdx.x == kWarp * tile.multiplying_warps;
  const bool multiplies = tile.warp < tile.multiplying_warps;
  TensorProducer<Tile> producer{tile, x, packed};
  TensorFeed<Tile> feed{tile};
  const Multiplier<Tile> multiplier{tile};
  typename Tile::Sums sums = {};

  if (multiplies) {
    feed.scales.prefetch();
    tile.build_pair_table();
    wait_for_previous_kernel();
    if ((tile.g.flags & 3) == 0) admit_next_kernel();
    feed.scales.begin([] {
      wait_for_copies<0>();
      meet_other_warps();
    });
    feed.arrive_as_warp(scaled_barrier());
    multiplier.multiply(feed, sums);
  } else {
    if (produces) producer.begin();
    __syncwarp();
    if ((tile.g.flags & 3) == 0) admit_next_kernel();
    meet_other_warps();
    if (produces) producer.refill();
    __syncwarp();
  }
  tile.finish(sums);
}

template <typename T, int kTokens, int kGranule>
DEVICE void matmul4_tma(const TensorMap& x, const TensorMap& packed, TILE_PARAMS) {
  multiply_tile<MmaMultiplier>(Tile<T, kTokens, kGranule, 1>{TILE_ARGS}, x, packed);
}

template <typename T, int kTokens, int kGranule>
DEVICE void matmul4_wgmma(const TensorMap& x, const TensorMap& packed, TILE_PARAMS) {
  multiply_tile<WgmmaMultiplier>(Tile<T, kTokens, kGranule, 4>{TILE_ARGS}, x, packed);
}

}  // namespace bnb
