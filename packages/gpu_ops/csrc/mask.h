/* The keep bits of a range of elements, in the order in which the job visits them.
 *
 * Philox gives the bits of consecutive units, but the job needs those of consecutive elements in
 * memory. How the two orders relate decides the kind of mask. */
#ifndef TRAINRIG_MASK_H
#define TRAINRIG_MASK_H

#include "layout.h"

/* A bit buffer needs this many words past its last bit. */
#define MASK_SLACK 3

/* The most elements in a group of a shuffled mask, so that a position in it fits a byte. */
#define MAX_SHUFFLE 256

typedef enum {
    /* Neighbouring elements are neighbouring units: dropout on NCHW, or dropout2d on NHWC. */
    MASK_RUNS,
    /* Neighbouring elements share a unit: dropout2d on NCHW. */
    MASK_PLANES,
    /* Neighbouring units are a whole row of elements apart: dropout on NHWC. */
    MASK_TRANSPOSED,
    /* Consecutive small groups of elements, each with its own units in another order: dropout on
     * NHWC samples of 3 x 3 x 3. */
    MASK_SHUFFLED,
} MaskKind;

typedef struct {
    const Job *job;
    MaskKind kind;
    Layout units;                 /* where each element's unit is, counted from the first unit */
    int64_t inner[MAX_RANK];      /* the elements in one step along each axis of `units` */
    int leaf;                     /* the axes from this one on are filled in one go, by kind */
    int64_t tile;                 /* how many elements to ask for at a time */
    uint8_t shuffle[MAX_SHUFFLE]; /* the unit of each element of a shuffled group */
} Mask;

/* `order` comes from layout_order. */
void mask_init(Mask *mask, const Job *job, const int *order);

/* Writes the bits of elements [start, start + count). `count` is at most a tile. In a transposed or
 * shuffled mask, the range starts on a whole tile. */
void mask_fill(const Mask *mask, uint64_t *bits, int64_t start, int64_t count);

/* If the range's bits are one simple stream, which a span can draw by itself, gives that stream. */
bool mask_stream(const Mask *mask, Stream *stream, int64_t start, int64_t count);

/* Writes the bits of `count` consecutive units from `unit` on, for a caller that has no Job. */
void mask_draw(const Isa *isa, uint64_t *bits, uint64_t seed, uint32_t threshold, uint64_t unit,
               int64_t count);

/* Writes `count` bits of `drawn`, from position `first` on, to the start of `bits`. */
void mask_extract(uint64_t *bits, const uint64_t *drawn, int64_t first, int64_t count);

#endif
