/* Buffers of bits, in which bit `at` is bit at % 64 of word at / 64.
 *
 * A buffer is always filled from its first bit to its last. So copy_bits and fill_bits work on
 * whole words, and may spoil what follows their range. */
#ifndef TRAINRIG_BITS_H
#define TRAINRIG_BITS_H

#include <string.h>

#include "isa.h"

/* Positions are never negative, but they are signed, so a division would cost extra instructions.
 * These are macros because only then does GCC see that a shift instruction masks its own count. */
#define WORD_OF(at) ((at) >> 6)
#define BIT_OF(at) ((at) & 63)

/* A word whose lowest `count` bits are set. */
static inline uint64_t low_bits(int64_t count) {
    return count >= WORD_BITS ? UINT64_MAX : ((uint64_t)1 << count) - 1;
}

/* The 64 bits from `at` on. This always reads two words. */
static inline uint64_t read_bits(const uint64_t *bits, int64_t at) {
    const uint64_t from_first = bits[WORD_OF(at)] >> BIT_OF(at);
    /* In two steps, because a shift by 64 is undefined. */
    const uint64_t from_second = bits[WORD_OF(at) + 1] << 1 << (63 - BIT_OF(at));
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
    const int64_t in_first_word = WORD_BITS - BIT_OF(at);
    to += WORD_OF(at);
    *to = (*to & low_bits(BIT_OF(at))) | read_bits(from, first) << BIT_OF(at);
    for (int64_t done = in_first_word; done < count; done += WORD_BITS)
        *++to = read_bits(from, first + done);
}

/* Sets or clears `count` bits from `at` on. */
static void fill_bits(uint64_t *bits, int64_t at, int64_t count, bool set) {
    const uint64_t before = low_bits(BIT_OF(at));
    bits += WORD_OF(at);
    *bits = set ? *bits | ~before : *bits & before;
    const size_t further_words = (size_t)WORD_OF(BIT_OF(at) + count);
    memset(bits + 1, set ? 0xFF : 0, further_words * sizeof *bits);
}

/* Clears bits [at, end), and no others. */
static void clear_range(uint64_t *bits, int64_t at, int64_t end) {
    while (at < end) {
        bits[WORD_OF(at)] &= ~(low_bits(end - at) << BIT_OF(at));
        at = (at | 63) + 1; /* the start of the next word */
    }
}

#endif
