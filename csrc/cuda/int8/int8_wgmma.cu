// The LLM.int8 product for many tokens, by Hopper's TMA and warpgroup products. See int8_tile.cuh.
#include "int8/int8_tile.cuh"
#include "int8/int8_wgmma.cuh"
#include "ptx/tma.cuh"

namespace bnb {

constexpr int kConsumers = kTileWarps * kWarp, kProducers = kThreads - kConsumers;

DEVICE int stages_for(i32 outliers) { return (outliers + kWarp - 1) / kWarp; }

// Copies the first `capacity` outlier columns of the input, and below it those of the weight, into a matrix of
// tf32 with zeros up to a multiple of 32 columns. Every tile would otherwise pick them out of memory again.
//
// Layout   gathered u32[m + n, capacity], with capacity % 32 == 0
// Launch   whole warps, one for every kGatherRows rows of the input, and then likewise for the weight.
template <typename T>
DEVICE void int8_gather(const T* x, const i8* weight, const i32* outliers, u32* gathered, i32 m, i32 n, i32 k,
                        i32 capacity) {
  constexpr int kRows = kGatherRows;
  admit_next_kernel();
  wait_for_previous_kernel();
  const i32 count = min(outliers[0], capacity), padded_m = (m + kRows - 1) / kRows * kRows;
  const i32 first = (blockIdx.x * (blockDim.x / kWarp) + threadIdx.x / kWarp) * kRows;
  const bool of_input = first < m;
  const i32 row = of_input ? first : first - padded_m, rows = of_input ? m : n;
  for (i32 index = threadIdx.x % kWarp; index - threadIdx.x % kWarp < count; index += kWarp) {
    const i32 column = index < count ? outliers[1 + index] : -1;
    u32 words[kRows];
    if (of_input) {
      read_column(words, x, row, m, column, k);
    } else {
      read_column(words, weight, row, n, column, k);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (row + i < rows) gathered[(i64(of_input ? 0 : m) + row + i) * capacity + index] = words[i];
    }
  }
}

// The matrices that TMA reads, as planes of 128 bytes in boxes of 128 rows.
struct Sources {
  const TensorMap &codes, &weight, &gathered;
  i32 capacity;
};

// For each tile, fills stages with codes and then with outlier columns. Only the first thread follows the ring's
// barriers; the others join it to pick out the columns beyond the capacity of `gathered`.
template <typename Part, typename T, typename Stages>
DEVICE void produce(const Product<T>& p, const Sources& sources, Stages ring) {
  const bool leads = threadIdx.x == kConsumers;
  const i32 count = p.outlier_count();
  const auto copy = [&](const TensorMap& tokens, i32 token, const TensorMap& rows, i32 row, int planes) {
#pragma unroll 1
    for (int plane = 0; plane < planes; ++plane, ring.advance()) {
      if (leads) {
        ring.wait_until_empty();
        arrive_expecting(ring.full(), Part::kStageBytes);
        copy_box(ring.stage(), tokens, token, plane, ring.full());
#pragma unroll
        for (int part = 0; part < Part::kWidth; part += 128) {
          copy_box(ring.stage() + (kTileTokens + part) * kTileDepth, rows, row + part, plane, ring.full());
        }
      }
      __syncwarp();
    }
  };
  for (u32 index = blockIdx.x; index < Part::down(p) * Part::across(p); index += gridDim.x) {
    const Part tile(p, index);
    copy(sources.codes, tile.first_token, sources.weight, tile.first_row, p.k / kTileDepth);
    const int planes = stages_for(min(count, sources.capacity));
    copy(sources.gathered, tile.first_token, sources.gathered, p.m + tile.first_row, planes);
#pragma unroll 1
    for (i32 first = sources.capacity; first < count; first += kWarp, ring.advance()) {
      const i32 column = p.outlier_column(first + threadIdx.x % kWarp, count);
      if (leads) ring.wait_until_empty();
      __syncwarp();
      synchronize_some<1, kProducers>();
      tile.template gather_outliers<kProducers / kWarp>(ring.pointer(), column);
      publish_stores();
      synchronize_some<1, kProducers>();
      arrive_if(leads, ring.full());
    }
  }
}

// Multiplies the next `count` stages, at least one. A stage is given back while the next one's products run.
template <typename Value, typename Sum, int kRowTiles, typename Stages>
DEVICE void multiply_stages(Sum (&sums)[kRowTiles][4], Stages& ring, int count) {
  const bool leads = threadIdx.x % kWarp == 0;
  u32 in_use = 0;
  int done = 0;
#pragma unroll 1
  do {
    const u32 tokens = ring.stage() + threadIdx.x / 128 * 64 * kTileDepth;
    const u32 weights = ring.stage() + kTileTokens * kTileDepth;
    ring.wait_until_full();
    begin_products();
#pragma unroll
    for (int byte = 0; byte < kTileDepth; byte += 32) {
      wgmma_32_bytes<Value>(sums, describe_operand(tokens + byte), describe_operand(weights + byte));
    }
    commit_products();
    wait_for_products<1>();
    arrive_if(leads && done > 0, in_use);
    in_use = ring.empty();
    ring.advance();
  } while (++done < count);
  wait_for_sums(sums);
  arrive_if(leads, in_use);
}

// Each of two warpgroups takes 64 tokens of every tile.
template <typename Part, typename T, typename Stages>
DEVICE void consume(const Product<T>& p, Stages ring) {
  constexpr int kRowTiles = Part::kWidth / 8;
  // One warpgroup may be a tile ahead of the other.
  __shared__ __align__(16) float2 rows[2][Part::kWidth];
  const i32 count = p.outlier_count();
  int turn = 0;
  for (u32 index = blockIdx.x; index < Part::down(p) * Part::across(p); index += gridDim.x, turn ^= 1) {
    const Part tile(p, index);
    const typename Part::Factors factors = tile.read_factors();

    i32 sums[1][kRowTiles][4] = {};
    multiply_stages<i8>(sums[0], ring, p.k / kTileDepth);
    f32 values[1][kRowTiles][4];
    Part::scale_by_token(values, sums, factors);
    if (count > 0) multiply_stages<f32>(values[0], ring, stages_for(count));
    if (threadIdx.x < Part::kWidth) rows[turn][threadIdx.x] = tile.factor_and_bias(factors);
    synchronize_some<2, kConsumers>();
    tile.store(values, rows[turn]);
  }
}

// Layout   the maps and `capacity` are as in `Sources`; without capacity or outliers, `gathered_map` is not read.
// Launch   kThreads threads; at most a CTA for each tile and each multiprocessor; kRingBytes of stages.
// Needs    k % 128 == 0, k < 2^17.
template <typename T, int kWidth>
DEVICE void int8_wgmma(const TensorMap& codes_map, const TensorMap& weight_map, const TensorMap& gathered_map,
                       i32 capacity, const Product<T>& p) {
  using Part = Tile<T, 1, kWidth / 8>;
  constexpr int kStages = kRingBytes / Part::kStageBytes;
  __shared__ u64 barriers[2 * kStages];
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
    produce<Part>(p, Sources{codes_map, weight_map, gathered_map, capacity}, ring);
  } else {
    take_registers<216>();
    consume<Part>(p, ring);
  }
}

}  // namespace bnb
