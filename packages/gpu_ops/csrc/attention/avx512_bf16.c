/* Attention on bfloat16 tensors, for x86-64 with AVX-512 and its bfloat16 instructions. The factors
 * of each product are rounded to bfloat16; the sums and the softmax stay in float32.
 *
 * passes.h says what each definition is for. */
#include "avx512.h"

#define ISA attention_avx512_bf16
#define ISA_NAME "avx512_bf16"
#define VALUES_PER_LANE 2

typedef uint16_t Shorts __attribute__((vector_size(64)));

INLINE Floats add_products(Floats sums, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}

INLINE Floats pair_neighbours(Floats a, Floats b) { return (Floats)_mm512_cvtne2ps_pbh(b, a); }

INLINE Floats pair_lanes(Floats a, Floats b) {
    const Shorts order = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                          8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return (Floats)_mm512_permutexvar_epi16((__m512i)order, (__m512i)pair_neighbours(a, b));
}

#include "passes.h"
