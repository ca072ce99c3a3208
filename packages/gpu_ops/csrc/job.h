/* One call of the CPU kernel: out = residual + dropout(x + bias), on arrays of any layout.
 *
 * The elements are visited in the memory order of `out`, a tile at a time. For each tile, mask.c
 * works out one keep bit per element and an instruction set's span functions apply the bits, so
 * neither needs to know the other's layouts or dtypes. */
#ifndef TRAINRIG_JOB_H
#define TRAINRIG_JOB_H

#include <stdbool.h>
#include <stdint.h>

#include "isa.h"

#define MAX_RANK 64
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef struct {
    char *data;               /* NULL for an absent bias or residual */
    int64_t stride[MAX_RANK]; /* in bytes */
} Operand;

typedef struct {
    const Isa *isa;
    Dtype dtype;
    int rank;
    int64_t shape[MAX_RANK];
    int64_t unit_stride[MAX_RANK]; /* how far the unit moves with a step along each axis */
    Operand out, x, bias, residual;
    uint32_t threshold;
    double scale;
    uint64_t seed, offset;
    int threads; /* at most */
    bool openmp; /* on the OpenMP pool given to threads_share() */
    bool fresh;  /* `out` is dense and newly allocated */
} Job;

/* Returns false, with nothing written, if it ran out of memory. */
bool job_run(const Job *job);

#endif
