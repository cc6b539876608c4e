// The update rules. The counterpart of backends/reference/optim_rules.py.
#pragma once

#include "simd/simd.h"

enum { MOST_STATES = 3 };

INLINE int states_of(int rule) { return rule == RULE_ADEMAMIX ? 3 : rule == RULE_ADAM ? 2 : 1; }

// Which state sums squared gradients, or -1.
INLINE int squares_of(int rule) {
  return states_of(rule) > 1 ? 1 : rule == RULE_RMSPROP || rule == RULE_ADAGRAD ? 0 : -1;
}

INLINE Floats average(const StepNumbers* s, int which, Floats old, Floats g) {
  return fmadd(g, splat(s->gains[which]), old * s->betas[which]);
}

// In this order it overflows no sooner than its result does.
INLINE Floats average_square(const StepNumbers* s, int which, Floats old, Floats g) {
  return fmadd(g * s->gains[which], g, old * s->betas[which]);
}

// Advances the states by the gradient, and returns the direction to move against.
INLINE Floats advance(int rule, const StepNumbers* s, Floats g, Floats states[MOST_STATES]) {
  switch (rule) {
    case RULE_MOMENTUM:
      states[0] = s->is_first ? g : average(s, 0, states[0], g);
      return s->nesterov ? fmadd(states[0], splat(s->betas[0]), g) : states[0];
    case RULE_RMSPROP:
    case RULE_ADAGRAD:
      states[0] = rule == RULE_RMSPROP ? average_square(s, 0, states[0], g) : states[0] + g * g;
      return g / (root(states[0]) + s->eps);
    case RULE_LION: {
      const Floats ahead = average(s, 0, states[0], g);
      states[0] = average(s, 1, states[0], g);
      return choose(ahead == ahead, to_floats((ahead < 0) - (ahead > 0)), ahead);
    }
  }
  states[0] = average(s, 0, states[0], g);
  states[1] = average_square(s, 1, states[1], g);
  Floats mean = states[0] * s->mean_factor;
  if (rule == RULE_ADEMAMIX) {
    states[2] = average(s, 2, states[2], g);
    mean += states[2] * s->slow_factor;
  }
  return mean / (root(states[1]) + s->eps);
}
