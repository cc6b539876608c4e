// Finds the tokens, and the expert's weights, that a CTA of a 4-bit product works on.
//
// A grouped product multiplies by a stack W[experts, n, k]. Its tokens are sorted by expert, and
// starts[e - 1] is the first token of expert e. Each expert's tokens make up whole tiles, so
// min(m, m / kTokens + experts) CTAs always suffice; the surplus ones find no tokens.
// Whatever `starts` holds, no tile reaches outside x. A plain product has one expert.
#pragma once

#include "ptx/ptx.cuh"

namespace bnb {

struct TokenTile {
  i32 first, count, expert;
};

// Whole warps call this.
template <int kTokens>
DEVICE TokenTile find_token_tile(int index, i32 m, const i32* starts, i32 experts) {
  if (experts == 1) return {index * kTokens, min(m - index * kTokens, kTokens), 0};

  wait_for_previous_kernel();
  const auto start = [&](int expert) {
    return expert == 0 ? 0 : expert < experts ? min(max(starts[expert - 1], 0), m) : m;
  };
  const int lane = threadIdx.x % kWarp;
#pragma unroll 1
  for (int first_expert = 0; first_expert < experts; first_expert += kWarp) {
    const int begin = start(first_expert + lane), end = max(begin, start(first_expert + lane + 1));
    const int tiles = u32(end - begin + kTokens - 1) / kTokens;
    int through_mine = tiles;
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const int below = __shfl_up_sync(kAllLanes, through_mine, distance);
      if (lane >= distance) through_mine += below;
    }
    if (const u32 owners = __ballot_sync(kAllLanes, index < through_mine)) {
      const int owner = __ffs(owners) - 1;
      const int first = __shfl_sync(kAllLanes, begin + (index - through_mine + tiles) * kTokens, owner);
      return {first, min(__shfl_sync(kAllLanes, end, owner) - first, kTokens), first_expert + owner};
    }
    index -= __shfl_sync(kAllLanes, through_mine, kWarp - 1);
  }
  return {0, 0, 0};
}

}  // namespace bnb
