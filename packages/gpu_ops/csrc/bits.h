/* Buffers of bits, in which bit `at` is bit at % 64 of word at / 64.
 *
 * Positions are never negative. They are split as `at >> 6` and `at & 63`, since on a signed number
 * a division would cost extra instructions.
 *
 * A buffer is always filled from its first bit to its last. So copy_bits and fill_bits work on
 * whole words, and may spoil what follows their range. */
#ifndef TRAINRIG_BITS_H
#define TRAINRIG_BITS_H

#include <string.h>

#include "isa.h"

INLINE int64_t word_of(int64_t at) { return at >> 6; }

INLINE int64_t bit_of(int64_t at) { return at & 63; }

/* A word whose lowest `count` bits are set. */
static inline uint64_t low_bits(int64_t count) {
    return count >= WORD_BITS ? UINT64_MAX : ((uint64_t)1 << count) - 1;
}

/* The 64 bits from `at` on. This always reads two words. */
static inline uint64_t read_bits(const uint64_t *bits, int64_t at) {
    const uint64_t from_first = bits[word_of(at)] >> bit_of(at);
    /* In two steps, because a shift by 64 is undefined. */
    const uint64_t from_second = bits[word_of(at) + 1] << 1 << (63 - bit_of(at));
    return from_first | from_second;
}

/* Copies `count` bits from position `first` of `from` to position `at` of `to`. */
static void copy_bits(uint64_t *to, int64_t at, const uint64_t *from, int64_t first,
                      int64_t count) {
    if (at % WORD_BITS == 0 && first % WORD_BITS == 0) {
        const size_t words = (size_t)(count + WORD_BITS - 1) / WORD_BITS;
        memmove(to + at / WORD_BITS, from + first / WORD_BITS, words * sizeof *to);
        return;
    }
    /* The first word keeps the bits that it has before `at`. */
    const int64_t in_first_word = WORD_BITS - bit_of(at);
    to += word_of(at);
    *to = (*to & low_bits(bit_of(at))) | read_bits(from, first) << bit_of(at);
    for (int64_t done = in_first_word; done < count; done += WORD_BITS)
        *++to = read_bits(from, first + done);
}

/* Sets or clears `count` bits from `at` on. */
static void fill_bits(uint64_t *bits, int64_t at, int64_t count, bool set) {
    const uint64_t before = low_bits(bit_of(at));
    bits += word_of(at);
    *bits = set ? *bits | ~before : *bits & before;
    const size_t further_words = (size_t)word_of(bit_of(at) + count);
    memset(bits + 1, set ? 0xFF : 0, further_words * sizeof *bits);
}

/* Clears bits [at, end), and no others. */
static void clear_range(uint64_t *bits, int64_t at, int64_t end) {
    while (at < end) {
        bits[word_of(at)] &= ~(low_bits(end - at) << bit_of(at));
        at = (at | 63) + 1; /* the start of the next word */
    }
}

#endif
