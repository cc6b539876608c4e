// What the tensor-core 4-bit products share: out = x * W^T + bias, read from the stored format.
//
// Weights are the instruction's A operand and tokens its narrow side. A CTA owns some rows of W, a
// tile of tokens and a range of K. Its warps form a grid: `row_warps` across the rows, by
// 1 << k_shift along K, where each takes 128 elements of a stage. A feed brings stages into shared
// memory, a multiplier consumes them, and `Tile::finish` adds up the warps.
//
// Layout   x         T[m, k], 16-byte aligned
//          packed    u8[experts, n, k / 2], 16-byte aligned
//          out       T[m, n], 8-byte aligned
//          partials  f32[gridDim.z, m, n] if K is split across CTAs, else null. It is written
//                    in place of `out`, for `sum_partials` to finish.
// Launch   grid (token tiles, row groups, K splits), with a `Geometry`. Allows programmatic dependent launch.
//          For the token tiles and the experts, see token_tile.cuh.
// Needs    k and the block size are multiples of kGranule; experts * n * k < 2^31 * kGranule.
// Ensures  sums run in a fixed order, so results repeat bit for bit.
#pragma once

#include "matmul4/product.cuh"
#include "ptx/ptx.cuh"

namespace bnb {

// Shared memory holds, in order:
//   scale codebook    f32[256]
//   barriers      for the feed
//   pair table    u32[256][32]: a byte's two weights, once for each lane so that banks never conflict
//   `stages` slots, each with
//     weights     [1 << k_shift] planes of u8[rows][64], swizzled by `swizzle_weights`
//     activations [2 << k_shift] planes of T[tokens][64], swizzled by `swizzle_activations`
//     scales      [1 << k_shift] planes of f32[rows][granules of a warp]
constexpr u32 kScaleCodebookOffset = 0, kBarriersOffset = 1024;
static_assert(kBarriersOffset < kPairTableOffset && kPairTableOffset + 256 * kWarp * 4 <= kSlotsOffset);

// These are the swizzles that TMA and wgmma call 64-byte and 128-byte.
DEVICE u32 swizzle_weights(u32 offset_in_plane) { return offset_in_plane ^ (offset_in_plane >> 3 & 0x30); }
DEVICE u32 swizzle_activations(u32 offset_in_slot) { return offset_in_slot ^ (offset_in_slot >> 3 & 0x70); }

DEVICE u8* shared_memory() {
  extern __shared__ __align__(1024) u8 bytes[];
  return bytes;
}

DEVICE u32 shared_at(u32 offset) { return shared_address(shared_memory()) + offset; }

// Makes a value opaque, so that it stays in a register and is not worked out again in every stage.
DEVICE u32 pinned(u32 value) { return __shfl_sync(kAllLanes, value, threadIdx.x); }

using table::Geometry;

// The first item that a part is dealt.
DEVICE int start(const table::Deal& deal, int part) { return part * deal.each + min(part, deal.extra); }

// kTokens    tokens in a tile
// kGranule   consecutive weights that are known to share a scale
// kWarpRows  rows that a warp has at most
// kTeam      consecutive warps that multiply together: 1 for mma, 4 for wgmma
template <typename T_, int kTokens_, int kGranule_, int kWarpRows_, int kTeam>
struct Tile {
  using T = T_;
  static constexpr int kTokens = kTokens_, kGranule = kGranule_, kWarpRows = kWarpRows_;
  static constexpr int kWarpGranules = kWarpK / kGranule;
  // sums[r][t] is the accumulator fragment of a warp's r-th 16 rows and t-th 8 tokens.
  using Sums = f32[kWarpRows / 16][kTokens / 8][4];

  const Product<T>& p;
  const Array<f32, 16>& codebook;
  f32 gain;
  f32* partials;
  const Geometry& g;
  // Which group of rows this CTA has, and how rows are dealt to groups.
  const int group = blockIdx.y;
  const table::Deal& row_tiles = g.row_tiles;

  const i32 m = p.m, n = p.n, k = p.k;
  const Scales scales{p.weight.scales};
  const TokenTile token_tile = find_token_tile<kTokens>(blockIdx.x, m, p.starts, p.experts);
  const int lane = threadIdx.x % kWarp;
  // The shuffle tells the compiler that the value is uniform.
  const u32 warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const u32 multiplying_warps = g.row_warps << g.k_shift;
  const int warp_k = warp / kTeam & ((1 << g.k_shift) - 1);
  const int row_warp = (warp / kTeam >> g.k_shift) * kTeam + warp % kTeam;
  const int warp_row = 16 * (kTeam == 1 ? start(g.warp_tiles, row_warp) : row_warp);

  const int first_token = token_tile.first, tokens = token_tile.count;
  const int first_row = 16 * start(row_tiles, group);
  const int rows = min(n, 16 * start(row_tiles, group + 1)) - first_row;
  const int warp_rows = min(rows, 16 * start(g.warp_tiles, row_warp + 1)) - warp_row;  // may be negative
  const u32 first_stacked_row = token_tile.expert * n + first_row;
  const int stage_k = kWarpK << g.k_shift;
  const int first_k = start(g.k_stages, blockIdx.z) * stage_k;
  const int length = min(k, start(g.k_stages, blockIdx.z + 1) * stage_k) - first_k;
  const u32 pair_table = pinned(shared_at(kPairTableOffset + 4 * lane));

  // Which of eight tokens a column of the instruction holds. For mma, neighbouring columns are read
  // together, so they take tokens whose swizzles put them in different banks.
  static DEVICE int token_of(int column) { return kTeam == 1 ? column / 2 + column % 2 * 4 : column; }

  // Where this warp's part begins within a slot.
  DEVICE u32 warp_activations() const { return g.x_offset + 2 * warp_k * g.x_plane; }
  DEVICE u32 warp_weights() const { return warp_k * g.w_plane + warp_row * 64; }
  DEVICE u32 warp_scales() const { return g.scales_offset + warp_k * g.scale_plane + warp_row * kWarpGranules * 4; }

  DEVICE void prefetch_bias_of(u32 row) const { prefetch_bias(p.weight.bias, first_row + row); }

  // The two weights of one byte of `word`; `selector` has 128 in that byte. One dp4a yields the address.
  DEVICE u32 pair(u32 word, u32 selector) const { return load_shared(add_bytes(word, selector, pair_table)); }

  // For the multiplying warps. The table holds the codebook times `gain`, chosen so that its entries round well.
  DEVICE void build_pair_table() const {
    const f32* const custom_codebook = p.weight.custom_codebook;
    if (custom_codebook) wait_for_previous_kernel();
    const f32 value = gain * (custom_codebook ? custom_codebook[lane % 16] : codebook[lane % 16]);
    uint4* const table = reinterpret_cast<uint4*>(shared_memory() + kPairTableOffset);
#pragma unroll 2
    for (u32 first = warp * 4; first < 256; first += 4 * multiplying_warps) {
      const u32 byte = first + lane / 8;
      const f32 high = __shfl_sync(kAllLanes, value, byte / 16), low = __shfl_sync(kAllLanes, value, byte % 16);
      const u32 entry = narrow_pair<T>(high, low);
      table[8 * first + lane] = make_uint4(entry, entry, entry, entry);
    }
  }

  // Adds up the warps along K and writes the result. Every thread of the CTA calls this.
  // It reuses shared memory from the pair table on, as f32[1 << k_shift][tokens][pitch].
  DEVICE void finish(const Sums& sums) const {
    f32* const staged = reinterpret_cast<f32*>(shared_memory() + kPairTableOffset);
    // The padding puts the four tokens that a warp writes at once in different banks.
    const int pitch = 16 * start(g.warp_tiles, g.row_warps) + (kTeam == 1 ? kSumPadding : kSumPadding / 2);
    __syncthreads();
    if (warp < multiplying_warps) {
#pragma unroll
      for (int column = 0; column < kTokens / 4; ++column) {
        const int token = column / 2 * 8 + token_of(lane % 4 * 2 + column % 2);
        f32* const to = staged + (warp_k * tokens + token) * pitch + warp_row + lane / 4;
#pragma unroll
        for (int half = 0; half < kWarpRows / 8; ++half) {
          if (token < tokens && (kTeam > 1 || 8 * half < warp_rows))
            to[8 * half] = sums[half / 2][column / 2][half % 2 * 2 + column % 2];
        }
      }
    }
    __syncthreads();

    // A thread keeps its four rows, and steps through the tokens.
    const u32 quads = (rows + 3) / 4, step = blockDim.x / quads, first = threadIdx.x / quads;
    const int row = threadIdx.x % quads * 4;
    if (first >= min(step, tokens)) return;
    const f32 undo_gain = __fdividef(1.f, gain);
    f32 shift[4] = {};
    if (p.weight.bias.values && !partials) read_four_biases<T>(p.weight.bias, first_row + row, rows - row, shift);
    const auto store = [&](u32 token, float4 sum) {
      const f32 total[4] = {sum.x * undo_gain + shift[0], sum.y * undo_gain + shift[1], sum.z * undo_gain + shift[2],
                            sum.w * undo_gain + shift[3]};
      const i64 at = i64(first_token + token) * n + first_row + row;
      if (partials) {
        store_four(partials + i64(blockIdx.z) * m * n + at, rows - row, total);
      } else {
        store_four(p.out + at, rows - row, total);
      }
    };
    const auto staged_at = [&](u32 token) { return *reinterpret_cast<const float4*>(staged + token * pitch + row); };

    u32 token = first;
    if (kTokens >= 64 && g.k_shift == 0) {
#pragma unroll 1
      for (; token + 3 * step < tokens; token += 4 * step) {
        float4 four[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) four[i] = staged_at(token + i * step);
#pragma unroll
        for (int i = 0; i < 4; ++i) store(token + i * step, four[i]);
      }
    }
#pragma unroll 1
    for (; token < tokens; token += step) {
      float4 sum = {};
#pragma unroll 4
      for (int part = 0; part < 1 << g.k_shift; ++part) {
        const float4 v = staged_at(part * tokens + token);
        sum.x += v.x, sum.y += v.y, sum.z += v.z, sum.w += v.w;
      }
      store(token, sum);
    }
  }

  template <typename Out>
  DEVICE void store_four(Out* to, int count, const f32 (&v)[4]) const {
    if (n % 4 != 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < count) to[i] = narrow<Out>(v[i]);
      }
    } else if constexpr (kSame<Out, f32>) {
      *reinterpret_cast<float4*>(to) = make_float4(v[0], v[1], v[2], v[3]);
    } else {
      *reinterpret_cast<uint2*>(to) = make_uint2(narrow_pair<Out>(v[0], v[1]), narrow_pair<Out>(v[2], v[3]));
    }
  }
};

}  // namespace bnb
