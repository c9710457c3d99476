/* Part of template.h: dot products of a few inputs with weights that are read where they lie.
 *
 * A tile is up to DOT_ROWS inputs by two or four weight rows, with a vector of partial sums for
 * each pair. It takes a piece of the terms that lets its inputs stay in the first-level cache while
 * a band of weight rows passes. The tiles of one band share out the fetching of the next, so that
 * memory is kept evenly busy however many inputs there are.
 *
 * A core reads fastest from several long runs of addresses. So the features are cut into RUNS runs,
 * and a band takes the next rows of each.
 *
 * Quantised numbers are summed as they are, and a group's scale multiplies its sums. */
#include "cpu/loops/numbers.h"

enum {
    RUNS = 4,
    BAND_STEPS = 4,
    PIECE_WORDS = 1024,
    TILE_SUMS = DOT_ROWS * 4,
    /* So few inputs mostly wait for memory. They go row by row, and fetch only a little ahead. */
    FEW_ROWS = 3,
    NEAR_BYTES = 1024
};

_Static_assert(QUANTISED_ROWS * 2 <= TILE_SUMS, "a tile has a sum for each pair");

/* A piece of a band, and some inputs. */
typedef struct dot_job {
    aw_cpu_matrix weights;
    const aw_block_scales *scales;
    const float *inputs;
    float *sums;
    int64_t features, first_term, terms;
    int64_t run_features;
    int64_t first_step, end_step; /* within each run */
    /* Fetching goes straight through each run, which the processor's own prefetcher then follows.
     * These offsets are from the run's start, modulo 2^64. */
    uintptr_t fetch_row, fetch_at, slice_bytes;
    uintptr_t piece_at;
    uintptr_t share;      /* of the piece's bytes, that one tile fetches */
    uintptr_t fetch_step; /* and of a line's, or a quantised unit's */
    uintptr_t ahead;      /* from a tile's weights to its share */
} dot_job;

INSTANCE void aim_fetch(dot_job *job, int64_t step) {
    const uintptr_t row_bytes = (uintptr_t)job->weights.row_bytes;
    job->ahead = job->fetch_row + job->fetch_at - (uintptr_t)step * row_bytes - job->piece_at;
    job->fetch_at += job->share;
    if (job->fetch_at >= job->slice_bytes) {
        job->fetch_at -= job->slice_bytes;
        job->fetch_row += row_bytes;
    }
}

/* Beside the sums, the registers hold the weights, an input and a constant. Quantised weights are
 * there both packed and widened, and need more constants. */
INSTANCE int dot_features(aw_dtype dtype, int rows) {
    return 4 * rows + (is_quantised(dtype) ? 12 : 6) <= REGISTERS ? 4 : 2;
}

INSTANCE int most_dot_rows(aw_dtype dtype) {
    return is_quantised(dtype) ? QUANTISED_ROWS : DOT_ROWS;
}

INSTANCE void add_dots(int rows, int features, vector *sums, const vector *weights,
                       const float *inputs) {
    UNROLLED for (int64_t i = 0; i < rows; i++) {
        const vector input = load(inputs + i * AW_STREAMED_STRIDE);
        UNROLLED for (int f = 0; f < features; f++) {
            vector *sum = &sums[i * features + f];
            *sum = multiply_add(*sum, weights[f], input);
        }
    }
}

/* The sums of the lanes of four vectors. */
INSTANCE quad sum_four(const vector *sums) {
    vector first[2];
    vector second[2];
    vector halves[2];
    interleave(sums[0], sums[1], first);
    interleave(sums[2], sums[3], second);
    pair_up(first[0] + first[1], second[0] + second[1], halves);
    return sum_quads(halves[0] + halves[1]);
}

INSTANCE void end_dots(int rows, int features, const vector *sums, float *to,
                       int64_t feature_step) {
    UNROLLED for (int first = 0; first < rows * features; first += 4) {
        const quad four = sum_four(sums + first);
        const int64_t end = aw_min(first + 4, (int64_t)rows * features);
        UNROLLED for (int64_t i = first; i < end; i++) {
            to[i / features * AW_SUMS_STRIDE + i % features * feature_step] += four[i - first];
        }
    }
}

INSTANCE void add_lines(aw_dtype dtype, int rows, const dot_job *job, int64_t first, vector *sums) {
    const int features = dot_features(dtype, rows);
    const int64_t element = aw_dtype_bytes(dtype);
    const int64_t bytes = job->terms * element;
    const char *from[RUNS];
    /* Past the end the last row is repeated, and its sums are not used. */
    UNROLLED for (int f = 0; f < features; f++) {
        from[f] = job->weights.data +
                  aw_min(first + f * job->run_features, job->features - 1) * job->weights.row_bytes;
    }
    /* Gathered first, since a call would push the sums out of their registers. */
    vector last[LINE_BYTES / LANES / 2][RUNS];
    for (int64_t step = 0, at = bytes / LINE_BYTES * LINE_BYTES; at < bytes;
         step++, at += vector_bytes(dtype)) {
        for (int f = 0; f < features; f++) {
            last[step][f] = gather_words(dtype, from[f] + at, element, (bytes - at) / element);
        }
    }
    UNROLLED for (int i = 0; i < TILE_SUMS; i++) { sums[i] = (vector){0}; }
    vector weights[RUNS];
    const float *inputs = job->inputs;
    uintptr_t ahead = job->ahead;
    int64_t at = 0;
    for (; at + LINE_BYTES <= bytes; at += LINE_BYTES, ahead += job->fetch_step) {
        UNROLLED for (int f = 0; f < features; f++) { prefetch((uintptr_t)from[f] + ahead); }
        UNROLLED for (int64_t part = 0; part < LINE_BYTES; part += vector_bytes(dtype)) {
            UNROLLED for (int f = 0; f < features; f++) {
                weights[f] = load_words(dtype, from[f] + at + part);
            }
            add_dots(rows, features, sums, weights, inputs);
            inputs += LANES;
        }
    }
    for (int64_t step = 0; at + step * vector_bytes(dtype) < bytes; step++) {
        add_dots(rows, features, sums, last[step], inputs + step * LANES);
    }
}

/* A tile's rows of quantised weights, and how far it has come. */
typedef struct group_cursor {
    const char *from[RUNS];
    const float *scales[RUNS];
    walk way;
    const float *inputs;
    uintptr_t ahead, fetch_step;
} group_cursor;

INSTANCE void add_group(aw_dtype format, int rows, group_cursor *c, vector *totals) {
    const int features = dot_features(format, rows);
    zero_point zeros[RUNS];
    UNROLLED for (int f = 0; f < features; f++) { zeros[f] = zero_of(format, &c->way, c->from[f]); }
    vector sums[TILE_SUMS];
    UNROLLED for (int i = 0; i < rows * features; i++) { sums[i] = (vector){0}; }
    const int64_t end = c->way.unit + c->way.group_units;
    do {
        const int64_t at = unit_at(format, &c->way);
        UNROLLED for (int f = 0; f < features; f++) { prefetch((uintptr_t)c->from[f] + c->ahead); }
        c->ahead += c->fetch_step;
        UNROLLED for (int part = 0; part < UNIT_VECTORS; part++, c->inputs += LANES) {
            vector numbers[RUNS];
            UNROLLED for (int f = 0; f < features; f++) {
                numbers[f] = load_numbers(format, c->from[f] + at, part, zeros[f]);
            }
            add_dots(rows, features, sums, numbers, c->inputs);
        }
    } while (++c->way.unit != end);
    UNROLLED for (int f = 0; f < features; f++) {
        const vector scale = scale_of(format, &c->way, c->from[f], c->scales[f]);
        UNROLLED for (int i = f; i < rows * features; i += features) {
            totals[i] = multiply_add(totals[i], sums[i], scale);
        }
    }
    end_group(format, &c->way);
}

INSTANCE void add_groups(aw_dtype format, int rows, const dot_job *job, int64_t first,
                         vector *totals) {
    const int features = dot_features(format, rows);
    group_cursor c = {.way = walk_of(format, job->weights.dtype, first),
                      .inputs = job->inputs,
                      .fetch_step = job->fetch_step};
    c.ahead = job->ahead + (uintptr_t)(c.way.row * job->weights.row_bytes);
    const int64_t rest = job->terms % AW_FP8_BLOCK;
    char last[RUNS][AW_FP8_BLOCK];
    UNROLLED for (int f = 0; f < features; f++) {
        const int64_t feature = aw_min(first - c.way.row + f * job->run_features,
                                       job->features - aw_rows_together(format));
        c.from[f] = job->weights.data + feature * job->weights.row_bytes;
        c.scales[f] = aw_block_scales_at(job->scales, feature, job->first_term);
        if (format == AW_F8_E4M3 && rest > 0) {
            pad_block(c.from[f] + job->terms - rest, rest, last[f]);
        }
    }
    UNROLLED for (int i = 0; i < TILE_SUMS; i++) { totals[i] = (vector){0}; }
    for (const float *end = c.inputs + job->terms; c.inputs < end;) {
        if (format == AW_F8_E4M3 && end - c.inputs < AW_FP8_BLOCK) {
            UNROLLED for (int f = 0; f < features; f++) { c.from[f] = last[f]; }
            c.way.record_at = 0;
        }
        add_group(format, rows, &c, totals);
    }
}

INSTANCE void multiply_dot_tile(aw_dtype dtype, int rows, const dot_job *job, int64_t first) {
    vector sums[TILE_SUMS];
    if (is_quantised(dtype)) {
        add_groups(dtype, rows, job, first, sums);
    } else {
        add_lines(dtype, rows, job, first, sums);
    }
    end_dots(rows, dot_features(dtype, rows), sums, job->sums + first, job->run_features);
}

INSTANCE void multiply_dot_tiles(aw_dtype dtype, int rows, dot_job *job) {
    for (int64_t step = job->first_step; step < job->end_step; step++) {
        aim_fetch(job, step);
        for (int64_t run = 0; run < RUNS; run += dot_features(dtype, rows)) {
            multiply_dot_tile(dtype, rows, job, run * job->run_features + step);
        }
    }
}

INSTANCE void multiply_dot_rows(aw_dtype dtype, int rows, dot_job *job) {
    UNROLLED for (int count = 1; count <= most_dot_rows(dtype); count++) {
        if (rows == count) {
            multiply_dot_tiles(dtype, count, job);
        }
    }
}

/* Apart, so that the compiler shares out the registers for these alone. */
static __attribute__((noinline)) void multiply_quantised_rows(int rows, dot_job *job) {
    FOR_FORMAT(job->weights.dtype, multiply_dot_rows, rows, job);
}

static void multiply_band(const aw_slice *s, dot_job job) {
    const bool quantised = is_quantised(s->weights.dtype);
    const int tiles = (int)aw_ceil_div(s->rows, most_dot_rows(s->weights.dtype));
    const int64_t together = aw_rows_together(s->weights.dtype);
    const int64_t step_bytes =
        quantised ? aw_bytes_along(s->weights, AW_RECORD_COLUMNS) / together / RECORD_UNITS
                  : LINE_BYTES;
    job.fetch_step = (uintptr_t)aw_ceil_div(step_bytes, tiles);
    for (int64_t word = 0; word * WORD_TERMS < s->terms; word += PIECE_WORDS) {
        job.weights = aw_cpu_corner(s->weights, 0, word * WORD_TERMS);
        job.terms = aw_min(s->terms - word * WORD_TERMS, (int64_t)PIECE_WORDS * WORD_TERMS);
        job.first_term = word * WORD_TERMS;
        job.piece_at = (uintptr_t)(job.weights.data - s->weights.data);
        job.share =
            (uintptr_t)aw_ceil_div(aw_bytes_along(job.weights, job.terms), together * tiles);
        for (int t = 0; t < tiles; t++) {
            const int64_t row = first_of_tile((int)s->rows, tiles, t);
            const int rows = first_of_tile((int)s->rows, tiles, t + 1) - (int)row;
            job.inputs = s->inputs + row * AW_STREAMED_STRIDE + word;
            job.sums = s->sums + row * AW_SUMS_STRIDE;
            if (quantised) {
                multiply_quantised_rows(rows, &job);
            } else {
                FOR_TYPE(job.weights.dtype, multiply_dot_rows, rows, &job);
            }
        }
    }
}

static void dots(const aw_slice *s) {
    /* The first row of an int4 band reads from all along it, so the whole is fetched before. */
    const int64_t together = aw_rows_together(s->weights.dtype);
    const bool few = s->rows <= FEW_ROWS && together == 1;
    const int64_t band = few ? 1 : aw_max(BAND_STEPS, together);
    dot_job job = {.scales = s->scales,
                   .features = s->features,
                   .run_features = aw_round_up(aw_ceil_div(s->features, RUNS), together),
                   .slice_bytes = (uintptr_t)aw_bytes_along(s->weights, s->terms)};
    for (; job.first_step < job.run_features; job.first_step = job.end_step) {
        job.end_step = aw_min(job.first_step + band, job.run_features);
        job.fetch_row = (uintptr_t)(job.end_step * s->weights.row_bytes);
        if (few || (job.end_step == job.run_features && !s->next)) {
            job.fetch_row = (uintptr_t)(job.first_step * s->weights.row_bytes + NEAR_BYTES);
        } else if (job.end_step == job.run_features) {
            job.fetch_row = (uintptr_t)s->next - (uintptr_t)s->weights.data;
        }
        multiply_band(s, job);
    }
}
