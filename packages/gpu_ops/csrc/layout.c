#include "layout.h"

#include <stdlib.h>
#include <string.h>

void layout_order(const Job *job, int order[MAX_RANK]) {
    const int64_t *stride = job->out.stride;
    for (int axis = 0; axis < job->rank; axis++) {
        int at = axis;
        for (; at > 0 && llabs(stride[order[at - 1]]) < llabs(stride[axis]); at--)
            order[at] = order[at - 1];
        order[at] = axis;
    }
}

void layout_init(Layout *layout, const Job *job, const int *order, const int64_t *stride) {
    int last = -1;
    layout->size[0] = 1;
    layout->stride[0] = 0;
    for (int i = 0; i < job->rank; i++) {
        int64_t size = job->shape[order[i]], step = stride[order[i]];
        if (size == 1) continue;
        if (last >= 0 && layout->stride[last] == size * step) layout->size[last] *= size;
        else layout->size[++last] = size;
        layout->stride[last] = step;
    }
    layout->rank = MAX(last + 1, 1);
}

int64_t layout_distance(const Layout *layout, int64_t index) {
    int64_t distance = 0;
    for (int axis = layout->rank - 1; axis > 0; axis--) {
        distance += index % layout->size[axis] * layout->stride[axis];
        index /= layout->size[axis];
    }
    return distance + index * layout->stride[0];
}

/* Inlined once per item size, which makes each memcpy a single move. */
static inline __attribute__((always_inline)) void copy_items(
    size_t size, char *restrict row, int64_t stride, char *restrict packed, int64_t count,
    bool scatter) {
    if (scatter)
        for (int64_t i = 0; i < count; i++) memcpy(row + i * stride, packed + i * size, size);
    else if (stride == 0) /* a broadcast, such as the gradient of a sum, vectorises */
        for (int64_t i = 0; i < count; i++) memcpy(packed + i * size, row, size);
    else
        for (int64_t i = 0; i < count; i++) memcpy(packed + i * size, row + i * stride, size);
}

void layout_copy(const Layout *layout, char *array, char *packed, int64_t start, int64_t count,
                 int item_size, bool scatter) {
    const int last = layout->rank - 1;
    const int64_t width = layout->size[last], stride = layout->stride[last];
    const int64_t height = last ? layout->size[last - 1] : 1;
    int64_t rows_left = 0, next_row = 0; /* spares most rows the divisions of layout_distance */
    for (int64_t column = start % width; count > 0; column = 0, rows_left--) {
        if (!rows_left) {
            next_row = layout_distance(layout, start - column);
            rows_left = height - start / width % height;
        }
        char *row = array + next_row + column * stride;
        int64_t run = MIN(count, width - column);
        next_row += last ? layout->stride[last - 1] : 0;
        if (stride == item_size)
            memcpy(scatter ? row : packed, scatter ? packed : row, (size_t)(run * item_size));
        else if (item_size == 2) copy_items(2, row, stride, packed, run, scatter);
        else if (item_size == 4) copy_items(4, row, stride, packed, run, scatter);
        else copy_items(8, row, stride, packed, run, scatter);
        packed += run * item_size;
        start += run;
        count -= run;
    }
}
