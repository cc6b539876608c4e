// The rotation of rotation.cuh with float16 sums, which takes half the instructions. It suits a weight's values, which
// are at most 1 without their scale. Whole warps must call these functions.
#pragma once

#include "rotated/rotation.cuh"

namespace bnb {

#define BNB_ON_PAIRS(name, instructions)                                                                  \
  DEVICE u32 name(u32 a, u32 b) {                                                                         \
    asm("{.reg .b32 x, y; mov.b32 x, %0; mov.b32 y, %1; " instructions " %0, x, y;}" : "+r"(a) : "r"(b)); \
    return a;                                                                                             \
  }
BNB_ON_PAIRS(add_pairs, "add.f16x2")
BNB_ON_PAIRS(subtract_pairs, "sub.f16x2")
BNB_ON_PAIRS(add_magnitudes, "abs.f16x2 x, x; abs.f16x2 y, y; add.f16x2")
BNB_ON_PAIRS(larger_pairs, "max.f16x2")
#undef BNB_ON_PAIRS

// Each value times `factors`, rounded to an integer that its low byte then holds.
DEVICE u32 in_low_bytes(u32 pair, u32 factors) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(0x66006600u));  // adds 1536
  return pair;
}

// One word of the results, for two sets of four pairs. `entries` has the matrix's for each of the four.
DEVICE void rotate_pairs(const u32 (&first)[4], const u32 (&second)[4], const u32 (&entries)[4], int word,
                         u32& of_first, u32& of_second) {
  of_first = of_second = 0;
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
        : "+r"(of_first), "+r"(of_second)
        : "r"(first[i]), "r"(second[i]), "r"(first[i + 1]), "r"(second[i + 1]), "r"(signed_for(entries[i], i, word)),
          "r"(signed_for(entries[i + 1], i + 1, word)));
  }
}

// A piece before the last step. Its results 4 * word to 4 * word + 3 are the sum and then the difference of the pairs
// halves[0][word] and halves[1][word].
struct Rotated {
  u32 halves[2][4];

  DEVICE f32 largest() const {
    u32 found = add_magnitudes(halves[0][0], halves[1][0]);
#pragma unroll
    for (int word = 1; word < 4; ++word) found = larger_pairs(found, add_magnitudes(halves[0][word], halves[1][word]));
    return widen(f16{u16(larger_pairs(found, __byte_perm(found, 0, 0x1032)))});
  }

  // The results times `factor`, which must bring them within 127, rounded to nearest.
  DEVICE uint4 codes(f32 factor) const {
    // A piece of zeros may come with any factor.
    const f32 finite = copysignf(fminf(fabsf(factor), 65504), factor);
    const u32 factors = narrow_pair<f16>(finite, finite);
    u32 words[4];
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const u32 a = halves[0][word], b = halves[1][word];
      words[word] =
          __byte_perm(in_low_bytes(add_pairs(a, b), factors), in_low_bytes(subtract_pairs(a, b), factors), 0x6420);
    }
    return make_uint4(words[0], words[1], words[2], words[3]);
  }
};

DEVICE Rotated rotate(const Piece& p) {
  const u32 ones = Rotation<f16>{}.ones;
  Rotated rotated;
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    rotate_pairs({p[0], p[2], p[4], p[6]}, {p[1], p[3], p[5], p[7]}, {ones, ones, ones, ones}, word,
                 rotated.halves[0][word], rotated.halves[1][word]);
  }
  return rotated;
}

// Rotates two pieces, each times `entries`: factors for its values, which all groups share, with `own_signs` applied.
DEVICE void rotate_scaled(const Piece (&pieces)[2], const Piece& entries, Rotated (&rotated)[2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const u32 *a = pieces[0] + half, *b = pieces[1] + half, *e = entries + half;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      rotate_pairs({a[0], a[2], a[4], a[6]}, {b[0], b[2], b[4], b[6]}, {e[0], e[2], e[4], e[6]}, word,
                   rotated[0].halves[half][word], rotated[1].halves[half][word]);
    }
  }
}

}  // namespace bnb
