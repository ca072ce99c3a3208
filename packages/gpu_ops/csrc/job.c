/* Plans a job, cuts it into tasks, and runs each through the mask and the inner loops. */
#include "job.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "mask.h"
#include "threads.h"

#define KIB ((int64_t)1024)
#define MIB (1024 * KIB)
#define PAGE (4 * KIB)
#define HUGE_PAGE (2 * MIB)

/* The size of a buffer for one span. Two of these stay in the first-level cache. */
#define SCRATCH (8 * KIB)

/* From this size on, bypassing the caches gains more than the output's next reader loses. Measured
 * with 32 MiB of last-level cache. */
#define UNCACHED_FROM (12 * MIB)

/* The least output that pays for one more thread. Waking a pool's thread takes microseconds, and
 * starting a thread tens of them. */
#define BYTES_PER_POOL_THREAD (64 * KIB)
#define BYTES_PER_NEW_THREAD MIB

/* Each thread gets several small tasks, so that one that finishes early can take another's. */
#define MIN_TASKS_PER_THREAD 4
#define MAX_TASK_BYTES (256 * KIB)

/* An operand, in the order in which the job visits its elements. */
typedef struct {
    char *data; /* NULL if absent, and then the rest is not set */
    Layout layout;
    bool dense; /* element i is at data + i * item_size */
} Array;

/* What is decided once for a job, and then only read by its threads. */
typedef struct {
    const Job *job;
    Mask mask;
    Array out, x, bias, residual;
    int item_size;
    int64_t count;     /* elements in all */
    int64_t task_size; /* elements in a task: a whole number of tiles */
    int64_t lead;      /* the first tile is this much shorter, which aligns the others */
    uint64_t *bits;    /* room for one tile's keep bits for each thread */
    int64_t words_per_thread;
    bool uncached; /* write `out` past the caches */
    bool direct;   /* from a dense x to a dense out, with no scratch */
} Plan;

/* ---- Running ---- */

/* Returns where the span's elements lie side by side: in the array itself, or else in `scratch`. */
static const char *read_span(const Plan *plan, const Array *array, char *scratch, int64_t start,
                             int64_t count) {
    if (array->dense) return array->data + start * plan->item_size;
    layout_copy(&array->layout, array->data, scratch, start, count, plan->item_size,
                /*scatter=*/false);
    return scratch;
}

/* The general case, through scratch buffers. Each stage rounds to the dtype, so the result is that
 * of the three separate operations. */
static void run_span(const Plan *plan, const uint64_t *keep, int64_t start, int64_t count) {
    _Alignas(CACHE_LINE) char value[SCRATCH], addend[SCRATCH];
    const Job *job = plan->job;
    Drop *drop = job->isa->drop[job->dtype];
    Add *add = job->isa->add[job->dtype];
    char *out = plan->out.dense ? plan->out.data + start * plan->item_size : value;

    const char *x = read_span(plan, &plan->x, value, start, count);
    if (plan->bias.data) {
        const char *bias = read_span(plan, &plan->bias, addend, start, count);
        add(value, x, bias, count, /*uncached=*/false);
        x = value;
    }
    if (plan->residual.data) {
        drop(value, x, keep, /*stream=*/NULL, count, job->scale, /*uncached=*/false);
        const char *residual = read_span(plan, &plan->residual, addend, start, count);
        add(out, residual, value, count, plan->uncached);
    } else {
        drop(out, x, keep, /*stream=*/NULL, count, job->scale, plan->uncached);
    }
    if (!plan->out.dense) {
        layout_copy(&plan->out.layout, plan->out.data, value, start, count, plan->item_size,
                    /*scatter=*/true);
    }
}

/* Straight from x to out, with the bits from `keep`, or else from `stream`. */
static void run_direct(const Plan *plan, const uint64_t *keep, const Stream *stream, int64_t start,
                       int64_t count) {
    const Job *job = plan->job;
    const int64_t at = start * plan->item_size;
    Drop *drop = job->isa->drop[job->dtype];
    drop(plan->out.data + at, plan->x.data + at, keep, stream, count, job->scale, plan->uncached);
}

/* Fills `keep` with the tile's bits, and applies them. */
static void run_tile(const Plan *plan, uint64_t *keep, int64_t start, int64_t count) {
    const int64_t span = SCRATCH / plan->item_size;
    mask_fill(&plan->mask, keep, start, count);
    if (plan->direct) {
        run_direct(plan, keep, /*stream=*/NULL, start, count);
        return;
    }
    for (int64_t done = 0; done < count; done += span)
        run_span(plan, keep + done / WORD_BITS, start + done, MIN(span, count - done));
}

static void run_task(void *context, int thread, int64_t index) {
    const Plan *plan = context;
    /* Task 0 begins `lead` elements before the array does. */
    const int64_t nominal_start = index * plan->task_size - plan->lead;
    const int64_t start = MAX(nominal_start, 0);
    const int64_t end = MIN(nominal_start + plan->task_size, plan->count);
    const int64_t tile = plan->mask.tile;
    uint64_t *keep = plan->bits + thread * plan->words_per_thread;

    Stream stream;
    if (plan->direct && mask_stream(&plan->mask, &stream, start, end - start)) {
        /* The fastest case: the inner loop draws the bits as it goes, and none is stored. */
        run_direct(plan, /*keep=*/NULL, &stream, start, end - start);
    } else {
        for (int64_t at = nominal_start; at < end; at += tile) {
            const int64_t tile_start = MAX(at, 0);
            run_tile(plan, keep, tile_start, MIN(at + tile, end) - tile_start);
        }
    }
    if (plan->uncached) plan->job->isa->flush_stores();
}

/* ---- Planning ---- */

static void array_init(Array *array, const Job *job, const int *order, const Operand *operand) {
    array->data = operand->data;
    if (!array->data) return;
    layout_init(&array->layout, job, order, operand->stride);
    array->dense = array->layout.rank == 1 && array->layout.stride[0] == dtype_size(job->dtype);
}

/* Puts the mask and the four arrays into the memory order of `out`. */
static void plan_layouts(Plan *plan) {
    const Job *job = plan->job;
    int order[MAX_RANK];
    layout_order(job, order);
    mask_init(&plan->mask, job, order);
    array_init(&plan->out, job, order, &job->out);
    array_init(&plan->x, job, order, &job->x);
    array_init(&plan->bias, job, order, &job->bias);
    array_init(&plan->residual, job, order, &job->residual);
}

/* A CPU matches a load against earlier stores by the address within the page. If `out` lies just
 * after `x` in those terms, each load waits for the store before it, and a store past the caches
 * takes long. That halves the speed, and it is how malloc places two arrays in a row. */
static bool loads_wait_for_stores(const Plan *plan) {
    const uintptr_t distance = ((uintptr_t)plan->out.data - (uintptr_t)plan->x.data) % PAGE;
    return plan->direct && distance > 0 && distance < 2 * CACHE_LINE;
}

/* Decides how the output is written. */
static void plan_writes(Plan *plan, int64_t bytes) {
    const Array *out = &plan->out;
    plan->direct = out->dense && plan->x.dense && !plan->bias.data && !plan->residual.data;

    /* Say `out` starts 16 bytes into a cache line. A first tile that is 16 bytes short lets all the
     * others start on one. The other kinds of mask can only start on a whole tile. */
    const bool starts_anywhere = plan->mask.kind == MASK_RUNS || plan->mask.kind == MASK_PLANES;
    plan->lead = 0;
    if (out->dense && starts_anywhere)
        plan->lead = (int64_t)((uintptr_t)out->data % CACHE_LINE) / plan->item_size;

    /* In place, each line has just been read into the cache, so there is nothing to bypass. */
    const bool in_place = out->data == plan->x.data || out->data == plan->residual.data;
    plan->uncached =
        out->dense && bytes >= UNCACHED_FROM && !in_place && !loads_wait_for_stores(plan);
}

/* Returns as many threads as the job allows and has work for, and at least one. */
static int choose_threads(const Plan *plan, int64_t bytes) {
    const Job *job = plan->job;
    const int64_t bytes_per_thread = job->openmp ? BYTES_PER_POOL_THREAD : BYTES_PER_NEW_THREAD;
    const int64_t useful = MIN(bytes / bytes_per_thread, ceil_div(plan->count, plan->mask.tile));
    const int allowed = MIN(job->threads, MAX_THREADS);
    return (int)MAX(1, MIN(allowed, useful));
}

static int64_t choose_task_size(const Plan *plan, int64_t bytes, int threads) {
    const int64_t task_bytes = MIN(bytes / (MIN_TASKS_PER_THREAD * threads), MAX_TASK_BYTES);
    const int64_t tiles = task_bytes / plan->item_size / plan->mask.tile;
    return MAX(1, tiles) * plan->mask.tile;
}

/* Returns the words for one tile's keep bits, padded so that no two threads share a cache line. */
static int64_t choose_words_per_thread(const Plan *plan) {
    const int64_t line = CACHE_LINE / (int64_t)sizeof(uint64_t);
    const int64_t needed = MIN(plan->mask.tile, plan->count) / WORD_BITS + MASK_SLACK;
    return (needed + 2 * line) / line * line;
}

/* First writes to new memory are page faults, and a huge page replaces 512 of them. */
static void advise_huge_pages(char *data, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    /* Only from twice its size is an array sure to hold a whole, aligned huge page. */
    if (bytes < 2 * HUGE_PAGE) return;
    const int64_t to_first_page = (int64_t)(-(uintptr_t)data % HUGE_PAGE);
    const int64_t pages = (bytes - to_first_page) / HUGE_PAGE;
    /* Only advice: where the system declines it, the result is the same. */
    (void)madvise(data + to_first_page, (size_t)(pages * HUGE_PAGE), MADV_HUGEPAGE);
#else
    (void)data, (void)bytes;
#endif
}

bool job_run(const Job *job) {
    Plan plan; /* several kilobytes, so it is filled in field by field and never cleared */
    plan.job = job;
    plan.item_size = dtype_size(job->dtype);
    plan.count = 1;
    for (int axis = 0; axis < job->rank; axis++) plan.count *= job->shape[axis];
    if (plan.count == 0) return true;

    const int64_t bytes = plan.count * plan.item_size;
    plan_layouts(&plan);
    plan_writes(&plan, bytes);
    const int threads = choose_threads(&plan, bytes);
    plan.task_size = choose_task_size(&plan, bytes, threads);
    plan.words_per_thread = choose_words_per_thread(&plan);
    plan.bits = calloc((size_t)(threads * plan.words_per_thread), sizeof *plan.bits);
    if (!plan.bits) return false;

    if (job->new_output) advise_huge_pages(job->out.data, bytes);
    const int64_t tasks = ceil_div(plan.count + plan.lead, plan.task_size);
    threads_run(run_task, &plan, tasks, threads, job->openmp);
    free(plan.bits);
    return true;
}
