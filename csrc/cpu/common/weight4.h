// Decodes any range of a 4-bit weight to floats: codebook[code] * scale, rounded once. An even weight is a high nibble.
#pragma once

#include "common/blocks.h"

INLINE void decode_unit(Table16 table, const u8* packed, f32 scale, f32* out) {
  UNROLLED(int i = 0; i < UNIT; i += LANES) store(out + i, look_up16(table, load_codes(packed + i / 2)) * scale);
}

// The weights from `first` to `end`, which lie in one unit. That may be the last, and short.
OUTLINE void decode_part_of_unit(const Weight4* w, i64 first, i64 end, f32* out) {
  const i64 start = first & -UNIT;
  u8 packed[UNIT / 2] = {0};
  f32 values[UNIT];
  copy_bytes(packed, w->packed + start / 2, (end - start + 1) / 2);
  decode_unit(table16(w->codebook), packed, scale_of(&w->scales, first >> w->scales.block_shift), values);
  copy_bytes(out, values + (first - start), (end - first) * sizeof(f32));
}

INLINE void decode_weights(const Weight4* w, i64 first, i64 count, f32* restrict out) {
  const Table16 table = table16(w->codebook);
  const i64 end = first + count, shift = w->scales.block_shift;
  i64 at = min((first + UNIT - 1) & -UNIT, end);
  if (at > first) decode_part_of_unit(w, first, at, out);
  while (at + UNIT <= end) {
    const f32 scale = scale_of(&w->scales, at >> shift);
    const i64 stop = min(((at >> shift) + 1) << shift, end & -UNIT);
    for (; at < stop; at += UNIT) decode_unit(table, w->packed + (at >> 1), scale, out + (at - first));
  }
  if (at < end) decode_part_of_unit(w, at, end, out + (at - first));
}
