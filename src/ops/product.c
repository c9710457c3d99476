#include "ops/product.h"

void aw_begin_product(aw_call *call, aw_op op, const float *alpha, const float *beta) {
    call->problem = (aw_problem){
        .op = op,
        .product = {.alpha = alpha ? *alpha : 1, .beta = beta ? *beta : 0},
    };
}

static bool rows_continue(const aw_matrices_view *view, int64_t rows) {
    return !view->pointers && (rows == 1 || view->batch_stride == rows * view->row_stride);
}

/* A batch with one weight and evenly spaced rows is one product, which reads the weight once. */
static void merge_batch(aw_product *p) {
    const bool one_weight =
        !p->w.pointers && p->w.batch_stride == 0 && p->w.scales.batch_stride == 0;
    if (p->batch == 1 || !one_weight || !rows_continue(&p->x, p->m) ||
        !rows_continue(&p->y, p->m)) {
        return;
    }
    if (p->m == 1) {
        p->x.row_stride = p->x.batch_stride;
        p->y.row_stride = p->y.batch_stride;
    }
    p->m *= p->batch;
    p->batch = 1;
}

void aw_drop_unread_factors(aw_product *p) {
    if (p->alpha == 0 || p->k == 0) {
        p->k = 0;
        p->alpha = 1;
        p->x = p->w = (aw_matrices_view){.dtype = p->x.dtype, .column_stride = 1};
    }
}

void aw_finish_product(aw_call *call) {
    aw_product *p = &call->problem.product;
    call->problem.dtype = p->x.dtype;
    aw_drop_unread_factors(p);
    const bool keeps_y =
        p->k == 0 && p->beta == 1 && p->bias.dtype == AW_DTYPE_NONE && p->activation == AW_IDENTITY;
    if (p->batch == 0 || p->m == 0 || p->n == 0 || keeps_y) {
        call->effect = AW_WRITES_NOTHING;
        return;
    }
    call->effect = AW_RUNS_KERNEL;
    if (call->problem.op == AW_OP_DENSE) {
        merge_batch(p);
    }
    aw_settle_strides(p);
}
