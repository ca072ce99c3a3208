/* The loops over contiguous spans, written once on GNU C vectors.
 *
 * Each isa_*.c file defines the following, then includes this file:
 *   ISA, ISA_NAME      the table to define, and its name
 *   Words, Floats      one vector register as uint32_t and as float
 *   Generator, generator_init, generate
 *                      draw a simple stream, up to BATCH words of keep bits at a time
 *   keep_lanes         zero the lanes of `size` bytes whose bit, from bit `lane` on, is clear
 *   widen_half         float16 lanes to two float vectors, in any order
 *   narrow_half        its inverse, rounding to nearest even
 *   narrow_bfloat      two vectors of float bits to the even and odd bfloat16 lanes. A NaN here
 *                      has a zero low half, so rounding cannot carry into it
 *   store_past_caches, flush_stores */
#include <string.h>

#define VECTOR ((int)sizeof(Words)) /* bytes */

/* How many bytes ahead to prefetch. The hardware's own prefetcher stops at each page, and while the
 * loop is drawing bits. */
#define AHEAD 2048
enum { FOR_READING, FOR_WRITING };

typedef double Doubles __attribute__((vector_size(sizeof(Words))));

/* ---- Arithmetic on one vector, which is `Words` whatever its dtype ---- */

/* A vector of 16-bit values makes two of float32. */
INLINE void widen(Dtype dtype, Words raw, Floats pair[2]) {
    if (dtype == FLOAT16) {
        widen_half(raw, pair);
    } else {
        /* A bfloat16 is the top half of a float32. These are the even lanes, then the odd ones. */
        pair[0] = (Floats)(raw << 16);
        pair[1] = (Floats)(raw & 0xFFFF0000u);
    }
}

/* Undoes `widen`, rounding to nearest even. */
INLINE Words narrow(Dtype dtype, Floats a, Floats b) {
    return dtype == FLOAT16 ? narrow_half(a, b) : narrow_bfloat((Words)a, (Words)b);
}

INLINE Words scaled(Dtype dtype, Words raw, double scale) {
    if (dtype == FLOAT64) return (Words)((Doubles)raw * scale);
    if (dtype == FLOAT32) return (Words)((Floats)raw * (float)scale);
    Floats pair[2];
    widen(dtype, raw, pair);
    return narrow(dtype, pair[0] * (float)scale, pair[1] * (float)scale);
}

INLINE Words summed(Dtype dtype, Words a, Words b) {
    if (dtype == FLOAT64) return (Words)((Doubles)a + (Doubles)b);
    if (dtype == FLOAT32) return (Words)((Floats)a + (Floats)b);
    Floats left[2], right[2];
    widen(dtype, a, left);
    widen(dtype, b, right);
    return narrow(dtype, left[0] + right[0], left[1] + right[1]);
}

/* Reads up to a vector's bytes, from any address. */
INLINE Words load(const char *from, int64_t bytes) {
    Words raw = {0};
    memcpy(&raw, from, (size_t)bytes);
    return raw;
}

/* With `uncached`, `to` must be aligned and `bytes` a whole vector. */
INLINE void store(char *to, Words raw, int64_t bytes, bool uncached) {
    if (uncached) {
        store_past_caches(to, raw);
    } else {
        memcpy(to, &raw, (size_t)bytes);
    }
}

/* ---- The loops; isa.h gives their contracts ---- */

static void draw(uint64_t *bits, int64_t words, const Stream *stream) {
    Generator generator;
    generator_init(&generator, stream);
    for (; words >= BATCH; words -= BATCH, bits += BATCH) generate(&generator, bits, BATCH);
    for (; words; words--, bits++) generate(&generator, bits, 1);
}

/* Applies one word of keep bits to its 64 elements. Unrolled, every test of `at` is a constant. */
INLINE void drop_word(Dtype dtype, char *out, const char *x, const uint64_t *keep, double scale,
                      bool uncached) {
    const int size = dtype_size(dtype);
#pragma GCC unroll 32
    for (int at = 0; at < WORD_BITS * size; at += VECTOR) {
        if (at % CACHE_LINE == 0) {
            /* Through integers, because a pointer past the array's end is undefined. */
            __builtin_prefetch((void *)((uintptr_t)x + at + AHEAD), FOR_READING);
            if (!uncached) __builtin_prefetch((void *)((uintptr_t)out + at + AHEAD), FOR_WRITING);
        }
        Words value = scaled(dtype, load(x + at, VECTOR), scale);
        store(out + at, keep_lanes(value, keep, at / size, size), VECTOR, uncached);
    }
}

INLINE void drop_span(Dtype dtype, char *out, const char *x, const uint64_t *keep,
                      const Stream *stream, int64_t count, double scale, bool uncached) {
    const int step = WORD_BITS * dtype_size(dtype); /* the bytes of one word's elements */
    uint64_t drawn[BATCH];
    if (!keep) {
        /* Drawing and copying in short turns keeps the arithmetic and the memory busy together. */
        Generator generator;
        generator_init(&generator, stream);
        generate(&generator, drawn, BATCH);
        for (; count > WORD_BITS * BATCH; count -= WORD_BITS * BATCH) {
            for (int i = 0; i < BATCH; i++, out += step, x += step)
                drop_word(dtype, out, x, drawn + i, scale, uncached);
            generate(&generator, drawn, BATCH);
        }
        keep = drawn; /* the last batch covers all that is left */
    }
    for (; count >= WORD_BITS; count -= WORD_BITS, out += step, x += step)
        drop_word(dtype, out, x, keep++, scale, uncached);
    if (count) {
        /* Less than a word is left. A padded copy keeps the vectors inside the array. */
        char rest[WORD_BITS * sizeof(double)] = {0};
        memcpy(rest, x, (size_t)(count * dtype_size(dtype)));
        drop_word(dtype, rest, rest, keep, scale, /*uncached=*/false);
        memcpy(out, rest, (size_t)(count * dtype_size(dtype)));
    }
}

INLINE void add_span(Dtype dtype, char *out, const char *a, const char *b, int64_t count,
                     bool uncached) {
    const int64_t bytes = count * dtype_size(dtype);
    int64_t at = 0;
    for (; at + VECTOR <= bytes; at += VECTOR) {
        Words sum = summed(dtype, load(a + at, VECTOR), load(b + at, VECTOR));
        store(out + at, sum, VECTOR, uncached);
    }
    const int64_t rest = bytes - at;
    if (rest) {
        Words sum = summed(dtype, load(a + at, rest), load(b + at, rest));
        store(out + at, sum, rest, /*uncached=*/false);
    }
}

/* Defines one dtype's Drop and Add. Spelling both calls out gives each its own loop, with no test
 * of `uncached` inside. */
#define SPANS(dtype)                                                                             \
    static void drop_##dtype(char *out, const char *x, const uint64_t *keep,                     \
                             const Stream *stream, int64_t count, double scale, bool uncached) { \
        if (uncached && (uintptr_t)out % VECTOR == 0) {                                          \
            drop_span(dtype, out, x, keep, stream, count, scale, /*uncached=*/true);             \
        } else {                                                                                 \
            drop_span(dtype, out, x, keep, stream, count, scale, /*uncached=*/false);            \
        }                                                                                        \
    }                                                                                            \
    static void add_##dtype(char *out, const char *a, const char *b, int64_t count,              \
                            bool uncached) {                                                     \
        if (uncached && (uintptr_t)out % VECTOR == 0) {                                          \
            add_span(dtype, out, a, b, count, /*uncached=*/true);                                \
        } else {                                                                                 \
            add_span(dtype, out, a, b, count, /*uncached=*/false);                               \
        }                                                                                        \
    }

SPANS(FLOAT16)
SPANS(BFLOAT16)
SPANS(FLOAT32)
SPANS(FLOAT64)

/* In every square of side 2 * half, swaps the two quarters that are off the diagonal. `low` has the
 * bits of each such square's first `half` columns. */
INLINE void swap_quarters(uint64_t bits[64], int half, uint64_t low) {
    for (int corner = 0; corner < 64; corner += 2 * half) {
        for (int row = corner; row < corner + half; row++) {
            uint64_t differ = ((bits[row] >> half) ^ bits[row + half]) & low;
            bits[row] ^= differ << half;
            bits[row + half] ^= differ;
        }
    }
}

/* To transpose a square is to swap two of its quarters, and then to transpose each of the four. */
static void transpose(uint64_t bits[64]) {
    swap_quarters(bits, 32, 0x00000000FFFFFFFF);
    swap_quarters(bits, 16, 0x0000FFFF0000FFFF);
    swap_quarters(bits, 8, 0x00FF00FF00FF00FF);
    swap_quarters(bits, 4, 0x0F0F0F0F0F0F0F0F);
    swap_quarters(bits, 2, 0x3333333333333333);
    swap_quarters(bits, 1, 0x5555555555555555);
}

const Isa ISA = {
    .name = ISA_NAME,
    .draw = draw,
    .transpose = transpose,
    .flush_stores = flush_stores,
    .drop = {drop_FLOAT16, drop_BFLOAT16, drop_FLOAT32, drop_FLOAT64},
    .add = {add_FLOAT16, add_BFLOAT16, add_FLOAT32, add_FLOAT64},
};
