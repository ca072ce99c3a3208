/* The inner loops, of which each instruction set has its own build. */
#ifndef TRAINRIG_ISA_H
#define TRAINRIG_ISA_H

#include <stdbool.h>
#include <stdint.h>

#include "philox.h"

#define INLINE static inline __attribute__((always_inline))

/* In the order of DTYPES in _rule.py. */
typedef enum { FLOAT16, BFLOAT16, FLOAT32, FLOAT64, DTYPE_COUNT } Dtype;

INLINE int dtype_size(Dtype dtype) { return dtype == FLOAT64 ? 8 : dtype == FLOAT32 ? 4 : 2; }

/* The keep bits of the units from 8 * block on. */
typedef struct {
    uint64_t seed, block;
    uint32_t threshold;
} Stream;

static inline uint64_t stream_next_word(Stream *stream) {
    uint64_t word = 0;
    for (int shift = 0; shift < 64; shift += 8)
        word |= (uint64_t)philox_keep(stream->seed, stream->block++, stream->threshold) << shift;
    return word;
}

/* The loops take only a stream that drops something, and whose counter's high half stays put. */
INLINE bool stream_is_simple(const Stream *stream, int64_t words) {
    return stream->threshold && (uint32_t)stream->block + 8 * words <= (int64_t)1 << 32;
}

typedef void Draw(uint64_t *bits, int64_t words, const Stream *stream);

/* out = keep ? x * scale : 0, with the bits from `keep`, or else drawn from `stream` on the way.
 * With `uncached`, an aligned `out` is written past the caches. */
typedef void Drop(char *out, const char *x, const uint64_t *keep, const Stream *stream,
                  int64_t count, double scale, bool uncached);

typedef void Add(char *out, const char *a, const char *b, int64_t count, bool uncached);

typedef struct {
    const char *name;
    Draw *draw;
    void (*transpose)(uint64_t bits[64]);
    void (*flush_stores)(void); /* after uncached writes */
    Drop *drop[DTYPE_COUNT];
    Add *add[DTYPE_COUNT];
} Isa;

extern const Isa isa_portable, isa_avx2;

#endif
