#include "cpu/multiply.h"

#include "core/elements.h"

#include <string.h>

/* The most inputs for which reading weights along their features beats gathering them. */
enum { MOST_FOR_COLUMNS = 48, MOST_FOR_SHORT_COLUMNS = 12 };

_Static_assert((int)MOST_FOR_COLUMNS <= AW_STREAMED_ROWS, "the inputs fit");

/* Whether the unquantised terms from `first` on are a short sum, as in lanes.h. */
static bool is_short_sum(const aw_block *b, int64_t first) {
    return b->terms <= AW_SHORT_TERMS || b->terms - first < aw_line_terms(b->weights.values.dtype);
}

static bool suits_numbers(const aw_block *b) {
    const aw_dtype dtype = b->weights.values.dtype;
    return b->decodes && b->terms % AW_RUN_TERMS == 0 &&
           (dtype == AW_INT4_G128 ||
            (AW_IS_BYTES(dtype) && 1 << b->weights.scales.column_shift == AW_RUN_TERMS));
}

/* For the terms from `first` on. The loops among which the rows and the layout choose give the same
 * bits. */
static const aw_loop *loop_for(const aw_loops *loops, aw_cpu_matrix weights, const aw_block *b,
                               int64_t first) {
    const int64_t rows = b->rows;
    if (AW_IS_QUANTISED(weights.dtype)) {
        const aw_loop *few =
            AW_IS_INT4(weights.dtype) ? &loops->int4_numbers : &loops->byte_numbers;
        return few->multiply && suits_numbers(b) ? few : &loops->panels;
    }
    const bool is_short = is_short_sum(b, first);
    if (aw_has_dense_rows(weights) && !is_short && rows <= loops->most_for_dots) {
        return &loops->dots;
    }
    if (!aw_has_dense_rows(weights) && aw_has_dense_columns(weights) &&
        rows <= (is_short ? MOST_FOR_SHORT_COLUMNS : MOST_FOR_COLUMNS)) {
        return is_short ? &loops->short_columns : &loops->columns;
    }
    return is_short ? &loops->short_chains : &loops->chains;
}

/* With more inputs for each matrix, staging them counts for more than reading the weights. */
enum { FEW_ROWS = 20 };

/* More tasks even out the threads, but a narrow one stages the same inputs for less work, and
 * reads shorter runs of weights. Its first ones are not fetched ahead, which costs panels most. */
static int64_t tasks_a_thread(aw_weight_set weights, int threads) {
    enum { DOTS_TASKS = 16, PANEL_TASKS = 4, LEAST_TASK_BYTES = 192 << 10 };
    const aw_dtype dtype = weights.layout.dtype;
    if (weights.rows > FEW_ROWS) {
        return PANEL_TASKS;
    }
    if (!AW_IS_QUANTISED(dtype) && weights.layout.column_stride != 1) {
        return 1;
    }
    const double bytes = (double)weights.count * (double)weights.features * (double)weights.terms *
                         aw_bytes_per_weight(dtype);
    int64_t tasks = AW_IS_QUANTISED(dtype) ? PANEL_TASKS : DOTS_TASKS;
    while (tasks > 1 && bytes < (double)(threads * tasks) * LEAST_TASK_BYTES) {
        tasks /= 2;
    }
    return tasks;
}

int64_t aw_task_features(aw_weight_set weights, int64_t most, int threads) {
    const int64_t tasks = threads > 1 ? threads * tasks_a_thread(weights, threads) : 1;
    const int64_t parts =
        aw_max(aw_ceil_div(tasks, weights.count), aw_ceil_div(weights.features, most));
    const bool by_dots = weights.rows <= FEW_ROWS && !AW_IS_QUANTISED(weights.layout.dtype);
    return aw_round_up(aw_ceil_div(weights.features, parts),
                       by_dots ? AW_FEATURE_STEP / 2 : AW_FEATURE_STEP);
}

/* Some terms of a row, from place `first` of an activation order, as floats. */
static aw_cpu_matrix put_in_order(aw_cpu_matrix row, const aw_scales *order, int64_t columns,
                                  int64_t first, int64_t terms, float *to) {
    const int32_t *sources = (const int32_t *)order->data + first * order->column_stride;
    for (int64_t i = 0; i < terms; i++) {
        const int64_t source = aw_min((uint32_t)sources[i * order->column_stride], columns - 1);
        to[i] = aw_load_float(row.data + source * row.column_bytes, row.dtype, 0);
    }
    return (aw_cpu_matrix){(char *)to, AW_F32, 0, sizeof *to};
}

static void stage_inputs(const aw_loop *loop, const aw_block *b, const aw_slice *slice,
                         aw_scratch *scratch) {
    for (int64_t i = 0; i < b->rows; i++) {
        const aw_cpu_matrix row = aw_cpu_corner(b->inputs, b->row_of ? b->row_of[i] : i, 0);
        loop->stage(aw_is_ordered(&slice->scales)
                        ? put_in_order(row, &slice->scales, b->terms, slice->first_term,
                                       slice->terms, scratch->panel)
                        : aw_cpu_corner(row, 0, slice->first_term),
                    slice->terms, i, b->rows, scratch->inputs);
    }
}

/* NVFP4's, which the loops leave out. Without terms there is no record to hold one. */
static void apply_global_scales(aw_cpu_matrix weights, const aw_block *b, int64_t first,
                                aw_scratch *scratch) {
    if (!weights.data || weights.dtype != AW_NVFP4 || b->terms == 0) {
        return;
    }
    for (int64_t f = 0; f < b->features; f += AW_ROW_TILE) {
        float scale;
        memcpy(&scale, aw_cpu_corner(weights, f, 0).data + AW_GLOBAL_SCALE_OFFSET, sizeof scale);
        for (int64_t i = 0; i < b->rows; i++) {
            for (int64_t row = 0; row < AW_ROW_TILE; row++) {
                scratch->sums[i][first + f + row] *= scale;
            }
        }
    }
}

static bool is_same_order(const aw_scales *a, const aw_scales *b) {
    return !aw_is_ordered(a) || (a->data == b->data && a->column_stride == b->column_stride);
}

/* As many as keep the inputs in the second-level cache, where the loop leaves a choice. */
static int64_t slice_terms(const aw_loops *loops, const aw_loop *loop, const aw_block *b,
                           int64_t most_words, int64_t first) {
    enum { CACHED_ROWS = 32, CACHED_WORDS = CACHED_ROWS * AW_PIECE_WORDS };
    const int64_t left = b->terms - first;
    const aw_dtype dtype = b->weights.values.dtype;
    if (loop == &loops->panels) {
        const int64_t runs = aw_max(CACHED_WORDS / AW_RUN_TERMS / b->rows, 2);
        return aw_min(left, aw_min(runs * AW_RUN_TERMS, most_words));
    }
    if (AW_IS_QUANTISED(dtype)) {
        return aw_min(left, most_words);
    }
    const int64_t whole = is_short_sum(b, first) ? left : left - left % aw_line_terms(dtype);
    const int64_t words = b->rows > CACHED_ROWS ? aw_min(most_words, AW_PIECE_WORDS) : most_words;
    return aw_min(whole, words * loops->word_terms);
}

static void take_weights(aw_slice *slice, const aw_cpu_weights *weights, float *sums) {
    slice->weights = aw_cpu_corner(weights->values, 0, slice->first_term);
    slice->scales = weights->scales;
    slice->sums = sums;
}

void aw_multiply(const aw_loops *loops, const aw_block *b, aw_scratch *scratch) {
    const bool two = b->second.values.data != NULL;
    const size_t sums_bytes = (size_t)aw_round_up(b->features, AW_FEATURE_STEP) * sizeof(float);
    for (int64_t i = 0; i < b->rows; i++) {
        memset(scratch->sums[i], 0, sums_bytes);
        if (two) {
            memset(scratch->sums[i] + AW_SECOND_SUMS, 0, sums_bytes);
        }
    }
    if (loops->general && b->weights.values.dtype != AW_BF16) {
        loops = loops->general;
    }
    aw_slice slice = {.inputs = scratch->inputs,
                      .panel = scratch->panel,
                      .rows = b->rows,
                      .features = b->features};
    for (; slice.first_term < b->terms; slice.first_term += slice.terms) {
        const aw_loop *first = loop_for(loops, b->weights.values, b, slice.first_term);
        const aw_loop *second =
            two ? loop_for(loops, b->second.values, b, slice.first_term) : first;
        const int64_t most_words = aw_min(first->most_words, second->most_words);
        slice.terms = slice_terms(loops, first, b, most_words, slice.first_term);
        take_weights(&slice, &b->weights, (float *)scratch->sums);
        stage_inputs(first, b, &slice, scratch);
        if (two) {
            slice.next = aw_cpu_corner(b->second.values, 0, slice.first_term).data;
            first->multiply(&slice);
            take_weights(&slice, &b->second, (float *)scratch->sums + AW_SECOND_SUMS);
            if (second != first || !is_same_order(&slice.scales, &b->weights.scales)) {
                stage_inputs(second, b, &slice, scratch);
            }
        }
        const int64_t end = slice.first_term + slice.terms;
        slice.next = end < b->terms ? aw_cpu_corner(b->weights.values, 0, end).data : b->next;
        second->multiply(&slice);
    }
    apply_global_scales(b->weights.values, b, 0, scratch);
    apply_global_scales(b->second.values, b, AW_SECOND_SUMS, scratch);
}
