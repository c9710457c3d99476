#include "cpu/multiply.h"

#include "core/elements.h"

#include <string.h>

/* From about here on, turning the weights into panels costs less than it saves. Int4 and FP4 are
 * turned while they are packed, which costs little. */
enum { DOTS_ROWS = 20, PACKED_DOTS_ROWS = 3, COLUMNS_ROWS = 6 };

aw_method aw_method_for(const aw_loops *loops, aw_matrices_view weights, double rows) {
    if (loops->general && (weights.dtype != AW_BF16 || weights.column_stride != 1)) {
        loops = loops->general;
    }
    const bool dense_rows = weights.column_stride == 1 || AW_IS_QUANTISED(weights.dtype);
    if (dense_rows && rows <= (AW_IS_PACKED(weights.dtype) ? PACKED_DOTS_ROWS : DOTS_ROWS)) {
        return (aw_method){loops, loops->dots, false, AW_STREAMED_ROWS};
    }
    if (!dense_rows && weights.row_stride == 1 && rows <= COLUMNS_ROWS) {
        return (aw_method){loops, loops->columns, false, AW_STREAMED_ROWS};
    }
    return (aw_method){loops, loops->panels, true, AW_BLOCKED_ROWS};
}

/* More tasks even out the threads, but a narrow one stages the same inputs for less work, and
 * reads shorter runs of weights. Its first block is not fetched ahead, which costs packed ones
 * most. */
static int64_t tasks_a_thread(aw_method method, aw_dtype dtype, double thread_bytes) {
    enum { MOST_TASKS = 16, PACKED_TASKS = 4, BLOCKED_TASKS = 4, LEAST_TASK_BYTES = 192 << 10 };
    if (method.loop != method.loops->dots) {
        return method.blocked ? BLOCKED_TASKS : 1;
    }
    int64_t tasks = AW_IS_PACKED(dtype) ? PACKED_TASKS : MOST_TASKS;
    while (tasks > 1 && thread_bytes < (double)tasks * LEAST_TASK_BYTES) {
        tasks /= 2;
    }
    return tasks;
}

int64_t aw_task_features(aw_method method, aw_weight_set weights, int64_t most, int threads) {
    const double bytes = (double)weights.count * (double)weights.features * (double)weights.terms *
                         aw_bytes_per_weight(weights.dtype);
    const int64_t tasks =
        threads > 1 ? threads * tasks_a_thread(method, weights.dtype, bytes / threads) : 1;
    const int64_t parts =
        aw_max(aw_ceil_div(tasks, weights.count), aw_ceil_div(weights.features, most));
    /* Each of the four runs of `dots` takes whole row tiles. */
    const bool whole_step = method.blocked || AW_IS_PACKED(weights.dtype);
    return aw_round_up(aw_ceil_div(weights.features, parts),
                       whole_step ? AW_FEATURE_STEP : AW_FEATURE_STEP / 2);
}

/* As aw_loops' stage, from term `first` of an activation order. */
static void stage_in_order(aw_cpu_matrix row, const aw_scales *order, int64_t columns,
                           int64_t first, int64_t terms, float *words) {
    const int32_t *sources = (const int32_t *)order->data + first * order->column_stride;
    for (int64_t i = 0; i < terms; i++) {
        const int64_t source = aw_min((uint32_t)sources[i * order->column_stride], columns - 1);
        words[i] = aw_load_float(row.data + source * row.column_bytes, row.dtype, 0);
    }
    memset(words + terms, 0, (size_t)(aw_round_up(terms, AW_STAGED_TERMS) - terms) * sizeof *words);
}

static void stage_inputs(aw_method method, const aw_block *b, const aw_scales *scales,
                         int64_t first, int64_t terms, aw_scratch *scratch) {
    const aw_loops *loops = method.loops;
    const bool quantised = AW_IS_QUANTISED(b->weights.values.dtype);
    void (*stage)(aw_cpu_matrix, int64_t, float *) = loops->stage;
    if (method.loop == loops->dots && !quantised) {
        stage = loops->stage_for_dots;
    } else if (method.loop == loops->dots && AW_IS_FP4(b->weights.values.dtype)) {
        stage = loops->stage_for_fp4_dots;
    }
    const int64_t staged = aw_round_up(terms, AW_STAGED_TERMS);
    for (int64_t i = 0; i < b->rows; i++) {
        float *words = method.blocked ? scratch->inputs.blocked[i] : scratch->inputs.streamed[i];
        const aw_cpu_matrix row = aw_cpu_corner(b->inputs, b->row_of ? b->row_of[i] : i, 0);
        if (aw_is_ordered(scales)) {
            stage_in_order(row, scales, b->terms, first, terms, words);
        } else {
            stage(aw_cpu_corner(row, 0, first), terms, words);
        }
        if (quantised && staged % AW_RECORD_COLUMNS != 0) {
            memset(words + staged, 0,
                   (size_t)(AW_RECORD_COLUMNS - staged % AW_RECORD_COLUMNS) * sizeof *words);
        }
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

/* Gives the slice its weights. */
static void multiply_slice(aw_method method, const aw_cpu_weights *weights, aw_slice slice) {
    slice.weights = aw_cpu_corner(weights->values, 0, slice.first_term);
    slice.scales = weights->scales;
    method.loop(&slice);
}

static bool is_same_order(const aw_scales *a, const aw_scales *b) {
    return a->data == b->data && a->column_stride == b->column_stride;
}

void aw_multiply(aw_method method, const aw_block *b, aw_scratch *scratch) {
    const size_t sums_bytes = (size_t)aw_round_up(b->features, AW_FEATURE_STEP) * sizeof(float);
    for (int64_t i = 0; i < b->rows; i++) {
        memset(scratch->sums[i], 0, sums_bytes);
        if (b->second.values.data) {
            memset(scratch->sums[i] + AW_SECOND_SUMS, 0, sums_bytes);
        }
    }
    const int64_t depth =
        (int64_t)(method.blocked ? AW_BLOCKED_WORDS : AW_STREAMED_WORDS) * method.loops->word_terms;
    for (int64_t first = 0; first < b->terms; first += depth) {
        const char *next = first + depth < b->terms
                               ? aw_cpu_corner(b->weights.values, 0, first + depth).data
                               : b->next;
        aw_slice slice = {.inputs = (const float *)&scratch->inputs,
                          .sums = (float *)scratch->sums,
                          .panel = scratch->panel,
                          .rows = b->rows,
                          .features = b->features,
                          .first_term = first,
                          .terms = aw_min(depth, b->terms - first)};
        stage_inputs(method, b, &b->weights.scales, first, slice.terms, scratch);
        const aw_cpu_weights *last = &b->weights;
        if (b->second.values.data) {
            last = &b->second;
            slice.next = aw_cpu_corner(last->values, 0, first).data;
            multiply_slice(method, &b->weights, slice);
            slice.sums += AW_SECOND_SUMS;
            if (aw_is_ordered(&last->scales) && !is_same_order(&last->scales, &b->weights.scales)) {
                stage_inputs(method, b, &last->scales, first, slice.terms, scratch);
            }
        }
        slice.next = next;
        multiply_slice(method, last, slice);
    }
    apply_global_scales(b->weights.values, b, 0, scratch);
    apply_global_scales(b->second.values, b, AW_SECOND_SUMS, scratch);
}
