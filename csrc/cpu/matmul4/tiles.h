// The product for many tokens, in either direction. It is bound by arithmetic.
//
// Each lane of a vector is a token, and a panel's slots are broadcast to all of them, so the weight is never
// transposed. The activations are: each LANES tokens become one stream of vectors, which holds for every group its
// slots, then for integers its scale, and then for bytes what undoes the 128 that was added to each weight.
#pragma once

#include "matmul4/panel.h"

// Tokens are taken in passes of this many at most, which bounds the scratch memory.
enum { PASS_TOKENS = 256, PASS_VECTORS = PASS_TOKENS / LANES, GROUPS_ARRANGED_AT_ONCE = 8 };

typedef struct {
  Panel panel;
  Floats sums[PASS_VECTORS][PANEL_OUTPUTS];
} TileScratch;

INLINE int group_vectors(int format) {
  return group_slots(format) + (format != FORMAT_FLOATS) + (format == FORMAT_BYTES);
}

// Fills one lane of a group's vectors.
INLINE void arrange_group(int format, const f32* x, f32 (*out)[LANES], int lane) {
  union {
    f32 slots[GROUP];
    i16 words[GROUP];
    i8 bytes[GROUP];
  } group;
  if (format != FORMAT_FLOATS) {
    i32 rounded[GROUP];
    u32 sum = 0;
    out[group_slots(format)][lane] = round_group(format, x, rounded);
    UNROLLED(int i = 0; i < GROUP; ++i) {
      const i32 value = rounded[i % 32 * 2 + i / 32];
      if (format == FORMAT_WORDS) group.words[i] = value;
      if (format == FORMAT_BYTES) group.bytes[i] = value, sum += value;
    }
    if (format == FORMAT_BYTES) ((u32*)out[group_slots(format) + 1])[lane] = sum * -128;
    x = group.slots;
  }
  for (int slot = 0; slot < group_slots(format); ++slot) ((u32*)out[slot])[lane] = ((const u32*)x)[slot];
}

INLINE i64 arranging_tasks_per_stream(const Job* job) { return ceil_div(job->inputs, GROUP * GROUPS_ARRANGED_AT_ONCE); }

static void arrange_stream(const void* pointer, i64 task, void* scratch) {
  const Job* job = pointer;
  const i64 stream = task / arranging_tasks_per_stream(job);
  const i64 first = task % arranging_tasks_per_stream(job) * GROUPS_ARRANGED_AT_ONCE;
  const int lanes = min(LANES, job->tokens - stream * LANES), vectors = group_vectors(job->format);
  for (i64 g = first; g < min(first + GROUPS_ARRANGED_AT_ONCE, ceil_div(job->inputs, GROUP)); ++g) {
    f32(*out)[LANES] = (f32(*)[LANES])(job->arranged + stream * job->stride) + g * vectors;
    if (lanes < LANES) clear_bytes(out, vectors * sizeof *out);
    for (int lane = 0; lane < lanes; ++lane) {
      f32 x[GROUP];
      const i64 at = (stream * LANES + lane) * job->inputs + g * GROUP;
      read_floats(job->x, job->p.dtype, at, min(GROUP, job->inputs - g * GROUP), x, GROUP);
      if (job->format == FORMAT_FLOATS) arrange_group(FORMAT_FLOATS, x, out, lane);
      if (HAS_WORD_TILES && job->format == FORMAT_WORDS) arrange_group(FORMAT_WORDS, x, out, lane);
      if (HAS_BYTE_DOT && job->format == FORMAT_BYTES) arrange_group(FORMAT_BYTES, x, out, lane);
    }
  }
}

// Where a tile's operands start.
typedef struct {
  const Panel* panel;
  int output, groups;
  const u8* x;
  i64 stride;
  Floats (*sums)[PANEL_OUTPUTS];
} Tile;

INLINE void float_tile(bool transposed, int vectors, Tile tile) {
  const int to_output = transposed ? 1 : PANEL_SLOTS, to_input = transposed ? PANEL_OUTPUTS : 1;
  const f32* w = tile.panel->slots + tile.output * to_output;
  Floats sums[TILE_ROWS][FLOAT_TILE_VECTORS] = {0};
  _Pragma("GCC unroll 2") for (int slot = 0; slot < tile.groups * GROUP; ++slot, w += to_input) {
    Floats x[FLOAT_TILE_VECTORS];
    UNROLLED(int v = 0; v < vectors; ++v) x[v] = ((const Floats*)(tile.x + v * tile.stride))[slot];
    UNROLLED(int r = 0; r < TILE_ROWS; ++r) {
      UNROLLED(int v = 0; v < vectors; ++v) sums[r][v] = fmadd(splat(w[r * to_output]), x[v], sums[r][v]);
    }
  }
  UNROLLED(int v = 0; v < vectors; ++v) {
    UNROLLED(int r = 0; r < TILE_ROWS; ++r) tile.sums[v][tile.output + r] += sums[r][v];
  }
}

INLINE Ints dot_slots(int format, Ints sums, Ints w, Ints x) {
#if HAS_BYTE_DOT
  if (format == FORMAT_BYTES) return dot_bytes(sums, w, x);
#endif
  return dot_words(sums, w, x);
}

INLINE void integer_tile(int format, int vectors, Tile tile) {
  const int slots = group_slots(format);
  for (int g = 0; g < tile.groups; ++g) {
    const i32* w = (const i32*)tile.panel->slots + tile.output * PANEL_SLOTS + g * slots;
    const Ints* streams[INTEGER_TILE_VECTORS];
    Ints sums[TILE_ROWS][INTEGER_TILE_VECTORS];
    UNROLLED(int v = 0; v < vectors; ++v) {
      streams[v] = (const Ints*)(tile.x + v * tile.stride) + g * group_vectors(format);
      UNROLLED(int r = 0; r < TILE_ROWS; ++r)
      sums[r][v] = format == FORMAT_BYTES ? streams[v][slots + 1] : splat_int(0);
    }
    _Pragma("GCC unroll 2") for (int slot = 0; slot < slots; ++slot) {
      Ints x[INTEGER_TILE_VECTORS];
      UNROLLED(int v = 0; v < vectors; ++v) x[v] = streams[v][slot];
      UNROLLED(int r = 0; r < TILE_ROWS; ++r) {
        const Ints weights = splat_int(w[r * PANEL_SLOTS + slot]);
        UNROLLED(int v = 0; v < vectors; ++v) sums[r][v] = dot_slots(format, sums[r][v], weights, x[v]);
      }
    }
    UNROLLED(int r = 0; r < TILE_ROWS; ++r) {
      const f32 scale = tile.panel->scales[tile.output + r][g];
      UNROLLED(int v = 0; v < vectors; ++v) {
        Floats* total = &tile.sums[v][tile.output + r];
        *total = fmadd(to_floats(sums[r][v]), (Floats)streams[v][slots] * scale, *total);
      }
    }
  }
}

INLINE void multiply_panels(int format, bool transposed, const Job* job, i64 output, TileScratch* own) {
  const int widest = format == FORMAT_FLOATS ? FLOAT_TILE_VECTORS : INTEGER_TILE_VECTORS;
  const int streams = ceil_div(job->tokens, LANES), outputs = min(PANEL_OUTPUTS, job->outputs - output);
  for (i64 input = 0; input < job->inputs; input += panel_inputs(format)) {
    if (format == FORMAT_FLOATS) decode_float_panel(job, output, input, &own->panel);
#if HAS_WORD_TILES
    if (format != FORMAT_FLOATS) decode_integer_panel(format, job, output, input, &own->panel);
#endif
    const int groups = ceil_div(min(panel_inputs(format), job->inputs - input), GROUP);
    const u8* x = job->arranged + input / GROUP * group_vectors(format) * sizeof(Floats);
    for (int stream = 0, vectors; stream < streams; stream += vectors) {
      // A tile one vector wide is slower, so four go as two and two.
      vectors = streams - stream == 4 ? 2 : min(widest, streams - stream);
      UNROLLED(int v = 1; v <= widest; ++v) {
        for (int r = 0; r < outputs && v == vectors; r += TILE_ROWS) {
          const Tile tile = {&own->panel, r, groups, x + stream * job->stride, job->stride, own->sums + stream};
          format == FORMAT_FLOATS ? float_tile(transposed, v, tile) : integer_tile(format, v, tile);
        }
      }
    }
  }
}

static void tiles_task(const void* pointer, i64 task, void* scratch) {
  const Job* job = pointer;
  TileScratch* own = scratch;
  const i64 output = task * PANEL_OUTPUTS, outputs = min(PANEL_OUTPUTS, job->outputs - output);
  clear_bytes(own->sums, ceil_div(job->tokens, LANES) * sizeof *own->sums);
  if (job->format == FORMAT_FLOATS && job->p.transposed) multiply_panels(FORMAT_FLOATS, true, job, output, own);
  if (job->format == FORMAT_FLOATS && !job->p.transposed) multiply_panels(FORMAT_FLOATS, false, job, output, own);
  if (HAS_WORD_TILES && job->format == FORMAT_WORDS) multiply_panels(FORMAT_WORDS, false, job, output, own);
  if (HAS_BYTE_DOT && job->format == FORMAT_BYTES) multiply_panels(FORMAT_BYTES, false, job, output, own);
  for (i64 token = 0; token < job->tokens; ++token) {
    f32 sums[PANEL_OUTPUTS];
    const f32* lane = (const f32*)own->sums[token / LANES] + token % LANES;
    for (int r = 0; r < PANEL_OUTPUTS; ++r) sums[r] = lane[r * LANES];
    write_outputs(job, token, output, outputs, sums);
  }
}

static i64 by_tiles(const Team* team, Job* job) {
  const i64 tokens = job->tokens, pass = round_up(ceil_div(tokens, ceil_div(tokens, PASS_TOKENS)), LANES);
  // The spare lines keep the streams out of each other's cache sets.
  job->stride = ceil_div(job->inputs, GROUP) * group_vectors(job->format) * sizeof(Floats) + 5 * CACHE_LINE;
  const Room room = room_for(pass / LANES * job->stride, sizeof(TileScratch));
  if (scratch_lacking(team, room)) return scratch_lacking(team, room);
  job->arranged = team->scratch;
  for (i64 done = 0; done < tokens; done += pass) {
    job->tokens = min(pass, tokens - done);
    const i64 elements = job->tokens * job->inputs;
    run_tasks(team, room, arrange_stream, job, ceil_div(job->tokens, LANES) * arranging_tasks_per_stream(job),
              4 * elements);
    run_tasks(team, room, tiles_task, job, ceil_div(job->outputs, PANEL_OUTPUTS), elements * job->outputs);
    job->x = element_at(job->x, job->p.dtype, elements);
    job->out = element_at(job->out, job->p.dtype, job->tokens * job->outputs);
  }
  return 0;
}
