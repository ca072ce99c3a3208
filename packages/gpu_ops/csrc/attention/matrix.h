/* Float32 matrices in scratch memory: how they are read from tensors of any dtype and layout, laid
 * out for products, and written back. */
#include <math.h>
#include <string.h>

/* Every matrix has an even number of rows and a multiple of this many columns, so that the loops
 * over it have no remainders. What is added to its true shape is zero. */
#define PADDING (LANES * VALUES_PER_LANE)
_Static_assert(MAX_PADDING % PADDING == 0, "the scratch memory must hold a padded matrix");

typedef struct {
    float *data;
    int64_t rows, columns;
    int64_t row_step, column_step; /* in floats; the second is 1, except in a transposed view */
} Matrix;

/* The rows of one head of a Tensor, from some row on. */
typedef struct {
    char *data;
    Element element;
    int64_t row_step, column_step; /* in bytes */
} Rows;

INLINE Floats in_every_lane(float value) { return value - (Floats){0}; }

INLINE Floats load(const float *from) {
    Floats vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

INLINE void store(float *to, Floats vector) { memcpy(to, &vector, sizeof vector); }

INLINE Matrix matrix_in(float *buffer, int64_t rows, int64_t columns) {
    return (Matrix){buffer, rows, columns, row_step_for(columns), /*column_step=*/1};
}

INLINE float *row_of(Matrix matrix, int64_t row) { return matrix.data + row * matrix.row_step; }

static Matrix zeros_in(float *buffer, int64_t rows, int64_t columns) {
    const Matrix matrix = matrix_in(buffer, rows, columns);
    memset(buffer, 0, (size_t)(rows * matrix.row_step) * sizeof *buffer);
    return matrix;
}

INLINE Matrix first_columns(Matrix matrix, int64_t columns) {
    matrix.columns = columns;
    return matrix;
}

INLINE Matrix transposed_view(Matrix matrix) {
    return (Matrix){matrix.data, matrix.columns, matrix.rows, matrix.column_step, matrix.row_step};
}

/* ---- From and to tensors ---- */

/* Reads LANES contiguous elements. */
INLINE Floats widen(Element element, const char *from) {
    if (element == ELEMENT_FLOAT16) return (Floats)widen_float16(from);
    /* A bfloat16 is the top half of a float32. */
    if (element == ELEMENT_BFLOAT16) return (Floats)(widen_shorts(from) << 16);
    if (element == ELEMENT_BOOL)
        return (Floats)((Words)(widen_bytes(from) == 0) & (Words)in_every_lane(-INFINITY));
    Floats vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

/* Rounds to nearest even, into the low 16 bits of each lane. */
INLINE Words to_bfloat16(Floats vector) {
    /* Adding 0x7FFF carries if the bits that go are above the tie. On an odd value, the tie too. */
    const Words bits = (Words)vector;
    const Words rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    /* In a NaN, that carry could reach the sign and leave a zero. All ones are a NaN again. */
    return (rounded | (Words)(vector != vector)) & 0xFFFF;
}

/* Writes LANES contiguous elements of a floating dtype. */
INLINE void narrow(Element element, char *to, Floats vector) {
    if (element == ELEMENT_FLOAT16) {
        narrow_float16(to, vector);
    } else if (element == ELEMENT_BFLOAT16) {
        narrow_shorts(to, to_bfloat16(vector));
    } else {
        memcpy(to, &vector, sizeof vector);
    }
}

INLINE void read_elements(Element element, float *to, const char *from, int64_t step,
                          int64_t count) {
    const int size = element_size(element);
    int64_t done = 0;
    if (step == size) {
        for (; done + LANES <= count; done += LANES)
            store(to + done, widen(element, from + done * size));
    }
    /* The end of a row, or all of one that is not contiguous, is gathered first. */
    for (; done < count; done += LANES) {
        char gathered[sizeof(Floats)] = {0};
        for (int lane = 0; lane < MIN(LANES, count - done); lane++)
            memcpy(gathered + lane * size, from + (done + lane) * step, (size_t)size);
        store(to + done, widen(element, gathered));
    }
}

/* Reads `count` elements of a row, and fills the last vector up as if zero bytes followed. Each
 * case is a loop of its own, with no test of the dtype inside. */
static void read_row(float *to, const Rows *rows, int64_t row, int64_t count) {
    const char *from = rows->data + row * rows->row_step;
    const int64_t step = rows->column_step;
    switch (rows->element) {
        case ELEMENT_FLOAT16: read_elements(ELEMENT_FLOAT16, to, from, step, count); break;
        case ELEMENT_BFLOAT16: read_elements(ELEMENT_BFLOAT16, to, from, step, count); break;
        case ELEMENT_FLOAT32: read_elements(ELEMENT_FLOAT32, to, from, step, count); break;
        case ELEMENT_BOOL: read_elements(ELEMENT_BOOL, to, from, step, count); break;
    }
}

/* Asks for a contiguous row ahead of its use. Models interleave their heads, so one head's rows are
 * short and far apart, and the hardware's own prefetcher does not follow them. */
INLINE void prefetch_row(const Rows *rows, int64_t row, int64_t count) {
    const char *start = rows->data + row * rows->row_step;
    for (int64_t at = 0; at < count * element_size(rows->element); at += CACHE_LINE)
        __builtin_prefetch(start + at);
}

#define ROWS_AHEAD 16

/* Reads `count` rows of `width` elements, and pads them to a multiple of `row_multiple` rows. */
static Matrix read_matrix(float *buffer, Rows rows, int64_t count, int64_t width,
                          int row_multiple) {
    const Matrix matrix =
        matrix_in(buffer, round_up(count, row_multiple), round_up(width, PADDING));
    const bool contiguous = rows.column_step == element_size(rows.element);
    for (int64_t row = 0; row < matrix.rows; row++) {
        float *to = row_of(matrix, row);
        int64_t filled = 0;
        if (contiguous && row + ROWS_AHEAD < count) prefetch_row(&rows, row + ROWS_AHEAD, width);
        if (row < count) {
            read_row(to, &rows, row, width);
            filled = round_up(width, LANES);
        }
        for (; filled < matrix.columns; filled += LANES) store(to + filled, (Floats){0});
    }
    return matrix;
}

/* Writes `factor` times the first `count` rows and `width` columns. */
static void write_matrix(Rows rows, Matrix matrix, int64_t count, int64_t width, float factor) {
    const int size = element_size(rows.element);
    for (int64_t row = 0; row < count; row++) {
        const float *from = row_of(matrix, row);
        char *to = rows.data + row * rows.row_step;
        if (row + ROWS_AHEAD < count) prefetch_row(&rows, row + ROWS_AHEAD, width);
        int64_t done = 0;
        for (; done + LANES <= width; done += LANES)
            narrow(rows.element, to + done * size, load(from + done) * factor);
        if (done < width) {
            char rest[sizeof(Floats)];
            narrow(rows.element, rest, load(from + done) * factor);
            memcpy(to + done * size, rest, (size_t)((width - done) * size));
        }
    }
}

/* ---- Layouts for products ---- */

/* Zipping each row of the top half with its row of the bottom half rotates the bits of an element's
 * position by one. After log2(LANES) rounds, the row's bits and the column's have swapped. */
INLINE void transpose_square(Floats square[LANES]) {
#pragma GCC unroll 4
    for (int done = 1; done < LANES; done *= 2) {
        Floats next[LANES];
#pragma GCC unroll 8
        for (int row = 0; row < LANES / 2; row++)
            zip(square[row], square[row + LANES / 2], &next[2 * row]);
#pragma GCC unroll 16
        for (int row = 0; row < LANES; row++) square[row] = next[row];
    }
}

/* Both sides of `from` are multiples of LANES. */
static Matrix transposed_copy(float *buffer, Matrix from) {
    const Matrix to = matrix_in(buffer, from.columns, from.rows);
    for (int64_t row = 0; row < from.rows; row += LANES) {
        for (int64_t column = 0; column < from.columns; column += LANES) {
            Floats square[LANES];
#pragma GCC unroll 16
            for (int i = 0; i < LANES; i++) square[i] = load(row_of(from, row + i) + column);
            transpose_square(square);
#pragma GCC unroll 16
            for (int i = 0; i < LANES; i++) store(row_of(to, column + i) + row, square[i]);
        }
    }
    return to;
}

/* The bfloat16 instruction multiplies two pairs of values in each lane, and adds both products. So
 * its factors hold neighbours along the axis that is summed over in one lane: neighbouring columns
 * in a left factor, and neighbouring rows in a right one. A lane of pairs is then moved around like
 * any float. Without that instruction a matrix is a factor as it is, and `buffer` is not used.
 *
 * Either way, the transpose of a left factor is a right factor, and the other way round. */
#if VALUES_PER_LANE == 2

static Matrix left_factor(float *buffer, Matrix from) {
    const Matrix to = matrix_in(buffer, from.rows, from.columns / 2);
    for (int64_t row = 0; row < to.rows; row++) {
        const float *values = row_of(from, row);
        for (int64_t column = 0; column < to.columns; column += LANES, values += 2 * LANES)
            store(row_of(to, row) + column, pair_neighbours(load(values), load(values + LANES)));
    }
    return to;
}

static Matrix right_factor(float *buffer, Matrix from) {
    const Matrix to = matrix_in(buffer, from.rows / 2, from.columns);
    for (int64_t row = 0; row < to.rows; row++) {
        const float *upper = row_of(from, 2 * row), *lower = row_of(from, 2 * row + 1);
        for (int64_t column = 0; column < to.columns; column += LANES)
            store(row_of(to, row) + column, pair_lanes(load(upper + column), load(lower + column)));
    }
    return to;
}

#else

INLINE Matrix left_factor(float *buffer, Matrix from) { return (void)buffer, from; }

INLINE Matrix right_factor(float *buffer, Matrix from) { return (void)buffer, from; }

#endif
