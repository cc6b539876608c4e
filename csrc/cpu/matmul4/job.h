// What the kernels of the 4-bit product share.
#pragma once

#include "common/elements.h"
#include "common/team.h"
#include "common/weight4.h"

// Activations that are rounded to integers share a scale in groups of this many.
enum { GROUP = 64 };
// The integers that stand for a codebook's 1.
enum { WORD_ONE = 8191, BYTE_ONE = 127 };

// The product of some tokens with one matrix, which is one expert if the weight is a stack.
typedef struct {
  Product4 p;
  i64 first;  // where the matrix starts among the weights
  const void* x;
  void* out;
  i64 tokens, inputs, outputs;
  int format;     // of both operands as they are multiplied
  u8* arranged;   // the activations, as the kernel wants them
  i64 stride;     // in bytes, between the parts of `arranged`
  i64 task_size;  // in outputs
  i16 words[16];  // the codebook times WORD_ONE
  u8 bytes[16];   // the codebook times BYTE_ONE, plus 128
} Job;

// Rounds a group of activations to integers. Returns their scale, which is NaN if one of them is not finite.
//
// Words are as large as they can be without the group's sum overflowing 32 bits, whatever the weights are.
INLINE f32 round_group(int format, const f32* x, i32* out) {
  Floats total = {0};
  for (int i = 0; i < GROUP; i += LANES) total = fmadd(magnitude(load(x + i)), splat(1.f / GROUP), total);
  const f32 absmax = absmax_of(x, GROUP), by_sum = format == FORMAT_WORDS ? sum_lanes(total) / 4090 : 0;
  f32 scale = absmax / (format == FORMAT_WORDS ? 32767 : 127);
  if (scale < by_sum) scale = by_sum;
  if (scale < 0x1p-126f) scale = 0x1p-126f;
  const f32 reciprocal = 1 / scale;
  for (int i = 0; i < GROUP; i += LANES) *(Ints*)(out + i) = round_to_ints(load(x + i) * reciprocal);
  // Zero, because the smallest scale would make subnormal products, which are slow.
  return absmax == 0 ? 0 : is_finite(absmax) ? scale : __builtin_nanf("");
}

// What is left to multiply a whole sum by.
INLINE f32 codebook_step(int format) {
  return format == FORMAT_FLOATS ? 1.f : format == FORMAT_WORDS ? 1.f / WORD_ONE : 1.f / BYTE_ONE;
}

// Adds the bias to a token's sums, and rounds them into the result.
OUTLINE void write_outputs(const Job* job, i64 token, i64 first, i64 count, const f32* sums) {
  const int dtype = job->p.dtype;
  const void* bias = job->p.bias;
  const f32 step = codebook_step(job->format);
  void* out = element_at(job->out, dtype, token * job->outputs + first);
  i64 i = 0;
  for (; i + LANES <= count; i += LANES) {
    write_vector(out, dtype, i, load(sums + i) * step + (bias ? read_vector(bias, dtype, first + i) : splat(0)));
  }
  for (; i < count; ++i) write_one(out, dtype, i, sums[i] * step + (bias ? read_one(bias, dtype, first + i) : 0));
}
