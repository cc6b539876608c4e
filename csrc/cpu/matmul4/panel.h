// A panel is a piece of the weight, decoded into a worker's cache: PANEL_OUTPUTS outputs by a few groups of inputs.
//
// It is made of 32-bit slots, each a float, two words or four bytes. A forward panel has a line of PANEL_SLOTS for each
// output, and a transposed one a line of PANEL_OUTPUTS for each input. Floats are scaled already. Integers have a scale
// for each group, whose even inputs come before its odd ones.
#pragma once

#include "matmul4/job.h"

enum { PANEL_OUTPUTS = 64, PANEL_SLOTS = 128, MOST_PANEL_GROUPS = 8 };

typedef struct {
  f32 slots[PANEL_OUTPUTS * PANEL_SLOTS];
  f32 scales[PANEL_OUTPUTS][MOST_PANEL_GROUPS];
} Panel;

INLINE int group_slots(int format) { return format == FORMAT_FLOATS ? GROUP : format == FORMAT_WORDS ? 32 : 16; }
INLINE int panel_inputs(int format) { return PANEL_SLOTS / group_slots(format) * GROUP; }

// Takes any shape. What lies outside the weight is zero.
OUTLINE void decode_float_panel(const Job* job, i64 output, i64 input, Panel* panel) {
  const Weight4 w = job->p.weight;
  const bool transposed = job->p.transposed;
  const i64 k = job->p.k, row = transposed ? input : output, column = transposed ? output : input;
  const i64 width = transposed ? PANEL_OUTPUTS : PANEL_SLOTS, height = PANEL_OUTPUTS * PANEL_SLOTS / width;
  const i64 rows = min(height, job->p.n - row), columns = min(width, k - column);
  const i64 to_next_panel = transposed ? height * k : 2 * width;
  if (rows < height || columns < width) clear_bytes(panel->slots, sizeof panel->slots);
  for (i64 r = 0, first = job->first + row * k + column; r < rows; ++r, first += k) {
    __builtin_prefetch(w.packed + ((first + to_next_panel) >> 1), 0, 2);
    decode_weights(&w, first, columns, panel->slots + r * width);
  }
}

#if HAS_WORD_TILES
// Needs whole groups in each row and in each block. Outputs past the last are left as they were.
INLINE void decode_integer_panel(int format, const Job* job, i64 output, i64 input, Panel* restrict panel) {
  const Weight4 w = job->p.weight;
  const WordTable words = word_table(job->words);
  const i64 k = job->p.k, rows = min(PANEL_OUTPUTS, job->p.n - output);
  const int groups = min(panel_inputs(format), k - input) / GROUP;
  for (i64 r = 0, first = job->first + output * k + input; r < rows; ++r, first += k) {
    const u8* packed = w.packed + (first >> 1);
    for (int g = 0; g < groups; ++g, packed += GROUP / 2) {
      f32* slots = panel->slots + r * PANEL_SLOTS + g * group_slots(format);
      __builtin_prefetch(packed + panel_inputs(format) / 2, 0, 2);
      panel->scales[r][g] = scale_of(&w.scales, (first + g * GROUP) >> w.scales.block_shift);
      if (format == FORMAT_WORDS) group_to_words(words, packed, slots);
#if HAS_BYTE_DOT
      if (format == FORMAT_BYTES) group_to_bytes(job->bytes, packed, slots);
#endif
    }
  }
}
#endif
