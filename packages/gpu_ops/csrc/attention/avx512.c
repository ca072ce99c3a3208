/* Attention for x86-64 with AVX-512. passes.h says what each definition is for. */
#include "avx512.h"

#define ISA attention_avx512
#define ISA_NAME "avx512"
#define VALUES_PER_LANE 1

INLINE Floats add_products(Floats sums, Floats a, Floats b) { return _mm512_fmadd_ps(a, b, sums); }

#include "passes.h"
