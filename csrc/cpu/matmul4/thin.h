// The product for a few tokens where the row kernel does not apply: transposed, or with rows that are not whole units.
// Here the lanes of a vector run along a line of a float panel.
#pragma once

#include "matmul4/panel.h"

typedef struct {
  Panel panel;
  f32 sums[][PANEL_OUTPUTS];  // for each token
} ThinScratch;

INLINE void add_forward(const Panel* panel, const f32* x, f32* sums) {
  for (int r = 0; r < PANEL_OUTPUTS; ++r) {
    Floats sum = {0};
    UNROLLED(int i = 0; i < PANEL_SLOTS; i += LANES)
    sum = fmadd(load(panel->slots + r * PANEL_SLOTS + i), load(x + i), sum);
    sums[r] += sum_lanes(sum);
  }
}

INLINE void add_transposed(const Panel* panel, const f32* x, f32* sums) {
  Floats parts[PANEL_OUTPUTS / LANES] = {0};
  for (int i = 0; i < PANEL_SLOTS; ++i) {
    UNROLLED(int v = 0; v < PANEL_OUTPUTS / LANES; ++v) {
      parts[v] = fmadd(load(panel->slots + i * PANEL_OUTPUTS + v * LANES), splat(x[i]), parts[v]);
    }
  }
  UNROLLED(int v = 0; v < PANEL_OUTPUTS / LANES; ++v) store(sums + v * LANES, load(sums + v * LANES) + parts[v]);
}

static void thin_task(const void* pointer, i64 task, void* scratch) {
  const Job* job = pointer;
  ThinScratch* own = scratch;
  const i64 output = task * PANEL_OUTPUTS;
  clear_bytes(own->sums, job->tokens * sizeof *own->sums);
  for (i64 input = 0; input < job->inputs; input += PANEL_SLOTS) {
    decode_float_panel(job, output, input, &own->panel);
    for (i64 token = 0; token < job->tokens; ++token) {
      f32 x[PANEL_SLOTS];
      read_floats(job->x, job->p.dtype, token * job->inputs + input, min(PANEL_SLOTS, job->inputs - input), x,
                  PANEL_SLOTS);
      job->p.transposed ? add_transposed(&own->panel, x, own->sums[token])
                        : add_forward(&own->panel, x, own->sums[token]);
    }
  }
  for (i64 token = 0; token < job->tokens; ++token) {
    write_outputs(job, token, output, min(PANEL_OUTPUTS, job->outputs - output), own->sums[token]);
  }
}

static i64 by_thin_panels(const Team* team, Job* job) {
  const Room room = room_for(0, sizeof(ThinScratch) + job->tokens * PANEL_OUTPUTS * sizeof(f32));
  if (scratch_lacking(team, room)) return scratch_lacking(team, room);
  run_tasks(team, room, thin_task, job, ceil_div(job->outputs, PANEL_OUTPUTS),
            job->tokens * job->inputs * job->outputs);
  return 0;
}
