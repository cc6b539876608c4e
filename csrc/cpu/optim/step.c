// One optimizer step of one parameter, a block at a time.
//
// Layout   param, grad  dtype[count]
//          state1       f32 or u8 [count], or [2, count] for AdEMAMix; state2 likewise, if the rule has it
//          absmax1, 2   f32[ceil(count / STATE_BLOCK)] for each half of 8-bit state
//          codebook1, 2 as `prepare_codebook` wrote them, on a cache line, or null for float32 state
//          squares      f32[ceil(count / STEP_TASK), 2], or null. If given, it takes each task's squared norms of the
//                       parameter and of the direction, and nothing else is written.
#include "common/team.h"
#include "optim/rules.h"
#include "optim/state.h"

_Static_assert(sizeof(Codebook) <= PREPARED_CODEBOOK_BYTES, "the table must allow more");

typedef struct {
  StepNumbers step;
  void* param;
  const void* grad;
  i32 dtype;
  i64 count;
  State states[MOST_STATES];
  f32 step_size;
  u32 noise_key;
  f32* squares;
} Job;

typedef struct {
  f32 param[STATE_BLOCK], direction[STATE_BLOCK], states[MOST_STATES][STATE_BLOCK];
  i32 still[STATE_BLOCK];  // all ones where the parameter stays as it is
  f32 absmax[MOST_STATES];
} Block;

// `direction` holds the gradient at first. If it `decodes`, the states are a whole block of dynamic codes from `first`
// on, and are not loaded yet. Decoding them here fills the time that the square root and the division take.
INLINE void advance_block(int rule, bool decodes, const Job* job, i64 first, Block* restrict block) {
  const StepNumbers s = job->step;
  const bool drops = job->states[0].codebook && squares_of(rule) >= 0;
  Ints absmax[MOST_STATES] = {0};
  for (int i = 0; i < STATE_BLOCK; i += LANES) {
    Floats before[MOST_STATES], states[MOST_STATES];
    UNROLLED(int k = 0; k < states_of(rule); ++k) {
      states[k] = before[k] = decodes ? dynamic_vector(k == 0, job->states[k], first, i) : load(block->states[k] + i);
    }
    const Floats g = load(block->direction + i) * s.gradient_scale;
    const Floats decayed = s.coupled_decay ? fmadd(load(block->param + i), splat(s.coupled_decay), g) : g;
    Floats direction = advance(rule, &s, decayed, states);
    Ints still = {0};
    // A square that is not finite would become its block's scale, and spoil the other elements.
    const Floats squares = states[max(squares_of(rule), 0)];
    if (s.skip_zeros || (drops && any_lane(~are_finite(squares)))) {
      const Ints overflows = magnitude(squares) == __builtin_inff(), skipped = (g == 0) & -s.skip_zeros;
      const Ints dropped = choose_ints(are_finite(g), overflows, splat_int(-(states_of(rule) > 1))) & -drops;
      UNROLLED(int k = 0; k < states_of(rule); ++k) {
        states[k] = choose(skipped, before[k], choose(dropped, splat(0), states[k]));
      }
      still = dropped | skipped;
      direction = choose(still, splat(0), direction);
    }
    UNROLLED(int k = 0; k < states_of(rule); ++k) {
      store(block->states[k] + i, states[k]);
      absmax[k] = widen_absmax(absmax[k], states[k]);
    }
    store(block->direction + i, direction);
    *(Ints*)(block->still + i) = still;
  }
  UNROLLED(int k = 0; k < states_of(rule); ++k) block->absmax[k] = finish_absmax(absmax[k]);
}

// As backends/reference/stochastic.py does it, for the elements from `first` on.
INLINE Floats round_stochastically(Floats v, i64 first, u32 key) {
  Uints x = ((u32)(first >> 1) + ((Uints)lane_numbers() >> 1)) ^ key;
  x = (x ^ x >> 16) * 0x7feb352d;
  x = (x ^ x >> 15) * 0x846ca68b;
  const Uints noise = (x ^ x >> 16) >> 16 * ((Uints)lane_numbers() & 1) & 0xffff;
  return choose(v == v, (Floats)(((Uints)v + noise) & 0xffff0000), v);
}

// A 16-bit parameter is rounded after the step and again after the decay, unless it is rounded at random.
INLINE void move_block(int dtype, const Job* job, i64 first, const Block* block, void* out) {
  const bool at_random = dtype == DTYPE_BFLOAT16 && job->step.rounds_at_random,
             decays_first = job->step.rule == RULE_LION;
  const f32 kept = job->step.kept, step_size = job->step_size;
  for (int i = 0; i < STATE_BLOCK; i += LANES) {
    const Floats param = load(block->param + i), move = load(block->direction + i) * step_size;
    Floats moved = decays_first ? param * kept : param - move;
    if (!at_random) moved = rounded_to(moved, dtype);
    moved = decays_first ? moved - move : moved * kept;
    if (at_random) moved = round_stochastically(moved, first + i, job->noise_key);
    write_vector(out, dtype, i, choose(load_ints(block->still + i) < 0, param, moved));
  }
}

static void step_task(const void* pointer, i64 task, void* scratch) {
  const Job* job = pointer;
  Block* block = scratch;
  const int rule = job->step.rule, dtype = job->dtype;
  const i64 span = STATE_BLOCK * element_size(dtype);
  Floats param_squares = {0}, direction_squares = {0};
  for (i64 first = task * STEP_TASK; first < min((task + 1) * STEP_TASK, job->count); first += STATE_BLOCK) {
    const i64 count = min(STATE_BLOCK, job->count - first);
    read_floats(job->param, dtype, first, count, block->param, STATE_BLOCK);
    read_floats(job->grad, dtype, first, count, block->direction, STATE_BLOCK);
    if (rule == RULE_ADAM && count == STATE_BLOCK && is_dynamic(true, job->states[0]) &&
        is_dynamic(false, job->states[1])) {
      advance_block(RULE_ADAM, true, job, first, block);
    } else {
      for (int k = 0; k < states_of(rule); ++k) load_state(job->states[k], first, count, block->states[k]);
      UNROLLED(int each = RULE_ADAM; each <= RULE_LION; ++each) {
        if (each == rule) advance_block(each, false, job, first, block);
      }
    }
    if (job->squares) {
      for (int i = 0; i < count; i += LANES) {
        const Floats direction = choose(lane_numbers() < (i32)count - i, load(block->direction + i), splat(0));
        param_squares = fmadd(load(block->param + i), load(block->param + i), param_squares);
        direction_squares = fmadd(direction, direction, direction_squares);
      }
      continue;
    }
    f32 padded[STATE_BLOCK];
    u8* param = element_at(job->param, dtype, first);
    WITH_DTYPE(dtype, move_block(DTYPE, job, first, block, count < STATE_BLOCK ? (u8*)padded : param))
    if (count < STATE_BLOCK) copy_bytes(param, padded, count * element_size(dtype));
    for (int k = 0; k < states_of(rule); ++k) {
      const u8* stream = k ? element_at(job->grad, dtype, first) : param;
      store_state(job->states[k], first, count, block->states[k], block->absmax[k], stream + 2 * span, span);
    }
  }
  if (!job->squares) return;
  job->squares[2 * task] = sum_lanes(param_squares);
  job->squares[2 * task + 1] = sum_lanes(direction_squares);
}

KERNEL(prepare_codebook) {
  Codebook* book = prepared;
  fit_dynamic(&book->dynamic, codebook);
  if (!book->dynamic.fits) prepare_nearest(&book->nearest, codebook, uses);
  return 0;
}

KERNEL(optimizer_step) {
  const Room room = room_for(0, sizeof(Block));
  if (scratch_lacking(team, room)) return scratch_lacking(team, room);
  Job job = {*step,     param,     grad,   dtype, count, {{state1, absmax1, codebook1}, {state2, absmax2, codebook2}},
             step_size, noise_key, squares};
  job.states[2] = codebook1 ? (State){state1 + count, absmax1 + ceil_div(count, STATE_BLOCK), codebook1}
                            : (State){state1 + count * sizeof(f32)};
  run_tasks(team, room, step_task, &job, ceil_div(count, STEP_TASK), 4 * count);
  return 0;
}
