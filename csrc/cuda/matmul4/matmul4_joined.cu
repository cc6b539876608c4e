// Up to three 4-bit layers that read one input, in one launch, each with a LoRA adapter and a residual if it has them.
// The weights stay where they are: each CTA works on one layer. See matmul4_tile.cuh and matmul4_ring.cuh.
//
// Layout   hidden          f32[m, ranks], x times the layers' A, from `lora_down`; null without adapters
//          part.up         [n, rank] of any float type, LoRA's B
//          part.residual   T[m, n], or null
// Launch   grid (1, row groups of all parts). An unused part's `first_group` is beyond the grid.
// Needs    m <= kTokens.
#include "common/vector.cuh"
#include "matmul4/matmul4_mma.cuh"
#include "matmul4/matmul4_ring.cuh"

namespace bnb {

using table::Down;
using table::Part;

// sum (16x8) += a (16x8) * b (8x8), with operands rounded to tf32, which has the range of fp32.
DEVICE void mma_tf32(f32 (&sum)[4], const f32 (&a)[4], const f32 (&b)[2]) {
  const auto rounded = [](f32 x) {
    u32 bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
    return bits;
  };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(rounded(a[0])), "r"(rounded(a[1])), "r"(rounded(a[2])), "r"(rounded(a[3])), "r"(rounded(b[0])),
        "r"(rounded(b[1])));
}

// The sums start from these terms, whose loads hide behind those of the first weights. Like the sums, they carry `gain`.
template <typename Tile>
struct Terms {
  using T = typename Tile::T;
  static constexpr int kRowTiles = Tile::kWarpRows / 16, kTokenTiles = Tile::kTokens / 8;

  const Tile& tile;
  const Part& part;
  const f32* hidden;
  i32 ranks;

  DEVICE void prefetch() const {
    const u32 bytes = part.up.is_f32 ? 4 : 2, length = tile.rows * part.rank * bytes;
    const u8* const first = static_cast<const u8*>(part.up.values) + i64(tile.first_row) * part.rank * bytes;
#pragma unroll 1
    for (u32 at = 128 * threadIdx.x; at < length; at += 128 * blockDim.x) prefetch_to_l2(first + at);
  }

  DEVICE void start(typename Tile::Sums& sums) const {
    if (part.residual && tile.warp_k == (1 << tile.g.k_shift) - 1) set_to_residual(sums);
    add_adapter(sums);
  }

  DEVICE void set_to_residual(typename Tile::Sums& sums) const {
    const T* const first = static_cast<const T*>(part.residual) + tile.first_row + tile.warp_row;
#pragma unroll
    for (int i = 0; i < 4 * kRowTiles * kTokenTiles; ++i) {
      const int r = i / 4 / kTokenTiles, t = i / 4 % kTokenTiles;
      const int row = 16 * r + i / 2 % 2 * 8 + tile.lane / 4, token = 8 * t + Tile::token_of(tile.lane % 4 * 2 + i % 2);
      const T value = row < tile.warp_rows && token < tile.tokens ? first[token * tile.n + row] : T{};
      sums[r][t][i % 4] = tile.gain * widen(value);
    }
  }

  // The warps along K take eight ranks in turn. A lane has two neighbouring ones.
  DEVICE void add_adapter(typename Tile::Sums& sums) const {
#pragma unroll 1
    for (int first = 8 * tile.warp_k; first < part.rank; first += 8 << tile.g.k_shift) {
      const int rank = first + tile.lane % 4 * 2;
      u32 bits[kRowTiles][4];
      f32 b[kTokenTiles][2];
#pragma unroll
      for (int i = 0; i < 4 * kRowTiles; ++i) {
        const int row = i / 4 * 16 + i % 2 * 8 + tile.lane / 4, column = rank + i / 2 % 2;
        const int at = (tile.first_row + tile.warp_row + row) * part.rank + column;
        bits[i / 4][i % 4] = row < tile.warp_rows && column < part.rank ? fetch_bias(part.up, at) : 0;
      }
#pragma unroll
      for (int i = 0; i < 2 * kTokenTiles; ++i) {
        const int token = i / 2 * 8 + Tile::token_of(tile.lane / 4), column = rank + i % 2;
        const bool exists = token < tile.tokens && column < part.rank;
        b[i / 2][i % 2] = exists ? __ldcg(hidden + token * ranks + part.first_rank + column) : 0.f;
      }
#pragma unroll
      for (int i = 0; i < 2 * kTokenTiles; ++i) b[i / 2][i % 2] *= part.scaling * tile.gain;
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        f32 a[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = decode_bias<f32>(part.up, bits[r][i]);
#pragma unroll
        for (int t = 0; t < kTokenTiles; ++t) mma_tf32(sums[r][t], a, b[t]);
      }
    }
  }
};

template <typename T, int kTokens, int kWarpRows>
DEVICE void matmul4_joined(const TensorMap& x, const TensorMap& packed0, const TensorMap& packed1,
                           const TensorMap& packed2, const Array<Part, 3>& parts, const f32* hidden, i32 ranks, i32 m,
                           i32 k, const Array<f32, 16>& codebook, f32 gain, const Geometry& g) {
  const int index = (blockIdx.y >= parts[1].first_group) + (blockIdx.y >= parts[2].first_group);
  const Part& part = parts[index];
  const TensorMap& packed = *(index == 0 ? &packed0 : index == 1 ? &packed1 : &packed2);
  const Product<T> p{part.weight, nullptr, static_cast<T*>(part.out), m, part.n, k, 1};
  using Tile = bnb::Tile<T, kTokens, 64, kWarpRows, 1>;
  const Tile tile{p, codebook, gain, nullptr, g, int(blockIdx.y) - part.first_group, part.row_tiles};
  const Terms<Tile> terms{tile, part, hidden, ranks};
  terms.prefetch();
  multiply_tile<MmaMultiplier>(tile, x, packed, terms);
}

template <typename A, typename T, int kTokens>
DEVICE void add_products(const A* row, const T* x, int tokens, int k, f32 (&sums)[kTokens]) {
#pragma unroll kTokens == 1 ? 4 : 2
  for (int at = 8 * threadIdx.x; at < k; at += 8 * kDownThreads) {
    Eight<A> weights;
    Eight<T> inputs[kTokens];
    weights.load(row + at);
#pragma unroll
    for (int t = 0; t < kTokens; ++t) inputs[t].load(x + min(t, tokens - 1) * k + at);
    f32 a[8], b[8];
    weights.unpack(a);
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      inputs[t].unpack(b);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[t] += a[i] * b[i];
    }
  }
}

// hidden = x times the transposes of up to three matrices A, side by side.
//
// Layout   x T[m, k]; down.matrix [rank, k] of any float type; both 16-byte aligned. hidden f32[m, gridDim.x]
// Launch   grid (ranks of all, groups of kTokens), kDownThreads. Allows programmatic dependent launch.
// Needs    k % 8 == 0. An unused matrix's `first_rank` is beyond the grid.
template <typename T, int kTokens>
DEVICE void lora_down(const T* x, const Array<Down, 3>& downs, f32* hidden, i32 m, i32 k) {
  __shared__ f32 staged[kTokens][kDownThreads / kWarp];
  const Down& down = downs[(blockIdx.x >= downs[1].first_rank) + (blockIdx.x >= downs[2].first_rank)];
  const u32 bytes = k * (down.matrix.is_f32 ? 4 : 2);
  const u8* const row = static_cast<const u8*>(down.matrix.values) + u64(blockIdx.x - down.first_rank) * bytes;
  admit_next_kernel();
#pragma unroll 1
  for (u32 at = 128 * threadIdx.x; at < bytes && blockIdx.y == 0; at += 128 * kDownThreads) prefetch_to_l2(row + at);
  wait_for_previous_kernel();

  const int first = kTokens * blockIdx.y, tokens = min(kTokens, m - first);
  f32 sums[kTokens] = {};
  x += i64(first) * k;
  if (down.matrix.is_f32) {
    add_products(reinterpret_cast<const f32*>(row), x, tokens, k, sums);
  } else if (down.matrix.is_f16) {
    add_products(reinterpret_cast<const f16*>(row), x, tokens, k, sums);
  } else {
    add_products(reinterpret_cast<const bf16*>(row), x, tokens, k, sums);
  }
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
#pragma unroll
    for (int distance = kWarp / 2; distance; distance /= 2) sums[t] += __shfl_xor_sync(kAllLanes, sums[t], distance);
    if (threadIdx.x % kWarp == 0) staged[t][threadIdx.x / kWarp] = sums[t];
  }
  __syncthreads();
  if (threadIdx.x < tokens) {
    f32 total = 0;
#pragma unroll
    for (const f32 each : staged[threadIdx.x]) total += each;
    hidden[(first + threadIdx.x) * gridDim.x + blockIdx.x] = total;
  }
}

}  // namespace bnb
