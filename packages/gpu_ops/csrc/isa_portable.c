/* The inner loops for any CPU: the compiler maps 16-byte vectors to SSE2, NEON or plain registers.
 *
 * spans.h says what each definition here is for. */
#include <string.h>

#include "job.h"

#define ISA isa_portable
#define ISA_NAME "portable"
#define BATCH 2

typedef uint32_t Words __attribute__((vector_size(16)));
typedef int32_t Signed __attribute__((vector_size(16)));
typedef uint16_t Halves __attribute__((vector_size(16)));
typedef float Floats __attribute__((vector_size(16)));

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

/* where ? yes : no, in each lane. */
INLINE Words choose(Signed where, Words yes, Words no) {
    return ((Words)where & yes) | (~(Words)where & no);
}

/* Conversions to and from float16, on the bits. Neither passes through a float32 subnormal, so
 * flush-to-zero changes nothing.
 *
 *              sign   exponent          mantissa
 *   float16    1      5, biased by 15   10
 *   float32    1      8, biased by 127  23 */
#define HALF_SIGN 0x8000
#define HALF_EXPONENT 0x7C00 /* alone, this is infinity */
#define HALF_MAGNITUDE 0x7FFF
#define HALF_QUIET_NAN 0x200
#define FLOAT_MAGNITUDE 0x7FFFFFFF
#define FLOAT_INFINITY 0x7F800000
#define EXTRA_MANTISSA 13 /* the bits that float32 has more */
#define REBIAS ((127 - 15) << 23)

/* The bits of the float32 2^n. */
#define POWER_OF_TWO(n) ((127 + (n)) << 23)

/* Reads the low 16 bits of each lane. */
INLINE Floats from_half(Words half) {
    const Signed exponent = (Signed)(half & HALF_EXPONENT);
    const Words normal = ((half & HALF_MAGNITUDE) << EXTRA_MANTISSA) + REBIAS;
    /* A subnormal is 0.m * 2^-14. Read it as 1.m * 2^-14, and subtract what the 1 is worth. */
    const Words subnormal = (Words)((Floats)(normal + (1 << 23)) - 0x1p-14f);
    /* Rebiasing twice takes the exponent of infinity and NaN from 31 to 255. */
    const Words normal_or_infinite = choose(exponent == HALF_EXPONENT, normal + REBIAS, normal);
    const Words magnitude = choose(exponent == 0, subnormal, normal_or_infinite);
    return (Floats)(magnitude | (half & HALF_SIGN) << 16);
}

/* Rounds to nearest even, into the low 16 bits of each lane. */
INLINE Words to_half(Floats value) {
    const Words magnitude = (Words)value & FLOAT_MAGNITUDE;
    /* Adding 0xFFF carries if the bits that go are above the tie. On an odd value, the tie too. */
    const Words normal =
        (magnitude - REBIAS + 0xFFF + ((magnitude >> EXTRA_MANTISSA) & 1)) >> EXTRA_MANTISSA;
    /* Floats next to 0.5 are as far apart as float16's subnormals, so the addition rounds. */
    const Words subnormal = (Words)((Floats)magnitude + 0.5f) - POWER_OF_TWO(-1);
    const Words is_nan = (Words)((Signed)magnitude > FLOAT_INFINITY);
    const Words infinite_or_nan = HALF_EXPONENT | (is_nan & HALF_QUIET_NAN);

    const Words in_range = choose((Signed)magnitude < POWER_OF_TWO(-14), subnormal, normal);
    const Words half = choose((Signed)magnitude >= POWER_OF_TWO(16), infinite_or_nan, in_range);
    return half | (((Words)value >> 16) & HALF_SIGN);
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
