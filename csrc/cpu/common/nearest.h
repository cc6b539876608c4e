// Finds the nearest entry of a codebook of 256. A tie goes to the even rank.
//
// AVX-512 walks a binary tree of the boundaries with permutes. Other levels would need a gather for each step, so they
// look up a bucket: the floats that share a sign, an exponent and seven leading bits, where magnitudes below 2^-23
// count as that. Its entry is the rank of its lowest value, shifted up, plus what carries into the next rank at the
// bucket's boundary. That is exact if no bucket holds two boundaries, as in the dynamic codebooks. Others take the
// tree.
#pragma once

#include "simd/simd.h"

enum {
  BUCKET_SHIFT = 16,
  BUCKET_FLOOR = (127 - 23) << 23,  // the bits of 2^-23
  BUCKETS = (23 << 7) + 1,          // for each sign; the last is for 1 and what rounding leaves just above it
  WORTH_BUCKETS = 8192,             // they take about as long to fill as searching for this many values does
  NEAREST_VECTORS = 4,              // searched side by side, since each search is one long chain
};

typedef struct {
  i32 tree[256];  // node i has the children 2i and 2i + 1, and holds the lowest `ordered` value of the second
  f32 values[256];
  i32 code_of_rank[256];
  u32 entries[2 * BUCKETS];
  i32 negatives;  // how many values are below zero
  bool ascends, has_buckets;
} Nearest;

// Integers that order as the floats do.
INLINE Ints ordered(Floats v) { return (Ints)v ^ (Ints)((Uints)((Ints)v >> 31) >> 1); }

// A stable sort with NaN last, like torch's. It takes one pass if the codebook ascends.
INLINE void sort_codebook(Nearest* n, f32* sorted) {
  n->ascends = true;
  n->negatives = 0;
  for (int code = 0; code < 256; ++code) {
    const f32 value = n->values[code];
    int rank = code;
    for (; rank && value == value && !(sorted[rank - 1] <= value); --rank) {
      sorted[rank] = sorted[rank - 1];
      n->code_of_rank[rank] = n->code_of_rank[rank - 1];
      n->ascends = false;
    }
    sorted[rank] = value;
    n->code_of_rank[rank] = code;
    n->negatives += value < 0;
  }
}

// Returns whether they are exact. `boundaries` holds the lowest `ordered` value of each rank from 1 on.
INLINE bool fill_buckets(Nearest* n, const i32* boundaries) {
  for (int rank = 1; rank < 256; ++rank) {
    if (~BUCKET_FLOOR < boundaries[rank] && boundaries[rank] <= BUCKET_FLOOR) return false;
  }
  for (i32 bucket = -BUCKETS, rank = 0; bucket < BUCKETS; ++bucket) {
    const i32 key = bucket * (1 << BUCKET_SHIFT);
    const i32 first = key < 0 ? key - BUCKET_FLOOR : key + BUCKET_FLOOR, end = first + (1 << BUCKET_SHIFT);
    while (rank < 255 && boundaries[rank + 1] <= first) ++rank;
    const i32 next = rank < 255 ? min(boundaries[rank + 1], end) : end;
    if (rank < 254 && boundaries[rank + 2] < end) return false;
    n->entries[BUCKETS + bucket] = ((u32)rank << BUCKET_SHIFT) + (u32)(end - next) - (u32)key;
  }
  return true;
}

// For about `uses` values.
OUTLINE void prepare_nearest(Nearest* n, const f32* codebook, i64 uses) {
  f32 sorted[256];
  i32 boundaries[256];
  copy_bytes(n->values, codebook, sizeof n->values);
  sort_codebook(n, sorted);
  n->tree[0] = 0;
  for (int upper = 1; upper < 256; ++upper) {
    const f32 middle = ((sorted[upper - 1] + 0.f) + (sorted[upper] + 0.f)) * 0.5f;
    boundaries[upper] = (u32)ordered(splat(middle))[0] + (upper & 1);
    n->tree[(256 + upper) >> (__builtin_ctz(upper) + 1)] = boundaries[upper];
  }
  n->has_buckets = !HAS_WIDE_PERMUTES && uses >= WORTH_BUCKETS && fill_buckets(n, boundaries);
}

// Needs values in [-1, 1], give or take rounding.
INLINE void nearest_codes(const Nearest* n, const Floats v[NEAREST_VECTORS], Ints codes[NEAREST_VECTORS]) {
  if (!HAS_WIDE_PERMUTES && n->has_buckets) {
    UNROLLED(int i = 0; i < NEAREST_VECTORS; ++i) {
      const Ints keys = max_ints((Ints)magnitude(v[i]) - BUCKET_FLOOR, splat_int(0)) ^ (Ints)v[i] >> 31;
      codes[i] = (Ints)(((Uints)gather(n->entries + BUCKETS, keys >> BUCKET_SHIFT) + (Uints)keys) >> BUCKET_SHIFT);
    }
  } else {
    UNROLLED(int depth = 0; depth < 8; ++depth) {
      UNROLLED(int i = 0; i < NEAREST_VECTORS; ++i) {
        const Ints place = depth ? codes[i] : splat_int(0);
        const Ints boundary = (Ints)look_up((const f32*)n->tree + (1 << depth), 1 << depth, place);
        codes[i] = count_at_least(place + place, ordered(v[i]), boundary);
      }
    }
  }
  if (n->ascends) return;
  UNROLLED(int i = 0; i < NEAREST_VECTORS; ++i) codes[i] = gather(n->code_of_rank, codes[i]);
}
