// The LLM.int8 product for many tokens, by Hopper's copy engine and warpgroup products. See int8_tile.cuh.
#include "int8_tile.cuh"
#include "int8_wgmma.cuh"
#include "tma.cuh"

namespace bnb {

constexpr int kConsumers = kTileWarps * kWarp, kProducers = 128;

// A place in the ring of stages. The producers and the consumers each keep their own.
template <int kStages, int kStageBytes>
struct Ring {
  u8* memory;
  u32 barriers;  // kStages that tell of a full stage, then kStages that tell of an empty one
  u32 index, lap;

  DEVICE u8* pointer() const { return memory + index * kStageBytes; }
  DEVICE u32 stage() const { return shared_address(pointer()); }
  DEVICE u32 full() const { return barriers + 8 * index; }
  DEVICE u32 empty() const { return barriers + 8 * (kStages + index); }
  DEVICE void wait_until_full() const { wait_for_phase(full(), lap); }
  DEVICE void wait_until_empty() const { wait_for_phase(empty(), lap ^ 1); }
  DEVICE void advance() {
    index = index + 1 == kStages ? 0 : index + 1;
    lap ^= index == 0;
  }
};

// For each tile, fills stages with codes and then with outlier columns. Only the first thread follows the ring's
// barriers; the others join it to gather.
template <typename Part, typename T, typename Stages>
DEVICE void produce(const Product<T>& p, const TensorMap& codes, const TensorMap& weight, Stages ring) {
  const bool leads = threadIdx.x == kConsumers;
  const i32 count = p.outlier_count();
  for (u32 index = blockIdx.x; index < Part::down(p) * Part::across(p); index += gridDim.x) {
    const Part tile(p, index);
#pragma unroll 1
    for (int plane = 0; plane < p.k / kTileDepth; ++plane, ring.advance()) {
      if (leads) {
        ring.wait_until_empty();
        arrive_expecting(ring.full(), Part::kStageBytes);
        copy_box(ring.stage(), codes, tile.first_token, plane, ring.full());
        copy_box(ring.stage() + kTileTokens * kTileDepth, weight, tile.first_row, plane, ring.full());
      }
      __syncwarp();
    }
#pragma unroll 1
    for (i32 first = 0; first < count; first += kWarp, ring.advance()) {
      const i32 column = p.outlier_column(first + threadIdx.x % kWarp, count);
      if (leads) ring.wait_until_empty();
      __syncwarp();
      synchronize_some<1, kProducers>();
      tile.template gather_outliers<kProducers / kWarp>(ring.pointer(), column);
      order_before_copy_engine();
      synchronize_some<1, kProducers>();
      arrive_if(leads, ring.full());
    }
  }
}

// Each of two warpgroups takes 64 tokens of every tile.
template <typename Part, typename T, typename Stages>
DEVICE void consume(const Product<T>& p, Stages ring) {
  constexpr int kRowTiles = Part::kWidth / 8;
  // One warpgroup may be a tile ahead of the other.
  __shared__ __align__(16) float2 rows[2][Part::kWidth];
  const bool leads = threadIdx.x % kWarp == 0;
  const i32 count = p.outlier_count();
  int turn = 0;
  for (u32 index = blockIdx.x; index < Part::down(p) * Part::across(p); index += gridDim.x, turn ^= 1) {
    const Part tile(p, index);
    const typename Part::Factors factors = tile.read_factors();

    i32 sums[1][kRowTiles][4] = {};
    u32 in_use = 0;
#pragma unroll 1
    for (int plane = 0; plane < p.k / kTileDepth; ++plane, ring.advance()) {
      const u32 tokens = ring.stage() + threadIdx.x / 128 * 64 * kTileDepth;
      const u32 weights = ring.stage() + kTileTokens * kTileDepth;
      ring.wait_until_full();
      begin_products();
#pragma unroll
      for (int byte = 0; byte < kTileDepth; byte += 32) {
        wgmma_64xNx32(sums[0], describe_operand(tokens + byte), describe_operand(weights + byte));
      }
      commit_products();
      wait_for_products<1>();
      arrive_if(leads && plane > 0, in_use);
      in_use = ring.empty();
    }
    wait_for_sums(sums[0]);
    arrive_if(leads, in_use);

    f32 values[1][kRowTiles][4];
    Part::scale_by_token(values, sums, factors);
#pragma unroll 1
    for (i32 first = 0; first < count; first += kWarp, ring.advance()) {
      ring.wait_until_full();
      Part::multiply_outliers(values, ring.stage(), count - first);
      __syncwarp();
      arrive_if(leads, ring.empty());
    }
    if (threadIdx.x < Part::kWidth) rows[turn][threadIdx.x] = factors.row;
    synchronize_some<2, kConsumers>();
    tile.store(values, rows[turn]);
  }
}

// Layout   the maps show `codes` and `weight` as planes of 128 columns, in boxes of 128 and `kWidth` rows.
// Launch   384 threads; at most a CTA for each tile and each multiprocessor; 192 KB of stages.
// Needs    k % 128 == 0, k < 2^17.
template <typename T, int kWidth>
DEVICE void int8_wgmma(const TensorMap& codes_map, const TensorMap& weight_map, PRODUCT_PARAMS) {
  using Part = Tile<T, 1, kWidth / 8>;
  constexpr int kStages = 192 * 1024 / Part::kStageBytes;
  __shared__ u64 barriers[2 * kStages];
  const Product<T> p{PRODUCT_ARGS};
  const Ring<kStages, Part::kStageBytes> ring{first_stage(), shared_address(barriers), 0, 0};
  if (threadIdx.x < 2 * kStages) {
    init_barrier(ring.barriers + 8 * threadIdx.x, threadIdx.x < kStages ? 1 : kTileWarps);
    publish_barriers();
    prefetch_map(threadIdx.x % 2 ? codes_map : weight_map);
  }
  __syncthreads();
  admit_next_kernel();
  wait_for_previous_kernel();
  if (threadIdx.x >= kConsumers) {
    give_up_registers<72>();
    produce<Part>(p, codes_map, weight_map, ring);
  } else {
    take_registers<216>();
    consume<Part>(p, ring);
  }
}

}  // namespace bnb
