// Deals the work of a large 4-bit product to workers, which are clusters that stay until all is done.
//
// A tile is some tokens by some outputs, and its reduction is `depth` stages long. Whole tiles would leave workers
// idle in the last wave, so the stages of the first `shared_tiles` are dealt evenly instead ("stream-K"). The worker
// that has a tile's last stage finishes it. The others hand it their sums, which it adds in a fixed order.
//
// A worker hands over before it waits for anything, and waits only for workers that were started before it. So the
// product ends however few multiprocessors it gets.
#pragma once

#include "matmul4/product.cuh"

namespace bnb {

using table::Schedule;

// Tells the compiler that all lanes agree, so that the value and the loops over it need no lane's registers.
DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Stages `first` to `end` of a tile. `first_output` and the tokens are this CTA's.
struct Piece {
  int tile, first, end, first_output;
  TokenTile tokens;
};

// The pieces of this worker, in order. Whole warps use it.
template <int kTokens, int kOutputs>
struct Walk {
  const Schedule& s;
  const int worker = blockIdx.x >> s.cluster_shift, rank = blockIdx.x - (worker << s.cluster_shift);
  int shared_end = start(worker + 1), whole_tile = s.shared_tiles + worker;

  DEVICE int start(int of_worker) const {
    return min(of_worker * s.stages.each + min(of_worker, s.stages.extra), s.shared_tiles * s.depth);
  }

  template <typename T>
  DEVICE bool next(const Product<T>& p, Piece& piece) {
    if (shared_end > start(worker)) {
      piece.tile = u32(shared_end - 1) / s.depth;
      piece.first = max(start(worker) - piece.tile * s.depth, 0);
      piece.end = shared_end - piece.tile * s.depth;
      shared_end -= piece.end - piece.first;
    } else {
      piece = {whole_tile, 0, s.depth};
      whole_tile += gridDim.x >> s.cluster_shift;
      if (piece.tile >= s.token_tiles * s.output_tiles) return false;
    }
    // Tiles that run at the same time lie in a band of tokens, so that they share both operands in L2.
    const u32 above = u32(piece.tile) / (s.band * s.output_tiles) * s.band,
              within = piece.tile - above * s.output_tiles;
    const u32 height = min(s.band, s.token_tiles - above), across = within / height;
    piece.first_output = ((across << s.cluster_shift) + rank) * kOutputs;
    const TokenTile tokens = find_token_tile<kTokens>(above + within - across * height, p.m, p.starts, p.experts);
    piece.tokens = {uniform(tokens.first), uniform(tokens.count), uniform(tokens.expert)};
    if (piece.tokens.count == 0) piece.end = 0;
    return true;
  }
};

// One warp's sums on their way to the same warp of another CTA: a flag in 128 bytes, and then float4[kQuads][32].
//
// The memory comes uninitialised, since clearing it would take a launch. So a raised flag is one arbitrary value of
// 64 bits, which the receiver wipes: no memory holds it once a product has ended.
template <int kQuads>
struct Handover {
  static constexpr u64 kRaised = 0xffd3a1c97fb5e86dull;  // as float32, two NaNs that no arithmetic yields
  u8* const memory;

  DEVICE Handover(u8* all, u32 warp) : memory(all + u64(warp) * (kFlagBytes + kQuads * kWarp * 16)) {}

  DEVICE float4* quad(int i) const {
    return reinterpret_cast<float4*>(memory + kFlagBytes) + i * kWarp + threadIdx.x % kWarp;
  }

  template <int kRows, int kColumns>
  DEVICE void give(const f32 (&sums)[kRows][kColumns][4]) const {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const f32(&four)[4] = sums[i / kColumns][i % kColumns];
      __stcg(quad(i), make_float4(four[0], four[1], four[2], four[3]));
    }
    __syncwarp();
    if (threadIdx.x % kWarp == 0) asm volatile("st.release.gpu.u64 [%0], %1;" ::"l"(memory), "l"(kRaised) : "memory");
  }

  template <int kRows, int kColumns>
  DEVICE void add_to(f32 (&sums)[kRows][kColumns][4]) const {
    u64 flag;
    do {
      asm volatile("ld.acquire.gpu.u64 %0, [%1];" : "=l"(flag) : "l"(memory) : "memory");
    } while (__any_sync(kAllLanes, flag != kRaised));
    __syncwarp();
    if (threadIdx.x % kWarp == 0) *reinterpret_cast<u64*>(memory) = 0;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      f32(&four)[4] = sums[i / kColumns][i % kColumns];
      const float4 theirs = __ldcg(quad(i));
      four[0] += theirs.x, four[1] += theirs.y, four[2] += theirs.z, four[3] += theirs.w;
    }
  }
};

}  // namespace bnb
