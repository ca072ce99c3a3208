#include "job.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "mask.h"
#include "threads.h"

#define KIB ((int64_t)1024)
#define MIB (1024 * KIB)
#define SCRATCH (8 * KIB) /* two of these stay in the first-level cache */
/* From this size on, bypassing the caches gains more than the output's next reader loses. Measured
 * with 32 MiB of last-level cache. */
#define UNCACHED_FROM (12 * MIB)
#define HUGE_PAGE (2 * MIB)

typedef struct {
    char *data;
    Layout layout;
    bool dense;
} Array;

typedef struct {
    const Job *job;
    Mask mask;
    Array out, x, bias, residual;
    int item_size;
    int64_t count, task_size;
    int64_t lead;   /* the first tile is this much shorter, which aligns the others */
    uint64_t *bits; /* `words` for each thread */
    int64_t words;
    bool uncached;
    bool direct; /* from a dense x to a dense out, with no scratch */
} Plan;

static void array_init(Array *array, const Job *job, const int *order, const Operand *operand) {
    array->data = operand->data;
    if (!array->data) return;
    layout_init(&array->layout, job, order, operand->stride);
    array->dense = array->layout.rank == 1 && array->layout.stride[0] == dtype_size(job->dtype);
}

static const char *read_span(const Plan *plan, const Array *array, char *scratch, int64_t start,
                             int64_t count) {
    if (array->dense) return array->data + start * plan->item_size;
    layout_copy(&array->layout, array->data, scratch, start, count, plan->item_size, false);
    return scratch;
}

/* Each stage rounds to the dtype, so the result is that of the three separate operations. */
static void run_span(const Plan *plan, const uint64_t *keep, int64_t start, int64_t count) {
    _Alignas(64) char value[SCRATCH], other[SCRATCH];
    const Job *job = plan->job;
    Drop *drop = job->isa->drop[job->dtype];
    Add *add = job->isa->add[job->dtype];
    char *out = plan->out.dense ? plan->out.data + start * plan->item_size : value;

    const char *x = read_span(plan, &plan->x, value, start, count);
    if (plan->bias.data) {
        add(value, x, read_span(plan, &plan->bias, other, start, count), count, false);
        x = value;
    }
    if (plan->residual.data) {
        drop(value, x, keep, NULL, count, job->scale, false);
        const char *residual = read_span(plan, &plan->residual, other, start, count);
        add(out, residual, value, count, plan->uncached);
    } else {
        drop(out, x, keep, NULL, count, job->scale, plan->uncached);
    }
    if (!plan->out.dense)
        layout_copy(&plan->out.layout, plan->out.data, value, start, count, plan->item_size, true);
}

static void run_direct(const Plan *plan, const uint64_t *keep, const Stream *stream, int64_t start,
                       int64_t count) {
    const Job *job = plan->job;
    const int64_t at = start * plan->item_size;
    job->isa->drop[job->dtype](plan->out.data + at, plan->x.data + at, keep, stream, count,
                               job->scale, plan->uncached);
}

static void run_tile(const Plan *plan, uint64_t *keep, int64_t start, int64_t count) {
    const int64_t span = SCRATCH / plan->item_size;
    mask_fill(&plan->mask, keep, start, count);
    if (plan->direct) run_direct(plan, keep, NULL, start, count);
    else
        for (int64_t done = 0; done < count; done += span)
            run_span(plan, keep + done / 64, start + done, MIN(span, count - done));
}

static void run_task(void *context, int thread, int64_t index) {
    const Plan *plan = context;
    const int64_t first = index * plan->task_size - plan->lead, start = MAX(first, 0);
    const int64_t end = MIN(first + plan->task_size, plan->count), tile = plan->mask.tile;
    uint64_t *keep = plan->bits + thread * plan->words;
    Stream stream;
    if (plan->direct && mask_stream(&plan->mask, &stream, start, end - start))
        run_direct(plan, NULL, &stream, start, end - start);
    else
        for (int64_t at = first; at < end; at += tile)
            run_tile(plan, keep, MAX(at, 0), MIN(at + tile, end) - MAX(at, 0));
    if (plan->uncached) plan->job->isa->flush_stores();
}

/* First writes to fresh memory are page faults, and a huge page replaces 512 of them. */
static void advise_huge_pages(char *data, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    int64_t skip = (int64_t)(-(uintptr_t)data % HUGE_PAGE);
    /* Only advice: where the system declines it, the result is the same. */
    if (bytes >= 2 * HUGE_PAGE)
        (void)madvise(data + skip, (size_t)((bytes - skip) / HUGE_PAGE * HUGE_PAGE), MADV_HUGEPAGE);
#else
    (void)data, (void)bytes;
#endif
}

bool job_run(const Job *job) {
    Plan plan;
    plan.job = job;
    plan.item_size = dtype_size(job->dtype);
    plan.count = 1;
    for (int axis = 0; axis < job->rank; axis++) plan.count *= job->shape[axis];
    if (plan.count == 0) return true;

    int order[MAX_RANK];
    layout_order(job, order);
    mask_init(&plan.mask, job, order);
    array_init(&plan.out, job, order, &job->out);
    array_init(&plan.x, job, order, &job->x);
    array_init(&plan.bias, job, order, &job->bias);
    array_init(&plan.residual, job, order, &job->residual);

    const int64_t bytes = plan.count * plan.item_size, tile = plan.mask.tile;
    /* Waking a pool's thread takes microseconds, and starting a thread tens of them. */
    const int64_t bytes_per_thread = job->openmp ? 64 * KIB : MIB;
    const int64_t useful = MIN(bytes / bytes_per_thread, (plan.count + tile - 1) / tile);
    const int threads = (int)MAX(1, MIN(MIN(job->threads, MAX_THREADS), useful));
    const int64_t task_bytes = MIN(bytes / (4 * threads), 256 * KIB);
    plan.task_size = tile * MAX(1, task_bytes / plan.item_size / tile);
    plan.direct = plan.out.dense && plan.x.dense && !plan.bias.data && !plan.residual.data;
    plan.lead = 0;
    if (plan.out.dense && (plan.mask.kind == MASK_RUNS || plan.mask.kind == MASK_PLANES))
        plan.lead = (int64_t)((uintptr_t)plan.out.data % 64) / plan.item_size;
    plan.uncached = plan.out.dense && bytes >= UNCACHED_FROM && plan.out.data != plan.x.data &&
                  plan.out.data != plan.residual.data;

    /* Padded, so that no two threads write to one cache line. */
    plan.words = (MIN(tile, plan.count) / 64 + MASK_SLACK + 16) / 8 * 8;
    plan.bits = calloc((size_t)(threads * plan.words), sizeof *plan.bits);
    if (!plan.bits) return false;
    if (job->fresh) advise_huge_pages(job->out.data, bytes);
    int64_t tasks = (plan.count + plan.lead + plan.task_size - 1) / plan.task_size;
    threads_run(run_task, &plan, tasks, threads, job->openmp);
    free(plan.bits);
    return true;
}
