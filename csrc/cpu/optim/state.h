// Reads and writes one block of an optimizer's state, which is float32, or 8-bit codes with an absmax.
#pragma once

#include "common/blocks.h"
#include "common/elements.h"
#include "common/nearest.h"
#include "optim/dynamic.h"

// `nearest` is prepared only if `dynamic` does not fit.
typedef struct {
  Dynamic dynamic;
  Nearest nearest;
} Codebook;

// One of a parameter's states. Without a codebook, `data` holds floats.
typedef struct {
  u8* data;
  f32* absmax;
  const Codebook* codebook;
} State;

INLINE bool is_dynamic(bool is_signed, State state) {
  return state.codebook && state.codebook->dynamic.fits && state.codebook->dynamic.is_signed == is_signed;
}

// The values from `i` on in the block that starts at `first`.
INLINE Floats dynamic_vector(bool is_signed, State state, i64 first, int i) {
  const f32 absmax = state.absmax[(u64)first / STATE_BLOCK];
  return decode_dynamic(is_signed, &state.codebook->dynamic, load_u8(state.data + first + i)) * absmax;
}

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
  const Codebook* book = state.codebook;
  if (book->dynamic.fits) {
    for (int i = 0; i < STATE_BLOCK; i += LANES) {
      store(values + i, decode_dynamic(book->dynamic.is_signed, &book->dynamic, load_u8(codes + i)) * absmax);
    }
  } else {
    for (int i = 0; i < STATE_BLOCK; i += LANES) {
      store(values + i, look_up(book->nearest.values, 256, load_u8(codes + i)) * absmax);
    }
  }
  if (count < STATE_BLOCK) clear_bytes(values + count, (STATE_BLOCK - count) * sizeof(f32));
}

// A negative value never rounds up to zero, so momentum keeps its direction.
INLINE void encode_state(const Codebook* book, const Floats v[NEAREST_VECTORS], Ints codes[NEAREST_VECTORS]) {
  if (book->dynamic.fits && book->dynamic.is_signed) {
    UNROLLED(int i = 0; i < NEAREST_VECTORS; ++i) codes[i] = encode_dynamic(true, &book->dynamic, v[i]);
  } else if (book->dynamic.fits) {
    UNROLLED(int i = 0; i < NEAREST_VECTORS; ++i) codes[i] = encode_dynamic(false, &book->dynamic, v[i]);
  } else {
    const Ints last_negative = splat_int((book->nearest.negatives - 1) & 255);
    nearest_codes(&book->nearest, v, codes);
    UNROLLED(int i = 0; i < NEAREST_VECTORS; ++i) {
      codes[i] = choose_ints(v[i] < 0, min_ints(codes[i], last_negative), codes[i]);
    }
  }
}

// It may overwrite `values`. Meanwhile it prefetches `span` bytes from `upcoming` on.
INLINE void store_state(State state, i64 first, i64 count, f32* values, f32 absmax, const u8* upcoming, i64 span) {
  enum { AT_ONCE = NEAREST_VECTORS * LANES, ROUNDS = STATE_BLOCK / AT_ONCE };
  if (!state.codebook) return write_floats(state.data, DTYPE_FLOAT32, first, count, values);
  u8 padded[STATE_BLOCK], *out = count < STATE_BLOCK ? padded : state.data + first;
  const Normalizer n = normalizer(state.absmax[first / STATE_BLOCK] = absmax);
  f32 factor = n.reciprocal;
  if (n.lift != 1 || !n.usable) {
    for (int i = 0; i < STATE_BLOCK; i += LANES) store(values + i, normalize(n, load(values + i)));
    factor = 1;
  }
  for (int at = 0; at < STATE_BLOCK; at += AT_ONCE, upcoming += span / ROUNDS) {
    Floats v[NEAREST_VECTORS];
    Ints codes[NEAREST_VECTORS];
    UNROLLED(int i = 0; i < NEAREST_VECTORS; ++i) {
      if (i * LANES % 16 == 0) __builtin_prefetch(upcoming + i * LANES * sizeof(f32));
      v[i] = fmadd(load(values + at + i * LANES), splat(factor), splat(0));
    }
    encode_state(state.codebook, v, codes);
    UNROLLED(int i = 0; i < NEAREST_VECTORS; ++i) store_bytes(out + at + i * LANES, codes[i]);
  }
  if (count < STATE_BLOCK) copy_bytes(state.data + first, padded, count);
}
