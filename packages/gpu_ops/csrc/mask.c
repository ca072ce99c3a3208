/* One way to fill a buffer with keep bits for each kind of mask, and the choice among them.
 *
 * Each fill_* function writes `count` bits to `bits`, from position `at` on. They are those of
 * elements [start, start + count) of a part of the array that begins with the unit `unit`. */
#include "mask.h"

#include "bits.h"

/* Elements in a usual tile. Their bits take an eighth of the first-level cache. */
#define TILE 32768
#define TILE_WORDS (TILE / WORD_BITS + MASK_SLACK)

/* A transposed tile has whole rows: enough for each column to draw at full speed, but fewer where
 * the rows are so wide that the tile's bits would crowd the cache. */
#define MAX_ROWS 1024
#define MAX_TRANSPOSED_TILE (1 << 20)
#define COLUMN_WORDS (MAX_ROWS / WORD_BITS + 1) /* a column may start in the middle of a block */

/* The side of the square of bits that Isa.transpose takes. */
#define SQUARE 64

/* Draws the bits of `count` consecutive units. It draws whole blocks, and so returns the position
 * of the first unit's bit: from unit 11, say, it draws from unit 8 on and returns 3. */
INLINE int draw_blocks(const Isa *isa, uint64_t *bits, uint64_t seed, uint32_t threshold,
                       uint64_t unit, int64_t count) {
    const int first = unit % UNITS_PER_BLOCK;
    const int64_t words = ceil_div(first + count, WORD_BITS);
    Stream stream = {seed, unit / UNITS_PER_BLOCK, threshold};

    if (first + count <= UNITS_PER_BLOCK) {
        /* One block is not worth setting up the vector code. */
        *bits = philox_keep(stream.seed, stream.block, stream.threshold);
    } else if (stream_is_simple(&stream, words)) {
        isa->draw(bits, words, &stream);
    } else if (stream.threshold == 0) {
        memset(bits, 0xFF, (size_t)words * sizeof *bits); /* all are kept */
    } else {
        for (int64_t i = 0; i < words; i++) bits[i] = stream_next_word(&stream);
    }
    return first;
}

static int draw_units(const Job *job, uint64_t *bits, uint64_t unit, int64_t count) {
    return draw_blocks(job->isa, bits, job->seed, job->threshold, unit, count);
}

void mask_draw(const Isa *isa, uint64_t *bits, uint64_t seed, uint32_t threshold, uint64_t unit,
               int64_t count) {
    const int first = draw_blocks(isa, bits, seed, threshold, unit, count);
    if (first != 0) mask_extract(bits, bits, first, count);
}

void mask_extract(uint64_t *bits, const uint64_t *drawn, int64_t first, int64_t count) {
    for (int64_t at = 0; at < count; at += WORD_BITS)
        bits[WORD_OF(at)] = read_bits(drawn, first + at);
}

/* The bits of consecutive units are the answer as they are, once shifted into place. */
static void fill_run(const Job *job, uint64_t *bits, int64_t at, uint64_t unit, int64_t count) {
    uint64_t drawn[TILE_WORDS];
    if (at % WORD_BITS == 0 && unit % UNITS_PER_BLOCK == 0) {
        draw_units(job, bits + at / WORD_BITS, unit, count);
    } else {
        const int first = draw_units(job, drawn, unit, count);
        copy_bits(bits, at, drawn, first, count);
    }
}

/* Draws one bit for each plane. Keeps everything, and then clears the planes that are dropped. */
static void fill_planes(const Mask *mask, uint64_t *bits, int64_t at, uint64_t unit, int64_t start,
                        int64_t count) {
    uint64_t drawn[TILE_WORDS];
    const int64_t plane = mask->units.size[mask->units.rank - 1]; /* elements in each */
    const int64_t skipped = start % plane; /* those of the first plane that precede the range */
    const int64_t planes = ceil_div(skipped + count, plane);
    const int first = draw_units(mask->job, drawn, unit + (uint64_t)(start / plane), planes);

    fill_bits(bits, at, count, /*set=*/true);
    for (int64_t done = 0; done < planes; done += WORD_BITS) {
        uint64_t dropped = ~read_bits(drawn, first + done) & low_bits(planes - done);
        while (dropped) {
            const int64_t begin = (done + __builtin_ctzll(dropped)) * plane - skipped;
            clear_range(bits, at + MAX(begin, 0), at + MIN(begin + plane, count));
            dropped &= dropped - 1; /* takes off the lowest set bit */
        }
    }
}

/* Writes the first `height` rows of a square, each `columns` bits long, to rows that are `width`
 * bits apart. The first begins at position `to`. The bits there must be clear. */
INLINE void place_square(uint64_t *bits, int64_t to, int64_t width, const uint64_t *square,
                         int height, int columns) {
    if ((to | width) % WORD_BITS == 0) { /* each row of the square is one whole word */
        for (int r = 0; r < height; r++) bits[to / WORD_BITS + r * (width / WORD_BITS)] = square[r];
        return;
    }
    for (int r = 0; r < height; r++, to += width) {
        const uint64_t word = square[r] & low_bits(columns);
        bits[WORD_OF(to)] |= word << BIT_OF(to);
        if (BIT_OF(to)) bits[WORD_OF(to) + 1] |= word >> (WORD_BITS - BIT_OF(to));
    }
}

/* Draws down the columns, where units are consecutive, and transposes squares of 64 x 64 bits.
 *
 * In an NHWC sample a row is a pixel and a column is a channel. With 2 pixels of 3 channels, the
 * elements in memory have the units
 *
 *     0 2 4
 *     1 3 5
 */
static void fill_transposed(const Mask *mask, uint64_t *bits, int64_t at, uint64_t unit,
                            int64_t start, int64_t count) {
    const Job *job = mask->job;
    const Layout *units = &mask->units;
    const int64_t width = mask->inner[mask->leaf];
    const int64_t rows = count / width;
    /* If each column starts where the last one ended, as above, one draw serves many columns. */
    const bool adjacent = mask->leaf + 2 == units->rank && units->stride[mask->leaf + 1] == rows;

    uint64_t drawn[SQUARE * COLUMN_WORDS + MASK_SLACK], square[SQUARE] = {0};
    int64_t top[SQUARE]; /* the position in `drawn` of each column's first bit */
    unit += (uint64_t)(start / width);
    fill_bits(bits, at, count, /*set=*/false);

    for (int64_t left = 0; left < width; left += SQUARE) {
        const int columns = (int)MIN(width - left, SQUARE);
        if (adjacent) {
            const uint64_t top_unit = unit + (uint64_t)(left * rows);
            const int first = draw_units(job, drawn, top_unit, columns * rows);
            for (int c = 0; c < columns; c++) top[c] = first + c * rows;
        } else {
            for (int c = 0; c < columns; c++) {
                const uint64_t top_unit = unit + (uint64_t)layout_distance(units, left + c);
                const int word = c * COLUMN_WORDS;
                top[c] = WORD_BITS * word + draw_units(job, drawn + word, top_unit, rows);
            }
        }
        for (int64_t row = 0; row < rows; row += SQUARE) {
            const int height = (int)MIN(rows - row, SQUARE);
            for (int c = 0; c < columns; c++) square[c] = read_bits(drawn, top[c] + row);
            job->isa->transpose(square);
            place_square(bits, at + row * width + left, width, square, height, columns);
        }
    }
}

/* Groups too small to be worth a transpose: draws all their units, then picks out each bit. */
static void fill_shuffled(const Mask *mask, uint64_t *bits, int64_t at, uint64_t unit,
                          int64_t count) {
    uint64_t drawn[TILE_WORDS];
    const int64_t group = mask->inner[mask->leaf];
    int64_t group_start = draw_units(mask->job, drawn, unit, count);

    /* The word being built stays in a register until it is full. */
    uint64_t word = bits[WORD_OF(at)] & low_bits(BIT_OF(at));
    for (const int64_t end = at + count; at < end; group_start += group) {
        for (int64_t i = 0; i < group; i++) {
            const int64_t from = group_start + mask->shuffle[i];
            const uint64_t bit = (drawn[WORD_OF(from)] >> BIT_OF(from)) & 1;
            word |= bit << BIT_OF(at);
            at++;
            if (at % WORD_BITS == 0) {
                bits[at / WORD_BITS - 1] = word;
                word = 0;
            }
        }
    }
    bits[WORD_OF(at)] = word;
}

INLINE void fill_leaf(const Mask *mask, uint64_t *bits, int64_t at, uint64_t unit, int64_t start,
                      int64_t count) {
    if (mask->kind == MASK_RUNS) {
        fill_run(mask->job, bits, at, unit + (uint64_t)start, count);
    } else if (mask->kind == MASK_PLANES) {
        fill_planes(mask, bits, at, unit, start, count);
    } else if (mask->kind == MASK_SHUFFLED) {
        fill_shuffled(mask, bits, at, unit + (uint64_t)start, count);
    } else {
        fill_transposed(mask, bits, at, unit, start, count);
    }
}

/* Fills a part that spans the axes from `axis` on, by stepping along them down to the leaf. */
static void fill(const Mask *mask, int axis, uint64_t *bits, int64_t at, uint64_t unit,
                 int64_t start, int64_t count) {
    if (axis == mask->leaf) {
        fill_leaf(mask, bits, at, unit, start, count);
        return;
    }
    const int64_t inner = mask->inner[axis];
    const int64_t stride = mask->units.stride[axis];
    /* Along an axis that does not move the unit the bits repeat, so one period is enough. For
     * dropout2d on NHWC, that is one pixel's channels. */
    const int64_t to_draw = stride ? count : MIN(count, inner);

    int64_t done = 0;
    unit += (uint64_t)(start / inner * stride);
    start %= inner; /* only the first step can begin in its middle */
    while (done < to_draw) {
        const int64_t run = MIN(to_draw - done, inner - start);
        fill(mask, axis + 1, bits, at + done, unit, start, run);
        done += run;
        start = 0;
        unit += (uint64_t)stride;
    }
    /* Each copy of all that is there doubles the periods. */
    for (; done < count; done *= 2) copy_bits(bits, at + done, bits, at, MIN(done, count - done));
}

void mask_fill(const Mask *mask, uint64_t *bits, int64_t start, int64_t count) {
    fill(mask, /*axis=*/0, bits, /*at=*/0, mask->job->offset, start, count);
}

bool mask_stream(const Mask *mask, Stream *stream, int64_t start, int64_t count) {
    const uint64_t unit = mask->job->offset + (uint64_t)start;
    *stream = (Stream){mask->job->seed, unit / UNITS_PER_BLOCK, mask->job->threshold};
    const bool is_one_run = mask->kind == MASK_RUNS && mask->leaf == 0;
    return is_one_run && unit % UNITS_PER_BLOCK == 0 &&
           stream_is_simple(stream, ceil_div(count, WORD_BITS));
}

/* ---- Choosing the kind ---- */

/* Looks for an axis each of whose steps is a small group that has just its own units: elements 0 to
 * n - 1 have units 0 to n - 1 in some order, the next n the next n, and so on. A group needs two
 * axes inside it for that order to differ from the elements'. */
static bool init_shuffled(Mask *mask) {
    const Layout *units = &mask->units;
    for (int axis = units->rank - 3; axis >= 0 && mask->inner[axis] <= MAX_SHUFFLE; axis--) {
        const int64_t group = mask->inner[axis];
        bool own_units = units->stride[axis] == group;
        for (int64_t i = 0; own_units && i < group; i++) {
            const int64_t unit = layout_distance(units, i);
            own_units = unit < group;
            mask->shuffle[i] = (uint8_t)unit;
        }
        if (!own_units) continue;
        mask->kind = MASK_SHUFFLED;
        mask->leaf = axis;
        mask->tile = TILE / group * group;
        return true;
    }
    return false;
}

/* The elements in a tile of a transposed mask, whose matrices have `height` rows of `width`. */
static int64_t transposed_tile(int64_t width, int64_t height) {
    const int64_t whole_squares = MIN(MAX_TRANSPOSED_TILE / width, MAX_ROWS) / SQUARE * SQUARE;
    const int64_t max_rows = MAX(SQUARE, whole_squares);
    if (height > max_rows) return width * max_rows;
    /* As many whole matrices as fit a usual tile, and at least one. */
    return width * height * MAX(1, TILE / (height * width));
}

void mask_init(Mask *mask, const Job *job, const int *order) {
    const Layout *units = &mask->units;
    layout_init(&mask->units, job, order, job->unit_stride);
    const int last = units->rank - 1;
    mask->job = job;
    mask->tile = TILE;
    mask->inner[last] = 1;
    for (int axis = last; axis > 0; axis--)
        mask->inner[axis - 1] = mask->inner[axis] * units->size[axis];

    if (units->stride[last] == 0) {
        /* Where consecutive planes are consecutive units, one draw serves many planes. */
        const bool consecutive = last > 0 && units->stride[last - 1] == 1;
        mask->kind = MASK_PLANES;
        mask->leaf = consecutive ? last - 1 : last;
        return;
    }
    if (init_shuffled(mask)) return;

    /* The job's unit strides are row-major over some of its axes, so one of them is 1. */
    mask->leaf = last;
    while (mask->leaf > 0 && units->stride[mask->leaf] != 1) mask->leaf--;
    if (mask->leaf == last) {
        mask->kind = MASK_RUNS;
    } else {
        mask->kind = MASK_TRANSPOSED;
        mask->tile = transposed_tile(mask->inner[mask->leaf], units->size[mask->leaf]);
    }
}
