/* The two bfloat16 instructions of AVX-512 in plain C, for a CPU that has only the rest of it.
 *
 * Included before a source file, this lets the tests run attention/avx512_bf16.c. As on the real
 * instructions, subnormal inputs count as zero, and rounding is to nearest even. */
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef uint16_t EmulatedShorts __attribute__((vector_size(64)));

static inline float emulated_widen(uint16_t value) {
    const uint32_t bits = (uint32_t)value << 16;
    float wide;
    memcpy(&wide, &bits, sizeof wide);
    return fpclassify(wide) == FP_SUBNORMAL ? copysignf(0, wide) : wide;
}

static inline uint16_t emulated_narrow(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if (isnan(value)) return (uint16_t)(bits >> 16 | 0x40);
    if (fpclassify(value) == FP_SUBNORMAL) return (uint16_t)(bits >> 16 & 0x8000);
    return (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

/* VDPBF16PS adds the products of each lane's two pairs, the odd one first. */
static __attribute__((noinline, unused)) __m512 emulated_dot(__m512 sums, __m512bh a, __m512bh b) {
    const EmulatedShorts left = (EmulatedShorts)a, right = (EmulatedShorts)b;
    for (int i = 31; i >= 0; i--)
        sums[i / 2] = fmaf(emulated_widen(left[i]), emulated_widen(right[i]), sums[i / 2]);
    return sums;
}

/* VCVTNE2PS2BF16 fills the lower half from its second operand. */
static __attribute__((noinline, unused)) __m512bh emulated_convert(__m512 upper, __m512 lower) {
    EmulatedShorts out;
    for (int i = 0; i < 16; i++) {
        out[i] = emulated_narrow(lower[i]);
        out[16 + i] = emulated_narrow(upper[i]);
    }
    return (__m512bh)out;
}

#define _mm512_dpbf16_ps emulated_dot
#define _mm512_cvtne2ps_pbh emulated_convert
