// Decodes 4-bit, blockwise 8-bit and LLM.int8 data, whole or by rows, bit for bit as the reference does.
//
// Layout   out   dtype[count, width]
//          rows  i64[count] within the table, or null for consecutive rows from `first_row`
#include "common/elements.h"
#include "common/team.h"
#include "common/weight4.h"

// Floats pass through a piece on the stack, which stays in the first-level cache.
enum { PIECE = 512, TASK = 32 * PIECE };

typedef struct Job Job;
// Decodes elements of one row. `first` counts from the start of the table.
typedef void Decoder(const Job* job, i64 row, i64 first, i64 count, f32* out);

struct Job {
  Decoder* decode;
  const i64* rows;
  i64 first_row, count, width;
  void* out;
  i32 dtype;
  const Weight4* weight;
  const void* codes;
  const Scales* scales;
  const f32* values;  // the codebook, or a scale for each row
};

static void decode_4bit(const Job* job, i64 row, i64 first, i64 count, f32* out) {
  decode_weights(job->weight, first, count, out);
}

// There is one row, so a piece starts at a multiple of LANES and no vector straddles two blocks.
static void decode_8bit(const Job* job, i64 row, i64 first, i64 count, f32* restrict out) {
  const u8* codes = (const u8*)job->codes + first;
  const i64 shift = job->scales->block_shift;
  i64 i = 0;
  for (; i + LANES <= count; i += LANES) {
    store(out + i, look_up(job->values, 256, load_u8(codes + i)) * scale_of(job->scales, (first + i) >> shift));
  }
  for (; i < count; ++i) out[i] = job->values[codes[i]] * scale_of(job->scales, (first + i) >> shift);
}

static void decode_int8(const Job* job, i64 row, i64 first, i64 count, f32* restrict out) {
  const i8* codes = (const i8*)job->codes + first;
  const f32 scale = job->values[row], step = 1. / 127;
  i64 i = 0;
  for (; i + LANES <= count; i += LANES) store(out + i, to_floats(load_i8(codes + i)) * scale * step);
  for (; i < count; ++i) out[i] = codes[i] * scale * step;
}

static void decode_pieces(const void* pointer, i64 task, void* scratch) {
  const Job* job = pointer;
  _Alignas(CACHE_LINE) f32 piece[PIECE];
  const i64 end = min((task + 1) * TASK, job->count * job->width);
  for (i64 at = task * TASK, item = at / job->width, column = at % job->width; at < end;) {
    const i64 row = job->rows ? job->rows[item] : job->first_row + item;
    const i64 count = min(min(PIECE, end - at), job->width - column);
    const bool direct = job->dtype == DTYPE_FLOAT32;
    job->decode(job, row, row * job->width + column, count, direct ? (f32*)job->out + at : piece);
    if (!direct) write_floats(job->out, job->dtype, at, count, piece);
    at += count;
    if ((column += count) == job->width) column = 0, ++item;
  }
}

static i64 decode_all(const Team* team, Job job) {
  run_tasks(team, room_for(0, 0), decode_pieces, &job, ceil_div(job.count * job.width, TASK), job.count * job.width);
  return 0;
}

KERNEL(dequantize_4bit) {
  return decode_all(team, (Job){decode_4bit, rows, first_row, count, width, out, dtype, .weight = weight});
}

KERNEL(dequantize_8bit) {
  return decode_all(team, (Job){decode_8bit, 0, 0, 1, count, out, dtype, 0, codes, scales, codebook});
}

KERNEL(dequantize_int8) {
  return decode_all(team, (Job){decode_int8, rows, 0, count, width, out, dtype, .codes = codes, .values = scales});
}
