// The scales of blocks, which both codecs share. Every step rounds as the reference does.
#pragma once

#include "simd/simd.h"

INLINE f32 scale_of(const Scales* s, i64 block) {
  if (!s->codes) return s->absmax[block];
  return s->codebook[s->codes[block]] * s->absmax[block >> s->group_shift] + *s->offset;
}

// The scales of blocks `first` to `end`. It may write LANES more.
INLINE void decode_scales(const Scales* s, i64 first, i64 end, f32* out) {
  if (!s->codes) {
    i64 block = first;
    for (; block + LANES <= end; block += LANES) store(out + (block - first), load(s->absmax + block));
    if (block < end && block + LANES <= s->blocks) return store(out + (block - first), load(s->absmax + block));
    for (; block < end; ++block) out[block - first] = s->absmax[block];
    return;
  }
  for (i64 block = first; block < end;) {
    if (block + LANES > s->blocks) {
      out[block - first] = scale_of(s, block);
      ++block;
      continue;
    }
    const i64 group = block >> s->group_shift;
    const Floats entries = look_up(s->codebook, 256, load_u8(s->codes + block));
    store(out + (block - first), entries * s->absmax[group] + *s->offset);
    block = min(block + LANES, (group + 1) << s->group_shift);
  }
}

// `count` is a multiple of LANES. A NaN among the values is the result.
INLINE f32 absmax_of(const f32* values, i64 count) {
  Ints absmax = {0};
  for (i64 i = 0; i < count; i += LANES) absmax = widen_absmax(absmax, load(values + i));
  return finish_absmax(absmax);
}

// Maps a block into [-1, 1]. One whose absmax is zero or not finite maps to zeros.
typedef struct {
  f32 lift;  // brings a subnormal absmax to where its reciprocal is finite
  f32 reciprocal;
  i32 usable;
} Normalizer;

INLINE Normalizer normalizer(f32 absmax) {
  const f32 lift = absmax < 0x1p-126f ? 0x1p64f : 1.f;
  return (Normalizer){lift, 1.f / (absmax * lift), absmax > 0 && is_finite(absmax) ? -1 : 0};
}

// Adding zero turns -0 into +0.
INLINE Floats normalize(Normalizer n, Floats v) {
  return (Floats)((Ints)(fmadd(v, splat(n.lift), splat(0)) * n.reciprocal) & n.usable);
}
