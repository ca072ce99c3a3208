/* The forward and the backward pass of one task.
 *
 * Each instruction set's file defines the following, then includes this file:
 *   ISA, ISA_NAME      the table to define, and its name
 *   LANES              the floats in a vector register
 *   Floats, Words      one such register as float and as uint32_t
 *   TILE_VECTORS       the width of a product's tile, 2 or 4
 *   broadcast          one float from memory in every lane, bit for bit
 *   maximum            of each lane
 *   zip                two vectors to (a0, b0, a1, b1, ...), which fills two vectors
 *   kept_lanes         zero the lanes whose bit, from bit `first` on, is clear
 *   widen_bytes, widen_shorts, widen_float16
 *                      read LANES elements from any address
 *   narrow_shorts, narrow_float16
 *                      write them
 *   VALUES_PER_LANE    in a product's factors: 1 float32, or 2 bfloat16
 *   add_products       sums + a * b, on such factors
 *   pair_neighbours, pair_lanes
 *                      with 2 values to a lane: two vectors of floats to one of bfloat16, as
 *                      (a0, a1, ..., b0, b1, ...) and as (a0, b0, a1, b1, ...) */
#include "../mask.h"
/* Each of these uses the ones before it. */
#include "matrix.h"
#include "product.h"
#include "softmax.h"

/* Up to STRIP_ROWS consecutive queries of one head. */
typedef struct {
    AttentionTask task;
    int64_t head, first_query, queries;
    int64_t keys; /* none of its queries sees a key after this many; at least 1 */
} Strip;

/* What the backward pass keeps for all the strips of a task. */
typedef struct {
    Matrix keys, keys_transposed, values_transposed; /* as right factors */
    Matrix key_grads, value_grads;
} KeyHead;

/* ---- Finding a task's strips and their rows ---- */

INLINE Rows rows_at(const Tensor *tensor, AttentionTask task, int64_t head, int64_t first_row) {
    char *data = tensor->data + task.part * tensor->part_step + task.batch * tensor->batch_step +
                 head * tensor->head_step + first_row * tensor->row_step;
    return (Rows){data, tensor->element, tensor->row_step, tensor->column_step};
}

INLINE Rows rows_of_strip(const Tensor *tensor, const Strip *strip) {
    return rows_at(tensor, strip->task, strip->head, strip->first_query);
}

INLINE Rows rows_of_key_head(const Tensor *tensor, AttentionTask task) {
    return rows_at(tensor, task, task.key_head, /*first_row=*/0);
}

/* Returns how many of the first `keys` are left without those at the end that a boolean mask hides
 * from the whole strip. That is the padding of a batch, or half of a causal mask. */
static int64_t without_hidden_keys(Rows mask, int64_t queries, int64_t keys) {
    int64_t needed = 1;
    if (mask.row_step == 0) queries = 1;
    /* Under a causal mask the last query sees the most, which leaves the others least to search. */
    for (int64_t query = queries - 1; query >= 0; query--) {
        const char *seen = mask.data + query * mask.row_step;
        int64_t end = keys;
        if (mask.column_step == 1) {
            const uint64_t none = 0;
            const int64_t at_once = sizeof none;
            while (end - at_once >= needed && !memcmp(seen + end - at_once, &none, sizeof none))
                end -= at_once;
        }
        while (end > needed && !seen[(end - 1) * mask.column_step]) end--;
        needed = end;
    }
    return needed;
}

/* The strips of all the query heads that share a key head. */
INLINE int64_t count_strips(const Attention *call) {
    return call->heads / call->key_heads * ceil_div(call->queries, STRIP_ROWS);
}

static Strip find_strip(const Attention *call, AttentionTask task, int64_t index) {
    const int64_t group = call->heads / call->key_heads;
    Strip strip = {.task = task, .keys = call->keys};
    strip.head = task.key_head * group + index % group;
    strip.first_query = index / group * STRIP_ROWS;
    strip.queries = MIN(STRIP_ROWS, call->queries - strip.first_query);
    if (call->causal) strip.keys = MIN(strip.keys, strip.first_query + strip.queries);
    if (call->bias.data && call->bias.element == ELEMENT_BOOL) {
        const Rows mask = rows_of_strip(&call->bias, &strip);
        strip.keys = without_hidden_keys(mask, strip.queries, strip.keys);
    }
    return strip;
}

static Matrix read_strip(float *buffer, const Tensor *tensor, const Strip *strip, int64_t width) {
    const Rows rows = rows_of_strip(tensor, strip);
    return read_matrix(buffer, rows, strip->queries, width, /*row_multiple=*/2);
}

static Matrix read_keys(const Attention *call, const Scratch *scratch, AttentionTask task) {
    const Rows rows = rows_of_key_head(&call->key, task);
    return read_matrix(scratch->key_rows, rows, call->keys, call->key_width, PADDING);
}

static Matrix read_values(const Attention *call, const Scratch *scratch, AttentionTask task) {
    const Rows rows = rows_of_key_head(&call->value, task);
    return read_matrix(scratch->value_rows, rows, call->keys, call->value_width, PADDING);
}

/* ---- What both passes do ---- */

/* Returns rows @ columns, for the keys that the strip sees. */
static Matrix product_with_keys(float *buffer, const Scratch *scratch, const Strip *strip,
                                Matrix rows, Matrix columns) {
    const Matrix left = left_factor(scratch->strip_pairs, rows);
    const Matrix right = first_columns(columns, round_up(strip->keys, PADDING));
    const Matrix out = product(buffer, left, right);
    /* A row of padding holds zero times the keys, which an infinite key would make NaN. */
    if (out.rows > strip->queries) zeros_in(row_of(out, strip->queries), /*rows=*/1, out.columns);
    return out;
}

/* Reads the bias of the strip's query `row`, and draws its keep bits. Rows must come in order. */
static Query prepare_query(const Attention *call, const Scratch *scratch, const Strip *strip,
                           int64_t row) {
    const int64_t position = strip->first_query + row;
    Query query = {
        .keys = call->causal ? MIN(strip->keys, position + 1) : strip->keys,
        .padded_keys = round_up(strip->keys, PADDING),
        .keep = scratch->keep,
        .scale = call->scale,
        .keep_scale = call->keep_scale,
    };

    if (call->bias.data) {
        const Rows bias = rows_of_strip(&call->bias, strip);
        const bool same_as_last_row = row > 0 && bias.row_step == 0;
        if (!same_as_last_row) read_row(scratch->bias, &bias, row, strip->keys);
        query.bias = scratch->bias;
    }

    const int64_t head_of_all = strip->task.batch * call->heads + strip->head;
    const uint64_t row_of_all = (uint64_t)(head_of_all * call->queries + position);
    const uint64_t unit = call->offset + row_of_all * (uint64_t)call->keys;
    if (call->keys > SHORT_ROW) {
        mask_draw(call->mask_isa, scratch->keep, call->seed, call->threshold, unit, query.keys);
        return query;
    }
    if (row == 0) {
        const int64_t units = strip->queries * call->keys;
        mask_draw(call->mask_isa, scratch->strip_keep, call->seed, call->threshold, unit, units);
    }
    mask_extract(scratch->keep, scratch->strip_keep, row * call->keys, query.keys);
    return query;
}

/* ---- Forward ---- */

static void forward(const Attention *call, const Scratch *scratch, AttentionTask task) {
    const Matrix keys = left_factor(scratch->key_pairs, read_keys(call, scratch, task));
    const Matrix keys_transposed = transposed_copy(scratch->key_columns, keys);
    const Matrix values = right_factor(scratch->value_pairs, read_values(call, scratch, task));

    for (int64_t index = task.part; index < count_strips(call); index += call->parts) {
        const Strip strip = find_strip(call, task, index);
        const Matrix queries =
            read_strip(scratch->query_rows, &call->query, &strip, call->key_width);

        const Matrix weights =
            product_with_keys(scratch->weights, scratch, &strip, queries, keys_transposed);
        for (int64_t row = 0; row < strip.queries; row++)
            weigh(prepare_query(call, scratch, &strip, row), row_of(weights, row));

        const Matrix out =
            product(scratch->result, left_factor(scratch->weight_pairs, weights), values);
        write_matrix(rows_of_strip(&call->out, &strip), out, strip.queries, call->value_width,
                     /*factor=*/1);
    }
}

/* ---- Backward ---- */

/* sums += by_key^T @ by_width, where both have a row for each query of a strip. */
static void add_over_queries(const Scratch *scratch, Matrix sums, Matrix by_key, Matrix by_width) {
    const Matrix left = transposed_view(right_factor(scratch->weight_pairs, by_key));
    add_product(sums, left, right_factor(scratch->strip_pairs, by_width));
}

/* The bias is added to the scores, so it has their gradient. */
static void add_to_bias_grad(const Attention *call, const Strip *strip, Matrix score_grads) {
    const Rows rows = rows_of_strip(&call->bias_grad, strip);
    for (int64_t row = 0; row < strip->queries; row++) {
        float *sums = (float *)(rows.data + row * rows.row_step);
        const float *grads = row_of(score_grads, row);
        for (int64_t key = 0; key < strip->keys; key++) sums[key] += grads[key];
    }
}

static void backward_strip(const Attention *call, const Scratch *scratch, const KeyHead *head,
                           const Strip *strip) {
    const Matrix queries = read_strip(scratch->query_rows, &call->query, strip, call->key_width);
    const Matrix out_grads =
        read_strip(scratch->out_grad_rows, &call->out_grad, strip, call->value_width);

    const Matrix weights =
        product_with_keys(scratch->weights, scratch, strip, queries, head->keys_transposed);
    const Matrix grads = product_with_keys(scratch->weight_grads, scratch, strip, out_grads,
                                           head->values_transposed);
    for (int64_t row = 0; row < strip->queries; row++) {
        const Query query = prepare_query(call, scratch, strip, row);
        weigh_with_gradients(query, row_of(weights, row), row_of(grads, row));
    }

    /* From here on, `grads` are those of the scores. */
    add_over_queries(scratch, head->value_grads, weights, out_grads);
    add_over_queries(scratch, head->key_grads, grads, queries);
    const Matrix query_grads =
        product(scratch->result, left_factor(scratch->weight_pairs, grads), head->keys);
    write_matrix(rows_of_strip(&call->query_grad, strip), query_grads, strip->queries,
                 call->key_width, call->scale);
    if (call->bias_grad.data) add_to_bias_grad(call, strip, grads);
}

static void backward(const Attention *call, const Scratch *scratch, AttentionTask task) {
    const Matrix keys = read_keys(call, scratch, task);
    const Matrix values = read_values(call, scratch, task);
    KeyHead head;
    head.keys_transposed =
        transposed_copy(scratch->key_columns, left_factor(scratch->key_pairs, keys));
    head.values_transposed =
        transposed_copy(scratch->value_columns, left_factor(scratch->key_pairs, values));
    head.keys = right_factor(scratch->key_pairs, keys); /* the copies have freed that buffer */
    head.key_grads = zeros_in(scratch->key_grads, keys.rows, keys.columns);
    head.value_grads = zeros_in(scratch->value_grads, values.rows, values.columns);

    for (int64_t index = task.part; index < count_strips(call); index += call->parts) {
        const Strip strip = find_strip(call, task, index);
        backward_strip(call, scratch, &head, &strip);
    }

    write_matrix(rows_of_key_head(&call->key_grad, task), head.key_grads, call->keys,
                 call->key_width, call->scale);
    write_matrix(rows_of_key_head(&call->value_grad, task), head.value_grads, call->keys,
                 call->value_width, /*factor=*/1);
}

const AttentionIsa ISA = {.name = ISA_NAME, .forward = forward, .backward = backward};
