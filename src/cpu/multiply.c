#include "cpu/multiply.h"

#include <string.h>

/* From about here on, turning the weights into panels costs less than it saves. */
enum { DOTS_ROWS = 20, COLUMNS_ROWS = 6 };

aw_method aw_method_for(const aw_loops *loops, aw_matrices_view weights, double rows) {
    if (loops->general && (weights.dtype != AW_BF16 || weights.column_stride != 1)) {
        loops = loops->general;
    }
    if (weights.column_stride == 1 && rows <= DOTS_ROWS) {
        return (aw_method){loops, loops->dots, false, AW_STREAMED_ROWS};
    }
    if (weights.column_stride != 1 && weights.row_stride == 1 && rows <= COLUMNS_ROWS) {
        return (aw_method){loops, loops->columns, false, AW_STREAMED_ROWS};
    }
    return (aw_method){loops, loops->panels, true, AW_BLOCKED_ROWS};
}

/* More tasks even out the threads, but a narrow one stages the same inputs for less work, and
 * reads shorter runs of weights. */
static int64_t tasks_a_thread(aw_method method, double thread_bytes) {
    enum { MOST_TASKS = 16, BLOCKED_TASKS = 4, LEAST_TASK_BYTES = 192 << 10 };
    if (method.loop != method.loops->dots) {
        return method.blocked ? BLOCKED_TASKS : 1;
    }
    int64_t tasks = MOST_TASKS;
    while (tasks > 1 && thread_bytes < (double)tasks * LEAST_TASK_BYTES) {
        tasks /= 2;
    }
    return tasks;
}

int64_t aw_task_features(aw_method method, aw_weight_set weights, int64_t most, int threads) {
    const double bytes =
        (double)weights.count * (double)weights.features * (double)weights.row_bytes;
    const int64_t tasks = threads > 1 ? threads * tasks_a_thread(method, bytes / threads) : 1;
    const int64_t parts =
        aw_max(aw_ceil_div(tasks, weights.count), aw_ceil_div(weights.features, most));
    return aw_round_up(aw_ceil_div(weights.features, parts),
                       method.blocked ? AW_FEATURE_STEP : AW_FEATURE_STEP / 2);
}

static void stage_inputs(aw_method method, const aw_block *b, int64_t first, int64_t terms,
                         aw_scratch *scratch) {
    for (int64_t i = 0; i < b->rows; i++) {
        method.loops->stage(aw_cpu_corner(b->inputs, b->row_of ? b->row_of[i] : i, first), terms,
                            method.blocked ? scratch->inputs.blocked[i]
                                           : scratch->inputs.streamed[i]);
    }
}

void aw_multiply(aw_method method, const aw_block *b, aw_scratch *scratch) {
    const size_t sums_bytes = (size_t)aw_round_up(b->features, AW_FEATURE_STEP) * sizeof(float);
    for (int64_t i = 0; i < b->rows; i++) {
        memset(scratch->sums[i], 0, sums_bytes);
        if (b->second.data) {
            memset(scratch->sums[i] + AW_SECOND_SUMS, 0, sums_bytes);
        }
    }
    const int64_t depth =
        (int64_t)(method.blocked ? AW_BLOCKED_WORDS : AW_STREAMED_WORDS) * method.loops->word_terms;
    for (int64_t first = 0; first < b->terms; first += depth) {
        const char *next =
            first + depth < b->terms ? aw_cpu_corner(b->weights, 0, first + depth).data : b->next;
        aw_slice slice = {.weights = aw_cpu_corner(b->weights, 0, first),
                          .inputs = (const float *)&scratch->inputs,
                          .sums = (float *)scratch->sums,
                          .panel = scratch->panel,
                          .rows = b->rows,
                          .features = b->features,
                          .terms = aw_min(depth, b->terms - first)};
        stage_inputs(method, b, first, slice.terms, scratch);
        if (b->second.data) {
            const aw_cpu_matrix second = aw_cpu_corner(b->second, 0, first);
            slice.next = second.data;
            method.loop(&slice);
            slice.weights = second;
            slice.sums += AW_SECOND_SUMS;
        }
        slice.next = next;
        method.loop(&slice);
    }
}
