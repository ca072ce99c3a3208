/* Matrix products, where nearly all the time goes.
 *
 * A *tile* of the result stays in registers while the sum runs. Each step loads a row of the right
 * factor as vectors, and multiplies it by one element of the left factor for each of the tile's
 * rows. The left factor is read an element at a time, so it may be a transposed view. */

/* With TILE_VECTORS, this takes three quarters of the registers. */
#define TILE_ROWS 6

/* The sum runs over this many rows of the right factor at a time, so that they stay in the nearest
 * caches while every tile uses them. */
#define SUM_LENGTH 128

/* out (+)= left @ right for the tile at the start of each. `rows` and `vectors` are constants. */
INLINE void multiply_tile(Matrix out, Matrix left, Matrix right, bool add, int rows, int vectors) {
    Floats sums[TILE_ROWS][TILE_VECTORS];
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++) {
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++)
            sums[row][v] = add ? load(row_of(out, row) + v * LANES) : (Floats){0};
    }

    for (int64_t step = 0; step < left.columns; step++) {
        Floats right_row[TILE_VECTORS];
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) right_row[v] = load(row_of(right, step) + v * LANES);
#pragma GCC unroll 6
        for (int row = 0; row < rows; row++) {
            const Floats element = broadcast(row_of(left, row) + step * left.column_step);
#pragma GCC unroll 4
            for (int v = 0; v < vectors; v++)
                sums[row][v] = add_products(sums[row][v], element, right_row[v]);
        }
    }

#pragma GCC unroll 6
    for (int row = 0; row < rows; row++) {
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) store(row_of(out, row) + v * LANES, sums[row][v]);
    }
}

/* The same for the first `vectors` vectors of all the rows, whose number is even. */
INLINE void multiply_columns(Matrix out, Matrix left, Matrix right, bool add, int vectors) {
    int64_t rows = out.rows;
    for (; rows >= TILE_ROWS; rows -= TILE_ROWS) {
        multiply_tile(out, left, right, add, TILE_ROWS, vectors);
        out.data = row_of(out, TILE_ROWS);
        left.data = row_of(left, TILE_ROWS);
    }
    if (rows == 4) multiply_tile(out, left, right, add, /*rows=*/4, vectors);
    if (rows == 2) multiply_tile(out, left, right, add, /*rows=*/2, vectors);
}

/* The same for all the columns: in the widest tiles, and then in narrower ones for the rest. */
static void multiply_short_sum(Matrix out, Matrix left, Matrix right, bool add) {
    for (int64_t vectors = out.columns / LANES; vectors > 0;) {
        int taken;
        if (vectors >= TILE_VECTORS) {
            multiply_columns(out, left, right, add, taken = TILE_VECTORS);
        } else if (vectors >= 2) {
            multiply_columns(out, left, right, add, taken = 2);
        } else {
            multiply_columns(out, left, right, add, taken = 1);
        }
        vectors -= taken;
        out.data += taken * LANES;
        right.data += taken * LANES;
    }
}

/* out (+)= left @ right. `right` may have more rows than `left` has columns; those are not read. */
static void multiply(Matrix out, Matrix left, Matrix right, bool add) {
    for (int64_t done = 0; done < left.columns; done += SUM_LENGTH) {
        Matrix left_part = first_columns(left, MIN(SUM_LENGTH, left.columns - done));
        Matrix right_part = right;
        left_part.data += done * left.column_step;
        right_part.data = row_of(right, done);
        multiply_short_sum(out, left_part, right_part, add || done > 0);
    }
}

/* Returns left @ right. */
static Matrix product(float *buffer, Matrix left, Matrix right) {
    const Matrix out = matrix_in(buffer, left.rows, right.columns);
    multiply(out, left, right, /*add=*/false);
    return out;
}

/* Adds left @ right to the first rows of `sums`. */
static void add_product(Matrix sums, Matrix left, Matrix right) {
    sums.rows = left.rows;
    multiply(sums, left, right, /*add=*/true);
}
