/* The mask rule's random numbers, shared by the CPU and CUDA kernels. _rule.py states the rule.
 *
 * This needs no other header, since NVRTC has none. */
#ifndef TRAINRIG_PHILOX_H
#define TRAINRIG_PHILOX_H

/* PHILOX_HIGH is the high 32 bits of a product. */
#ifdef __CUDACC__
#define PHILOX_FUNCTION static __device__ __forceinline__
#define PHILOX_HIGH(a, b) __umulhi(a, b)
#else
#define PHILOX_FUNCTION static inline
#define PHILOX_HIGH(a, b) (unsigned)((unsigned long long)(a) * (b) >> 32)
#endif

/* One run of Philox gives 128 bits, and each unit takes a field of 16. */
#define UNITS_PER_BLOCK 8

#define PHILOX_ROUNDS 10
#define PHILOX_MULTIPLIER_0 0xD2511F53u
#define PHILOX_MULTIPLIER_1 0xCD9E8D57u
#define PHILOX_KEY_STEP_0 0x9E3779B9u
#define PHILOX_KEY_STEP_1 0xBB67AE85u

/* Philox4x32-10 (Salmon et al., 2011): replaces a counter by its four random words. */
PHILOX_FUNCTION void philox(unsigned words[4], unsigned key0, unsigned key1) {
    for (int round = 0; round < PHILOX_ROUNDS; round++) {
        unsigned a = words[0], b = words[2];
        words[0] = PHILOX_HIGH(PHILOX_MULTIPLIER_1, b) ^ words[1] ^ key0;
        words[1] = PHILOX_MULTIPLIER_1 * b;
        words[2] = PHILOX_HIGH(PHILOX_MULTIPLIER_0, a) ^ words[3] ^ key1;
        words[3] = PHILOX_MULTIPLIER_0 * a;
        key0 += PHILOX_KEY_STEP_0;
        key1 += PHILOX_KEY_STEP_1;
    }
}

/* Bit j of the result is set if unit 8 * block + j is kept. */
PHILOX_FUNCTION unsigned philox_keep(unsigned long long seed, unsigned long long block,
                                     unsigned threshold) {
    unsigned words[4] = {(unsigned)block, (unsigned)(block >> 32), 0, 0};
    unsigned keep = 0;
    philox(words, (unsigned)seed, (unsigned)(seed >> 32));
    for (int w = 0; w < 4; w++) {
        unsigned low_field = words[w] & 0xFFFFu;
        keep |= (unsigned)(low_field >= threshold) << (2 * w);
        unsigned high_field = words[w] >> 16;
        keep |= (unsigned)(high_field >= threshold) << (2 * w + 1);
    }
    return keep;
}

#endif
