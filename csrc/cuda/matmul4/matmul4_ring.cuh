// How the 4-bit products for sm_90a are fed. A few extra warps drive TMA and decode the scales, so the others only
// multiply, each at its own pace. See matmul4_tile.cuh for its contract.
//
// Launch   row_warps << k_shift warps, then two or four feeding warps: enough that each thread has at most
//          eight scales in a stage.
// Needs    maps that see x as [k / 64][m][64] and packed as [k / 128][experts * n][64], with the planes
//          of one stage as their boxes. If k % 128 != 0, packed is one wide plane, and its box 64 bytes of that.
#pragma once

#include "matmul4/matmul4_scales.cuh"
#include "ptx/tma.cuh"

namespace bnb {

// Walks the ring of slots. Each has two barriers: one says that it is full, one that it is empty.
// Every thread arrives for itself, since racecheck does not follow an arrival on behalf of a warp.
struct Cursor {
  int index = 0;
  u32 parity = 0;

  DEVICE u32 slot(const Geometry& g) const { return shared_at(kSlotsOffset + index * g.slot_bytes); }
  DEVICE u32 full() const { return shared_at(kBarriersOffset + 16 * index); }
  DEVICE u32 empty() const { return full() + 8; }

  DEVICE void advance(const Geometry& g, int steps = 1) {
    index += steps;
    parity ^= index == g.stages;
    index = index == g.stages ? 0 : index;
  }
};

// Unlike __syncthreads, this may be reached through different branches.
DEVICE void meet_other_warps() { asm volatile("barrier.sync 1;" ::: "memory"); }

template <typename Columns, typename Tile>
DEVICE void fill_slots(const Tile& tile, const TensorMap& x, const TensorMap& packed) {
  const Geometry& g = tile.g;
  const u32 thread = threadIdx.x - kWarp * tile.multiplying_warps,
            threads = blockDim.x - kWarp * tile.multiplying_warps;
  const auto start_copies = [&](const Cursor& cursor, u32 at) {
    arrive_expecting(cursor.full(), (g.w_plane + 2 * g.x_plane) << g.k_shift);
    const u32 plane = (tile.first_k + at) / kWarpK;
    if (tile.k % kWarpK == 0) {
      copy_box(cursor.slot(g), packed, tile.first_stacked_row, plane, cursor.full());
    } else {
#pragma unroll 1
      for (int i = 0; i < 1 << g.k_shift; ++i) {
        copy_box(cursor.slot(g) + i * g.w_plane, packed, tile.first_stacked_row, 0, cursor.full(), 64 * (plane + i));
      }
    }
    copy_box(cursor.slot(g) + g.x_offset, x, tile.first_token, (tile.first_k + at) / 64, cursor.full());
  };

  // Until the previous kernel has ended, only L2 and our own shared memory may be touched.
  if (thread == 0) {
    prefetch_map(packed);
    prefetch_map(x);
#pragma unroll 1
    for (Cursor cursor; cursor.index < g.stages; ++cursor.index) {
      init_barrier(cursor.full(), 1 + threads);
      init_barrier(cursor.empty(), kWarp * tile.multiplying_warps);
    }
    publish_barriers();
  }
  __syncwarp();
  ScaleStream<Columns> scales(tile, thread, threads);
  scales.prefetch();
  wait_for_previous_kernel();
  admit_next_kernel();

  scales.begin();
  // The first stage gets a head start, since all warps wait for it and the others would delay it.
  if (thread == 0) start_copies({}, 0);
  __syncwarp();
  wait_for_copies<0>();
  meet_other_warps();

  Cursor cursor;
#pragma unroll 1
  for (int at = 0; at < tile.length; at += tile.stage_k, cursor.advance(g)) {
    wait_for_phase(cursor.empty(), cursor.parity ^ 1);
    if (thread == 0 && at > 0) start_copies(cursor, at);
    __syncwarp();
    scales.decode_into(cursor.slot(g));
    arrive_if(true, cursor.full());
    scales.fetch_next();
  }
}

// The multiplying warps' end of the ring.
struct RingFeed {
  const Geometry& g;
  Cursor acquired{}, released{};

  DEVICE u32 acquire() {
    const u32 slot = acquired.slot(g);
    wait_for_phase(acquired.full(), acquired.parity);
    acquired.advance(g);
    return slot;
  }

  // Gives back the oldest slot that this warp holds.
  DEVICE void release(bool holds_one = true) {
    arrive_if(holds_one, released.empty());
    released.advance(g, holds_one);
  }
};

// What the multiplying warps' sums start from.
struct NoTerms {
  template <typename Sums>
  DEVICE void start(Sums&) const {}
};

template <template <typename> class Multiplier, typename Tile, typename Terms = NoTerms>
DEVICE void multiply_tile(const Tile& tile, const TensorMap& x, const TensorMap& packed, const Terms& terms = {}) {
  if (tile.tokens == 0) return;
  typename Tile::Sums sums = {};
  if (tile.warp < tile.multiplying_warps) {
    const Multiplier<Tile> multiplier{tile};
    RingFeed feed{tile.g};
    tile.build_pair_table();
    wait_for_previous_kernel();
    admit_next_kernel();
    meet_other_warps();
    terms.start(sums);
    multiplier.multiply(feed, sums);
  } else if (PairedScales<Tile, 4>::serves(tile)) {
    fill_slots<PairedScales<Tile, 4>>(tile, x, packed);
  } else {
    fill_slots<SingleScales<Tile, 8>>(tile, x, packed);
  }
  tile.finish(sums);
}

}  // namespace bnb
