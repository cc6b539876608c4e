// The update rules. The counterpart of `bnb_core.backends.reference.optim_rules`.
//
// A rule is built for step t. Given an element's gradient, it advances that element's states and
// returns the direction to move against. It knows nothing of how anything is stored.
#pragma once

#include "table.cuh"

namespace bnb {

using table::Settings;

// a x + b y. Left to choose which product to fuse, the compiler might round two copies of a rule differently.
DEVICE f32 blend(f32 a, f32 x, f32 b, f32 y) { return __fmaf_rn(a, x, __fmul_rn(b, y)); }

// x / (sqrt(v) + eps), to a few ulps. The denominator is never a subnormal that matters.
DEVICE f32 over_root(f32 x, f32 v, f32 eps) {
  f32 root, reciprocal;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(v));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(root + eps));
  return x * reciprocal;
}

// States are in the order state1, state2, second half of state1. State `kSquares`, if any, sums squared gradients.
template <int kCount, int kSquared = -1, bool kFirst = false>
struct Rule {
  static constexpr int kStates = kCount, kSquares = kSquared;
  static constexpr bool kDecaysFirst = kFirst;
  const Settings& s;
  DEVICE Rule(const Settings& settings, f32) : s(settings) {}
};

template <int kCount>
struct Moments : Rule<kCount, 1> {
  // The bias corrections, arranged to cost one multiplication an element.
  f32 root_correction2, scale1, eps;

  DEVICE Moments(const Settings& s, f32 t) : Rule<kCount, 1>(s, t) {
    root_correction2 = s.bias_correction ? sqrtf(-expm1f(t * s.log_beta2)) : 1.f;
    scale1 = s.bias_correction ? root_correction2 / -expm1f(t * s.log_beta1) : 1.f;
    eps = s.eps * root_correction2;
  }

  DEVICE void advance(f32 g, f32& m, f32& v) const {
    m = blend(this->s.beta1, m, this->s.gain1, g);
    v = blend(this->s.beta2, v, this->s.gain2 * g, g);
  }
};

struct Adam : Moments<2> {
  using Moments::Moments;
  DEVICE f32 operator()(f32 g, f32 (&state)[2]) const {
    advance(g, state[0], state[1]);
    return over_root(scale1 * state[0], state[1], eps);
  }
};

struct Ademamix : Moments<3> {
  f32 gain3, scale3;

  DEVICE Ademamix(const Settings& s, f32 t) : Moments(s, t) {
    f32 log_beta3 = s.log_beta3;
    if (t < s.t_beta3) {
      const f32 z = t / s.t_beta3;
      log_beta3 = fminf(log_beta3, 1.f / ((1.f - z) / s.log_beta1 + z / log_beta3));
    }
    gain3 = -expm1f(log_beta3);
    scale3 = root_correction2 * (t < s.t_alpha ? s.alpha * t / s.t_alpha : s.alpha);
  }

  DEVICE f32 operator()(f32 g, f32 (&state)[3]) const {
    advance(g, state[0], state[1]);
    state[2] = blend(1.f - gain3, state[2], gain3, g);
    return over_root(blend(scale1, state[0], scale3, state[2]), state[1], eps);
  }
};

struct Momentum : Rule<1> {
  f32 kept, gain;

  DEVICE Momentum(const Settings& s, f32 t)
      : Rule(s, t), kept(t > 1.f ? s.beta1 : 0.f), gain(t > 1.f ? 1.f - s.dampening : 1.f) {}

  DEVICE f32 operator()(f32 g, f32 (&state)[1]) const {
    state[0] = blend(kept, state[0], gain, g);
    return s.nesterov ? __fmaf_rn(s.beta1, state[0], g) : state[0];
  }
};

struct Rmsprop : Rule<1, 0> {
  using Rule::Rule;
  DEVICE f32 operator()(f32 g, f32 (&state)[1]) const {
    state[0] = blend(s.beta1, state[0], s.gain1 * g, g);
    return over_root(g, state[0], s.eps);
  }
};

struct Adagrad : Rule<1, 0> {
  using Rule::Rule;
  DEVICE f32 operator()(f32 g, f32 (&state)[1]) const {
    state[0] = __fmaf_rn(g, g, state[0]);
    return over_root(g, state[0], s.eps);
  }
};

struct Lion : Rule<1, -1, true> {
  using Rule::Rule;
  DEVICE f32 operator()(f32 g, f32 (&state)[1]) const {
    const f32 ahead = blend(s.beta1, state[0], s.gain1, g);
    state[0] = blend(s.beta2, state[0], s.gain2, g);
    return fabsf(ahead) > 0.f ? copysignf(1.f, ahead) : ahead;  // a NaN shows in the parameter
  }
};

}  // namespace bnb
