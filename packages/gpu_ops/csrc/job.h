/* One call of the CPU kernel: out = residual + dropout(x + bias), on arrays of any layout.
 * Start here to read the C sources, and at attention/attention.h for that folder.
 *
 *   module.c, xla.c   fill in a Job, from Python's arguments or from XLA's
 *   job.c             cuts it into tasks, which threads.c hands out
 *   layout.c          walks and copies strided arrays
 *   mask.c            works out one keep bit for each element
 *   spans.h           applies the bits; built once for each instruction set, by isa_*.c
 *
 * The keep bits stand between the last two, so mask.c needs to know no dtype and spans.h no layout.
 *
 * Elements are numbered, and visited, in the memory order of `out`. From large to small:
 *
 *   task   what a thread takes at a time: one or more tiles
 *   tile   the elements whose keep bits are worked out together
 *   span   contiguous elements that one inner loop runs over
 *   word   64 keep bits in a uint64_t, the first element's lowest
 *
 * As in _rule.py, a unit is what is kept or dropped as a whole, and a block is eight units. */
#ifndef TRAINRIG_JOB_H
#define TRAINRIG_JOB_H

#include <stdbool.h>
#include <stdint.h>

#include "isa.h"

#define MAX_RANK 64 /* NumPy's limit */
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* An array, broadcast to the job's shape. */
typedef struct {
    char *data;               /* its first element; NULL for an absent bias or residual */
    int64_t stride[MAX_RANK]; /* in bytes */
} Operand;

typedef struct {
    const Isa *isa;
    Dtype dtype;
    int rank;
    int64_t shape[MAX_RANK];
    int64_t unit_stride[MAX_RANK]; /* how far the unit moves with a step along each axis */
    Operand out, x, bias, residual;
    uint32_t threshold; /* a unit is dropped if its 16 random bits are below this */
    double scale;       /* the factor for kept values */
    uint64_t seed;
    uint64_t offset; /* the number of the first unit */
    int threads;     /* at most */
    bool openmp;     /* run on the OpenMP pool given to threads_share() */
    bool new_output; /* `out` is dense and has never been written */
} Job;

/* Returns false, with nothing written, if it ran out of memory. */
bool job_run(const Job *job);

#endif
