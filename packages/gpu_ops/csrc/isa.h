/* The inner loops, of which each instruction set (ISA) has its own build. spans.h defines them. */
#ifndef TRAINRIG_ISA_H
#define TRAINRIG_ISA_H

#include <stdbool.h>
#include <stdint.h>

#include "philox.h"

/* Such a function is compiled anew at each call, where its constant arguments, such as the dtype,
 * remove the branches that they decide. */
#define INLINE static inline __attribute__((always_inline))

#define CACHE_LINE 64 /* bytes */
#define WORD_BITS 64  /* keep bits in a word */
#define BLOCKS_PER_WORD (WORD_BITS / UNITS_PER_BLOCK)

/* In the order of DTYPES in _rule.py. */
typedef enum { FLOAT16, BFLOAT16, FLOAT32, FLOAT64, DTYPE_COUNT } Dtype;

INLINE int dtype_size(Dtype dtype) {
    if (dtype == FLOAT64) return 8;
    if (dtype == FLOAT32) return 4;
    return 2;
}

/* How many groups it takes to hold `count` things. */
INLINE int64_t ceil_div(int64_t count, int64_t group) { return (count + group - 1) / group; }

/* The keep bits of consecutive units, from the first of `block` on. */
typedef struct {
    uint64_t seed, block;
    uint32_t threshold;
} Stream;

/* Draws one word, a block at a time, and advances the stream. This works on any stream. */
static inline uint64_t stream_next_word(Stream *stream) {
    uint64_t word = 0;
    for (int shift = 0; shift < WORD_BITS; shift += UNITS_PER_BLOCK)
        word |= (uint64_t)philox_keep(stream->seed, stream->block++, stream->threshold) << shift;
    return word;
}

/* The inner loops take only a simple stream: one that drops something, and in whose next `words`
 * words the block's number does not carry into its high 32 bits. That happens once in 2^35 units,
 * so the vector code may take the high half for a constant. */
INLINE bool stream_is_simple(const Stream *stream, int64_t words) {
    if (stream->threshold == 0) return false;
    const int64_t end = (uint32_t)stream->block + BLOCKS_PER_WORD * words;
    return end <= (int64_t)1 << 32;
}

/* Writes the first `words` words of a simple stream. */
typedef void Draw(uint64_t *bits, int64_t words, const Stream *stream);

/* out = keep ? x * scale : 0, for `count` contiguous elements. The bits come from `keep`, or if
 * that is NULL, are drawn from the simple `stream` on the way. With `uncached`, an aligned `out` is
 * written past the caches. `out` may be `x`. */
typedef void Drop(char *out, const char *x, const uint64_t *keep, const Stream *stream,
                  int64_t count, double scale, bool uncached);

/* out = a + b, for `count` contiguous elements. `out` may be either, and `uncached` is as above. */
typedef void Add(char *out, const char *a, const char *b, int64_t count, bool uncached);

typedef struct {
    const char *name; /* as gpu_ops.kernel() reports it */
    Draw *draw;
    void (*transpose)(uint64_t bits[64]); /* bit c of word r becomes bit r of word c */
    void (*flush_stores)(void);           /* makes uncached writes visible to other threads */
    Drop *drop[DTYPE_COUNT];
    Add *add[DTYPE_COUNT];
} Isa;

extern const Isa isa_portable, isa_avx2, isa_avx512;

#endif
