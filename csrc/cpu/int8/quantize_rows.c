// Quantizes each row to int8 by its absmax, bit for bit as the reference does.
//
// With a threshold, a magnitude at or above it is an outlier. It is left out of its row's scale, and its whole column
// gets zero codes.
//
// Layout   x        dtype[rows, width], and codes likewise
//          scales   f32[rows]
//          columns  i64[width + 1]: how many hold an outlier, then which, ascending. Null for no threshold.
#include "common/blocks.h"
#include "common/elements.h"
#include "common/team.h"

typedef struct {
  const void* x;
  i32 dtype;
  i64 rows, width, task_rows;
  f32 threshold;
  i8* codes;
  f32* scales;
  u8* has_outlier;  // for each column, or null
} Job;

static void remove_outliers(const Job* job, f32* values) {
  for (i64 i = 0; i < job->width; i += LANES) {
    const Ints outliers = magnitude(load(values + i)) >= job->threshold;
    if (!any_lane(outliers)) continue;
    for (i64 column = i; column < min(i + LANES, job->width); ++column) {
      if (!outliers[column - i]) continue;
      values[column] = 0;
      __atomic_store_n(job->has_outlier + column, 1, __ATOMIC_RELAXED);
    }
  }
}

static void quantize_task(const void* pointer, i64 task, void* scratch) {
  const Job job = *(const Job*)pointer;
  const i64 padded = round_up(job.width, LANES);
  f32* values = scratch;
  for (i64 row = task * job.task_rows; row < min((task + 1) * job.task_rows, job.rows); ++row) {
    read_floats(job.x, job.dtype, row * job.width, job.width, values, padded);
    if (job.has_outlier) remove_outliers(&job, values);
    const f32 scale = job.scales[row] = absmax_of(values, padded);
    const f32 lift = scale < 0x1p-100f ? 0x1p64f : 1.f, factor = 127.f / (scale * lift);  // the lift keeps it finite
    i8 *codes = job.codes + row * job.width, last[LANES];
    for (i64 i = 0; i < job.width; i += LANES) {
      const Floats scaled = load(values + i) * lift * factor;
      store_bytes(i + LANES <= job.width ? codes + i : last, round_to_ints(scaled) & (scaled == scaled));
    }
    copy_bytes(codes + (job.width & -LANES), last, job.width % LANES);
  }
}

KERNEL(quantize_rows) {
  const Room room = room_for(width, round_up(width, LANES) * sizeof(f32));
  if (scratch_lacking(team, room)) return scratch_lacking(team, room);
  const Job job = {
      x, dtype, rows, width, ceil_div(1 << 14, width), threshold, codes, scales, columns ? team->scratch : 0};
  if (columns) clear_bytes(job.has_outlier, width);
  run_tasks(team, room, quantize_task, &job, ceil_div(rows, job.task_rows), rows * width);
  if (!columns) return 0;
  i64 count = 0;
  for (i64 column = 0; column < width; ++column) {
    if (job.has_outlier[column]) columns[++count] = column;
  }
  columns[0] = count;
  for (i64 row = 0; row < rows; ++row) {
    for (i64 i = 1; i <= count; ++i) codes[row * width + columns[i]] = 0;
  }
  return 0;
}
