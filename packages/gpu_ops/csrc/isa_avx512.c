/* The inner loops for x86-64 with AVX-512. spans.h says what each definition here is for. */
#include <immintrin.h>
#include <string.h>

#include "job.h"

#define ISA isa_avx512
#define ISA_NAME "avx512"
#define BATCH 4

typedef uint32_t Words __attribute__((vector_size(64)));
typedef __m512 Floats;

/* Philox runs on eight blocks at once, one counter word to a vector. A word lies in the low half of
 * a 64-bit lane, which is all that a multiplication reads, so the high halves may hold anything. */
typedef struct {
    __m512i low;          /* the low halves of the next eight counters */
    __m512i last_dropped; /* threshold - 1 in every 16-bit field */
    uint32_t high;        /* the high half of every counter */
    uint32_t keys[PHILOX_ROUNDS][2];
} Generator;

INLINE void generator_init(Generator *generator, const Stream *stream) {
    for (uint32_t round = 0; round < PHILOX_ROUNDS; round++) {
        generator->keys[round][0] = (uint32_t)stream->seed + round * PHILOX_KEY_STEP_0;
        generator->keys[round][1] = (uint32_t)(stream->seed >> 32) + round * PHILOX_KEY_STEP_1;
    }
    /* This order is the one that keep_word's unpacking turns into 0 to 7. */
    const __m512i blocks = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
    generator->low = _mm512_add_epi64(blocks, _mm512_set1_epi64((uint32_t)stream->block));
    generator->high = (uint32_t)(stream->block >> 32);
    /* The threshold itself may be 2^16. A simple stream's is at least 1, so this cannot wrap. */
    generator->last_dropped = _mm512_set1_epi16((short)(stream->threshold - 1));
}

INLINE __m512i multiply(__m512i word, uint32_t factor) {
    return _mm512_mul_epu32(word, _mm512_set1_epi64(factor));
}

/* The high half of a product, xor another word, xor a key. */
INLINE __m512i mix(__m512i product, __m512i word, uint32_t key) {
    enum { XOR_OF_THREE = 0x96 };
    const __m512i high = _mm512_shuffle_epi32(product, _MM_PERM_CDAB);
    return _mm512_ternarylogic_epi32(high, word, _mm512_set1_epi32((int)key), XOR_OF_THREE);
}

/* Turns Philox's output for eight blocks into their 64 keep bits. */
INLINE uint64_t keep_word(const __m512i words[4], __m512i last_dropped) {
    /* `front` has units 0 to 3 of each block, and `back` units 4 to 7. */
    const __mmask16 high_halves = 0xAAAA;
    __m512i front = _mm512_mask_shuffle_epi32(words[0], high_halves, words[1], _MM_PERM_CDAB);
    __m512i back = _mm512_mask_shuffle_epi32(words[2], high_halves, words[3], _MM_PERM_CDAB);
    uint32_t first = _mm512_cmpgt_epu16_mask(_mm512_unpacklo_epi64(front, back), last_dropped);
    uint32_t second = _mm512_cmpgt_epu16_mask(_mm512_unpackhi_epi64(front, back), last_dropped);
    return first | (uint64_t)second << 32;
}

/* A round waits for its multiplications, so up to BATCH words are in flight together. */
INLINE void generate(Generator *generator, uint64_t *bits, int count) {
    const __m512i zero = _mm512_setzero_si512();
    __m512i words[BATCH][4];

    /* In round 0, words 2 and 3 are zero, which saves a product. */
#pragma GCC unroll 4
    for (int v = 0; v < count; v++) {
        words[v][0] = _mm512_set1_epi32((int)(generator->high ^ generator->keys[0][0]));
        words[v][1] = zero;
        words[v][3] = multiply(generator->low, PHILOX_MULTIPLIER_0);
        words[v][2] = mix(words[v][3], zero, generator->keys[0][1]);
        generator->low = _mm512_add_epi64(generator->low, _mm512_set1_epi64(BLOCKS_PER_WORD));
    }

    /* The other rounds are those of philox.h. */
#pragma GCC unroll 9
    for (int round = 1; round < PHILOX_ROUNDS; round++) {
#pragma GCC unroll 4
        for (int v = 0; v < count; v++) {
            __m512i *w = words[v];
            const __m512i product0 = multiply(w[0], PHILOX_MULTIPLIER_0);
            const __m512i product1 = multiply(w[2], PHILOX_MULTIPLIER_1);
            w[0] = mix(product1, w[1], generator->keys[round][0]);
            w[1] = product1;
            w[2] = mix(product0, w[3], generator->keys[round][1]);
            w[3] = product0;
        }
    }

#pragma GCC unroll 4
    for (int v = 0; v < count; v++) bits[v] = keep_word(words[v], generator->last_dropped);
}

INLINE Words keep_lanes(Words raw, const uint64_t *bits, int lane, int size) {
    const uint64_t keep = *bits >> lane;
    if (size == 2) return (Words)_mm512_maskz_mov_epi16((__mmask32)keep, (__m512i)raw);
    if (size == 4) return (Words)_mm512_maskz_mov_epi32((__mmask16)keep, (__m512i)raw);
    return (Words)_mm512_maskz_mov_epi64((__mmask8)keep, (__m512i)raw);
}

INLINE void widen_half(Words raw, Floats pair[2]) {
    pair[0] = _mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)raw));
    pair[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)raw, 1));
}

INLINE Words narrow_half(Floats a, Floats b) {
    const __m512i low = _mm512_castsi256_si512(_mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
    return (Words)_mm512_inserti64x4(low, _mm512_cvtps_ph(b, _MM_FROUND_TO_NEAREST_INT), 1);
}

/* AVX-512's own rounding to bfloat16 is of no use here, since it flushes subnormal numbers. */
INLINE Words narrow_bfloat(Words a, Words b) {
    /* Of each float32, the top half is kept and the bottom half is cut. */
    const __m512i swap_halves = _mm512_set4_epi32(0x0D0C0F0E, 0x09080B0A, 0x05040706, 0x01000302);
    const __mmask64 even_lanes = 0x3333333333333333;
    __m512i kept = _mm512_mask_shuffle_epi8((__m512i)b, even_lanes, (__m512i)a, swap_halves);
    __m512i cut = _mm512_mask_shuffle_epi8((__m512i)a, ~even_lanes, (__m512i)b, swap_halves);
    /* What is cut rounds up if it is above the tie 0x8000. An odd value's last bit lifts the tie
     * above that, and nothing else. */
    const __m512i one = _mm512_set1_epi16(1), tie = _mm512_set1_epi16((short)0x8000);
    const __mmask32 rounds_up = _mm512_cmpgt_epu16_mask(cut | (kept & one), tie);
    return (Words)_mm512_mask_add_epi16(kept, rounds_up, kept, one);
}

INLINE void store_past_caches(char *to, Words raw) {
    _mm512_stream_si512((void *)to, (__m512i)raw);
}

static void flush_stores(void) { _mm_sfence(); }

#include "spans.h"
