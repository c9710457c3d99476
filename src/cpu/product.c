/* Dense and grouped products of any shape and strides, with no workspace. A task owns a block of y,
 * and ends each element when its whole sum is in. */
#include "cpu/product.h"

#include "core/elements.h"
#include "core/product.h"
#include "core/status.h"
#include "cpu/activation.h"

#include <string.h>

typedef struct job {
    aw_product product;
    const aw_loops *loops;
    int64_t task_rows, task_features;
    bool decodes;
} job;

typedef struct part {
    int64_t matrix; /* of the batch, or the group */
    int64_t row, rows, column, columns;
} part;

static const aw_loops *general_loops(const job *j) {
    return j->loops->general ? j->loops->general : j->loops;
}

static void end_rows(const job *j, const part *own, aw_scratch *scratch) {
    const aw_product *p = &j->product;
    const aw_loops *loops = general_loops(j);
    const aw_cpu_matrix y = aw_cpu_matrix_at(p->y, own->matrix);
    float *bias = scratch->inputs;
    float *before = scratch->inputs + AW_MOST_FEATURES;
    _Static_assert(2 * AW_MOST_FEATURES <= AW_INPUT_WORDS, "two rows of y fit the inputs' room");
    if (p->bias.dtype != AW_DTYPE_NONE) {
        loops->stage(aw_cpu_corner(aw_cpu_matrix_at(aw_matrices_of(&p->bias), 0), 0, own->column),
                     own->columns, bias);
    }
    for (int64_t i = 0; i < own->rows; i++) {
        const aw_cpu_matrix row = aw_cpu_corner(y, own->row + i, own->column);
        float *values = scratch->sums[i];
        if (p->alpha != 1) {
            for (int64_t f = 0; f < own->columns; f++) {
                values[f] *= p->alpha;
            }
        }
        if (p->beta != 0) {
            loops->stage(row, own->columns, before);
            aw_add_scaled(values, p->beta, before, own->columns);
        }
        if (p->bias.dtype != AW_DTYPE_NONE) {
            aw_add_scaled(values, 1, bias, own->columns);
        }
        for (int64_t f = 0; p->activation != AW_IDENTITY && f < own->columns; f++) {
            values[f] = aw_activate(p->activation, values[f], 1);
        }
        loops->store(values, own->columns, row);
    }
}

static void compute_part(const job *j, const part *own, aw_scratch *scratch) {
    const aw_product *p = &j->product;
    aw_block block = {
        .rows = own->rows, .features = own->columns, .terms = p->k, .decodes = j->decodes};
    if (p->k > 0) {
        block.inputs = aw_cpu_corner(aw_cpu_matrix_at(p->x, own->matrix), own->row, 0);
        block.weights = aw_cpu_weights_at(p->w, own->matrix, own->column);
    }
    aw_multiply(j->loops, &block, scratch);
    end_rows(j, own, scratch);
}

/* Tasks that follow each other share their weight rows. */
static part part_of_task(const job *j, int64_t index) {
    const aw_product *p = &j->product;
    const int64_t down = aw_ceil_div(p->m, j->task_rows);
    const int64_t across = aw_ceil_div(p->n, j->task_features);
    part own = {.matrix = index / down / across,
                .row = index % down * j->task_rows,
                .column = index / down % across * j->task_features};
    own.rows = aw_min(j->task_rows, p->m - own.row);
    own.columns = aw_min(j->task_features, p->n - own.column);
    return own;
}

static void run_dense_task(void *user, int64_t index, aw_scratch *scratch) {
    const part own = part_of_task(user, index);
    compute_part(user, &own, scratch);
}

static void clear_rows(const job *j, const part *own, int64_t first, aw_scratch *scratch) {
    const aw_loops *loops = general_loops(j);
    const aw_cpu_matrix y = aw_cpu_matrix_at(j->product.y, 0);
    memset(scratch->sums[0], 0, (size_t)own->columns * sizeof(float));
    for (int64_t row = first; row < own->row + own->rows; row++) {
        loops->store(scratch->sums[0], own->columns, aw_cpu_corner(y, row, own->column));
    }
}

/* Takes the groups that begin among the task's rows, and the parts of a longer group that do. So a
 * group is cut from its own first row on, and a small one reads its weight once. */
static void run_grouped_task(void *user, int64_t index, aw_scratch *scratch) {
    const job *j = user;
    const aw_product *p = &j->product;
    const part task = part_of_task(j, index);
    int64_t begin = 0;
    for (int64_t group = 0; group < p->batch && begin < task.row + task.rows; group++) {
        const int64_t offset =
            aw_load_integer(p->offsets.data, p->offsets.dtype, group * p->offsets.stride[0]);
        const int64_t end = aw_min(aw_max(offset, begin), p->m);
        const int64_t row = begin + aw_round_up(aw_max(task.row - begin, 0), j->task_rows);
        if (row < end) {
            const part own = {group, row, aw_min(j->task_rows, end - row), task.column,
                              task.columns};
            compute_part(j, &own, scratch);
        }
        begin = end;
    }
    if (p->zero_rest) {
        clear_rows(j, &task, aw_max(begin, task.row), scratch);
    }
}

/* The weights' side is the one that is streamed, and y is stored along it. */
static aw_product turned_to_suit(const aw_product *p) {
    return aw_min(p->m, p->n) < AW_FEATURE_STEP ? aw_with_fewer_rows(p) : aw_with_rows_of_y(p);
}

/* Returns the tasks for each part of the features, with `down` parts of the rows. */
static int64_t share_out(job *j, bool grouped, int64_t down, int threads) {
    const aw_product *p = &j->product;
    j->task_rows = grouped ? AW_MOST_ROWS : aw_ceil_div(p->m, down);
    const aw_weight_set weights = {aw_ceil_div(p->m, j->task_rows) * (grouped ? 1 : p->batch), p->n,
                                   p->k, p->w, (double)p->m / (double)(grouped ? p->batch : 1)};
    j->task_features = aw_task_features(weights, AW_MOST_FEATURES, threads);
    return weights.count;
}

void aw_cpu_multiply_all(aw_pool *pool, const aw_loops *loops, const aw_product *product,
                         bool invariant, aw_scratch *scratch) {
    const bool grouped = product->offsets.dtype != AW_DTYPE_NONE;
    job j = {.product = turned_to_suit(product), .loops = loops};
    const aw_product *p = &j.product;
    j.decodes = !invariant && p->m <= 2;
    const int threads = aw_threads_for(pool, (double)p->m * (double)p->n * (double)p->k *
                                                 (double)(grouped ? 1 : p->batch));
    int64_t down = aw_ceil_div(p->m, AW_MOST_ROWS);
    int64_t tasks = share_out(&j, grouped, down, threads);
    /* A task prepares both its inputs and its weights, which costs least if it is square. */
    while (!grouped && j.task_features < p->n && j.task_rows > 2 * j.task_features) {
        down *= 2;
        tasks = share_out(&j, grouped, down, threads);
    }
    aw_parallel_for(pool, tasks * aw_ceil_div(p->n, j.task_features),
                    grouped ? run_grouped_task : run_dense_task, &j, scratch);
}

aw_status aw_cpu_product(aw_pool *pool, const aw_loops *loops, const aw_problem *problem) {
    aw_scratch *scratch = NULL;
    AW_TRY(aw_borrow_scratch(pool, &scratch));
    aw_cpu_multiply_all(pool, loops, &problem->product, problem->invariant, scratch);
    aw_return_scratch(pool, scratch);
    return AW_OK;
}
