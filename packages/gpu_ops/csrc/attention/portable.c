/* Attention for any CPU: the compiler maps 16-byte vectors to SSE2, NEON or plain registers.
 *
 * passes.h says what each definition is for. */
#include <string.h>

#include "../portable.h"
#include "attention.h"

#define ISA attention_portable
#define ISA_NAME "portable"
#define LANES 4
#define TILE_VECTORS 2
#define VALUES_PER_LANE 1

typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));

INLINE Floats broadcast(const float *from) { return (Floats){*from, *from, *from, *from}; }

INLINE Floats add_products(Floats sums, Floats a, Floats b) { return sums + a * b; }

INLINE Floats maximum(Floats a, Floats b) { return (Floats)choose(a > b, (Words)a, (Words)b); }

INLINE void zip(Floats a, Floats b, Floats out[2]) {
    out[0] = (Floats){a[0], b[0], a[1], b[1]};
    out[1] = (Floats){a[2], b[2], a[3], b[3]};
}

INLINE Floats kept_lanes(Floats values, const uint64_t *bits, int64_t first) {
    const Words own_bit = {1, 2, 4, 8};
    const uint32_t keep = (uint32_t)(bits[first / WORD_BITS] >> first % WORD_BITS);
    return (Floats)((Words)values & (Words)((own_bit & keep) != 0));
}

INLINE Words widen_bytes(const char *from) {
    const uint8_t *bytes = (const uint8_t *)from;
    return (Words){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE Words widen_shorts(const char *from) {
    Shorts shorts;
    memcpy(&shorts, from, sizeof shorts);
    return (Words){shorts[0], shorts[1], shorts[2], shorts[3]};
}

INLINE Floats widen_float16(const char *from) { return from_half(widen_shorts(from)); }

INLINE void narrow_shorts(char *to, Words values) {
    const Shorts shorts = {values[0], values[1], values[2], values[3]};
    memcpy(to, &shorts, sizeof shorts);
}

INLINE void narrow_float16(char *to, Floats values) { narrow_shorts(to, to_half(values)); }

#include "passes.h"
