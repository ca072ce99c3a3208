/* What avx512.c and avx512_bf16.c share. passes.h says what each definition is for. */
#include <immintrin.h>
#include <string.h>

#include "attention.h"

#define LANES 16
#define TILE_VECTORS 4

typedef float Floats __attribute__((vector_size(64)));
typedef uint32_t Words __attribute__((vector_size(64)));

INLINE Floats broadcast(const float *from) { return _mm512_set1_ps(*from); }

INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }

INLINE void zip(Floats a, Floats b, Floats out[2]) {
    /* From 16 on, an index names a lane of `b`. */
    const Words first_half = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    out[0] = _mm512_permutex2var_ps(a, (__m512i)first_half, b);
    out[1] = _mm512_permutex2var_ps(a, (__m512i)(first_half + LANES / 2), b);
}

INLINE Floats kept_lanes(Floats values, const uint64_t *bits, int64_t first) {
    __mmask16 keep;
    memcpy(&keep, (const char *)bits + (first >> 3), sizeof keep);
    return _mm512_maskz_mov_ps(keep, values);
}

INLINE Words widen_bytes(const char *from) {
    return (Words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from));
}

INLINE Words widen_shorts(const char *from) {
    return (Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from));
}

INLINE Floats widen_float16(const char *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
}

INLINE void narrow_shorts(char *to, Words values) {
    _mm256_storeu_si256((void *)to, _mm512_cvtepi32_epi16((__m512i)values));
}

INLINE void narrow_float16(char *to, Floats values) {
    _mm256_storeu_si256((void *)to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
