// One warp's step for one block of a parameter.
#pragma once

#include "optim/optim_rules.cuh"
#include "optim/optim_state.cuh"
#include "ptx/ptx.cuh"

namespace bnb {

// What a CTA is working on. It stays in shared memory, and is volatile so that it does not take up registers.
struct Chunk {
  Operands row;
  u64 grad;
  i64 start, end;
  i32 length;
  i32 step;
  f32 step_size;
  f32 kept;    // of a parameter, after decoupled decay
  bool dense;  // every tensor is contiguous and aligned
};

// Wellons's lowbias32, as in `bnb_core.backends.reference.stochastic`.
DEVICE u32 mix(u32 x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// Rounds to bf16 values, away from zero as often as the dropped bits say. Two neighbours share a hash.
DEVICE void round_stochastically(f32 (&x)[8], i64 first, u32 key) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const u32 noise = mix((u32(first >> 1) + lane_offset(i) / 2) ^ key) >> 16 * (i % 2) & 0xffff;
    if (x[i] == x[i]) x[i] = __uint_as_float((__float_as_uint(x[i]) + noise) & 0xffff0000u);
  }
}

// Steps and decays, rounding to T in between.
template <typename T, bool kDecaysFirst>
DEVICE void move(f32 (&p)[8], const f32 (&direction)[8], f32 step_size, f32 kept) {
#pragma unroll
  for (int i = 0; i < 8; ++i) p[i] = kDecaysFirst ? __fmul_rn(p[i], kept) : __fmaf_rn(-step_size, direction[i], p[i]);
  if constexpr (!kSame<T, f32>) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) widen_pair<T>(narrow_pair<T>(p[i], p[i + 1]), p[i], p[i + 1]);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) p[i] = kDecaysFirst ? __fmaf_rn(-step_size, direction[i], p[i]) : __fmul_rn(p[i], kept);
}

// Starts bringing a block of a dense chunk into L2, which hides latency without taking registers.
// `at` numbers the first of eight consecutive elements, so that the warp touches every sector.
template <int kStates, typename Element>
DEVICE void prefetch_block(const volatile Chunk& chunk, i32 type, i64 at) {
  const i64 bytes = at << (type == kTypeF32 ? 2 : 1);
  prefetch_to_l2(global<u8>(chunk.row.param) + bytes);
  prefetch_to_l2(global<u8>(chunk.grad) + bytes);
#pragma unroll
  for (int k = 0; k < kStates; ++k) {
    prefetch_to_l2(global<Element>(chunk.row.states[k]) + at);
    if (kSame<Element, u8>) prefetch_to_l2(global<f32>(chunk.row.absmax[k]) + u64(at) / kBlock);
  }
}

// `first` numbers the lane's first element. When `measuring` it adds to `squares` and changes nothing else.
//
// The dense form is the fast one: it needs a whole block of a dense chunk, and no `skip_zeros`. It returns
// false, having changed nothing, if it meets a gradient that may have to be dropped.
template <bool kDense, typename R, typename State>
DEVICE bool update_block(const R& rule, const State& state, const u64* table, const volatile Chunk& chunk, i64 first,
                         bool measuring, float2& squares) {
  constexpr int kStates = R::kStates;
  // A sum of squares that is not finite would become its block's scale, and spoil the other elements.
  constexpr bool kDrops = kSame<typename State::Element, u8> && R::kSquares >= 0;
  constexpr u32 kInfinity = 0x7f800000u;
  const Settings& s = rule.s;
  const volatile Operands& row = chunk.row;
  const i32 type = row.type;
  u32 exists = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) exists |= u32(kDense || first + lane_offset(i) < row.n) << i;

  f32 p[8] = {}, g[8] = {};
  if constexpr (!kDense) {
    Strided{row.param, type, table, row.param_layout}.load(first, exists, p);
    Strided{chunk.grad, type, table, row.grad_layout}.load(first, exists, g);
  }
  const auto fetched = state.template fetch<kDense>(row, first, exists);
  if constexpr (kDense) {
    const u64 param = row.param, grad = chunk.grad;
    WITH_TYPE(type, load_dense(global<T>(param) + first, p), load_dense(global<T>(grad) + first, g))
    const i64 next = first + 4 * (threadIdx.x % kWarp) + 8 * blockDim.x;  // in this warp's next block
    if (next < chunk.end) prefetch_block<kStates, typename State::Element>(chunk, type, next);
  }

  f32 probe = 0.f;
  u32 moving = exists, finite = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    g[i] = __fmul_rn(g[i], s.gradient_scale);
    probe = __fmaf_rn(g[i], g[i], probe);
    moving &= ~(u32(!kDense && s.skip_zeros && g[i] == 0.f) << i);
    finite |= u32(magnitude_bits(g[i]) < kInfinity) << i;
  }
  // A smaller square is under half an ulp of the largest float, so no sum overflows by it. Testing the new state
  // instead was measured to make Adam 8% slower for fp32 parameters.
  if (kDense && kDrops && __any_sync(kAllLanes, !(probe < 0x1p100f))) return false;
  if (s.coupled_decay != 0.f) {
#pragma unroll
    for (int i = 0; i < 8; ++i) g[i] = __fmaf_rn(s.coupled_decay, p[i], g[i]);
  }

  f32 states[kStates][8], direction[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    f32 before[kStates], after[kStates];
#pragma unroll
    for (int k = 0; k < kStates; ++k) before[k] = after[k] = state.decode(fetched, k, i);
    direction[i] = rule(g[i], after);
    bool dropped = false;
    if constexpr (kDrops && !kDense) {
      // With one state, only an overflow is dropped, and a gradient that is not finite shows in the parameter.
      dropped = moving >> i & 1 && (finite >> i & 1 ? magnitude_bits(after[R::kSquares]) == kInfinity : kStates > 1);
      moving &= ~(u32(dropped) << i);
    }
#pragma unroll
    for (int k = 0; k < kStates; ++k) states[k][i] = moving >> i & 1 ? after[k] : dropped ? 0.f : before[k];
  }

  if (measuring) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      squares.x = __fmaf_rn(p[i], p[i], squares.x);
      if (moving >> i & 1) squares.y = __fmaf_rn(direction[i], direction[i], squares.y);
    }
    return true;
  }

  const f32 step_size = chunk.step_size, kept = chunk.kept;
  WITH_TYPE(type, {
    if (kSame<T, bf16> && s.stochastic) {
      move<f32, R::kDecaysFirst>(p, direction, step_size, kept);
      round_stochastically(p, first, mix(mix(mix(s.seed) + row.id) + chunk.step));
    } else {
      move<T, R::kDecaysFirst>(p, direction, step_size, kept);
    }
    if (kDense) store_dense(global<T>(row.param) + first, p);
  })
  if constexpr (!kDense) {
    Strided{row.param, type, table, row.param_layout}.store(first, moving, p);
  }
  state.template store<kDense, 0>(row, first, exists, states[0]);
  if constexpr (kStates > 1) state.template store<kDense, 1>(row, first, exists, states[1]);
  if constexpr (kStates > 2) state.template store<kDense, 2>(row, first, exists, states[2]);
  return true;
}

}  // namespace bnb
