// x·Wᵀ for a few tokens. It streams through the weight once, decodes in registers, and is bound by memory.
//
// Decoding shuffles the weights, so the activations are put in the same order first.
//
// Needs    k % UNIT == 0, so that rows are whole units. Blocks may cross rows.
#pragma once

#include "matmul4/job.h"

enum {
  TOKENS_AT_ONCE = 4,
  ARRANGED_AT_ONCE = STEP > GROUP ? STEP : GROUP,
  BATCH_ROWS = 64,     // the most whose sums wait to be written together
  SCALED_UNITS = 512,  // about how many get their scales at once
  PREFETCH_BYTES = 4096,
};

// The activations that meet one vector of packed bytes.
typedef struct {
  Floats values[8];
} FloatStep;

typedef struct {
  Ints values[4];
  Floats scales;
} WordStep;

static void arrange_token(const void* pointer, i64 token, void* scratch) {
  const Job* job = pointer;
  FloatStep* floats = (FloatStep*)(job->arranged + token * job->stride);
  WordStep* words = (WordStep*)floats;
  for (i64 at = 0; at < job->inputs; at += ARRANGED_AT_ONCE) {
    f32 x[ARRANGED_AT_ONCE], scales[ARRANGED_AT_ONCE / UNIT];
    i32 rounded[ARRANGED_AT_ONCE];
    const i64 count = min(ARRANGED_AT_ONCE, job->inputs - at);
    read_floats(job->x, job->p.dtype, token * job->inputs + at, count, x, ARRANGED_AT_ONCE);
    if (job->format == FORMAT_FLOATS) {
      for (int i = 0; i < ARRANGED_AT_ONCE; i += STEP, ++floats) {
        UNROLLED(int place = 0; place < STEP; ++place)((f32*)floats)[place] = x[i + float_order(place)];
      }
      continue;
    }
    for (int i = 0; i < ARRANGED_AT_ONCE; i += GROUP) {
      scales[i / UNIT] = scales[i / UNIT + 1] = round_group(FORMAT_WORDS, x + i, rounded + i);
    }
    for (int i = 0; i < ARRANGED_AT_ONCE; i += STEP, ++words) {
      UNROLLED(int place = 0; place < STEP; ++place)((i16*)words)[place] = rounded[i + word_order(place)];
      words->scales = spread_units(scales + i / UNIT);
    }
  }
}

// A scale for each of `count` units from `first` on. Both buffers need room for 2 * LANES more.
INLINE void scale_units(const Scales* s, i64 first, i64 count, f32* restrict of_blocks, f32* restrict of_units) {
  const int shift = s->block_shift - 5;
  const i64 first_block = first >> shift;
  decode_scales(s, first_block, ((first + count - 1) >> shift) + 1, of_blocks);
  for (i64 i = 0; i < count; i += LANES) {
    const i64 unit = first + i;
    const Ints blocks = (lane_numbers() + (i32)(unit & ((1 << shift) - 1))) >> shift;
    store(of_units + i, permute(load(of_blocks + ((unit >> shift) - first_block)), blocks));
  }
}

typedef struct {
  FloatTable floats;
  WordTable words;
} Tables;

// Adds one vector of a row's packed bytes, times each token's activations, to that token's sums.
INLINE void multiply_step(int format, int tokens, const Tables* tables, Ints packed, Floats scales, const u8* x,
                          i64 stride, Floats* sums) {
  if (format == FORMAT_FLOATS) {
    Floats weights[8];
    expand_floats(tables->floats, packed, weights);
    UNROLLED(int t = 0; t < tokens; ++t) {
      const FloatStep* step = (const FloatStep*)(x + t * stride);
      Floats sum = weights[0] * step->values[0];
      UNROLLED(int i = 1; i < 8; ++i) sum = fmadd(weights[i], step->values[i], sum);
      sums[t] = fmadd(sum, scales, sums[t]);
    }
  } else {
    Ints weights[4];
    expand_words(tables->words, packed, weights);
    UNROLLED(int t = 0; t < tokens; ++t) {
      const WordStep* step = (const WordStep*)(x + t * stride);
      sums[t] = fmadd(to_floats(dot_units(weights, step->values)), scales * step->scales, sums[t]);
    }
  }
}

// out[t][row] for `count` rows. If they do not come out even, the last row is computed twice.
INLINE void multiply_rows(int format, int tokens, const Job* job, const Tables* given, const u8* packed,
                          const f32* scales, i64 count, const u8* arranged, f32 (*out)[BATCH_ROWS]) {
  enum { UNITS = STEP / UNIT, BYTES = STEP / 2 };
  const Tables tables = *given;
  const i64 units = job->inputs / UNIT, stride = job->stride;
  const i64 step_size = format == FORMAT_FLOATS ? sizeof(FloatStep) : sizeof(WordStep);
  for (i64 row = 0; row < count; row += ROWS_AT_ONCE) {
    const i64 apart = row + 1 < count ? units : 0;
    const u8 *w = packed + row * units * (UNIT / 2), *x = arranged, *ahead = w + PREFETCH_BYTES;
    const f32* s = scales + row * units;
    Floats sums[ROWS_AT_ONCE][TOKENS_AT_ONCE] = {0};
    for (i64 left = units / UNITS; left; --left, w += BYTES, s += UNITS, x += step_size) {
      UNROLLED(int r = 0; r < ROWS_AT_ONCE; ++r) {
        __builtin_prefetch(ahead);
        ahead += BYTES;
        multiply_step(format, tokens, &tables, load_ints(w + r * apart * (UNIT / 2)), spread_units(s + r * apart), x,
                      stride, sums[r]);
      }
    }
    if (units % UNITS) {
      // The next row's scales follow, and zero times a NaN among them would spoil this row.
      const Ints inside = lane_numbers() < (i32)(units % UNITS * 4);
      UNROLLED(int r = 0; r < ROWS_AT_ONCE; ++r) {
        __builtin_prefetch(ahead + r * BYTES);
        multiply_step(format, tokens, &tables, load_units(w + r * apart * (UNIT / 2), units % UNITS),
                      (Floats)((Ints)spread_units(s + r * apart) & inside), x, stride, sums[r]);
      }
    }
    UNROLLED(int r = 0; r < ROWS_AT_ONCE; ++r) {
      UNROLLED(int t = 0; t < tokens; ++t) out[t][row + r] = sum_lanes(sums[r][t]);
    }
  }
}

// How many rows get their scales at once. With many tokens it is more, so that each four stay in cache for longer.
INLINE i64 rows_scaled_at_once(const Job* job) {
  const i64 units = job->tokens > TOKENS_AT_ONCE ? 8 * SCALED_UNITS : SCALED_UNITS;
  return min(round_up(ceil_div(units, job->inputs / UNIT), ROWS_AT_ONCE), BATCH_ROWS);
}

INLINE i64 scales_room(const Job* job) { return rows_scaled_at_once(job) * (job->inputs / UNIT) + 2 * LANES; }

static void rows_task(const void* pointer, i64 task, void* scratch) {
  const Job* job = pointer;
  const Tables tables = {float_table(job->p.weight.codebook), word_table(job->words)};
  const i64 units = job->inputs / UNIT, batch = rows_scaled_at_once(job);
  const i64 end = min((task + 1) * job->task_size, job->outputs);
  f32 *scales = scratch, *of_blocks = scales + scales_room(job), sums[TOKENS_AT_ONCE][BATCH_ROWS];
  for (i64 row = task * job->task_size; row < end; row += batch) {
    const i64 count = min(batch, end - row), unit = job->first / UNIT + row * units;
    const u8* packed = job->p.weight.packed + unit * (UNIT / 2);
    scale_units(&job->p.weight.scales, unit, count * units, of_blocks, scales);
    for (i64 token = 0; token < job->tokens; token += TOKENS_AT_ONCE) {
      const int tokens = min(TOKENS_AT_ONCE, job->tokens - token);
      const u8* x = job->arranged + token * job->stride;
      UNROLLED(int t = 1; t <= TOKENS_AT_ONCE; ++t) {
        if (t != tokens) continue;
        if (job->format == FORMAT_FLOATS) {
          multiply_rows(FORMAT_FLOATS, t, job, &tables, packed, scales, count, x, sums);
        } else {
          multiply_rows(FORMAT_WORDS, t, job, &tables, packed, scales, count, x, sums);
        }
      }
      for (int t = 0; t < tokens; ++t) write_outputs(job, token + t, row, count, sums[t]);
    }
  }
}

static i64 by_rows(const Team* team, Job* job) {
  const i64 steps = round_up(job->inputs, ARRANGED_AT_ONCE) / STEP;
  // The spare line keeps the tokens out of each other's cache sets.
  job->stride = steps * (job->format == FORMAT_FLOATS ? sizeof(FloatStep) : sizeof(WordStep)) + CACHE_LINE;
  const Room room = room_for(job->tokens * job->stride, 2 * scales_room(job) * sizeof(f32));
  if (scratch_lacking(team, room)) return scratch_lacking(team, room);
  job->arranged = team->scratch;
  // Long runs of rows suit the prefetcher, and a few for each thread even out their speeds.
  job->task_size = round_up(ceil_div(job->outputs, 4 * team->threads), 16);
  run_tasks(team, room, arrange_token, job, job->tokens, 4 * job->tokens * job->inputs);
  run_tasks(team, room, rows_task, job, ceil_div(job->outputs, job->task_size),
            job->tokens * job->inputs * job->outputs);
  return 0;
}
