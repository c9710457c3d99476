/* Part of template.h: dot products of a few inputs with weights that are read where they lie.
 *
 * A tile is up to DOT_ROWS inputs by two or four weight rows, with a vector of partial sums for
 * each pair. It takes a piece of the terms that lets its inputs stay in the first-level cache while
 * a band of weight rows passes. The tiles of one band share out the fetching of the next, so that
 * memory is kept evenly busy however many inputs there are.
 *
 * A core reads fastest from several long runs of addresses. So the features are cut into RUNS runs,
 * and a band takes the next rows of each. */
#include "cpu/loops/words.h"

enum {
    RUNS = 4,
    BAND_STEPS = 4,
    PIECE_WORDS = 1024,
    /* So few inputs mostly wait for memory. They go row by row, and fetch only a little ahead. */
    FEW_ROWS = 3,
    NEAR_BYTES = 1024
};

/* A piece of a band, and some inputs. */
typedef struct dot_job {
    aw_cpu_matrix weights;
    const float *inputs;
    float *sums;
    int64_t features, terms;
    int64_t run_features;
    int64_t first_step, end_step; /* within each run */
    /* Fetching goes straight through each run, which the processor's own prefetcher then follows.
     * These offsets are from the run's start, modulo 2^64. */
    uintptr_t fetch_row, fetch_at, slice_bytes;
    uintptr_t piece_at;
    uintptr_t share;      /* of the piece's bytes, that one tile fetches */
    uintptr_t fetch_step; /* and of a line's */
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

/* Beside the sums, the registers hold the weights, an input and a constant. */
INSTANCE int dot_features(int rows) { return 4 * rows + 6 <= REGISTERS ? 4 : 2; }

INSTANCE void add_dots(int rows, vector *sums, const vector *weights, const float *inputs) {
    UNROLLED for (int64_t i = 0; i < rows; i++) {
        const vector input = load(inputs + i * AW_STREAMED_STRIDE);
        UNROLLED for (int f = 0; f < dot_features(rows); f++) {
            vector *sum = &sums[i * dot_features(rows) + f];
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

INSTANCE void end_dots(int rows, const vector *sums, float *to, int64_t feature_step) {
    const int features = dot_features(rows);
    UNROLLED for (int first = 0; first < rows * features; first += 4) {
        const quad four = sum_four(sums + first);
        const int64_t end = aw_min(first + 4, (int64_t)rows * features);
        UNROLLED for (int64_t i = first; i < end; i++) {
            to[i / features * AW_SUMS_STRIDE + i % features * feature_step] += four[i - first];
        }
    }
}

INSTANCE void multiply_dot_tile(aw_dtype dtype, int rows, const dot_job *job, int64_t first) {
    const int features = dot_features(rows);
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
    vector sums[DOT_ROWS * 4] = {{0}};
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
            add_dots(rows, sums, weights, inputs);
            inputs += LANES;
        }
    }
    for (int64_t step = 0; at + step * vector_bytes(dtype) < bytes; step++) {
        add_dots(rows, sums, last[step], inputs + step * LANES);
    }
    end_dots(rows, sums, job->sums + first, job->run_features);
}

INSTANCE void multiply_dot_tiles(aw_dtype dtype, int rows, dot_job *job) {
    for (int64_t step = job->first_step; step < job->end_step; step++) {
        aim_fetch(job, step);
        for (int64_t run = 0; run < RUNS; run += dot_features(rows)) {
            multiply_dot_tile(dtype, rows, job, run * job->run_features + step);
        }
    }
}

INSTANCE void multiply_dot_rows(aw_dtype dtype, int rows, dot_job *job) {
    UNROLLED for (int count = 1; count <= DOT_ROWS; count++) {
        if (rows == count) {
            multiply_dot_tiles(dtype, count, job);
        }
    }
}

static void multiply_band(const aw_slice *s, dot_job job) {
    const int tiles = (int)aw_ceil_div(s->rows, DOT_ROWS);
    job.fetch_step = (uintptr_t)aw_ceil_div(LINE_BYTES, tiles);
    for (int64_t word = 0; word * WORD_TERMS < s->terms; word += PIECE_WORDS) {
        job.weights = aw_cpu_corner(s->weights, 0, word * WORD_TERMS);
        job.terms = aw_min(s->terms - word * WORD_TERMS, (int64_t)PIECE_WORDS * WORD_TERMS);
        job.piece_at = (uintptr_t)(job.weights.data - s->weights.data);
        job.share = (uintptr_t)aw_ceil_div(job.terms * job.weights.column_bytes, tiles);
        for (int t = 0; t < tiles; t++) {
            const int64_t row = first_of_tile((int)s->rows, tiles, t);
            const int rows = first_of_tile((int)s->rows, tiles, t + 1) - (int)row;
            job.inputs = s->inputs + row * AW_STREAMED_STRIDE + word;
            job.sums = s->sums + row * AW_SUMS_STRIDE;
            FOR_TYPE(job.weights.dtype, multiply_dot_rows, rows, &job);
        }
    }
}

static void dots(const aw_slice *s) {
    const bool few = s->rows <= FEW_ROWS;
    const int64_t band = few ? 1 : BAND_STEPS;
    dot_job job = {.features = s->features,
                   .run_features = aw_ceil_div(s->features, RUNS),
                   .slice_bytes = (uintptr_t)(s->terms * s->weights.column_bytes)};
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
