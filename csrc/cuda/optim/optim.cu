// One optimizer step for many parameters.
//
// Layout   table     a `Row` for each of `count` parameters, then their layouts
//          grads     their gradients' addresses, which change too often to be in the table
//          partials  f32[chunks][warps of a CTA][2]: sums of squares of parameter and direction
//          clips     f32[count]: what scales each parameter's direction
// Launch   a CTA takes a chunk of `kChunk` elements at a time, and each of its warps a block of 256.
// Needs    at least 256 threads; ascending codebooks.
// Ensures  a parameter's result depends neither on the grid nor on the other parameters.
#include "optim/optim_block.cuh"

namespace bnb {

// Fills device memory from kernel arguments. Unlike a copy it never waits, and a graph captures its data.
template <int kCount>
DEVICE void optim_write(u64* to, i32 count, const Array<u64, kCount>& words) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = words[i];
}

DEVICE void optim_count_step(const u64* table, i32 count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    ++*global<i32>(reinterpret_cast<const Row*>(table)[i].steps_on_device);
}

DEVICE float2 warp_sum(float2 x) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    x.x += __shfl_xor_sync(kAllLanes, x.x, distance);
    x.y += __shfl_xor_sync(kAllLanes, x.y, distance);
  }
  return x;
}

// A CTA for each parameter, of as many threads as wrote `partials`. A negative `param_norm` means the measured one.
DEVICE void optim_clip(const u64* table, const f32* partials, f32* clips, f32 max_unorm, f32 slack, f32 param_norm) {
  const Row* row = reinterpret_cast<const Row*>(table) + blockIdx.x;
  const int warps = blockDim.x / kWarp;
  float2 sum = make_float2(0.f, 0.f);
  const i64 first_chunk = blockIdx.x ? row[-1].end_chunk : 0, end_chunk = row->end_chunk;
  for (i64 i = first_chunk * warps + threadIdx.x; i < end_chunk * warps; i += blockDim.x) {
    sum.x += partials[2 * i];
    sum.y += partials[2 * i + 1];
  }
  __shared__ float2 of_warp[kWarp];
  sum = warp_sum(sum);
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  sum = warp_sum(threadIdx.x < warps ? of_warp[threadIdx.x] : make_float2(0.f, 0.f));
  if (threadIdx.x > 0) return;
  const f32 limit = max_unorm * (param_norm < 0.f ? sqrtf(sum.x) : param_norm) + slack, norm = sqrtf(sum.y);
  clips[blockIdx.x] = norm > limit ? limit / norm : 1.f;
  if (row->unorm_vec) *global<f32>(row->unorm_vec) = sum.y;
}

template <typename R, typename State>
DEVICE bool is_dense(const Operands& row, u64 grad) {
  u64 misaligned = (row.param | grad) % (row.type == kTypeF32 ? 16 : 8);
#pragma unroll
  for (int k = 0; k < R::kStates; ++k) misaligned |= row.states[k] % (4 * sizeof(typename State::Element));
  return !misaligned && !row.param_layout && !row.grad_layout;
}

// Given `partials`, it only measures the norms and changes nothing. `clips` may be null.
template <typename R, typename State, int kTensors>
DEVICE void update(const u64* table, i32 count, i32 step, f32* partials, const f32* clips,
                   const Array<u64, kTensors>& grads, const Settings& s) {
  __shared__ Chunk current;
  const volatile Chunk& chunk = current;
  const Row* rows = reinterpret_cast<const Row*>(table);
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, warps = blockDim.x / kWarp;

  for (i32 number = blockIdx.x; number < rows[count - 1].end_chunk; number += gridDim.x) {
    // Every row is tried at once, which costs one trip to memory where a search would cost nine.
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const i32 first_chunk = i ? rows[i - 1].end_chunk : 0;
      if ((number < first_chunk) | (number >= rows[i].end_chunk)) continue;
      const Row& entry = rows[i];
      const Operands row = operands_of<typename State::Element>(entry);
      const i64 start = i64(number - first_chunk) * kChunk, end = min(start + kChunk, row.n);
      const f32 lr = s.lr_pointer ? *s.lr_pointer : s.lr;
      current = {row,
                 grads[i],
                 start,
                 end,
                 i32(end - start),
                 step + i32(entry.step_offset) + (entry.steps_on_device ? *global<i32>(entry.steps_on_device) : 0),
                 clips ? lr * clips[i] : lr,
                 __fmaf_rn(-lr, s.decoupled_decay, 1.f),
                 is_dense<R, State>(row, grads[i])};
    }
    __syncthreads();

    const State state(chunk.row, number == blockIdx.x);
    const R rule(s, f32(chunk.step));
    const i32 dense_length = chunk.dense && state.allows_dense && !s.skip_zeros ? chunk.length : 0;
    float2 squares = make_float2(0.f, 0.f);
    for (i32 block = warp * kBlock; block < chunk.length; block += warps * kBlock) {
#pragma unroll 1
      for (; block + kBlock <= dense_length; block += warps * kBlock) {
        if (!update_block<true>(rule, state, table, chunk, chunk.start + block + 4 * lane, partials, squares)) break;
      }
      if (block >= chunk.length) break;
      update_block<false>(rule, state, table, chunk, chunk.start + block + 4 * lane, partials, squares);
    }
    if (partials) {
      squares = warp_sum(squares);
      if (lane == 0) reinterpret_cast<float2*>(partials)[i64(number) * warps + warp] = squares;
    }
    __syncthreads();
  }
}

template <typename R, int kBits, int kTensors>
DEVICE void optim(const u64* table, i32 count, i32 step, f32* partials, const f32* clips,
                  const Array<u64, kTensors>& grads, const Settings& settings) {
  if constexpr (kBits == 8) {
    update<R, ByteState<R::kStates>>(table, count, step, partials, clips, grads, settings);
  } else {
    update<R, FloatState<R::kStates>>(table, count, step, partials, clips, grads, settings);
  }
}

}  // namespace bnb
