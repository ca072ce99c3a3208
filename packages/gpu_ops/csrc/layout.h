/* Strides along the order in which a job visits its elements. */
#ifndef TRAINRIG_LAYOUT_H
#define TRAINRIG_LAYOUT_H

#include "job.h"

/* The fewest axes that walk one array, outermost first. Axes of size 1 are gone, and an axis that
 * carries on where the next one ends has merged with it.
 *
 * So a dense array has one axis. The units of dropout2d on NCHW have two: N * C with stride 1, and
 * H * W with stride 0. */
typedef struct {
    int rank; /* 1 or more */
    int64_t size[MAX_RANK], stride[MAX_RANK];
} Layout;

/* Sorts the job's axes by their stride in `out`, largest first. */
void layout_order(const Job *job, int order[MAX_RANK]);

/* `stride` has a step for each of the job's axes, in bytes or in units. */
void layout_init(Layout *layout, const Job *job, const int *order, const int64_t *stride);

/* How far element `index` is from the first, in the terms of the strides. */
int64_t layout_distance(const Layout *layout, int64_t index);

/* Copies elements [start, start + count) of an array to `packed`, where they lie side by side. With
 * `scatter`, copies them the other way. */
void layout_copy(const Layout *layout, char *array, char *packed, int64_t start, int64_t count,
                 int item_size, bool scatter);

#endif
