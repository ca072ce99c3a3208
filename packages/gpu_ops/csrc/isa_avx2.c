/* x86-64 with AVX2 and F16C. */
#include <immintrin.h>
#include <string.h>

#include "job.h"

#define ISA isa_avx2
#define ISA_NAME "avx2"
#define BATCH 2 /* a third word in flight would not fit in the registers */

typedef uint32_t Words __attribute__((vector_size(32)));
typedef uint16_t Halves __attribute__((vector_size(32)));
typedef __m256 Floats;

/* Philox runs on eight blocks at once, one counter word to a vector. Gathering the halves of the
 * products exchanges the middle two of every four lanes. Words 2 and 3 are kept in that exchanged
 * order throughout, so that each round undoes what the last one did and no shuffle is spent on it.
 *
 * Within one draw the counter's high half is constant, which saves half of the first two rounds. */
typedef struct {
    Words low; /* of the next eight counters */
    Words keys[PHILOX_ROUNDS][2];
    Words signed_last_dropped;
} Generator;

INLINE void multiply(Words value, uint32_t factor, Words *high, Words *low) {
    __m256i by = _mm256_set1_epi32((int)factor);
    __m256 even = (__m256)_mm256_mul_epu32((__m256i)value, by);
    __m256 odd = (__m256)_mm256_mul_epu32(_mm256_srli_epi64((__m256i)value, 32), by);
    *high = (Words)_mm256_shuffle_ps(even, odd, _MM_SHUFFLE(3, 1, 3, 1));
    *low = (Words)_mm256_shuffle_ps(even, odd, _MM_SHUFFLE(2, 0, 2, 0));
}

INLINE void generator_init(Generator *generator, const Stream *stream) {
    uint32_t keys[PHILOX_ROUNDS][2];
    for (uint32_t round = 0; round < PHILOX_ROUNDS; round++) {
        keys[round][0] = (uint32_t)stream->seed + round * PHILOX_KEY_STEP_0;
        keys[round][1] = (uint32_t)(stream->seed >> 32) + round * PHILOX_KEY_STEP_1;
    }
    /* The product that does not depend on the counter's low half goes into the keys. */
    uint64_t fixed = (uint64_t)PHILOX_MULTIPLIER_0 * ((uint32_t)(stream->block >> 32) ^ keys[0][0]);
    keys[1][1] ^= (uint32_t)(fixed >> 32);
    keys[2][1] ^= (uint32_t)fixed;
    /* So does the flip of each field's top bit, which AVX2's signed comparison needs. */
    keys[PHILOX_ROUNDS - 1][0] ^= 0x80008000u;
    keys[PHILOX_ROUNDS - 1][1] ^= 0x80008000u;
    for (int round = 0; round < PHILOX_ROUNDS; round++)
        for (int i = 0; i < 2; i++) generator->keys[round][i] = (Words){0} + keys[round][i];
    /* This order is the one that keep_word's unpacking turns into 0 to 7. */
    generator->low = (Words){0, 1, 4, 5, 2, 3, 6, 7} + (uint32_t)stream->block;
    generator->signed_last_dropped = (Words){0} + ((stream->threshold - 1) ^ 0x8000) * 0x10001;
}

/* One byte for each field of two counter words, block by block, from the lanes given. */
INLINE __m256i keep_bytes(Words first, Words second, Words last_dropped, __m128i lanes) {
    __m256i a = _mm256_cmpgt_epi16((__m256i)first, (__m256i)last_dropped);
    __m256i b = _mm256_cmpgt_epi16((__m256i)(second ^ 0x80008000u), (__m256i)last_dropped);
    return _mm256_shuffle_epi8(_mm256_packs_epi16(a, b), _mm256_broadcastsi128_si256(lanes));
}

INLINE uint64_t keep_word(const Words words[4], Words last_dropped) {
    __m128i in_order = _mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15);
    __m128i exchanged = _mm_setr_epi8(0, 1, 8, 9, 4, 5, 12, 13, 2, 3, 10, 11, 6, 7, 14, 15);
    __m256i a = keep_bytes(words[0], words[1], last_dropped, in_order);
    __m256i b = keep_bytes(words[2], words[3], last_dropped, exchanged);
    uint32_t low = (uint32_t)_mm256_movemask_epi8(_mm256_unpacklo_epi32(a, b));
    return low | (uint64_t)_mm256_movemask_epi8(_mm256_unpackhi_epi32(a, b)) << 32;
}

/* A round waits for its multiplications, so up to BATCH words are in flight together. */
INLINE void generate(Generator *generator, uint64_t *bits, int count) {
    const Words(*keys)[2] = generator->keys;
    Words words[BATCH][4], high, low;
#pragma GCC unroll 4
    for (int v = 0; v < count; v++) {
        multiply(generator->low, PHILOX_MULTIPLIER_0, &high, &low);
        generator->low += 8;
        multiply(high ^ keys[0][1], PHILOX_MULTIPLIER_1, &high, &words[v][1]);
        words[v][0] = high ^ keys[1][0];
        words[v][2] = low ^ keys[1][1];
        words[v][3] = (Words){0};
    }
#pragma GCC unroll 8
    for (int round = 2; round < PHILOX_ROUNDS; round++) {
#pragma GCC unroll 4
        for (int v = 0; v < count; v++) {
            Words *w = words[v], next0 = w[1] ^ keys[round][0], next2 = w[3] ^ keys[round][1];
            multiply(w[0], PHILOX_MULTIPLIER_0, &high, &w[3]);
            next2 ^= high;
            multiply(w[2], PHILOX_MULTIPLIER_1, &high, &w[1]);
            w[0] = next0 ^ high;
            w[2] = next2;
        }
    }
#pragma GCC unroll 4
    for (int v = 0; v < count; v++) bits[v] = keep_word(words[v], generator->signed_last_dropped);
}

INLINE Words keep_lanes(Words raw, const uint64_t *bits, int lane, int size) {
    if (size == 2) {
        Halves each = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
        uint16_t part;
        memcpy(&part, (const char *)bits + lane / 8, sizeof part);
        return raw & (Words)((each & part) == each);
    }
    /* Each lane's bit is shifted to its sign, which is what a blend looks at. */
    uint32_t part;
    memcpy(&part, (const char *)bits + lane / 32 * 4, sizeof part);
    Words bit = size == 4 ? (Words){0, 1, 2, 3, 4, 5, 6, 7} : (Words){0, 0, 1, 1, 2, 2, 3, 3};
    Words signs = ((Words){0} + part) << (31 - lane % 32 - bit);
    return (Words)_mm256_blendv_ps(_mm256_setzero_ps(), (Floats)raw, (Floats)signs);
}

INLINE void widen_half(Words raw, Floats pair[2]) {
    pair[0] = _mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)raw));
    pair[1] = _mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)raw, 1));
}

INLINE Words narrow_half(Floats a, Floats b) {
    return (Words)_mm256_set_m128i(_mm256_cvtps_ph(b, _MM_FROUND_TO_NEAREST_INT),
                                   _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Words narrow_bfloat(Words a, Words b) {
    __m256i kept = _mm256_blend_epi16((__m256i)(a >> 16), (__m256i)b, 0xAA);
    __m256i cut = _mm256_blend_epi16((__m256i)a, (__m256i)(b << 16), 0xAA);
    /* The top bit of what is cut rounds up, except in a tie on an even value. */
    cut = _mm256_subs_epu16(cut, _mm256_andnot_si256(kept, _mm256_set1_epi16(1)));
    return (Words)_mm256_sub_epi16(kept, _mm256_cmpgt_epi16(_mm256_setzero_si256(), cut));
}

INLINE void store_past_caches(char *to, Words raw) {
    _mm256_stream_si256((__m256i *)to, (__m256i)raw);
}

static void flush_stores(void) { _mm_sfence(); }

#include "spans.h"
