/* Runs a range of tasks on several threads. */
#ifndef TRAINRIG_THREADS_H
#define TRAINRIG_THREADS_H

#include <stdbool.h>
#include <stdint.h>

#define MAX_THREADS 64

/* `thread` is below the number of threads, and no two that run at once have the same. */
typedef void Task(void *context, int thread, int64_t index);

/* Borrows a loaded OpenMP runtime, given its GOMP_parallel and omp_get_thread_num. A pool of our
 * own would compete with that runtime's threads, which spin for a while after each region. */
void threads_share(void *parallel, void *thread_number);

/* Calls `task` for each index below `count`. Unless `openmp` is set and a runtime is shared, the
 * threads last for this call only, which is safe across fork(). */
void threads_run(Task *task, void *context, int64_t count, int threads, bool openmp);

#endif
