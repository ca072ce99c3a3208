/* Any CPU: the compiler maps 16-byte vectors to SSE2, NEON or plain registers. */
#include <string.h>

#include "job.h"

#define ISA isa_portable
#define ISA_NAME "portable"
#define BATCH 2

typedef uint32_t Words __attribute__((vector_size(16)));
typedef int32_t Signed __attribute__((vector_size(16)));
typedef uint16_t Halves __attribute__((vector_size(16)));
typedef float Floats __attribute__((vector_size(16)));

typedef Stream Generator;

INLINE void generator_init(Generator *generator, const Stream *stream) { *generator = *stream; }

INLINE void generate(Generator *generator, uint64_t *bits, int count) {
    for (int i = 0; i < count; i++) bits[i] = stream_next_word(generator);
}

INLINE Words keep_lanes(Words raw, const uint64_t *word, int first, int size) {
    uint64_t bits = *word >> first;
    if (size == 2)
        return raw & (Words)(((Halves){1, 2, 4, 8, 16, 32, 64, 128} & (uint16_t)bits) != 0);
    Words lane = size == 4 ? (Words){1, 2, 4, 8} : (Words){1, 1, 2, 2};
    return raw & (Words)((lane & (uint32_t)bits) != 0);
}

INLINE Words choose(Signed where, Words yes, Words no) {
    return ((Words)where & yes) | (~(Words)where & no);
}

#define REBIAS ((127 - 15) << 23)
#define SMALLEST_NORMAL ((127 - 14) << 23)

/* Neither conversion passes through a float32 subnormal, so flush-to-zero changes nothing. */
INLINE Floats from_half(Words half) {
    Signed exponent = (Signed)(half & 0x7C00);
    Words normal = ((half & 0x7FFF) << 13) + REBIAS;
    Words tiny = (Words)((Floats)(normal + (1 << 23)) - 0x1p-14f);
    Words size = choose(exponent == 0, tiny, choose(exponent == 0x7C00, normal + REBIAS, normal));
    return (Floats)(size | (half & 0x8000) << 16);
}

INLINE Words to_half(Floats value) {
    Words size = (Words)value & 0x7FFFFFFF;
    Words normal = (size - REBIAS + 0xFFF + ((size >> 13) & 1)) >> 13;
    /* Floats next to 0.5 are as far apart as float16's subnormals, so the addition rounds. */
    Words tiny = (Words)((Floats)size + 0.5f) - 0x3F000000;
    Words huge = 0x7C00 | ((Words)((Signed)size > 0x7F800000) & 0x200);
    Words half = choose((Signed)size >= (127 + 16) << 23, huge,
                        choose((Signed)size < SMALLEST_NORMAL, tiny, normal));
    return half | ((Words)value >> 16 & 0x8000);
}

INLINE void widen_half(Words raw, Floats pair[2]) {
    pair[0] = from_half(raw);
    pair[1] = from_half(raw >> 16);
}

INLINE Words narrow_half(Floats a, Floats b) { return to_half(a) | to_half(b) << 16; }

INLINE Words narrow_bfloat(Words a, Words b) {
    return (a + 0x7FFF + (a >> 16 & 1)) >> 16 | ((b + 0x7FFF + (b >> 16 & 1)) & 0xFFFF0000u);
}

INLINE void store_past_caches(char *to, Words raw) { memcpy(to, &raw, sizeof raw); }

static void flush_stores(void) {}

#include "spans.h"
