// Quantizes to the nearest entries of any codebook of 256, bit for bit as the reference does.
//
// Layout   x       dtype[count]
//          codes   u8[count]
//          absmax  f32[ceil(count / blocksize)]
#include "common/blocks.h"
#include "common/elements.h"
#include "common/nearest.h"
#include "common/team.h"

enum { TASK = 4 * LARGEST_BLOCK, AT_ONCE = NEAREST_VECTORS * LANES };

typedef struct {
  f32 values[TASK];
  u8 codes[TASK];
} Own;

typedef struct {
  const Nearest* nearest;
  const void* x;
  i32 dtype;
  i64 count, blocksize;
  u8* codes;
  f32* absmax;
} Job;

static void quantize_blocks(const void* pointer, i64 task, void* scratch) {
  const Job job = *(const Job*)pointer;
  Own* own = scratch;
  const i64 first = task * TASK, count = min(TASK, job.count - first);
  f32* absmax = job.absmax + first / job.blocksize;
  read_floats(job.x, job.dtype, first, count, own->values, round_up(count, max(job.blocksize, AT_ONCE)));
  for (i64 at = 0; at < count; at += job.blocksize) {
    const Normalizer n = normalizer(*absmax++ = absmax_of(own->values + at, job.blocksize));
    for (i64 i = at; i < at + job.blocksize; i += LANES) store(own->values + i, normalize(n, load(own->values + i)));
  }
  for (i64 at = 0; at < count; at += AT_ONCE) {
    Ints codes[NEAREST_VECTORS];
    nearest_codes(job.nearest, (const Floats*)(own->values + at), codes);
    UNROLLED(int i = 0; i < NEAREST_VECTORS; ++i) store_bytes(own->codes + at + i * LANES, codes[i]);
  }
  copy_bytes(job.codes + first, own->codes, count);
}

KERNEL(quantize_8bit) {
  const Room room = room_for(sizeof(Nearest), sizeof(Own));
  if (scratch_lacking(team, room)) return scratch_lacking(team, room);
  Nearest* nearest = (Nearest*)team->scratch;
  prepare_nearest(nearest, codebook, count);
  const Job job = {nearest, x, dtype, count, blocksize, codes, absmax};
  run_tasks(team, room, quantize_blocks, &job, ceil_div(count, TASK), count);
  return 0;
}
