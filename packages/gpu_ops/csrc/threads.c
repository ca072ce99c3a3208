#include "threads.h"

#include <pthread.h>
#include <stdatomic.h>

static void (*openmp_parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
static int (*openmp_thread_number)(void);

typedef struct {
    Task *task;
    void *context;
    int threads;
    atomic_int started;
    struct {
        _Alignas(64) _Atomic int64_t next;
        int64_t end;
    } shares[MAX_THREADS];
} Team;

void threads_share(void *parallel, void *thread_number) {
    openmp_thread_number = (int (*)(void))thread_number;
    openmp_parallel = (void (*)(void (*)(void *), void *, unsigned, unsigned))parallel;
}

/* A thread starts on the share that a static split gives it, where the previous operation left
 * its data in this core's cache. Then it helps the others, so a late thread delays nobody. */
static void work(Team *team, int thread) {
    for (int i = 0; i < team->threads; i++) {
        int share = (thread + i) % team->threads;
        int64_t index;
        while ((index = atomic_fetch_add(&team->shares[share].next, 1)) < team->shares[share].end)
            team->task(team->context, thread, index);
    }
}

static void work_in_openmp(void *team) { work(team, openmp_thread_number()); }

static void *work_in_pthread(void *team) {
    work(team, atomic_fetch_add(&((Team *)team)->started, 1));
    return NULL;
}

void threads_run(Task *task, void *context, int64_t count, int threads, bool openmp) {
    if (threads == 1) {
        for (int64_t index = 0; index < count; index++) task(context, 0, index);
        return;
    }
    Team team = {.task = task, .context = context, .threads = threads, .started = 1};
    for (int i = 0; i < threads; i++) {
        atomic_init(&team.shares[i].next, count * i / threads);
        team.shares[i].end = count * (i + 1) / threads;
    }
    if (openmp && openmp_parallel) {
        openmp_parallel(work_in_openmp, &team, (unsigned)threads, 0);
        return;
    }
    /* If a thread cannot be started, the others do its share. */
    pthread_t others[MAX_THREADS];
    int running = 0;
    while (running < threads - 1 && !pthread_create(&others[running], NULL, work_in_pthread, &team))
        running++;
    work(&team, 0);
    while (running) pthread_join(others[--running], NULL);
}
