/* The inner loops for any CPU: the compiler maps 16-byte vectors to SSE2, NEON or plain registers.
 *
 * spans.h says what each definition here is for. */
#include <string.h>

#include "job.h"
#include "portable.h"

#define ISA isa_portable
#define ISA_NAME "portable"
#define BATCH 2

/* Philox runs one block at a time, so the stream itself is all the state there is. */
typedef Stream Generator;

INLINE void generator_init(Generator *generator, const Stream *stream) { *generator = *stream; }

INLINE void generate(Generator *generator, uint64_t *bits, int count) {
    for (int i = 0; i < count; i++) bits[i] = stream_next_word(generator);
}

/* Each lane tests its own bit, and a comparison that holds gives a lane of all ones. */
INLINE Words keep_lanes(Words raw, const uint64_t *word, int first, int size) {
    const uint64_t bits = *word >> first;
    if (size == 2) {
        const Halves own_bit = {1, 2, 4, 8, 16, 32, 64, 128};
        return raw & (Words)((own_bit & (uint16_t)bits) != 0);
    }
    /* A float64 takes two lanes, which share a bit. */
    const Words own_bit = size == 4 ? (Words){1, 2, 4, 8} : (Words){1, 1, 2, 2};
    return raw & (Words)((own_bit & (uint32_t)bits) != 0);
}

/* The even lanes, then the odd ones. */
INLINE void widen_half(Words raw, Floats pair[2]) {
    pair[0] = from_half(raw);
    pair[1] = from_half(raw >> 16);
}

INLINE Words narrow_half(Floats a, Floats b) { return to_half(a) | to_half(b) << 16; }

/* Rounds each float32 to nearest even in its top half, by the same carry as in to_half. */
INLINE Words round_to_bfloat(Words bits) { return bits + 0x7FFF + ((bits >> 16) & 1); }

INLINE Words narrow_bfloat(Words a, Words b) {
    return (round_to_bfloat(a) >> 16) | (round_to_bfloat(b) & 0xFFFF0000u);
}

/* Portable C has no way past the caches, so this is a plain store and there is nothing to flush. */
INLINE void store_past_caches(char *to, Words raw) { memcpy(to, &raw, sizeof raw); }

static void flush_stores(void) {}

#include "spans.h"
