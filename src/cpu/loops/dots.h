/* Part of template.h: dot products of a few inputs with weights that are read where they lie.
 *
 * A tile is up to DOT_ROWS inputs by two or four weight rows, with a vector of partial sums for
 * each pair. It takes a piece of the terms that lets its inputs stay in the first-level cache while
 * a block of weight rows passes. The tiles of one block share out the fetching of the next, so that
 * memory is kept evenly busy however many inputs there are.
 *
 * A core reads fastest from several long runs of addresses. So the features are cut into runs,
 * and a block takes the next rows of each. Unquantised tiles of two weight rows get two runs, since
 * four would be fetched in bursts.
 *
 * Quantised numbers are summed as they are, and the scale of a group or block multiplies its sums.
 */
#include "cpu/loops/numbers.h"

enum {
    RUNS = 4,
    BLOCK_FEATURES = 16,
    PIECE_WORDS = 1024,
    PACKED_ROWS = 4,
    TILE_SUMS = DOT_ROWS * 4,
    /* So few inputs mostly wait for memory. They go row by row, and fetch only a little ahead. */
    FEW_ROWS = 3
};

_Static_assert(RUNS *PIECE_WORDS / 2 <= AW_PANEL_WORDS, "a step's piece fits the panel as fp16");

/* A piece of a block, and some inputs. */
typedef struct dot_job {
    aw_cpu_matrix weights;
    /* Of FP8 and int8: one step's rows as fp16, and the factors of their groups. */
    uint16_t (*numbers)[PIECE_WORDS];
    float (*factors)[PIECE_WORDS / AW_UNIT_COLUMNS];
    const char *lines[BLOCK_FEATURES]; /* of unquantised weights: the rows, by step and run */
    const float *inputs;
    float *sums;
    int64_t features, first_term, terms;
    int64_t runs, run_features;
    int64_t first_step, end_step; /* within each run */
    /* Fetching goes straight through each run, which the processor's own prefetcher then follows.
     * These offsets are from the run's start, modulo 2^64. */
    uintptr_t fetch_row, fetch_at, slice_bytes;
    uintptr_t piece_at;
    uintptr_t share;      /* of the piece's bytes, that one tile fetches */
    uintptr_t fetch_step; /* and of a line's, or half a quantised record's */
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

/* Beside the sums, the registers hold the weights, an input and a constant. Packed weights are
 * there widened too, and need more constants. */
INSTANCE int dot_features(aw_dtype dtype, int rows) {
    return 4 * rows + (is_packed(dtype) ? 12 : 6) <= REGISTERS ? 4 : 2;
}

INSTANCE int most_dot_rows(aw_dtype dtype) { return is_packed(dtype) ? PACKED_ROWS : DOT_ROWS; }

INSTANCE void clear_sums(int count, vector *sums) {
    UNROLLED for (int i = 0; i < count; i++) { sums[i] = (vector){0}; }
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

/* Past the end the last row, or row tile, is repeated, and its sums are not used. */
INSTANCE int64_t feature_of(const dot_job *job, int64_t run, int64_t step, int64_t together) {
    return aw_min(run * job->run_features + step, job->features - together);
}

INSTANCE void add_lines(aw_dtype dtype, int rows, const dot_job *job, int64_t run, int64_t step,
                        vector *sums) {
    const int features = dot_features(dtype, rows);
    const char *from[RUNS];
    UNROLLED for (int f = 0; f < features; f++) {
        from[f] = job->lines[(step - job->first_step) * job->runs + run + f];
    }
    const float *inputs = job->inputs;
    const float *end = inputs + aw_ceil_div(job->terms, WORD_TERMS);
    const uintptr_t gain = job->fetch_step - LINE_BYTES;
    uintptr_t ahead = job->ahead;
    do {
        UNROLLED for (int f = 0; f < features; f++) { prefetch((uintptr_t)from[f] + ahead); }
        UNROLLED for (int64_t part = 0; part < line_vectors(dtype); part++, inputs += LANES) {
            vector weights[RUNS];
            UNROLLED for (int f = 0; f < features; f++) {
                weights[f] = load_from_line(dtype, from[f], part);
            }
            add_dots(rows, features, sums, weights, inputs);
        }
        UNROLLED for (int f = 0; f < features; f++) {
            from[f] += LINE_BYTES;
            __asm__("" : "+r"(from[f])); /* or gcc would compute each address apart */
        }
        ahead += gain;
    } while (inputs < end);
}

/* Once for each record or block. */
INSTANCE uintptr_t fetch_record(int features, const char *const *from, uintptr_t ahead,
                                uintptr_t step) {
    UNROLLED for (int half = 0; half < 2; half++, ahead += step) {
        UNROLLED for (int f = 0; f < features; f++) { prefetch((uintptr_t)from[f] + ahead); }
    }
    return ahead;
}

/* The totals are to stay in memory, and leave the registers to a group's sums. */
INSTANCE void end_group(int rows, int features, const vector *sums, const vector *scales,
                        volatile vector *totals) {
    UNROLLED for (int f = 0; f < features; f++) {
        UNROLLED for (int i = f; i < rows * features; i += features) {
            totals[i] = multiply_add(totals[i], sums[i], scales[f]);
        }
    }
}

INSTANCE void add_byte_groups(int group_terms, int rows, const dot_job *job, int64_t run,
                              int64_t step, vector *totals) {
    const int features = dot_features(AW_F8_E4M3, rows);
    const char *from[RUNS];
    UNROLLED for (int f = 0; f < features; f++) {
        from[f] = job->weights.data + feature_of(job, run + f, step, 1) * job->weights.row_bytes;
    }
    const uint16_t *numbers = job->numbers[run];
    const float *inputs = job->inputs;
    uintptr_t ahead = job->ahead;
    for (int64_t group = 0, term = 0; term < job->terms; group++, term += group_terms) {
        if (term % AW_FP8_BLOCK == 0) {
            ahead = fetch_record(features, from, ahead, job->fetch_step);
        }
        vector sums[TILE_SUMS];
        vector factors[RUNS];
        clear_sums(rows * features, sums);
        for (const float *end = inputs + group_terms; inputs != end;) {
            UNROLLED for (int part = 0; part < UNIT_VECTORS;
                          part++, inputs += LANES, numbers += LANES) {
                UNROLLED for (int64_t f = 0; f < features; f++) {
                    factors[f] = widen(AW_F16, (const char *)(numbers + f * PIECE_WORDS));
                }
                add_dots(rows, features, sums, factors, inputs);
            }
            __asm__("" : "+r"(inputs)); /* or the group would be unrolled too */
        }
        UNROLLED for (int f = 0; f < features; f++) {
            factors[f] = broadcast(job->factors[run + f][group]);
        }
        end_group(rows, features, sums, factors, totals);
    }
}

INSTANCE void add_int4_unit(int rows, const char *const *row_tiles, int64_t at,
                            const zero_point *zeros, const float *inputs, vector *sums) {
    const int features = dot_features(ANY_INT4, rows);
    vector units[RUNS];
    vector numbers[RUNS];
    UNROLLED for (int f = 0; f < features; f++) { units[f] = load_int4(row_tiles[f] + at); }
    UNROLLED for (int part = 0; part < UNIT_VECTORS; part++, inputs += LANES) {
        UNROLLED for (int f = 0; f < features; f++) {
            numbers[f] = widen_int4(units[f], part, zeros[f]);
            if (rows == 1) { /* at once, which leaves registers for the constants */
                add_dots(1, 1, sums + f, numbers + f, inputs);
            }
        }
        if (rows > 1) {
            add_dots(rows, features, sums, numbers, inputs);
        }
    }
}

/* `row_tiles` are at the record. A group has 2^shift units. */
INSTANCE void add_int4_record(int rows, const char *const *row_tiles, int64_t row, int shift,
                              const float *inputs, vector *totals) {
    const int features = dot_features(ANY_INT4, rows);
    const int last = (1 << shift) - 1;
    zero_point zeros[RUNS] = {0};
    vector sums[TILE_SUMS];
    UNROLLED for (int64_t unit = 0; unit < RECORD_UNITS; unit++) {
        const int64_t word_at = AW_WORD_OFFSET(row, unit >> shift);
        if ((unit & last) == 0) {
            /* Bytes that aw_int4_pack did not write must not lead outside a table. */
            UNROLLED for (int f = 0; f < features; f++) {
                zeros[f] = zero_point_of(row_tiles[f][word_at] & (AW_ZERO_POINTS - 1));
            }
            clear_sums(rows * features, sums);
        }
        add_int4_unit(rows, row_tiles, AW_UNIT_OFFSET(row, unit), zeros,
                      inputs + unit * AW_UNIT_COLUMNS, sums);
        if (unit == RECORD_UNITS - 1 || (unit & last) == last) {
            vector scales[RUNS];
            UNROLLED for (int f = 0; f < features; f++) {
                scales[f] = scales_in(broadcast_word((const float *)(row_tiles[f] + word_at)));
            }
            end_group(rows, features, sums, scales, totals);
        }
    }
}

/* Blocks are too short to keep the sums of several features apart, so each is scaled at once. */
INSTANCE void add_fp4_unit(aw_dtype dtype, int rows, const char *unit, const char *scales,
                           const float *inputs, vector *totals) {
    const int features = dot_features(dtype, rows);
    const int parts = AW_BLOCK_COLUMNS(dtype) / LANES;
    vector numbers[UNIT_VECTORS];
    widen_fp4(unit, numbers);
    UNROLLED for (int64_t first = 0; first < UNIT_VECTORS; first += parts) {
        const vector scale = broadcast_fp4_scale(dtype, *scales++);
        UNROLLED for (int64_t i = 0; i < rows; i++) {
            const float *terms = inputs + i * AW_STREAMED_STRIDE + first * LANES;
            vector sum = numbers[first] * load(terms);
            UNROLLED for (int64_t part = 1; part < parts; part++) {
                sum = multiply_add(sum, numbers[first + part], load(terms + part * LANES));
            }
            totals[i * features] = multiply_add(totals[i * features], sum, scale);
        }
    }
}

INSTANCE void add_fp4_record(aw_dtype dtype, int rows, const char *const *row_tiles, int64_t row,
                             const float *inputs, vector *totals) {
    const int features = dot_features(dtype, rows);
    enum { ROW_BYTES = RECORD_UNITS * AW_UNIT_BYTES };
    _Alignas(LINE_BYTES) char nibbles[RUNS][ROW_BYTES];
    UNROLLED for (int f = 0; f < features; f++) {
        UNROLLED for (size_t at = 0; at < ROW_BYTES; at += sizeof(vector)) {
            put(nibbles[f] + at, fp4_nibbles(load(row_tiles[f] + row * ROW_BYTES + at)));
        }
    }
    UNROLLED for (int64_t unit = 0; unit < RECORD_UNITS; unit++) {
        const int64_t block = unit * AW_UNIT_COLUMNS / AW_BLOCK_COLUMNS(dtype);
        UNROLLED for (int f = 0; f < features; f++) {
            add_fp4_unit(dtype, rows, nibbles[f] + AW_UNIT_OFFSET(row, unit) % ROW_BYTES,
                         row_tiles[f] + AW_SCALE_OFFSET(row, block),
                         inputs + unit * AW_UNIT_COLUMNS, totals + f);
        }
    }
}

INSTANCE void add_records(aw_dtype known, bool fp4, int rows, const dot_job *job, int64_t run,
                          int64_t step, vector *totals) {
    const int features = dot_features(known, rows);
    const int64_t row = step % AW_ROW_TILE;
    const aw_dtype dtype = known == ANY_INT4 ? job->weights.dtype : known;
    const int64_t record_bytes = record_bytes_of(known, dtype);
    const char *row_tiles[RUNS];
    UNROLLED for (int f = 0; f < features; f++) {
        row_tiles[f] = job->weights.data +
                       feature_of(job, run + f, step - row, AW_ROW_TILE) * job->weights.row_bytes;
    }
    uintptr_t ahead = job->ahead + (uintptr_t)(row * job->weights.row_bytes);
    const float *end = job->inputs + job->terms;
    for (const float *inputs = job->inputs; inputs < end; inputs += AW_RECORD_COLUMNS) {
        ahead = fetch_record(features, row_tiles, ahead, job->fetch_step) - (uintptr_t)record_bytes;
        if (fp4) {
            add_fp4_record(known, rows, row_tiles, row, inputs, totals);
        } else {
            add_int4_record(rows, row_tiles, row, (int)dtype - AW_INT4_G32, inputs, totals);
        }
        UNROLLED for (int f = 0; f < features; f++) { row_tiles[f] += record_bytes; }
    }
}

INSTANCE void multiply_dot_tile(aw_dtype dtype, bool fp4, int rows, const dot_job *job, int64_t run,
                                int64_t step) {
    const int features = dot_features(dtype, rows);
    vector sums[TILE_SUMS];
    clear_sums((int)aw_round_up((int64_t)rows * features, 4), sums);
    if (is_bytes(dtype)) {
        add_byte_groups(dtype == AW_F8_E4M3 ? AW_FP8_BLOCK : AW_UNIT_COLUMNS, rows, job, run, step,
                        sums);
    } else if (is_packed(dtype)) {
        add_records(dtype, fp4, rows, job, run, step, sums);
    } else {
        add_lines(dtype, rows, job, run, step, sums);
    }
    end_dots(rows, features, sums, job->sums + run * job->run_features + step, job->run_features);
}

/* `fp4` repeats what the type says, because clang unrolls the loops over counts of rows before it
 * knows the type, and would find one with the code of both FP4 and int4 too long. */
INSTANCE void multiply_dot_tiles(aw_dtype dtype, bool fp4, int rows, dot_job *job) {
    const int features = dot_features(dtype, rows);
    const int64_t runs = features == RUNS || AW_IS_QUANTISED(dtype) ? RUNS : job->runs;
    for (int64_t step = job->first_step; step < job->end_step; step++) {
        aim_fetch(job, step);
        for (int64_t run = 0; run < runs; run += features) {
            multiply_dot_tile(dtype, fp4, rows, job, run, step);
        }
    }
}

INSTANCE void multiply_dot_rows(aw_dtype dtype, int rows, dot_job *job) {
    const int most = most_dot_rows(dtype);
#ifdef __clang__
    const int last = DOT_ROWS; /* it unrolls only to a plain bound, of which gcc 9 would warn */
#else
    const int last = most;
#endif
    UNROLLED for (int count = 1; count <= last; count++) {
        if (rows == count && count <= most) {
            multiply_dot_tiles(dtype, false, count, job);
        }
    }
}

INSTANCE void multiply_fp4_rows(aw_dtype dtype, int rows, dot_job *job) {
    UNROLLED for (int count = 1; count <= PACKED_ROWS; count++) {
        if (rows == count) {
            multiply_dot_tiles(dtype, true, count, job);
        }
    }
}

/* Apart, so that the compiler shares out the registers for each alone. */
/* Once they are fp16, bytes differ only in their groups. These types stand for 128 and 32. */
static __attribute__((noinline)) void multiply_byte_rows(int rows, dot_job *job) {
    multiply_dot_rows(AW_F8_E4M3, rows, job);
}

static __attribute__((noinline)) void multiply_g32_byte_rows(int rows, dot_job *job) {
    multiply_dot_rows(AW_INT8_CHANNEL, rows, job);
}

static __attribute__((noinline)) void multiply_int4_rows(int rows, dot_job *job) {
    multiply_dot_rows(ANY_INT4, rows, job);
}

static __attribute__((noinline)) void multiply_mxfp4_rows(int rows, dot_job *job) {
    multiply_fp4_rows(AW_MXFP4, rows, job);
}

static __attribute__((noinline)) void multiply_nvfp4_rows(int rows, dot_job *job) {
    multiply_fp4_rows(AW_NVFP4, rows, job);
}

/* Decoding with the usual groups, which is a tenth faster for knowing them. */
static __attribute__((noinline)) void multiply_g128_row(dot_job *job) {
    multiply_dot_tiles(AW_INT4_G128, false, 1, job);
}

INSTANCE void multiply_packed_rows(int rows, dot_job *job) {
    const aw_dtype dtype = job->weights.dtype;
    if (dtype == AW_MXFP4) {
        multiply_mxfp4_rows(rows, job);
    } else if (dtype == AW_NVFP4) {
        multiply_nvfp4_rows(rows, job);
    } else if (dtype == AW_INT4_G128 && rows == 1) {
        multiply_g128_row(job);
    } else {
        multiply_int4_rows(rows, job);
    }
}

static void multiply_piece(const aw_slice *s, int tiles, dot_job *job) {
    for (int t = 0; t < tiles; t++) {
        const int64_t row = first_of_tile((int)s->rows, tiles, t);
        const int rows = first_of_tile((int)s->rows, tiles, t + 1) - (int)row;
        job->inputs = s->inputs + row * AW_STREAMED_STRIDE + job->first_term / WORD_TERMS;
        job->sums = s->sums + row * AW_SUMS_STRIDE;
        if (is_bytes(s->weights.dtype)) {
            (1 << s->scales.column_shift == AW_FP8_BLOCK ? multiply_byte_rows
                                                         : multiply_g32_byte_rows)(rows, job);
        } else if (is_packed(s->weights.dtype)) {
            multiply_packed_rows(rows, job);
        } else {
            FOR_TYPE(s->weights.dtype, multiply_dot_rows, rows, job);
        }
    }
}

/* Step by step, since the rows become fp16 once for all the tiles. */
static void multiply_byte_piece(const aw_slice *s, int tiles, dot_job *job) {
    const int64_t first = job->first_step;
    const int64_t end = job->end_step;
    for (int64_t step = first; step < end; step++) {
        for (int run = 0; run < RUNS; run++) {
            widen_bytes(s, feature_of(job, run, step, 1), job->first_term, job->terms,
                        job->numbers[run], job->factors[run]);
        }
        job->first_step = step;
        job->end_step = step + 1;
        multiply_piece(s, tiles, job);
    }
    job->first_step = first;
}

/* The tiles take whole lines, so a part of one is copied among zeros. */
static void multiply_lines(const aw_slice *s, int tiles, dot_job *job) {
    const aw_dtype dtype = s->weights.dtype;
    const char **row = job->lines;
    for (int64_t step = job->first_step; step < job->end_step; step++) {
        for (int64_t run = 0; run < job->runs; run++, row++) {
            *row = job->weights.data + feature_of(job, run, step, 1) * job->weights.row_bytes;
            if (job->terms < line_terms(dtype)) {
                char *line = (char *)s->panel + (row - job->lines) * LINE_BYTES;
                gather(dtype, *row, aw_cpu_element_bytes(dtype), job->terms, line_terms(dtype),
                       line);
                *row = line;
            }
        }
    }
    multiply_piece(s, tiles, job);
}

/* What is left over after the whole lines is a piece of its own. */
static int64_t piece_terms(aw_dtype dtype, int64_t left) {
    if (AW_IS_QUANTISED(dtype)) {
        /* Packed weights come here with few inputs, so longer ones fit the cache. */
        return aw_min(left, is_packed(dtype) ? 2 * PIECE_WORDS : PIECE_WORDS);
    }
    const int64_t whole = left - left % line_terms(dtype);
    return aw_min(whole > 0 ? whole : left, (int64_t)PIECE_WORDS * WORD_TERMS);
}

static void multiply_block(const aw_slice *s, int tiles, dot_job *job) {
    const aw_dtype dtype = s->weights.dtype;
    const int64_t together = aw_rows_together(dtype);
    job->fetch_at = 0;
    for (job->first_term = 0; job->first_term < s->terms; job->first_term += job->terms) {
        job->weights = aw_cpu_corner(s->weights, 0, job->first_term);
        job->terms = piece_terms(dtype, s->terms - job->first_term);
        job->piece_at = (uintptr_t)(job->weights.data - s->weights.data);
        job->share =
            (uintptr_t)aw_ceil_div(aw_bytes_along(job->weights, job->terms), together * tiles);
        if (is_bytes(dtype)) {
            multiply_byte_piece(s, tiles, job);
        } else if (is_packed(dtype)) {
            multiply_piece(s, tiles, job);
        } else {
            multiply_lines(s, tiles, job);
        }
    }
}

static void dots(const aw_slice *s) {
    const aw_dtype dtype = s->weights.dtype;
    const bool quantised = AW_IS_QUANTISED(dtype);
    const int tiles = (int)aw_ceil_div(s->rows, most_dot_rows(dtype));
    const int64_t runs = quantised ? RUNS : dot_features(dtype, (int)s->rows / tiles);
    /* Quantised weights are read in bursts, so a whole block of them is fetched before. */
    const int64_t together = aw_rows_together(dtype);
    const bool few = s->rows <= FEW_ROWS && runs == RUNS && !quantised;
    const int64_t block = few ? 1 : aw_max(BLOCK_FEATURES / runs, together);
    const int64_t step_bytes =
        is_packed(dtype) ? AW_RECORD_BYTES(dtype) / AW_ROW_TILE / 2 : LINE_BYTES;
    float factors[RUNS][PIECE_WORDS / AW_UNIT_COLUMNS];
    dot_job job = {.numbers = (uint16_t(*)[PIECE_WORDS])s->panel,
                   .factors = factors,
                   .features = s->features,
                   .runs = runs,
                   .run_features = aw_round_up(aw_ceil_div(s->features, runs), together),
                   .slice_bytes = (uintptr_t)aw_bytes_along(s->weights, s->terms),
                   .fetch_step = (uintptr_t)aw_ceil_div(step_bytes, tiles)};
    for (; job.first_step < job.run_features; job.first_step = job.end_step) {
        job.end_step = aw_min(job.first_step + block, job.run_features);
        job.fetch_row = (uintptr_t)(job.end_step * s->weights.row_bytes);
        if (few || (job.end_step == job.run_features && !s->next)) {
            job.fetch_row = (uintptr_t)(job.first_step * s->weights.row_bytes + NEAR_BYTES);
        } else if (job.end_step == job.run_features) {
            job.fetch_row = (uintptr_t)s->next - (uintptr_t)s->weights.data;
        }
        multiply_block(s, tiles, &job);
    }
}
