/* The inner loops for x86-64 with AVX2 and F16C.
 *
 * spans.h says what each definition here is for. Most of this file is Philox on vectors, for which
 * philox.h has the plain version. */
#include <immintrin.h>
#include <string.h>

#include "job.h"

#define ISA isa_avx2
#define ISA_NAME "avx2"
#define BATCH 2 /* a third word in flight would not fit in the registers */

typedef uint32_t Words __attribute__((vector_size(32)));
typedef uint16_t Halves __attribute__((vector_size(32)));
typedef __m256 Floats;

/* AVX2 compares only signed numbers. With this bit flipped in each 16-bit field and in the
 * threshold, they compare as the unsigned ones would. */
#define FIELD_SIGNS 0x80008000u

INLINE Words in_every_lane(uint32_t value) { return (Words){0} + value; }

/* Philox runs on eight blocks at once, one counter word to a vector. Gathering the halves of the
 * products exchanges the middle two of every four lanes. Words 2 and 3 are kept in that exchanged
 * order throughout, so that each round undoes what the last one did and no shuffle is spent on it.
 *
 * Within one draw the counter's high half is constant, which saves half of the first two rounds. */
typedef struct {
    Words low;                    /* the low halves of the next eight counters */
    Words keys[PHILOX_ROUNDS][2]; /* each round's, with constants folded in by generator_init */
    Words signed_last_dropped;    /* threshold - 1 in every field, with its sign flipped */
} Generator;

/* The high and low halves of value * factor, each with the middle two of four lanes exchanged. */
INLINE void multiply(Words value, uint32_t factor, Words *high, Words *low) {
    __m256i by = _mm256_set1_epi32((int)factor);
    /* One instruction multiplies only the even lanes, into 64 bits each. */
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

    /* After round 0, word 0 is the counter's high half xor a key, and so the same in every block.
     * Its product in round 1 is worked out here. Each half of that is next xored with a key, so it
     * can go into that key. */
    const uint32_t word0 = (uint32_t)(stream->block >> 32) ^ keys[0][0];
    const uint64_t product = (uint64_t)PHILOX_MULTIPLIER_0 * word0;
    keys[1][1] ^= (uint32_t)(product >> 32);
    keys[2][1] ^= (uint32_t)product;
    /* The last keys also flip the signs of words 0 and 2. keep_bytes flips those of 1 and 3. */
    keys[PHILOX_ROUNDS - 1][0] ^= FIELD_SIGNS;
    keys[PHILOX_ROUNDS - 1][1] ^= FIELD_SIGNS;
    for (int round = 0; round < PHILOX_ROUNDS; round++)
        for (int i = 0; i < 2; i++) generator->keys[round][i] = in_every_lane(keys[round][i]);

    /* This order is the one that keep_word's unpacking turns into 0 to 7. */
    generator->low = (Words){0, 1, 4, 5, 2, 3, 6, 7} + (uint32_t)stream->block;
    /* AVX2 has > but no >=. A simple stream's threshold is at least 1, so this cannot wrap. */
    const uint32_t last_dropped = (stream->threshold - 1) ^ 0x8000;
    generator->signed_last_dropped = in_every_lane(last_dropped * 0x10001); /* in both fields */
}

/* Compares the fields of two of Philox's words with the threshold, and returns a byte for each: all
 * ones if its unit is kept. The shuffle `lanes` brings each block's four bytes together. */
INLINE __m256i keep_bytes(Words first, Words second, Words last_dropped, __m128i lanes) {
    __m256i a = _mm256_cmpgt_epi16((__m256i)first, (__m256i)last_dropped);
    __m256i b = _mm256_cmpgt_epi16((__m256i)(second ^ FIELD_SIGNS), (__m256i)last_dropped);
    return _mm256_shuffle_epi8(_mm256_packs_epi16(a, b), _mm256_broadcastsi128_si256(lanes));
}

/* Turns Philox's output for eight blocks into their 64 keep bits. */
INLINE uint64_t keep_word(const Words words[4], Words last_dropped) {
    __m128i in_order = _mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15);
    __m128i exchanged = _mm_setr_epi8(0, 1, 8, 9, 4, 5, 12, 13, 2, 3, 10, 11, 6, 7, 14, 15);
    __m256i a = keep_bytes(words[0], words[1], last_dropped, in_order);
    __m256i b = keep_bytes(words[2], words[3], last_dropped, exchanged);
    /* `a` has units 0 to 3 of each block and `b` units 4 to 7. Interleave them, as bits. */
    uint32_t low = (uint32_t)_mm256_movemask_epi8(_mm256_unpacklo_epi32(a, b));
    return low | (uint64_t)_mm256_movemask_epi8(_mm256_unpackhi_epi32(a, b)) << 32;
}

/* A round waits for its multiplications, so up to BATCH words are in flight together. */
INLINE void generate(Generator *generator, uint64_t *bits, int count) {
    const Words(*keys)[2] = generator->keys;
    Words words[BATCH][4], high, low;

    /* Rounds 0 and 1 take one product each. The other is of a zero in round 0, and in round 1
     * generator_init has put it into the keys, as it has all of word 3. */
#pragma GCC unroll 4
    for (int v = 0; v < count; v++) {
        multiply(generator->low, PHILOX_MULTIPLIER_0, &high, &low);
        generator->low += 8;
        multiply(high ^ keys[0][1], PHILOX_MULTIPLIER_1, &high, &words[v][1]);
        words[v][0] = high ^ keys[1][0];
        words[v][2] = low ^ keys[1][1];
        words[v][3] = (Words){0};
    }

    /* The other rounds are those of philox.h. */
#pragma GCC unroll 8
    for (int round = 2; round < PHILOX_ROUNDS; round++) {
#pragma GCC unroll 4
        for (int v = 0; v < count; v++) {
            Words *w = words[v];
            Words next0 = w[1] ^ keys[round][0];
            Words next2 = w[3] ^ keys[round][1];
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

/* The bits are read from memory in parts, since a load can broadcast one to every lane for free. */
INLINE Words keep_lanes(Words raw, const uint64_t *bits, int lane, int size) {
    if (size == 2) {
        const Halves own_bit = {0x1,   0x2,   0x4,   0x8,   0x10,   0x20,   0x40,   0x80,
                                0x100, 0x200, 0x400, 0x800, 0x1000, 0x2000, 0x4000, 0x8000};
        uint16_t part;
        memcpy(&part, (const char *)bits + lane / 8, sizeof part);
        return raw & (Words)((own_bit & part) == own_bit);
    }
    /* Each lane's bit is shifted to its sign, which is what a blend looks at. */
    uint32_t part;
    memcpy(&part, (const char *)bits + lane / 32 * 4, sizeof part);
    /* A float64 takes two lanes, which share a bit. */
    Words bit = size == 4 ? (Words){0, 1, 2, 3, 4, 5, 6, 7} : (Words){0, 0, 1, 1, 2, 2, 3, 3};
    Words signs = in_every_lane(part) << (31 - lane % 32 - bit);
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
    /* Of each float32, the top half is kept and the bottom half is cut. */
    enum { ODD_LANES = 0xAA };
    __m256i kept = _mm256_blend_epi16((__m256i)(a >> 16), (__m256i)b, ODD_LANES);
    __m256i cut = _mm256_blend_epi16((__m256i)a, (__m256i)(b << 16), ODD_LANES);
    /* The top bit of what is cut rounds up, except in a tie on an even value. So where the value is
     * even, take 1 off: the tie 0x8000 becomes 0x7FFF, and nothing else changes its top bit. */
    __m256i is_even = _mm256_andnot_si256(kept, _mm256_set1_epi16(1));
    cut = _mm256_subs_epu16(cut, is_even);
    __m256i minus_one_to_round_up = _mm256_cmpgt_epi16(_mm256_setzero_si256(), cut);
    return (Words)_mm256_sub_epi16(kept, minus_one_to_round_up);
}

INLINE void store_past_caches(char *to, Words raw) {
    _mm256_stream_si256((__m256i *)to, (__m256i)raw);
}

static void flush_stores(void) { _mm_sfence(); }

#include "spans.h"
