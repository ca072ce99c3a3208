/* What happens to one query's row of scores: softmax and dropout, and their gradients. */

/* What decides one query's weights, apart from its scores. */
typedef struct {
    int64_t keys;         /* how many it sees, at least 1; the others get a weight of 0 */
    int64_t padded_keys;  /* the length of its row in a matrix */
    const float *bias;    /* NULL if there is none */
    const uint64_t *keep; /* a bit for each key that it sees */
    float scale, keep_scale;
} Query;

/* Each round adds the upper half of the lanes to the lower half. */
INLINE float sum_of_lanes(Floats vector) {
    Floats halves[2];
    for (int done = 1; done < LANES; done *= 2) {
        zip(vector, vector, halves);
        vector = halves[0] + halves[1];
    }
    return vector[0];
}

INLINE float largest_lane(Floats vector) {
    Floats halves[2];
    for (int done = 1; done < LANES; done *= 2) {
        zip(vector, vector, halves);
        vector = maximum(halves[0], halves[1]);
    }
    return vector[0];
}

/* e^x for x <= 0, as 2^whole * 2^fraction. A NaN stays one. */
INLINE Floats exponential(Floats x) {
    const Floats power = x * 1.44269504f; /* log2(e) */

    /* Floats near 1.5 * 2^23 are whole numbers, so this sum rounds `power`. Its low bits are then
     * whole + 127, which is the exponent field of 2^whole. */
    const float rounder = 0x1.8p23f + 127;
    const Floats rounded = power + rounder;
    const Floats two_to_whole = (Floats)((Words)rounded << 23);
    const Floats fraction = power - (rounded - rounder);

    /* The polynomial of degree 5 that is closest to 2^fraction on [-0.5, 0.5] and exact at 0. Its
     * relative error is 1e-7. */
    Floats two_to_fraction = fraction * 0.00132647272f + 0.00967151281f;
    two_to_fraction = two_to_fraction * fraction + 0.0555073374f;
    two_to_fraction = two_to_fraction * fraction + 0.240222421f;
    two_to_fraction = two_to_fraction * fraction + 0.693146978f;
    two_to_fraction = two_to_fraction * fraction + 1.0f;

    /* Such weights cannot change a float32 sum whose largest term is 1. As zeros they lead to no
     * subnormal numbers, which are slow. This also takes care of -inf. */
    const Words negligible = (Words)(power < -100.0f);
    return (Floats)((Words)(two_to_whole * two_to_fraction) & ~negligible);
}

INLINE Floats score_at(const Query *query, const float *products, int64_t key) {
    const Floats scaled = load(products + key) * query->scale;
    return query->bias ? scaled + load(query->bias + key) : scaled;
}

/* Turns the query's products with the keys into scores, and returns the largest. */
INLINE float make_scores(const Query *query, float *row) {
    Floats largest = in_every_lane(-INFINITY);
    int64_t key = 0;
    for (; key + LANES <= query->keys; key += LANES) {
        const Floats scores = score_at(query, row, key);
        store(row + key, scores);
        largest = maximum(largest, scores);
    }
    if (key < query->keys) {
        Words lanes;
        for (int lane = 0; lane < LANES; lane++) lanes[lane] = (uint32_t)lane;
        const Words seen = (Words)(lanes < (uint32_t)(query->keys - key));
        const Words hidden = (Words)in_every_lane(-INFINITY) & ~seen;
        const Floats scores = (Floats)(((Words)score_at(query, row, key) & seen) | hidden);
        store(row + key, scores);
        largest = maximum(largest, scores);
    }
    return largest_lane(largest);
}

/* Turns the query's products with the keys into its weights, but for a common factor, which it
 * returns. Where every key is masked, all of these are 0. */
INLINE float softmax(const Query *query, float *row) {
    float largest = make_scores(query, row);
    if (largest == -INFINITY) largest = 0; /* -inf minus itself would be NaN */

    Floats sums = {0};
    for (int64_t key = 0; key < query->keys; key += LANES) {
        const Floats weights = exponential(load(row + key) - largest);
        store(row + key, weights);
        sums += weights;
    }
    const float total = sum_of_lanes(sums);
    return total == 0 ? 0 : 1 / total;
}

INLINE void clear_unseen_keys(const Query *query, float *row) {
    for (int64_t key = round_up(query->keys, LANES); key < query->padded_keys; key += LANES)
        store(row + key, (Floats){0});
}

/* Turns the query's products with the keys into its weights after dropout. */
static void weigh(Query query, float *row) {
    const float factor = softmax(&query, row) * query.keep_scale;
    for (int64_t key = 0; key < query.keys; key += LANES)
        store(row + key, kept_lanes(load(row + key) * factor, query.keep, key));
    clear_unseen_keys(&query, row);
}

/* As `weigh`. It also turns `grads`, the gradients of the weights after dropout, into those of the
 * scores. With g for the gradients before dropout, these are weights * (g - sum(weights * g)). */
static void weigh_with_gradients(Query query, float *row, float *grads) {
    const float normalizer = softmax(&query, row);

    Floats sums = {0};
    for (int64_t key = 0; key < query.keys; key += LANES)
        sums += load(row + key) * kept_lanes(load(grads + key), query.keep, key);
    const float mean_grad = sum_of_lanes(sums) * normalizer * query.keep_scale;

    for (int64_t key = 0; key < query.keys; key += LANES) {
        const Floats weights = load(row + key) * normalizer;
        const Floats dropped = kept_lanes(weights * query.keep_scale, query.keep, key);
        store(grads + key, dropped * load(grads + key) - weights * mean_grad);
        store(row + key, dropped);
    }
    clear_unseen_keys(&query, row);
    clear_unseen_keys(&query, grads);
}
