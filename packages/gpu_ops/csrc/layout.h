/* Strides along the order in which a job visits its elements. */
#ifndef TRAINRIG_LAYOUT_H
#define TRAINRIG_LAYOUT_H

#include "job.h"

/* Outermost axis first. Axes of size 1 are gone, and neighbours that can merge have merged. */
typedef struct {
    int rank; /* 1 or more */
    int64_t size[MAX_RANK], stride[MAX_RANK];
} Layout;

/* Sorts the job's axes by their stride in `out`, largest first. */
void layout_order(const Job *job, int order[MAX_RANK]);

void layout_init(Layout *layout, const Job *job, const int *order, const int64_t *stride);

/* How far element `index` is from the first. */
int64_t layout_distance(const Layout *layout, int64_t index);

/* Copies elements [start, start + count) of an array to `packed`, or with `scatter`, from it. */
void layout_copy(const Layout *layout, char *array, char *packed, int64_t start, int64_t count,
                 int item_size, bool scatter);

#endif
