// Decodes and encodes the two dynamic codebooks by arithmetic, at half the cost of looking up and searching.
//
// Their magnitudes, numbered from zero, form eight runs of even spacing: seven decades, each with twice the entries of
// the one before, and then 1 alone. So a line for each run maps numbers to magnitudes, and another maps them back.
// That is exact only to float32's rounding, which the step's own arithmetic has too. `fit_dynamic` checks it.
#pragma once

#include "simd/simd.h"

enum { RUNS = 8, SIGNED_ZERO = 127 };

// As `look_up8` takes it.
typedef f32 ByRun[2 * RUNS] __attribute__((aligned(64)));

typedef struct {
  bool fits, is_signed;
  // By the exponent of a code's distance, which is the same throughout a run.
  ByRun spacing, offset;
  // By run. `next_run` is the least magnitude of the one after.
  ByRun next_run, slope, intercept, last;
} Dynamic;

INLINE Floats decode_dynamic(bool is_signed, const Dynamic* d, Ints codes) {
  const Floats distance = to_floats(is_signed ? codes - SIGNED_ZERO : codes + 1);
  const Ints exponent = (Ints)distance >> 23, sign = (Ints)distance & (is_signed ? (i32)0x80000000 : 0);
  const Floats spacing = look_up8(d->spacing, exponent), offset = look_up8(d->offset, exponent);
  const Floats size = fmadd((Floats)((Ints)distance ^ sign), spacing, offset);
  return (Floats)(((Ints)size | sign) & (codes != (is_signed ? SIGNED_ZERO : 0)));
}

// Needs values in [-1, 1], give or take rounding. In the signed codebook, a negative one never gets the code of zero.
INLINE Ints encode_dynamic(bool is_signed, const Dynamic* d, Floats v) {
  const Floats size = is_signed ? magnitude(v) : (Floats)max_ints((Ints)v, splat_int(0));
  // A float's bits are nearly its logarithm. This guess changes in mid-decade, so it is the run or the one before.
  const Floats decades = fmadd(to_floats((Ints)size), splat(0.30103f / (1 << 23)), splat(5.8f - 127 * 0.30103f));
  const Ints guess = max_ints(round_to_ints(decades), splat_int(0));
  const Ints run = count_at_least(guess, (Ints)size, (Ints)look_up8(d->next_run, guess));
  const Ints nearest = round_to_ints(fmadd(size, look_up8(d->slope, run), look_up8(d->intercept, run)));
  const Ints number = min_ints(nearest, (Ints)look_up8(d->last, run));
  if (!is_signed) return number;
  return choose_ints(v < 0, max_ints(SIGNED_ZERO - max_ints(number, splat_int(1)), splat_int(0)), SIGNED_ZERO + number);
}

// Whether each code decodes to its value, and is chosen up to a ten-thousandth of the spacing from its boundaries.
INLINE bool reproduces(const Dynamic* d, const f32* values) {
  for (int first = 0; first < 256; first += LANES) {
    const Ints codes = lane_numbers() + first;
    const Floats exact = load(values + first);
    Ints right = magnitude(decode_dynamic(d->is_signed, d, codes) - exact) <= magnitude(exact) * 1e-6f;
    for (int side = -1; side <= 1; side += 2) {
      const Floats neighbour = (Floats)gather(values, max_ints(min_ints(codes + side, splat_int(255)), splat_int(0)));
      const Floats v = exact + (neighbour - exact) * 0.4999f;
      right &= encode_dynamic(d->is_signed, d, v) == codes + ((v < 0) & (exact == 0));
    }
    if (any_lane(~right)) return false;
  }
  return true;
}

OUTLINE void fit_dynamic(Dynamic* d, const f32* values) {
  const bool is_signed = d->is_signed = values[0] < 0;
  const f32* sizes = values + (is_signed ? SIGNED_ZERO : 0);
  for (int at = 0; at < 2 * RUNS; ++at) {
    const int run = at % RUNS, distance = (is_signed ? 1 : 2) << run, first = distance - !is_signed;
    const int last = run == RUNS - 1 ? first : first + distance - 1, exponent = (127 + !is_signed + at) % (2 * RUNS);
    const double spacing = first < last ? ((double)sizes[last] - sizes[first]) / (last - first) : 0;
    d->spacing[exponent] = spacing;
    d->offset[exponent] = sizes[first] - distance * (double)d->spacing[exponent];
    d->next_run[at] = run == RUNS - 1 ? 2 : (sizes[last] + sizes[last + 1]) / 2;
    ((i32*)d->last)[at] = last;
    // The first run takes in zero. It has at most two boundaries, so one line passes through them.
    const double slope = run == 0 ? 2 / (double)sizes[2] : spacing ? 1 / spacing : 0;
    d->slope[at] = slope;
    d->intercept[at] = run == 0 ? 0.5 - slope * sizes[1] / 2 : first - slope * sizes[first];
  }
  d->fits = reproduces(d, values);
}
