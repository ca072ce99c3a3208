#include "mask.h"

#include <string.h>

#define TILE 32768 /* elements, whose bits take an eighth of the first-level cache */
#define MAX_ROWS 1024 /* of a transposed tile: long enough for each column to draw at full speed */
#define COLUMN_WORDS (MAX_ROWS / 64 + 1)

static inline uint64_t low_bits(int64_t count) {
    return count >= 64 ? UINT64_MAX : ((uint64_t)1 << count) - 1;
}

static inline uint64_t read_bits(const uint64_t *bits, int64_t at) {
    return bits[at >> 6] >> (at & 63) | bits[(at >> 6) + 1] << 1 << (63 - (at & 63));
}

/* Bit buffers are filled from left to right, so the next two may spoil what follows the range. */
static void copy_bits(uint64_t *to, int64_t at, const uint64_t *from, int64_t first,
                      int64_t count) {
    if (at % 64 == 0 && first % 64 == 0) {
        memmove(to + at / 64, from + first / 64, (size_t)(count + 63) / 64 * 8);
        return;
    }
    int64_t head = 64 - (at & 63);
    to += at >> 6;
    *to = (*to & low_bits(at & 63)) | read_bits(from, first) << (at & 63);
    for (int64_t done = head; done < count; done += 64) *++to = read_bits(from, first + done);
}

static void fill_bits(uint64_t *bits, int64_t at, int64_t count, bool set) {
    uint64_t before = low_bits(at & 63);
    bits += at >> 6;
    *bits = set ? *bits | ~before : *bits & before;
    memset(bits + 1, set ? 0xFF : 0, (size_t)(((at & 63) + count) >> 6) * 8);
}

static void clear_range(uint64_t *bits, int64_t at, int64_t end) {
    for (; at < end; at = (at | 63) + 1) bits[at >> 6] &= ~(low_bits(end - at) << (at & 63));
}

/* Draws whole blocks, and returns the position of the first unit's bit. */
static int draw_units(const Job *job, uint64_t *bits, uint64_t unit, int64_t count) {
    int first = unit & 7;
    int64_t words = (first + count + 63) / 64;
    Stream stream = {job->seed, unit >> 3, job->threshold};
    if (first + count <= 8) *bits = philox_keep(stream.seed, stream.block, stream.threshold);
    else if (stream_is_simple(&stream, words)) job->isa->draw(bits, words, &stream);
    else if (!stream.threshold) memset(bits, 0xFF, (size_t)words * 8);
    else for (int64_t i = 0; i < words; i++) bits[i] = stream_next_word(&stream);
    return first;
}

static void fill_run(const Job *job, uint64_t *bits, int64_t at, uint64_t unit, int64_t count) {
    uint64_t drawn[TILE / 64 + MASK_SLACK];
    if (at % 64 == 0 && unit % 8 == 0) draw_units(job, bits + at / 64, unit, count);
    else copy_bits(bits, at, drawn, draw_units(job, drawn, unit, count), count);
}

static void fill_planes(const Mask *mask, uint64_t *bits, int64_t at, uint64_t unit, int64_t start,
                        int64_t count) {
    uint64_t drawn[TILE / 64 + MASK_SLACK];
    int64_t plane = mask->units.size[mask->units.rank - 1], skipped = start % plane;
    int64_t planes = (skipped + count + plane - 1) / plane;
    int first = draw_units(mask->job, drawn, unit + (uint64_t)(start / plane), planes);
    fill_bits(bits, at, count, true);
    for (int64_t done = 0; done < planes; done += 64) {
        uint64_t dropped = ~read_bits(drawn, first + done) & low_bits(planes - done);
        for (; dropped; dropped &= dropped - 1) {
            int64_t begin = (done + __builtin_ctzll(dropped)) * plane - skipped;
            clear_range(bits, at + MAX(begin, 0), at + MIN(begin + plane, count));
        }
    }
}

/* Draws down the columns, where units are consecutive, and transposes squares of 64 x 64 bits. */
static void fill_transposed(const Mask *mask, uint64_t *bits, int64_t at, uint64_t unit,
                            int64_t start, int64_t count) {
    const Job *job = mask->job;
    const Layout *units = &mask->units;
    const int64_t width = mask->inner[mask->leaf], rows = count / width;
    const bool adjacent = mask->leaf + 2 == units->rank && units->stride[mask->leaf + 1] == rows;
    uint64_t drawn[64 * COLUMN_WORDS + MASK_SLACK], square[64] = {0};
    int64_t top[64];
    unit += (uint64_t)(start / width);
    fill_bits(bits, at, count, false);
    for (int64_t left = 0; left < width; left += 64) {
        const int columns = (int)MIN(width - left, 64);
        if (adjacent) {
            int first = draw_units(job, drawn, unit + (uint64_t)(left * rows), columns * rows);
            for (int c = 0; c < columns; c++) top[c] = first + c * rows;
        } else {
            for (int c = 0; c < columns; c++) {
                uint64_t first = unit + (uint64_t)layout_distance(units, left + c);
                int word = c * COLUMN_WORDS;
                top[c] = 64 * word + draw_units(job, drawn + word, first, rows);
            }
        }
        for (int64_t row = 0; row < rows; row += 64) {
            const int height = (int)MIN(rows - row, 64);
            for (int c = 0; c < columns; c++) square[c] = read_bits(drawn, top[c] + row);
            job->isa->transpose(square);
            int64_t to = at + row * width + left;
            if ((to | width) % 64 == 0) {
                for (int r = 0; r < height; r++) bits[to / 64 + r * (width / 64)] = square[r];
                continue;
            }
            for (int r = 0; r < height; r++, to += width) {
                uint64_t word = square[r] & low_bits(columns);
                bits[to >> 6] |= word << (to & 63);
                if (to & 63) bits[(to >> 6) + 1] |= word >> (64 - (to & 63));
            }
        }
    }
}

/* Blocks too small to be worth a transpose: draws all their units, then picks out each bit. */
static void fill_shuffled(const Mask *mask, uint64_t *bits, int64_t at, uint64_t unit,
                          int64_t count) {
    uint64_t drawn[TILE / 64 + MASK_SLACK];
    const int64_t block = mask->inner[mask->leaf];
    int64_t first = draw_units(mask->job, drawn, unit, count);
    uint64_t word = bits[at >> 6] & low_bits(at & 63);
    for (const int64_t end = at + count; at < end; first += block) {
        for (int64_t i = 0; i < block; i++) {
            int64_t from = first + mask->shuffle[i];
            word |= (drawn[from >> 6] >> (from & 63) & 1) << (at & 63);
            if (++at % 64 == 0) bits[at / 64 - 1] = word, word = 0;
        }
    }
    bits[at >> 6] = word;
}

/* Fills elements [start, start + count) of the block that spans `axis` and begins at `unit`. */
static void fill(const Mask *mask, int axis, uint64_t *bits, int64_t at, uint64_t unit,
                 int64_t start, int64_t count) {
    if (axis == mask->leaf) {
        if (mask->kind == MASK_RUNS) fill_run(mask->job, bits, at, unit + (uint64_t)start, count);
        else if (mask->kind == MASK_PLANES) fill_planes(mask, bits, at, unit, start, count);
        else if (mask->kind == MASK_SHUFFLED)
            fill_shuffled(mask, bits, at, unit + (uint64_t)start, count);
        else fill_transposed(mask, bits, at, unit, start, count);
        return;
    }
    const int64_t inner = mask->inner[axis], stride = mask->units.stride[axis];
    /* Along an axis that does not move the unit the bits repeat, so one period is enough. */
    const int64_t wanted = stride ? count : MIN(count, inner);
    int64_t done = 0;
    unit += (uint64_t)(start / inner * stride);
    for (start %= inner; done < wanted; start = 0, unit += (uint64_t)stride) {
        int64_t run = MIN(wanted - done, inner - start);
        fill(mask, axis + 1, bits, at + done, unit, start, run);
        done += run;
    }
    for (; done < count; done *= 2) copy_bits(bits, at + done, bits, at, MIN(done, count - done));
}

void mask_fill(const Mask *mask, uint64_t *bits, int64_t start, int64_t count) {
    fill(mask, 0, bits, 0, mask->job->offset, start, count);
}

bool mask_stream(const Mask *mask, Stream *stream, int64_t start, int64_t count) {
    uint64_t unit = mask->job->offset + (uint64_t)start;
    *stream = (Stream){mask->job->seed, unit >> 3, mask->job->threshold};
    return mask->kind == MASK_RUNS && mask->leaf == 0 && unit % 8 == 0 &&
           stream_is_simple(stream, (count + 63) / 64);
}

static bool init_shuffled(Mask *mask) {
    const Layout *units = &mask->units;
    for (int axis = units->rank - 3; axis >= 0 && mask->inner[axis] <= MAX_SHUFFLE; axis--) {
        const int64_t block = mask->inner[axis];
        bool own_units = units->stride[axis] == block;
        for (int64_t i = 0; own_units && i < block; i++) {
            int64_t unit = layout_distance(units, i);
            own_units = unit < block;
            mask->shuffle[i] = (uint8_t)unit;
        }
        if (!own_units) continue;
        mask->kind = MASK_SHUFFLED;
        mask->leaf = axis;
        mask->tile = TILE / block * block;
        return true;
    }
    return false;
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
        mask->kind = MASK_PLANES;
        mask->leaf = last > 0 && units->stride[last - 1] == 1 ? last - 1 : last;
        return;
    }
    if (init_shuffled(mask)) return;
    /* The job's unit strides are row-major over some of its axes, so one of them is 1. */
    for (mask->leaf = last; mask->leaf > 0 && units->stride[mask->leaf] != 1;) mask->leaf--;
    mask->kind = mask->leaf == last ? MASK_RUNS : MASK_TRANSPOSED;
    if (mask->kind == MASK_TRANSPOSED) {
        int64_t width = mask->inner[mask->leaf], height = units->size[mask->leaf];
        int64_t rows = MAX(64, MIN((1 << 20) / width, MAX_ROWS) / 64 * 64);
        mask->tile = width * (height > rows ? rows : height * MAX(1, TILE / (height * width)));
    }
}
