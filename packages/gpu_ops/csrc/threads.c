/* Hands out tasks to a borrowed OpenMP pool, or to threads that last for one call. */
#include "threads.h"

#include <pthread.h>
#include <stdatomic.h>

#include "isa.h"

/* GOMP_parallel and omp_get_thread_num. Both are NULL until a runtime is shared. */
typedef void OpenmpParallel(void (*work)(void *), void *data, unsigned threads, unsigned flags);
typedef int OpenmpThreadNumber(void);
static OpenmpParallel *openmp_parallel;
static OpenmpThreadNumber *openmp_thread_number;

/* The tasks [next, end) that nobody has taken yet, out of one thread's part. Each share has a cache
 * line to itself, so that taking from one does not slow the others. */
typedef struct {
    _Alignas(CACHE_LINE) _Atomic int64_t next;
    int64_t end;
} Share;

/* The threads of one call. */
typedef struct {
    Task *task;
    void *context;
    int threads;
    atomic_int started; /* the number that the next thread of our own gives itself */
    Share shares[MAX_THREADS];
} Team;

void threads_share(void *parallel, void *thread_number) {
    openmp_thread_number = (OpenmpThreadNumber *)thread_number;
    openmp_parallel = (OpenmpParallel *)parallel;
}

/* A thread starts on the share that a static split gives it, where the previous operation left
 * its data in this core's cache. Then it helps the others, so a late thread delays nobody. */
static void work(Team *team, int thread) {
    for (int i = 0; i < team->threads; i++) {
        Share *share = &team->shares[(thread + i) % team->threads];
        int64_t index;
        while ((index = atomic_fetch_add(&share->next, 1)) < share->end)
            team->task(team->context, thread, index);
    }
}

static void work_in_openmp(void *team) { work(team, openmp_thread_number()); }

static void *work_in_pthread(void *argument) {
    Team *team = argument;
    work(team, atomic_fetch_add(&team->started, 1));
    return NULL;
}

/* The caller is thread 0. If another cannot be started, those that run do its share. */
static void run_on_new_threads(Team *team) {
    pthread_t others[MAX_THREADS];
    int running = 0;
    while (running < team->threads - 1) {
        if (pthread_create(&others[running], NULL, work_in_pthread, team) != 0) break;
        running++;
    }
    work(team, /*thread=*/0);
    while (running > 0) pthread_join(others[--running], NULL);
}

void threads_run(Task *task, void *context, int64_t count, int threads, bool openmp) {
    if (threads == 1) {
        for (int64_t index = 0; index < count; index++) task(context, /*thread=*/0, index);
        return;
    }
    Team team = {.task = task, .context = context, .threads = threads, .started = 1};
    for (int i = 0; i < threads; i++) {
        atomic_init(&team.shares[i].next, count * i / threads);
        team.shares[i].end = count * (i + 1) / threads;
    }
    if (openmp && openmp_parallel) {
        openmp_parallel(work_in_openmp, &team, (unsigned)threads, /*flags=*/0);
    } else {
        run_on_new_threads(&team);
    }
}
