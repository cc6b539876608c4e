// Adds a term of low rank, such as LoRA's, to a tile of a large product. It then needs no pass over the result.
//
// Layout   left    T[m][pitch], of which `rank` columns count
//          right   T[outputs][rank]
// Needs    `rank` and `pitch` are multiples of 4, and both operands are 8-byte aligned. With a rank of 0 there is none.
#pragma once

#include "matmul4/large_schedule.cuh"

namespace bnb {

using table::LowRank;

// sums = factor * sums + left * right^T. A warp's share of wgmma's sums is laid out as mma.sync's.
template <typename T, typename Operand, int kTiles, int kEights>
DEVICE void add_low_rank(const LowRank& term, const Operand& operand, const Piece& piece, int outputs, f32 factor,
                         f32 (&sums)[kTiles][kEights][4]) {
  constexpr int kTogether = kEights / (kTiles == 1 && kEights > 24 ? 2 : 4);  // loads that registers have room for
  const int lane = threadIdx.x % kWarp, token = lane / 4;
#pragma unroll
  for (int i = 0; i < kTiles * kEights * 4; ++i) sums[i / 4 / kEights][i / 4 % kEights][i % 4] *= factor;
#pragma unroll 1
  for (int first = 0; first < term.rank; first += 16) {
    // A lane takes four neighbours of both operands. Their order along the reduction does not matter.
    const int column = first + lane % 4 * 4, tokens = column < term.rank ? piece.tokens.count - token : 0;
    u32 a[kTiles][4];
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int output = piece.first_output + operand.output(i / 2) + i % 2;
      uint2 four = {};
      load_global_if(column < term.rank && output < outputs,
                     static_cast<const T*>(term.right) + i64(output) * term.rank + column, four);
      a[i / 2][i % 2] = four.x, a[i / 2][2 + i % 2] = four.y;
    }
    const T* const left = static_cast<const T*>(term.left) + i64(piece.tokens.first + token) * term.pitch + column;
#pragma unroll
    for (int start = 0; start < kEights; start += kTogether) {
      uint2 b[kTogether] = {};
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        load_global_if(8 * (start + i) < tokens, left + u32(8 * (start + i) * term.pitch), b[i]);
      }
#pragma unroll
      for (int i = 0; i < kTogether * kTiles; ++i) {
        mma_16x8x16<T>(sums[i % kTiles][start + i / kTiles], a[i % kTiles], b[i / kTiles].x, b[i / kTiles].y);
      }
    }
  }
}

}  // namespace bnb
