// Decoding for levels whose only quick look-up is of bytes: one look-up for each byte of a value, zipped together.
#pragma once

typedef struct {
  Ints planes[2];
} WordTable;

typedef struct {
  WordTable low, high;
} FloatTable;

// The two bytes from `first` on of each of 16 values, which are `size` bytes long.
INLINE WordTable planes_of(const void* values, int size, int first) {
  u8 planes[2][16];
  for (int i = 0; i < 32; ++i) planes[i / 16][i % 16] = ((const u8*)values)[i % 16 * size + first + i / 16];
  return (WordTable){{byte_table(planes[0]), byte_table(planes[1])}};
}

INLINE WordTable word_table(const i16* values) { return planes_of(values, 2, 0); }
INLINE FloatTable float_table(const f32* values) {
  return (FloatTable){planes_of(values, 4, 0), planes_of(values, 4, 2)};
}

INLINE int word_order(int place) {
  const int vector = place / (2 * LANES), word = place % (2 * LANES);
  return word / 8 * UNIT + 2 * (vector % 2 * 8 + word % 8) + vector / 2;
}

INLINE void expand_words(WordTable table, Ints packed, Ints out[4]) {
  UNROLLED(int odd = 0; odd < 2; ++odd) {
    const Ints codes = (odd ? packed : packed >> 4) & 0x0f0f0f0f;
    zip_bytes(look_up_bytes(table.planes[0], codes), look_up_bytes(table.planes[1], codes), out + 2 * odd);
  }
}

INLINE int float_order(int place) {
  const int vector = place / LANES, lane = place % LANES;
  return lane / 4 * UNIT + 2 * (vector % 4 * 4 + lane % 4) + vector / 4;
}

INLINE void expand_floats(FloatTable table, Ints packed, Floats out[8]) {
  Ints low[4], high[4];
  expand_words(table.low, packed, low);
  expand_words(table.high, packed, high);
  UNROLLED(int i = 0; i < 4; ++i) zip_words(low[i], high[i], out + 2 * i);
}
