/* Vectors of 16 bytes for any CPU, and float16 on them. */
#ifndef TRAINRIG_PORTABLE_H
#define TRAINRIG_PORTABLE_H

#include "isa.h"

typedef uint32_t Words __attribute__((vector_size(16)));
typedef int32_t Signed __attribute__((vector_size(16)));
typedef uint16_t Halves __attribute__((vector_size(16)));
typedef float Floats __attribute__((vector_size(16)));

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

#endif
