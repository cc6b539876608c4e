// Multiplies rotated operands on Hopper. For token t and weight row r,
//
//   out[t, r] = codes[t] . weight[r] * row_scales[t] / 127 * weight_scales[r] / 127 + bias[r] + left[t] . right[r],
//
// summed in a fixed order and rounded once. With `adds`, that is added to what `out` held.
//
// A CTA takes tiles of kTileTokens by kWidth. Reads from L2 take power, which limits the clock, so a cluster of
// two takes neighbouring tokens, and each of them copies half of the weight's rows to both.
#include "common/bias.cuh"
#include "int8/int8_wgmma.cuh"
#include "ptx/cluster.cuh"
#include "rotated/rotated_ptx.cuh"

namespace bnb {

using table::Bias, table::RotatedProduct;

constexpr int kRowBytes = 128, kWarpTokens = 16, kConsumerWarps = kTileTokens / kWarpTokens;
// A warp stores its results from a buffer of two boxes, each of kWarpTokens by kBoxColumns.
constexpr int kBoxColumns = kRowBytes / 2, kBoxBytes = kWarpTokens * kRowBytes;
static_assert(kTileTokens == 128 && kThreads == (kConsumerWarps + 4) * kWarp);

// Each is a matrix whose boxes are kRowBytes wide. They have kTileTokens rows for `codes` and `left`, kWidth / 2 for
// `weight` and `right`, and kWarpTokens for `out`. Without a rank, `left` and `right` are not read.
struct Maps {
  const TensorMap &codes, &weight, &left, &right, &out;
};

template <typename T, int kWidth>
struct Tiles : RotatedProduct {
  static constexpr int kStageBytes = (kTileTokens + kWidth) * kRowBytes, kStages = kRingBytes / kStageBytes;
  static constexpr int kRowTiles = kWidth / 8;
  using Stages = Ring<kStages, kStageBytes>;

  // Shows `visit` the first token and weight row of each of this CTA's tiles. They run down a band of tokens and then
  // across, so that the tiles in progress together share their reads.
  template <typename Visit>
  DEVICE void for_each_tile(Visit visit) const {
    constexpr u32 kTokens = 2 * kTileTokens, kBand = 8;
    const u32 down = (m + kTokens - 1) / kTokens, across = (n + kWidth - 1) / kWidth;
#pragma unroll 1
    for (u32 index = blockIdx.x / 2; index < down * across; index += gridDim.x / 2) {
      const u32 top = index / (kBand * across) * kBand, within = index - top * across, height = min(kBand, down - top);
      visit((top + within % height) * kTokens + blockIdx.x % 2 * kTileTokens, within / height * kWidth);
    }
  }

  // One thread fills the stages of each tile: first with codes, then with the low-rank term.
  DEVICE void produce(const Maps& maps, Stages ring) const {
    const u32 half = blockIdx.x % 2 * (kWidth / 2);
    for_each_tile([&](i32 token, i32 row) {
      const auto copy = [&](const TensorMap& tokens, const TensorMap& rows, i32 columns, i32 step) {
#pragma unroll 1
        for (i32 column = 0; column < columns; column += step, ring.advance()) {
          ring.wait_until_empty();
          arrive_expecting(ring.full(), kStageBytes);
          copy_box(ring.stage(), tokens, token, 0, ring.full(), column);
          broadcast_box(0b11, ring.stage() + (kTileTokens + half) * kRowBytes, rows, row + half, 0, ring.full(),
                        column);
        }
      };
      copy(maps.codes, maps.weight, k, kRowBytes);
      copy(maps.left, maps.right, rank, kRowBytes / sizeof(T));
    });
  }

  // Tells both CTAs that this warp is done with a stage.
  DEVICE void release_if(bool wanted, u32 barrier) const {
    const u32 lane = threadIdx.x % kWarp;
    arrive_there_if(wanted && lane < 2, address_in(lane % 2, barrier));
  }

  DEVICE static u64 own_tokens(const Stages& ring, int byte) {
    return describe_operand(ring.stage() + threadIdx.x / 128 * 64 * kRowBytes + byte);
  }
  DEVICE static u64 rows(const Stages& ring, int byte) {
    return describe_operand(ring.stage() + kTileTokens * kRowBytes + byte);
  }

  // A stage is given back while the next one's products run.
  DEVICE void multiply_codes(i32 (&sums)[kRowTiles][4], Stages& ring) const {
    u32 in_use = ring.empty();
    i32 column = 0;
#pragma unroll 1
    do {
      ring.wait_until_full();
      begin_products();
#pragma unroll
      for (int byte = 0; byte < kRowBytes; byte += 32)
        wgmma_32_bytes<i8>(sums, own_tokens(ring, byte), rows(ring, byte));
      commit_products();
      wait_for_products<1>();
      release_if(column > 0, in_use);
      in_use = ring.empty();
      ring.advance();
    } while ((column += kRowBytes) < k);
    wait_for_sums(sums);
    release_if(true, in_use);
  }

  DEVICE void add_low_rank(f32 (&values)[kRowTiles][4], Stages& ring) const {
    const i32 bytes = rank * sizeof(T);
#pragma unroll 1
    for (i32 byte = 0; byte < bytes; byte += 32) {
      ring.wait_until_full();
      begin_products();
      wgmma_32_bytes<T>(values, own_tokens(ring, byte % kRowBytes), rows(ring, byte % kRowBytes));
      commit_products();
      wait_for_sums(values);
      const bool ends_stage = (byte + 32) % kRowBytes == 0 || byte + 32 >= bytes;
      release_if(ends_stage, ring.empty());
      if (ends_stage) ring.advance();
    }
  }

  // Waits until a warp's buffer may be written again.
  DEVICE static void reclaim_buffer() {
    if (threadIdx.x % kWarp == 0) wait_for_stored_boxes();
    __syncwarp();
  }

  DEVICE void store(const f32 (&values)[kRowTiles][4], const TensorMap& out, u32 buffer, i32 token, i32 row) const {
    const u32 lane = threadIdx.x % kWarp;
    // Where boxes do not divide the tile, the last one overlaps the one before it, and has nothing to add there.
    constexpr int kBoxes = (kWidth + kBoxColumns - 1) / kBoxColumns;
    const auto start = [](int box) { return min(box * kBoxColumns, kWidth - kBoxColumns); };
#pragma unroll
    for (int first = 0; first < kBoxes; first += 2) {
      const int count = min(2, kBoxes - first);
      u32 pairs[8][4];
#pragma unroll
      for (int i = 0; i < 16 * count; ++i) {
        const int box = first + i / 16, column = start(box) + i % 16 / 2 * 8;
        const f32* two = values[column / 8] + i % 2 * 2;
        pairs[i / 4][i % 4] = adds && column < box * kBoxColumns ? 0 : narrow_pair<T>(two[0], two[1]);
      }
      reclaim_buffer();
#pragma unroll
      for (int i = 0; i < 4 * count; ++i) {
        const u32 chunk = i % 4 * 2 + lane / 16;
        store_matrices(buffer + i / 4 * kBoxBytes + lane % 16 * kRowBytes + (chunk ^ lane % 8) * 16, pairs[i]);
      }
      publish_stores();
      __syncwarp();
      if (lane == 0) {
#pragma unroll
        for (int i = 0; i < count; ++i) store_box(adds, out, token, row + start(first + i), buffer + i * kBoxBytes);
      }
    }
  }

  // Each warp holds kWarpTokens tokens of every tile, and stores them without waiting for any other.
  DEVICE void consume(const TensorMap& out, Stages ring, u32 buffer) const {
    constexpr int kOwnRows = kWidth / kWarp;
    const u32 lane = threadIdx.x % kWarp;
    for_each_tile([&](i32 token, i32 row) {
      token += threadIdx.x / kWarp * kWarpTokens;
      // These are read first so that the products hide their latency.
      f32 of_tokens[2], of_rows[kOwnRows];
      u32 biases[kOwnRows];
#pragma unroll
      for (int i = 0; i < 2; ++i) of_tokens[i] = row_scales[min(token + 8 * i + i32(lane / 4), m - 1)];
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        const i32 own = min(row + i32(kWarp * i + lane), n - 1);
        of_rows[i] = weight_scales[own];
        biases[i] = fetch_bias(bias, own);
      }

      i32 sums[kRowTiles][4] = {};
      multiply_codes(sums, ring);

      reclaim_buffer();
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        store_shared(buffer + 8 * (kWarp * i + lane),
                     make_float2(of_rows[i] * (1.f / 127), decode_bias<T>(bias, biases[i])));
      }
      __syncwarp();
      f32 values[kRowTiles][4];
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        const uint4 both = load_shared_vector(buffer + 8 * (8 * r + lane % 4 * 2));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const f32 factor = __uint_as_float(i % 2 ? both.z : both.x), term = __uint_as_float(i % 2 ? both.w : both.y);
          values[r][i] = fmaf(sums[r][i] * (of_tokens[i / 2] * (1.f / 127)), factor, term);
        }
      }
      add_low_rank(values, ring);
      store(values, out, buffer, token, row);
    });
    reclaim_buffer();
  }
};

// Launch   kThreads threads, in clusters of two CTAs, at most one CTA for each multiprocessor;
//          shared memory for kRingBytes of stages, a buffer for each warp, and then the ring's barriers.
// Needs    0 < k < 2^17.
template <typename T, int kWidth>
DEVICE void rotated_wgmma(const TensorMap& codes, const TensorMap& weight, const TensorMap& left,
                          const TensorMap& right, const TensorMap& out, const RotatedProduct& fields) {
  using Product = Tiles<T, kWidth>;
  extern __shared__ __align__(1024) u8 memory[];
  const Product product{fields};
  const u32 warp = threadIdx.x / kWarp, buffers = shared_address(memory) + kRingBytes;
  const typename Product::Stages ring{memory, buffers + 2 * kConsumerWarps * kBoxBytes, 0, 0};
  if (threadIdx.x < 2 * Product::kStages) {
    init_barrier(ring.barriers + 8 * threadIdx.x, threadIdx.x < Product::kStages ? 1 : 2 * kConsumerWarps);
    publish_barriers();
    prefetch_map(threadIdx.x % 4 == 0 ? out : threadIdx.x % 2 ? codes : weight);
  }
  __syncthreads();
  arrive_in_cluster();
  wait_for_cluster();
  admit_next_kernel();
  wait_for_previous_kernel();
  if (warp >= kConsumerWarps) {
    give_up_registers<40>();
    if (threadIdx.x == kConsumerWarps * kWarp) product.produce(Maps{codes, weight, left, right, out}, ring);
  } else {
    take_registers<232>();
    product.consume(out, ring, buffers + 2 * warp * kBoxBytes);
  }
  // The other CTA may still be releasing this one's stages.
  __syncwarp();
  arrive_in_cluster();
  wait_for_cluster();
}

}  // namespace bnb
