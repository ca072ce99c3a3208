/* Chooses the instruction set, gives each thread its scratch memory, and hands out the tasks. */
#include "attention.h"

#include <stdlib.h>

#include "../cpu.h"
#include "../mask.h"
#include "../threads.h"

#define MAX_BUFFERS ((int)(sizeof(Scratch) / sizeof(void *)))

/* All the allocations of one thread, so that they can be checked and freed together. */
typedef struct {
    void *buffers[MAX_BUFFERS];
    int count;
    bool failed;
} Allocations;

/* What the threads of one call share. */
typedef struct {
    const Attention *call;
    Pass *pass;
    Scratch scratch[MAX_THREADS];
} Plan;

int attention_find_supported(const AttentionIsa *supported[MAX_ATTENTION_ISAS]) {
    int count = 0;
#ifdef TRAINRIG_AVX512_BF16
    if (cpu_has_avx512_bf16()) supported[count++] = &attention_avx512_bf16;
#endif
#ifdef TRAINRIG_AVX512
    if (cpu_has_avx512()) supported[count++] = &attention_avx512;
#endif
#ifdef TRAINRIG_X86
    if (cpu_has_avx2() && cpu_has_fma()) supported[count++] = &attention_avx2;
#endif
    supported[count++] = &attention_portable;
    return count;
}

static void *allocate(Allocations *allocations, int64_t bytes) {
    void *buffer = aligned_alloc(CACHE_LINE, (size_t)round_up(bytes, CACHE_LINE));
    allocations->buffers[allocations->count++] = buffer;
    if (!buffer) allocations->failed = true;
    return buffer;
}

static float *allocate_matrix(Allocations *allocations, int64_t rows, int64_t columns) {
    return allocate(allocations, rows * row_step_for(columns) * (int64_t)sizeof(float));
}

/* Buffers that the pass or the instruction set has no use for are never touched, and cost only
 * address space. A matrix of pairs has half the rows or half the columns. */
static Scratch allocate_scratch(Allocations *allocations, const Attention *call) {
    const int64_t keys = round_up(call->keys, MAX_PADDING);
    const int64_t width = round_up(MAX(call->key_width, call->value_width), MAX_PADDING);
    const int64_t keep_words = keys / WORD_BITS + MASK_SLACK;
    const int64_t strip_keep_words = STRIP_ROWS * SHORT_ROW / WORD_BITS + MASK_SLACK;
    Scratch scratch;
    scratch.key_rows = allocate_matrix(allocations, keys, width);
    scratch.value_rows = allocate_matrix(allocations, keys, width);
    scratch.key_pairs = allocate_matrix(allocations, keys, width);
    scratch.value_pairs = allocate_matrix(allocations, keys, width);
    scratch.key_grads = allocate_matrix(allocations, keys, width);
    scratch.value_grads = allocate_matrix(allocations, keys, width);
    scratch.key_columns = allocate_matrix(allocations, width, keys);
    scratch.value_columns = allocate_matrix(allocations, width, keys);
    scratch.query_rows = allocate_matrix(allocations, STRIP_ROWS, width);
    scratch.out_grad_rows = allocate_matrix(allocations, STRIP_ROWS, width);
    scratch.strip_pairs = allocate_matrix(allocations, STRIP_ROWS, width);
    scratch.result = allocate_matrix(allocations, STRIP_ROWS, width);
    scratch.weights = allocate_matrix(allocations, STRIP_ROWS, keys);
    scratch.weight_grads = allocate_matrix(allocations, STRIP_ROWS, keys);
    scratch.weight_pairs = allocate_matrix(allocations, STRIP_ROWS, keys);
    scratch.bias = allocate_matrix(allocations, 1, keys);
    scratch.keep = allocate(allocations, keep_words * (int64_t)sizeof(uint64_t));
    scratch.strip_keep = allocate(allocations, strip_keep_words * (int64_t)sizeof(uint64_t));
    return scratch;
}

static Pass *choose_pass(const Attention *call, const AttentionIsa *isa) {
#ifdef TRAINRIG_AVX512_BF16
    /* Its products round their factors to bfloat16, which other dtypes cannot afford. */
    if (isa == &attention_avx512_bf16 && call->query.element != ELEMENT_BFLOAT16)
        isa = &attention_avx512;
#endif
    return call->out_grad.data ? isa->backward : isa->forward;
}

static void run_task(void *context, int thread, int64_t index) {
    const Plan *plan = context;
    const Attention *call = plan->call;
    const int64_t head_of_all = index / call->parts;
    const AttentionTask task = {
        .part = index % call->parts,
        .batch = head_of_all / call->key_heads,
        .key_head = head_of_all % call->key_heads,
    };
    plan->pass(call, &plan->scratch[thread], task);
}

bool attention_run(const Attention *call, const AttentionIsa *isa) {
    const int64_t tasks = call->batch * call->key_heads * call->parts;
    const int threads = (int)MIN(tasks, MIN(call->threads, MAX_THREADS));
    Plan plan;
    plan.call = call;
    plan.pass = choose_pass(call, isa);

    Allocations allocations[MAX_THREADS];
    bool failed = false;
    for (int thread = 0; thread < threads; thread++) {
        allocations[thread] = (Allocations){.count = 0};
        plan.scratch[thread] = allocate_scratch(&allocations[thread], call);
        failed |= allocations[thread].failed;
    }
    if (!failed) threads_run(run_task, &plan, tasks, threads, /*openmp=*/true);
    for (int thread = 0; thread < threads; thread++)
        for (int i = 0; i < allocations[thread].count; i++) free(allocations[thread].buffers[i]);
    return !failed;
}
