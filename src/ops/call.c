#include "ops/call.h"

#include "core/product.h"
#include "core/sizes.h"
#include "dispatch/copies.h"
#include "dispatch/moe_plan.h"
#include "dispatch/product_plan.h"
#include "ops/operands.h"

#include <inttypes.h>

aw_status aw_read_call(aw_call_reader read, const void *desc, bool sizes_only, aw_call *call) {
    call->operands.sizes_only = sizes_only;
    call->operands.count = 0;
    call->norm.y = (aw_tensor){0};
    return read(desc, call);
}

static aw_status plan_call(const aw_context *context, aw_call *call, bool log, aw_plan *plan) {
    *plan = (aw_plan){0};
    if (call->effect != AW_RUNS_KERNEL) {
        return AW_OK;
    }
    call->problem.invariant = context->invariant;
    if (context->invariant) { /* only kernels for many tokens would round */
        call->problem.fp8 = (aw_fp8_desc){0};
    }
    return aw_is_product(&call->problem) ? aw_plan_product(context, &call->problem, log, plan)
                                         : aw_plan_moe(context, &call->problem, log, plan);
}

static bool has_norm(const aw_call *call) {
    return call->norm.y.shape[0] > 0 && call->norm.y.shape[1] > 0;
}

static aw_status launch_call(const aw_context *context, aw_call *call, const aw_plan *plan,
                             void *workspace, aw_stream stream) {
    aw_problem *problem = &call->problem;
    if (has_norm(call)) {
        if (plan->chunks == 1 && plan->kernel->fuses_norm &&
            aw_copies_bytes(&context->props, problem) == 0 &&
            plan->kernel->fuses_norm(problem, &call->norm)) {
            problem->norm = &call->norm;
        } else {
            AW_TRY(context->backend->norm(context->device, &call->norm, stream));
        }
    }
    if (call->effect == AW_WRITES_NOTHING) {
        return AW_OK;
    }
    if (call->effect == AW_CLEARS_Y) {
        return context->backend->clear(context->device, &problem->y, stream);
    }
    void *aligned = plan->workspace_bytes > 0 ? aw_aligned_workspace(workspace) : NULL;
    return aw_is_product(problem) ? aw_launch_product(context, problem, plan, aligned, stream)
                                  : aw_launch_moe(context, problem, plan, aligned, stream);
}

void aw_place_view(aw_matrices_view *view) {
    static _Alignas(AW_WORKSPACE_ALIGNMENT) char anywhere;
    view->data = view->data ? view->data : &anywhere;
    if (aw_needs_scales(view->format) && !view->scales.data) {
        view->scales.data = &anywhere;
    }
}

void aw_place_views(aw_product *product) {
    aw_place_view(&product->x);
    aw_place_view(&product->w);
    aw_place_view(&product->y);
}

static aw_status query_call(const aw_context *context, aw_call_reader read, const void *desc,
                            aw_plan *plan) {
    AW_REQUIRE(context);
    aw_call call;
    AW_TRY(aw_read_call(read, desc, true, &call));
    if (aw_is_product(&call.problem)) {
        aw_place_views(&call.problem.product);
    }
    return plan_call(context, &call, false, plan);
}

aw_status aw_query_workspace(const aw_context *context, aw_call_reader read, const void *desc,
                             int64_t *bytes) {
    AW_REQUIRE(bytes);
    aw_plan plan;
    AW_TRY(query_call(context, read, desc, &plan));
    *bytes = plan.workspace_bytes;
    return AW_OK;
}

aw_status aw_query_kernel(const aw_context *context, aw_call_reader read, const void *desc,
                          const aw_kernel **kernel) {
    AW_REQUIRE(kernel);
    aw_plan plan;
    AW_TRY(query_call(context, read, desc, &plan));
    *kernel = plan.kernel;
    return AW_OK;
}

aw_status aw_query_problem(aw_call_reader read, const void *desc, aw_problem *problem) {
    aw_call call;
    AW_TRY(aw_read_call(read, desc, true, &call));
    *problem = call.problem;
    return AW_OK;
}

aw_status aw_check_memory(const aw_call *call, int64_t needed, const void *workspace,
                          int64_t workspace_bytes) {
    if (workspace_bytes < needed) {
        return AW_FAIL(AW_INVALID_ARGUMENT,
                       "workspace_bytes is %" PRId64 ", but this call needs %" PRId64,
                       workspace_bytes, needed);
    }
    if (needed > 0) {
        AW_REQUIRE(workspace);
    }
    return aw_check_overlaps(&call->operands, call, workspace, workspace_bytes);
}

aw_status aw_run_call(aw_context *context, aw_call_reader read, const void *desc, void *workspace,
                      int64_t workspace_bytes, aw_stream stream) {
    AW_REQUIRE(context);
    aw_call call;
    aw_plan plan;
    AW_TRY(aw_read_call(read, desc, false, &call));
    AW_TRY(plan_call(context, &call, context->log, &plan));
    AW_TRY(aw_check_memory(&call, plan.workspace_bytes, workspace, workspace_bytes));

    if (call.effect == AW_WRITES_NOTHING && !has_norm(&call)) {
        return AW_OK;
    }
    AW_RETURN_ON_STREAM(context, stream, launch_call(context, &call, &plan, workspace, stream));
}
