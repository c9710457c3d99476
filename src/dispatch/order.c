#include "dispatch/order.h"

#include "dispatch/copies.h"
#include "dispatch/tuning.h"
#include "internal.h"

/* More than a decode kernel takes, so that an order is chosen only if it serves every batch. */
enum { TOKENS = 1024 };

/* The same weights, with a batch that is the same in every call. */
static aw_problem with_standard_batch(const aw_problem *problem) {
    aw_problem p = *problem;
    aw_product *q = &p.product;
    if (aw_is_product(&p)) {
        q->batch = p.op == AW_OP_DENSE ? 1 : q->batch;
        q->m = TOKENS;
        q->x = aw_aligned_rows(q->x.dtype, q->k);
        q->y = aw_aligned_rows(q->y.dtype, q->n);
    } else {
        p.tokens = TOKENS;
        p.x = p.y = p.router.x = aw_aligned_tensor(p.dtype, TOKENS, p.hidden);
    }
    return p;
}

static bool can_run(const aw_kernel *kernel, const aw_device_props *props, const aw_problem *p) {
    return kernel->device == props->kind && (kernel->ops & p->op) &&
           !aw_refusal_of(kernel, props, p);
}

/* Costs would let a refit, or the weights' strides, change the bits. */
static aw_sum_order gpu_order(const aw_device_props *props, const aw_problem *standard) {
    for (int i = 0; i < aw_kernel_count(); i++) {
        const aw_kernel *kernel = aw_kernel_at(i);
        if (kernel->caps.order == AW_HOPPER_ORDER && can_run(kernel, props, standard)) {
            return AW_HOPPER_ORDER;
        }
    }
    return AW_PORTABLE_ORDER;
}

/* Each instruction set is an order, and their costs keep one ratio. Of the rankings for these
 * weights, that of the most tokens counts: with few, memory sets the pace of every set. */
static aw_sum_order cpu_order(const aw_device_props *props, aw_problem *standard,
                              const aw_tuning_file *tuning) {
    if (standard->op == AW_OP_DENSE) { /* the CPU's bits do not depend on the weights' layout */
        aw_matrices_view *w = &standard->product.w;
        *w = (aw_matrices_view){.dtype = w->dtype, .format = w->format, .column_stride = 1};
    }
    const aw_tuning_entry *tuned = aw_tuning_of_most_tokens(tuning, standard);
    aw_sum_order best = AW_NO_ORDER;
    int best_rank = 0;
    double best_cost = 0;
    for (int i = 0; i < aw_kernel_count(); i++) {
        const aw_kernel *kernel = aw_kernel_at(i);
        if (!can_run(kernel, props, standard)) {
            continue;
        }
        const int rank = aw_tuning_rank(tuned, kernel);
        const double cost = kernel->cost(props, standard);
        if (best == AW_NO_ORDER || (rank != best_rank ? rank < best_rank : cost < best_cost)) {
            best = kernel->caps.order;
            best_rank = rank;
            best_cost = cost;
        }
    }
    return best;
}

aw_sum_order aw_order_for(const aw_device_props *props, const aw_problem *problem,
                          const aw_tuning_file *tuning) {
    const bool on_gpu = props->kind == AW_DEVICE_GPU;
    /* Untuned, the CPU's cheapest kernel is the same for every batch. */
    if (on_gpu ? !problem->invariant : !tuning || tuning->count == 0) {
        return AW_NO_ORDER;
    }
    aw_problem standard = with_standard_batch(problem);
    return on_gpu ? gpu_order(props, &standard)
                  : cpu_order(props, &standard, problem->invariant ? NULL : tuning);
}
