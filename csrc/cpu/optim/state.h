// Reads and writes one block of an optimizer's state, which is float32, or 8-bit codes with an absmax.
#pragma once

#include "common/blocks.h"
#include "common/elements.h"
#include "common/nearest.h"

// One of a parameter's states. Without a codebook, `data` holds floats.
typedef struct {
  u8* data;
  f32* absmax;
  const Nearest* codebook;
} State;

// Zeros follow the `count` values.
INLINE void load_state(State state, i64 first, i64 count, f32* restrict values) {
  if (!state.codebook) return read_floats(state.data, DTYPE_FLOAT32, first, count, values, STATE_BLOCK);
  u8 padded[STATE_BLOCK];
  const u8* codes = state.data + first;
  if (count < STATE_BLOCK) {
    clear_bytes(padded, sizeof padded);
    copy_bytes(padded, codes, count);
    codes = padded;
  }
  const f32 absmax = state.absmax[first / STATE_BLOCK];
  for (int i = 0; i < STATE_BLOCK; i += LANES) {
    store(values + i, look_up(state.codebook->values, 256, load_u8(codes + i)) * absmax);
  }
  if (count < STATE_BLOCK) clear_bytes(values + count, (STATE_BLOCK - count) * sizeof(f32));
}

// `upcoming` are addresses to prefetch meanwhile, with `span` bytes at each.
INLINE void store_state(State state, i64 first, i64 count, const f32* values, const u8* upcoming, i64 span) {
  enum { AT_ONCE = NEAREST_VECTORS * LANES };
  if (!state.codebook) return write_floats(state.data, DTYPE_FLOAT32, first, count, values);
  u8 padded[STATE_BLOCK], *out = count < STATE_BLOCK ? padded : state.data + first;
  const Normalizer n = normalizer(state.absmax[first / STATE_BLOCK] = absmax_of(values, STATE_BLOCK));
  const Ints last_negative = splat_int((state.codebook->negatives - 1) & 255);
  for (int at = 0; at < STATE_BLOCK; at += AT_ONCE) {
    Floats v[NEAREST_VECTORS];
    Ints codes[NEAREST_VECTORS];
    UNROLLED(int i = 0; i < NEAREST_VECTORS; ++i) {
      if (i * LANES % 16 == 0) __builtin_prefetch(upcoming + (at + i * LANES) * span / STATE_BLOCK);
      v[i] = normalize(n, load(values + at + i * LANES));
    }
    nearest_codes(state.codebook, v, codes);
    // A negative value never rounds up to zero, so momentum keeps its direction.
    UNROLLED(int i = 0; i < NEAREST_VECTORS; ++i) {
      store_bytes(out + at + i * LANES, choose_ints(v[i] < 0, min_ints(codes[i], last_negative), codes[i]));
    }
  }
  if (count < STATE_BLOCK) copy_bytes(state.data + first, padded, count);
}
