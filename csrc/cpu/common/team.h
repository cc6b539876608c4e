// Runs tasks on torch's threads, and shares out the caller's scratch memory. The library has no threads, heap or state.
//
// Workers take the next task as they come free. No task may depend on which worker runs it or on how many there are,
// so results are the same for any number of threads.
#pragma once

#include "simd/simd.h"

typedef void Task(const void* job, i64 task, void* own_scratch);

// Waking a second thread pays from about this many elements of light work.
enum { WORK_FOR_A_THREAD = 1 << 15, CACHE_LINE = 64 };

// Scratch memory is a part that all share, and then a part for each worker.
typedef struct {
  i64 shared, own;
} Room;

INLINE Room room_for(i64 shared, i64 own) { return (Room){round_up(shared, CACHE_LINE), round_up(own, CACHE_LINE)}; }

// Zero, or else the size that a kernel returns to be called again with that much.
INLINE i64 scratch_lacking(const Team* team, Room room) {
  const i64 needed = room.shared + team->threads * room.own;
  return needed > team->scratch_bytes ? needed : 0;
}

typedef struct {
  Task* task;
  const void* job;
  i64 tasks;
  u8* scratch;
  i64 own;
  _Alignas(CACHE_LINE) i64 next_task;
  i64 next_worker;
} Queue;

static void drain(void* pointer) {
  Queue* queue = pointer;
  u8* own = queue->scratch + __atomic_fetch_add(&queue->next_worker, 1, __ATOMIC_RELAXED) * queue->own;
  for (i64 task; (task = __atomic_fetch_add(&queue->next_task, 1, __ATOMIC_RELAXED)) < queue->tasks;) {
    queue->task(queue->job, task, own);
  }
}

static void drain_range(i64 begin, i64 end, void* queue) { drain(queue); }

// `work` counts the elements that all the tasks touch.
OUTLINE void run_tasks(const Team* team, Room room, Task* task, const void* job, i64 tasks, i64 work) {
  typedef i32 ParallelFor(i64 begin, i64 end, i64 grain, void (*)(i64, i64, void*), void*);
  typedef void OpenMpParallel(void (*)(void*), void*, u32 threads, u32 flags);
  Queue queue = {task, job, tasks, team->scratch + room.shared, room.own};
  const i64 workers = min(min(team->threads, tasks), work / WORK_FOR_A_THREAD);
  if (workers > 1 && team->torch_parallel_for) {
    ((ParallelFor*)team->torch_parallel_for)(0, workers, 1, drain_range, &queue);
  } else if (workers > 1 && team->GOMP_parallel) {
    // OpenMP ends the threads that a smaller team leaves out, and torch would have to start them again.
    ((OpenMpParallel*)team->GOMP_parallel)(drain, &queue, team->threads, 0);
  }
  if (!queue.next_worker) drain(&queue);
}
