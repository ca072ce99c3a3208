/* Attention for x86-64 with AVX2, FMA and F16C. passes.h says what each definition is for. */
#include <immintrin.h>

#include "attention.h"

#define ISA attention_avx2
#define ISA_NAME "avx2"
#define LANES 8
#define TILE_VECTORS 2
#define VALUES_PER_LANE 1

typedef float Floats __attribute__((vector_size(32)));
typedef uint32_t Words __attribute__((vector_size(32)));

INLINE Floats broadcast(const float *from) { return _mm256_set1_ps(*from); }

INLINE Floats add_products(Floats sums, Floats a, Floats b) { return _mm256_fmadd_ps(a, b, sums); }

INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }

INLINE void zip(Floats a, Floats b, Floats out[2]) {
    /* Unpacking zips each 128-bit half by itself, so the halves are then put in order. */
    enum { LOWER_HALVES = 0x20, UPPER_HALVES = 0x31 };
    const Floats low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    out[0] = _mm256_permute2f128_ps(low, high, LOWER_HALVES);
    out[1] = _mm256_permute2f128_ps(low, high, UPPER_HALVES);
}

INLINE Floats kept_lanes(Floats values, const uint64_t *bits, int64_t first) {
    const Words own_bit = {1, 2, 4, 8, 16, 32, 64, 128};
    const Words keep = (Words)_mm256_set1_epi8(((const char *)bits)[first >> 3]);
    return (Floats)((Words)values & (Words)((keep & own_bit) == own_bit));
}

INLINE Words widen_bytes(const char *from) {
    return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from));
}

INLINE Words widen_shorts(const char *from) {
    return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from));
}

INLINE Floats widen_float16(const char *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
}

INLINE void narrow_shorts(char *to, Words values) {
    const __m128i lower = _mm256_castsi256_si128((__m256i)values);
    const __m128i upper = _mm256_extracti128_si256((__m256i)values, 1);
    _mm_storeu_si128((void *)to, _mm_packus_epi32(lower, upper));
}

INLINE void narrow_float16(char *to, Floats values) {
    _mm_storeu_si128((void *)to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

#include "passes.h"
