// Quantizes to 4 bits, bit for bit as the reference does.
//
// With `search`, each block's scale is chosen as formats/scale_search.py defines it.
//
// Layout   x       dtype[count]
//          packed  u8[ceil(count / 2)]; an odd count ends with the code of zero
//          absmax  f32[ceil(count / blocksize)]
#include "common/blocks.h"
#include "common/elements.h"
#include "common/team.h"

enum { TASK = 4 * LARGEST_BLOCK };

typedef struct {
  const Type4* type;
  const Search* search;
  const void* x;
  i32 dtype;
  i64 count, blocksize;
  u8* packed;
  f32* absmax;
} Job;

typedef struct {
  f32 values[TASK];
  u8 packed[TASK / 2];
  i32 bins[TASK];
} Own;

typedef struct {
  Table16 thresholds, codes;
  i32 sign;  // the bit of a float that goes into the code, not into its rank
} Encoder;

INLINE Encoder encoder(const Type4* type) {
  return (Encoder){table16(type->thresholds), table16((const f32*)type->codes), type->sign_magnitude ? 1u << 31 : 0};
}

INLINE Ints encode(Encoder e, Floats normalized) {
  const Floats ranked = (Floats)((Ints)normalized & ~e.sign);
  Ints ranks = {0};
  UNROLLED(int step = 8; step; step /= 2) ranks += (look_up16(e.thresholds, ranks + (step - 1)) < ranked) & step;
  return (Ints)look_up16(e.codes, ranks) | (Ints)((Uints)((Ints)normalized & e.sign) >> 28);
}

INLINE void store_codes(u8* packed, Ints codes) {
  typedef VECTOR(u64, LANES / 2) Pairs;
  typedef VECTOR(u8, LANES / 2) Bytes;
  *(Bytes*)packed = __builtin_convertvector((Pairs)codes << 4 | (Pairs)codes >> 32, Bytes);
}

// The first candidate with the least error, from each value's place in the table of errors.
INLINE int best_candidate(const u16* errors, const i32* bins, i64 count) {
  typedef VECTOR(u16, CANDIDATES) Errors;
  typedef VECTOR(u32, CANDIDATES) Totals;
  Totals totals = {0};
  for (i64 at = 0; at < count; at += UNIT) {
    Errors sums[2] = {0};
    UNROLLED(int i = 0; i < UNIT; ++i) sums[i % 2] += *(const Errors*)(errors + bins[at + i]);
    totals += __builtin_convertvector(sums[0] + sums[1], Totals);
  }
  return __builtin_reduce_min(totals * CANDIDATES + (Totals){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}) %
         CANDIDATES;
}

static void quantize_blocks(const void* pointer, i64 task, void* scratch) {
  const Job job = *(const Job*)pointer;
  Own* own = scratch;
  const Encoder e = encoder(job.type);
  const i64 first = task * TASK, count = min(TASK, job.count - first);
  f32* absmax = job.absmax + first / job.blocksize;
  read_floats(job.x, job.dtype, first, count, own->values, round_up(count, job.blocksize));
  for (i64 at = 0, block = 0; at < count; at += job.blocksize)
    absmax[block++] = absmax_of(own->values + at, job.blocksize);
  // Each stage runs over all the blocks, so that one block's latency overlaps the next one's work.
  for (i64 at = 0, block = 0; at < count; at += job.blocksize) {
    const Normalizer n = normalizer(absmax[block++]);
    for (i64 i = at; i < at + job.blocksize; i += LANES) {
      const Floats v = normalize(n, load(own->values + i));
      store(own->values + i, v);
      if (job.search) *(Ints*)(own->bins + i) = (round_to_ints(v * (f32)HALF_BINS) + HALF_BINS) * CANDIDATES;
    }
  }
  for (i64 at = 0; job.search && at < count; at += job.blocksize, ++absmax) {
    if (!(*absmax < job.search->largest)) continue;
    const int best = best_candidate(job.search->errors, own->bins + at, job.blocksize);
    const f32 inverse = job.search->inverses[best];
    *absmax *= job.search->ratios[best];
    for (i64 i = at; i < at + job.blocksize; i += LANES) store(own->values + i, load(own->values + i) * inverse);
  }
  for (i64 i = 0; i < count; i += LANES) store_codes(own->packed + (i >> 1), encode(e, load(own->values + i)));
  copy_bytes(job.packed + first / 2, own->packed, (count + 1) / 2);
}

KERNEL(quantize_4bit) {
  const Job job = {type, search, x, dtype, count, blocksize, packed, absmax};
  const Room room = room_for(0, sizeof(Own));
  if (scratch_lacking(team, room)) return scratch_lacking(team, room);
  run_tasks(team, room, quantize_blocks, &job, ceil_div(count, TASK), count);
  return 0;
}
