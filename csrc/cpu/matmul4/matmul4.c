// The 4-bit product: x·Wᵀ + bias, or x·W + bias if transposed. This file chooses the kernel.
//
// Layout   weight  [experts, n, k], as it is stored
//          x       dtype[tokens, k], or [tokens, n] if transposed; out has the other width, and so has the bias
//          starts  i32[experts - 1], the first token of each expert but the first
// Needs    n > 0 and k > 0. A format narrower than floats needs a codebook within [-1, 1].
// Ensures  one rounding to dtype, from float32. A NaN spoils only the outputs that depend on it.
#include "matmul4/rows.h"
#include "matmul4/thin.h"
#include "matmul4/tiles.h"

typedef struct {
  int kernel, format;
} Plan;

static Plan plan_for(const Product4* p, i64 tokens) {
  const bool streams = !p->transposed && p->k % UNIT == 0;
  const bool has_groups = !p->transposed && p->k % GROUP == 0 && 1 << p->weight.scales.block_shift >= GROUP;
  int format = has_groups && HAS_WORD_TILES ? p->narrowest : FORMAT_FLOATS;
  if (format == FORMAT_BYTES && !HAS_BYTE_DOT) format = FORMAT_WORDS;
  // A tile costs the same however few of its lanes hold tokens.
  i64 few = !streams ? LANES / 2 : format == FORMAT_BYTES ? LANES / 2 : 3 * LANES / 4;
  if (streams && format == FORMAT_FLOATS && p->narrowest != FORMAT_FLOATS) few = 2 * LANES;
  if (tokens > (p->few_tokens < 0 ? few : p->few_tokens)) return (Plan){KERNEL_TILES, format};
  if (!streams) return (Plan){KERNEL_THIN, FORMAT_FLOATS};
  return (Plan){KERNEL_ROWS, p->narrowest == FORMAT_FLOATS ? FORMAT_FLOATS : FORMAT_WORDS};
}

// A group's step follows its largest value, so one that dwarfs the rest of its token would cost its neighbours their
// digits, and with them the outputs that hardly depend on it. Language models have such values in a few layers.
static bool has_massive_value(const void* x, int dtype, i64 tokens, i64 width) {
  for (i64 first = 0; first < tokens * width; first += width) {
    Ints absmax = {0}, nonzero = {0}, large = {0};
    const i64 end = first + (width & -LANES);
    for (i64 i = first; i < end; i += LANES) absmax = widen_absmax(absmax, read_vector(x, dtype, i));
    const f32 bound = finish_absmax(absmax) / 256;
    for (i64 i = first; i < end; i += LANES) {
      const Floats size = magnitude(read_vector(x, dtype, i));
      nonzero -= size != 0;
      large -= size > bound;
    }
    if (sum_int_lanes(large) < sum_int_lanes(nonzero) / 8) return true;
  }
  return false;
}

KERNEL(plan_matmul4) {
  const Plan plan = plan_for(product, tokens);
  *kernel = plan.kernel;
  *format = plan.format;
  return 0;
}

KERNEL(matmul4) {
  Product4 p = *product;
  if (p.narrowest == FORMAT_WORDS && !p.transposed && has_massive_value(x, p.dtype, tokens, p.k)) {
    p.narrowest = FORMAT_FLOATS;
  }
  Job job = {p, .inputs = p.transposed ? p.n : p.k, .outputs = p.transposed ? p.k : p.n};
  for (int code = 0; code < 16; ++code) {
    job.words[code] = round_to_ints(splat(p.weight.codebook[code] * WORD_ONE))[0];
    job.bytes[code] = round_to_ints(splat(p.weight.codebook[code] * BYTE_ONE))[0] + 128u;
  }
  for (i64 expert = 0, first = 0; expert < p.experts; ++expert) {
    const i64 end = expert + 1 < p.experts ? starts[expert] : tokens;
    if (end < first || end > tokens) return -1;
    if (end == first) continue;
    const Plan plan = plan_for(&p, end - first);
    job.first = expert * p.n * p.k;
    job.x = element_at(x, p.dtype, first * job.inputs);
    job.out = element_at(out, p.dtype, first * job.outputs);
    job.tokens = end - first;
    job.format = plan.format;
    const i64 lacking = plan.kernel == KERNEL_ROWS    ? by_rows(team, &job)
                        : plan.kernel == KERNEL_TILES ? by_tiles(team, &job)
                                                      : by_thin_panels(team, &job);
    if (lacking) return lacking;
    first = end;
  }
  return 0;
}
