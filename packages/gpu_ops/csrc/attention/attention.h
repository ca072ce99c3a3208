/* One pass of attention with seeded dropout. Start here to read this folder.
 *
 *   scores  = scale * query @ key^T + bias
 *   weights = softmax(scores), along each row
 *   out     = dropout(weights) @ value
 *
 * The units of the mask are the weights, row-major over (batch, head, query, key).
 *
 * The weights are never held whole. A thread works on a *strip* of STRIP_ROWS queries against all
 * the keys that they see. A strip has whole rows, so its softmax needs nothing from elsewhere, and
 * the backward pass can compute it again from the inputs alone.
 *
 *   attention.c   chooses the instruction set, and gives each thread its scratch memory
 *   passes.h      the forward and the backward pass over a task's strips
 *   softmax.h     what happens to one row of scores
 *   product.h     matrix products
 *   matrix.h      reads tensors into float32 matrices, lays those out for products, writes them
 *
 * The last four are written once on GNU C vectors. portable.c, avx2.c, avx512.c and avx512_bf16.c
 * each define a few operations on their own vectors, which passes.h lists, and then include it. */
#ifndef TRAINRIG_ATTENTION_H
#define TRAINRIG_ATTENTION_H

#include "../job.h"

/* More rows use each key more often while it is in the cache. Fewer waste less on the diagonal of a
 * causal mask, and leave more of the second-level cache to the keys. */
#define STRIP_ROWS 64

/* A row of up to this many keys is too short for the generator to get up to speed, so the keep bits
 * of a whole strip are drawn together. Longer rows draw only those of the keys that they see. */
#define SHORT_ROW 64

/* Matrices are padded with zeros to a multiple of at most this many rows and columns. */
#define MAX_PADDING 32

/* In the order of ELEMENTS in torch/_attention/_kernel.py. */
typedef enum { ELEMENT_FLOAT16, ELEMENT_BFLOAT16, ELEMENT_FLOAT32, ELEMENT_BOOL } Element;

INLINE int element_size(Element element) {
    if (element == ELEMENT_FLOAT32) return 4;
    if (element == ELEMENT_BOOL) return 1;
    return 2;
}

/* A tensor of shape (parts, batch, heads, rows, columns). An axis that it lacks has a step of 0. */
typedef struct {
    char *data; /* NULL if absent */
    Element element;
    int64_t part_step, batch_step, head_step, row_step, column_step; /* in bytes */
} Tensor;

/* A *task* is one key head of one batch item, with the group of query heads that share it. Where
 * that leaves threads idle, its strips are dealt out among several tasks, called *parts*. Each part
 * writes its own gradients of the keys and values, which the caller adds up. So no two threads
 * write to one place, and the result does not depend on which of them is first. */
typedef struct {
    int64_t batch, heads, key_heads, queries, keys, key_width, value_width;
    int64_t parts;
    int threads; /* at most */

    Tensor query, key, value;
    Tensor bias; /* optional; a boolean stands for 0 if true and for -inf if false */
    float scale;
    bool causal; /* query i sees keys 0 to i */

    const Isa *mask_isa; /* draws the keep bits */
    uint64_t seed, offset;
    uint32_t threshold;
    float keep_scale;

    /* The forward pass writes `out`. The backward pass reads `out_grad` and writes the others, of
     * which `bias_grad` is optional, float32, and added to. Each output's rows are contiguous. */
    Tensor out;
    Tensor out_grad, query_grad, key_grad, value_grad, bias_grad;
} Attention;

/* One thread's memory. Each buffer holds one matrix at a time, whose shape is given here. */
typedef struct {
    /* (keys, width), for a whole task */
    float *key_rows, *value_rows, *key_pairs, *value_pairs, *key_grads, *value_grads;
    /* (width, keys), for a whole task */
    float *key_columns, *value_columns;
    /* (STRIP_ROWS, width) */
    float *query_rows, *out_grad_rows, *strip_pairs, *result;
    /* (STRIP_ROWS, keys) */
    float *weights, *weight_grads, *weight_pairs;
    /* (keys,), for one query */
    float *bias;
    uint64_t *keep;
    /* (STRIP_ROWS, keys), with no padding, if the rows are short */
    uint64_t *strip_keep;
} Scratch;

typedef struct {
    int64_t part, batch, key_head;
} AttentionTask;

typedef void Pass(const Attention *call, const Scratch *scratch, AttentionTask task);

typedef struct {
    const char *name;
    Pass *forward, *backward;
} AttentionIsa;

extern const AttentionIsa attention_portable, attention_avx2, attention_avx512,
    attention_avx512_bf16;

INLINE int64_t round_up(int64_t count, int64_t multiple) {
    return ceil_div(count, multiple) * multiple;
}

/* The floats from one row of a matrix to the next. Long rows get a cache line more: at a distance
 * that is a power of two, the elements of a column would compete for a few sets of the cache. */
INLINE int64_t row_step_for(int64_t columns) {
    const int64_t line = CACHE_LINE / (int64_t)sizeof(float);
    return columns > 4 * line ? round_up(columns, 2 * line) + line : round_up(columns, line);
}

#define MAX_ATTENTION_ISAS 4

/* Lists the instruction sets that this build has and this CPU can run, best first. Returns how
 * many there are. */
int attention_find_supported(const AttentionIsa *supported[MAX_ATTENTION_ISAS]);

/* Runs the backward pass if there is an `out_grad`, and otherwise the forward pass. No size may be
 * 0. Returns false, with nothing written, if it ran out of memory. */
bool attention_run(const Attention *call, const AttentionIsa *isa);

#endif
