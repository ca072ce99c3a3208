/* The keep bits of a range of elements, in the order in which the job visits them. */
#ifndef TRAINRIG_MASK_H
#define TRAINRIG_MASK_H

#include "layout.h"

/* A bit buffer needs this many words past its last bit. */
#define MASK_SLACK 3

#define MAX_SHUFFLE 256

typedef enum {
    MASK_RUNS,       /* neighbouring elements are neighbouring units */
    MASK_PLANES,     /* neighbouring elements share a unit */
    MASK_TRANSPOSED, /* neighbouring units are a whole row of elements apart */
    MASK_SHUFFLED,   /* consecutive small blocks, each with its own units in another order */
} MaskKind;

typedef struct {
    const Job *job;
    MaskKind kind;
    Layout units;
    int64_t inner[MAX_RANK]; /* the elements in one step along each axis */
    int leaf;                /* the axes from this one on are filled in one go */
    int64_t tile;            /* how many elements to ask for at a time */
    uint8_t shuffle[MAX_SHUFFLE]; /* the unit of each element of a shuffled block */
} Mask;

void mask_init(Mask *mask, const Job *job, const int *order);

/* `count` is at most a tile. In a transposed or shuffled mask, it starts on a whole tile. */
void mask_fill(const Mask *mask, uint64_t *bits, int64_t start, int64_t count);

/* If the range's bits are one simple stream, which a span can draw by itself, gives that stream. */
bool mask_stream(const Mask *mask, Stream *stream, int64_t start, int64_t count);

#endif
