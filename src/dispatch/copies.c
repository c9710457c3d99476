#include "dispatch/copies.h"

#include "core/sizes.h"

enum { ROW_BYTES = 16 };
static const int64_t stride_limit = INT64_C(1) << 31; /* TMA's */

typedef enum operand { X, ROUTER_X, Y, OPERANDS } operand;

typedef struct copies {
    struct {
        aw_matrices_view given;
        int64_t columns; /* 0 if it stays where it lies */
        int64_t offset;
    } of[OPERANDS];
    int64_t rows, bytes;
} copies;

aw_matrices_view aw_aligned_rows(aw_dtype dtype, int64_t columns) {
    return (aw_matrices_view){.dtype = dtype,
                              .row_stride =
                                  aw_round_up(columns, ROW_BYTES / (dtype == AW_F32 ? 4 : 2)),
                              .column_stride = 1};
}

aw_tensor aw_aligned_tensor(aw_dtype dtype, int64_t rows, int64_t columns) {
    const int64_t stride = aw_aligned_rows(dtype, columns).row_stride;
    return (aw_tensor){.bytes = rows * stride * aw_dtype_bytes(dtype),
                       .dtype = (int32_t)dtype,
                       .rank = 2,
                       .shape = {rows, columns},
                       .stride = {stride, 1}};
}

static bool is_aligned(aw_matrices_view view) {
    return view.column_stride == 1 && view.row_stride > 0 && view.row_stride < stride_limit &&
           (uintptr_t)view.data % ROW_BYTES == 0 &&
           view.row_stride * aw_dtype_bytes(view.dtype) % ROW_BYTES == 0;
}

static void add(copies *all, operand which, aw_matrices_view given, int64_t columns) {
    if (!is_aligned(given)) {
        const int64_t row_bytes = aw_round_up(columns * aw_dtype_bytes(given.dtype), ROW_BYTES);
        all->of[which].given = given;
        all->of[which].columns = columns;
        all->of[which].offset = aw_reserve(&all->bytes, all->rows * row_bytes);
    }
}

/* Other grouped products have only the portable kernel, whose order suits any rows. */
static bool may_need_copies(const aw_device_props *props, const aw_problem *p) {
    const aw_product *q = &p->product;
    if (!p->invariant || props->kind != AW_DEVICE_GPU) {
        return false;
    }
    return p->op == AW_OP_GROUPED
               ? q->y.dtype != AW_F32 && (q->n | q->k) % 8 == 0 && q->k > 0 && q->k < 1 << 30
               : (p->op & (AW_OP_EXPERTS | AW_OP_MOE)) != 0;
}

static copies copies_of(const aw_problem *p) {
    const aw_product *q = &p->product;
    copies all = {.rows = aw_is_product(p) ? q->m : p->tokens};
    if (aw_is_product(p)) {
        add(&all, X, q->x, q->k);
        add(&all, Y, q->y, q->n);
        return all;
    }
    add(&all, X, aw_matrices_of(&p->x), p->hidden);
    add(&all, Y, aw_matrices_of(&p->y), p->hidden);
    if (p->router.has_own_x) {
        add(&all, ROUTER_X, aw_matrices_of(&p->router.x), p->hidden);
    }
    return all;
}

int64_t aw_copies_bytes(const aw_device_props *props, const aw_problem *problem) {
    return may_need_copies(props, problem) ? copies_of(problem).bytes : 0;
}

/* workspace may be NULL. */
static aw_matrices_view copy_in(const copies *all, operand which, char *workspace) {
    aw_matrices_view copy = aw_aligned_rows(all->of[which].given.dtype, all->of[which].columns);
    copy.data = workspace ? workspace + all->of[which].offset : NULL;
    return copy;
}

static void point_at_copies(aw_problem *p, const copies *all, char *workspace) {
    aw_tensor *const tensors[OPERANDS] = {&p->x, &p->router.x, &p->y};
    for (operand which = X; which < OPERANDS; which++) {
        if (all->of[which].columns == 0) {
            continue;
        }
        const aw_matrices_view copy = copy_in(all, which, workspace);
        if (aw_is_product(p)) {
            *(which == X ? &p->product.x : &p->product.y) = copy;
        } else {
            *tensors[which] = aw_aligned_tensor(copy.dtype, p->tokens, p->hidden);
            tensors[which]->data = copy.data;
        }
    }
    if (p->op == AW_OP_MOE && !p->router.has_own_x) {
        p->router.x = p->x;
    }
}

const aw_problem *aw_with_copies(const aw_device_props *props, const aw_problem *problem,
                                 aw_problem *storage) {
    if (aw_copies_bytes(props, problem) == 0) {
        return problem;
    }
    const copies all = copies_of(problem);
    *storage = *problem;
    point_at_copies(storage, &all, NULL);
    return storage;
}

aw_status aw_launch_kernel(const aw_context *context, const aw_kernel *kernel,
                           const aw_problem *problem, char *workspace, aw_stream stream) {
    if (aw_copies_bytes(&context->props, problem) == 0) {
        return kernel->launch(aw_kernel_state(context, kernel), problem, workspace, stream);
    }
    const copies all = copies_of(problem);
    /* Rows that belong to no group come back as they were. */
    const bool keeps_rows = problem->op == AW_OP_GROUPED && !problem->product.zero_rest;
    for (operand which = X; which < OPERANDS; which++) {
        if (all.of[which].columns > 0 && (which != Y || keeps_rows)) {
            AW_TRY(context->backend->copy(context->device, copy_in(&all, which, workspace),
                                          all.of[which].given, all.rows, all.of[which].columns,
                                          stream));
        }
    }
    aw_problem copied = *problem;
    point_at_copies(&copied, &all, workspace);
    AW_TRY(kernel->launch(context->device, &copied, workspace + all.bytes, stream));
    if (all.of[Y].columns == 0) {
        return AW_OK;
    }
    return context->backend->copy(context->device, all.of[Y].given, copy_in(&all, Y, workspace),
                                  all.rows, all.of[Y].columns, stream);
}
