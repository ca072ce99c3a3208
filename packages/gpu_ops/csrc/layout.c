/* Orders, merges and walks the axes of strided arrays. */
#include "layout.h"

#include <stdlib.h>
#include <string.h>

void layout_order(const Job *job, int order[MAX_RANK]) {
    const int64_t *stride = job->out.stride;
    /* An insertion sort: there are few axes, and they are usually in order already. */
    for (int axis = 0; axis < job->rank; axis++) {
        int at = axis;
        while (at > 0 && llabs(stride[order[at - 1]]) < llabs(stride[axis])) {
            order[at] = order[at - 1];
            at--;
        }
        order[at] = axis;
    }
}

void layout_init(Layout *layout, const Job *job, const int *order, const int64_t *stride) {
    /* What remains if the array has only one element. */
    layout->size[0] = 1;
    layout->stride[0] = 0;

    int last = -1;
    for (int i = 0; i < job->rank; i++) {
        const int64_t size = job->shape[order[i]];
        const int64_t step = stride[order[i]];
        if (size == 1) continue;
        if (last >= 0 && layout->stride[last] == size * step) {
            layout->size[last] *= size; /* one step along the outer axis is all of this one */
        } else {
            layout->size[++last] = size;
        }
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
INLINE void copy_items(size_t size, char *restrict row, int64_t stride, char *restrict packed,
                       int64_t count, bool scatter) {
    if (scatter) {
        for (int64_t i = 0; i < count; i++) memcpy(row + i * stride, packed + i * size, size);
    } else if (stride == 0) {
        /* A broadcast, such as the gradient of a sum. In a loop of its own, it vectorises. */
        for (int64_t i = 0; i < count; i++) memcpy(packed + i * size, row, size);
    } else {
        for (int64_t i = 0; i < count; i++) memcpy(packed + i * size, row + i * stride, size);
    }
}

/* Goes row by row, where a row is the innermost axis. Along the next axis out, rows are evenly
 * spaced, so only the first of `height` rows needs the divisions of layout_distance. */
void layout_copy(const Layout *layout, char *array, char *packed, int64_t start, int64_t count,
                 int item_size, bool scatter) {
    const int last = layout->rank - 1;
    const int64_t width = layout->size[last];
    const int64_t stride = layout->stride[last];
    const int64_t height = last ? layout->size[last - 1] : 1;

    int64_t next_row = 0;           /* in bytes from `array` */
    int64_t evenly_spaced_rows = 0; /* how many are left, from `next_row` on */
    /* Only the first row can begin in its middle. */
    for (int64_t column = start % width; count > 0; column = 0, evenly_spaced_rows--) {
        if (evenly_spaced_rows == 0) {
            next_row = layout_distance(layout, start - column);
            evenly_spaced_rows = height - start / width % height;
        }
        char *row = array + next_row + column * stride;
        const int64_t run = MIN(count, width - column);
        next_row += last ? layout->stride[last - 1] : 0;

        if (stride == item_size) {
            memcpy(scatter ? row : packed, scatter ? packed : row, (size_t)(run * item_size));
        } else if (item_size == 2) {
            copy_items(2, row, stride, packed, run, scatter);
        } else if (item_size == 4) {
            copy_items(4, row, stride, packed, run, scatter);
        } else {
            copy_items(8, row, stride, packed, run, scatter);
        }
        packed += run * item_size;
        start += run;
        count -= run;
    }
}
