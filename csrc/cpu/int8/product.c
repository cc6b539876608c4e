// The product of two int8 matrices, a·wᵀ: as exact int32 sums, or as the result of an LLM.int8 layer.
//
// Both operands are read as they lie, along their rows.
//
// Layout   a        i8[m, k], with a_scales f32[m]; without scales, out is i32[m, n]
//          w        i8[n, k], with w_scales f32[n]
//          x        x_dtype[m, k], of which the `outliers` listed in `columns` are multiplied in floating point
//          out      dtype[m, n], and bias dtype[n] or null
// Needs    m, n and k above zero, and columns within k.
#include "common/elements.h"
#include "common/team.h"

enum {
  ROWS = 4,
  TOKENS = INT8_TILE_TOKENS,
  TASK_ROWS = 32,
  TASK_TOKENS = 128,
  EXACT_DEPTH = 1 << 16,  // this many products cannot overflow 32 bits
};

typedef struct {
  const i8 *a, *w;
  const f32 *a_scales, *w_scales;
  const void *x, *bias;
  const i64* columns;
  void* out;
  i64 m, n, k, outliers;
  i32 dtype, x_dtype;
} Product8;

typedef struct {
  Product8 p;
  f32* x_outliers;  // [m, outliers]
  u32* excess;      // [m, ceil(k / EXACT_DEPTH)]: what the weights' offset adds to a sum
} Job;

#if HAS_BYTE_DOT
// The instruction takes one operand unsigned, so the weights get 128 added.
enum { DEPTH = 4 * LANES, WEIGHT_OFFSET = 128 };
INLINE Ints load_tokens(const i8* p) { return load_ints(p); }
INLINE Ints load_weights(const i8* p) { return load_ints(p) ^ (i32)0x80808080; }
INLINE Ints dot(Ints sums, Ints w, Ints a) { return dot_bytes(sums, w, a); }
#else
enum { DEPTH = 2 * LANES, WEIGHT_OFFSET = 0 };
INLINE Ints load_tokens(const i8* p) { return load_i8_as_words(p); }
INLINE Ints load_weights(const i8* p) { return load_i8_as_words(p); }
INLINE Ints dot(Ints sums, Ints w, Ints a) { return dot_words(sums, w, a); }
#endif

static void prepare_token(const void* pointer, i64 token, void* scratch) {
  const Job* job = pointer;
  const Product8 p = job->p;
  const i64 parts = ceil_div(p.k, EXACT_DEPTH);
  for (i64 part = 0; part < parts; ++part) {
    const i8* a = p.a + token * p.k + part * EXACT_DEPTH;
    const i64 whole = min(EXACT_DEPTH, p.k - part * EXACT_DEPTH) & -DEPTH;
    Ints sums = {0};
    for (i64 i = 0; HAS_BYTE_DOT && i < whole; i += DEPTH) sums = dot(sums, splat_int(0x01010101), load_tokens(a + i));
    job->excess[token * parts + part] = (u32)sum_int_lanes(sums) * WEIGHT_OFFSET;
  }
  for (i64 i = 0; i < p.outliers; ++i) {
    job->x_outliers[token * p.outliers + i] = read_one(p.x, p.x_dtype, token * p.k + p.columns[i]);
  }
}

// out[t][r] sums the products of `depth` codes, with the weights' offset in all but those past the last whole vector.
INLINE void multiply_tile(int tokens, const i8* a, const i8* const w[ROWS], i64 k, i64 depth, u32 out[TOKENS][ROWS]) {
  const i64 whole = depth & -DEPTH;
  Ints sums[TOKENS][ROWS] = {0};
  for (i64 i = 0; i < whole; i += DEPTH) {
    Ints codes[TOKENS];
    UNROLLED(int t = 0; t < tokens; ++t) codes[t] = load_tokens(a + t * k + i);
    UNROLLED(int r = 0; r < ROWS; ++r) {
      if (tokens < TOKENS) __builtin_prefetch(w[r] + i + ROWS * k);
      const Ints weights = load_weights(w[r] + i);
      UNROLLED(int t = 0; t < tokens; ++t) sums[t][r] = dot(sums[t][r], weights, codes[t]);
    }
  }
  UNROLLED(int t = 0; t < tokens; ++t) { UNROLLED(int r = 0; r < ROWS; ++r) out[t][r] = sum_int_lanes(sums[t][r]); }
  for (int each = 0; whole < depth && each < tokens * ROWS; ++each) {
    const int t = each / ROWS, r = each % ROWS;
    for (i64 i = whole; i < depth; ++i) out[t][r] += a[t * k + i] * w[r][i];
  }
}

typedef struct {
  u32 exact[TOKENS][TASK_ROWS];  // these wrap around if k is huge
  f32 rounded[TOKENS][TASK_ROWS];
} Sums;

static void multiply_rows(const Job* job, i64 token, int tokens, i64 row, int rows, Sums* sums) {
  const i64 k = job->p.k, parts = ceil_div(k, EXACT_DEPTH);
  *sums = (Sums){0};
  for (int first = 0; first < rows; first += ROWS) {
    for (i64 part = 0; part < parts; ++part) {
      const i64 at = part * EXACT_DEPTH;
      const i8* w[ROWS];
      u32 tile[TOKENS][ROWS];
      for (int r = 0; r < ROWS; ++r) w[r] = job->p.w + (row + min(first + r, rows - 1)) * k + at;
      UNROLLED(int t = 1; t <= TOKENS; ++t) {
        if (t == tokens) multiply_tile(t, job->p.a + token * k + at, w, k, min(EXACT_DEPTH, k - at), tile);
      }
      for (int t = 0; t < tokens; ++t) {
        const u32 excess = job->excess[(token + t) * parts + part];
        for (int r = 0; r < ROWS; ++r) {
          sums->exact[t][first + r] += tile[t][r] - excess;
          sums->rounded[t][first + r] += (i32)(tile[t][r] - excess);
        }
      }
    }
  }
}

// `w_outliers` is [outliers, TASK_ROWS].
static void write_scaled(const Job* job, i64 token, i64 row, int rows, f32* sums, const f32* w_outliers) {
  const Product8* p = &job->p;
  const f32* x = job->x_outliers + token * p->outliers;
  f32 scales[TASK_ROWS], bias[TASK_ROWS];
  read_floats(p->w_scales, DTYPE_FLOAT32, row, rows, scales, TASK_ROWS);
  read_floats(p->bias, p->dtype, row, p->bias ? rows : 0, bias, TASK_ROWS);
  for (int r = 0; r < TASK_ROWS; r += LANES) {
    Floats apart = {0};
    for (i64 i = 0; i < p->outliers; ++i) apart = fmadd(splat(x[i]), load(w_outliers + i * TASK_ROWS + r), apart);
    const Floats y = load(sums + r) * (p->a_scales[token] / 127) + apart;
    store(sums + r, y * (load(scales + r) / 127) + load(bias + r));
  }
  write_floats(p->out, p->dtype, token * p->n + row, rows, sums);
}

static void product_task(const void* pointer, i64 task, void* scratch) {
  const Job* job = pointer;
  const Product8* p = &job->p;
  const i64 across = ceil_div(p->n, TASK_ROWS), row = task % across * TASK_ROWS, first = task / across * TASK_TOKENS;
  const i64 rows = min(TASK_ROWS, p->n - row), end = min(first + TASK_TOKENS, p->m);
  f32* w_outliers = scratch;
  for (i64 token = first; token < end; token += TOKENS) {
    const int tokens = min(TOKENS, end - token);
    Sums sums;
    multiply_rows(job, token, tokens, row, rows, &sums);
    // By now these rows are in cache.
    for (int r = 0; token == first && r < TASK_ROWS; ++r) {
      for (i64 i = 0; i < p->outliers; ++i) {
        w_outliers[i * TASK_ROWS + r] = r < rows ? p->w[(row + r) * p->k + p->columns[i]] : 0;
      }
    }
    for (int t = 0; t < tokens; ++t) {
      if (p->a_scales) {
        write_scaled(job, token + t, row, rows, sums.rounded[t], w_outliers);
      } else {
        copy_bytes((i32*)p->out + (token + t) * p->n + row, sums.exact[t], rows * sizeof(i32));
      }
    }
  }
}

KERNEL(int8_product) {
  const Product8 p = {a,         weight->codes, a_scales, weight->scales, x,      weight->bias, columns, out, m,
                      weight->n, weight->k,     outliers, weight->dtype,  x_dtype};
  const i64 for_each_token = p.outliers + ceil_div(p.k, EXACT_DEPTH);
  const Room room = room_for(p.m * for_each_token * sizeof(f32), p.outliers * TASK_ROWS * sizeof(f32));
  if (scratch_lacking(team, room)) return scratch_lacking(team, room);
  const Job job = {p, (f32*)team->scratch, (u32*)team->scratch + p.m * p.outliers};
  run_tasks(team, room, prepare_token, &job, p.m, p.m * p.k / 8);
  run_tasks(team, room, product_task, &job, ceil_div(p.n, TASK_ROWS) * ceil_div(p.m, TASK_TOKENS), p.m * p.n * p.k);
  return 0;
}
