#include "dispatch/product_plan.h"

#include "dispatch/choose.h"
#include "dispatch/copies.h"
#include "dispatch/pieces.h"

#include <inttypes.h>

/* How to run a part that is within the limits of aw_product. */
typedef struct part_plan {
    const aw_kernel *kernel;
    aw_pieces pieces;
    int64_t workspace_bytes;
} part_plan;

static aw_status cut_into_parts(const aw_problem *problem, aw_pieces *parts) {
    if (aw_cut_to_limits(problem, parts)) {
        return AW_OK;
    }
    const aw_product *p = &problem->product;
    return AW_FAIL(AW_UNSUPPORTED,
                   "%" PRId64 " %s with M = %" PRId64 " and N = %" PRId64
                   " cannot be cut to the limits of 2^30 for each size and 2^40 for their product",
                   p->batch, problem->op == AW_OP_GROUPED ? "groups" : "matrices behind pointers",
                   p->m, p->n);
}

static aw_policy policy_of(const aw_context *context, bool log) {
    return (aw_policy){
        .workspace_goal = AW_MOST_ALIGNED_WORKSPACE,
        .workspace_limit = AW_MOST_ALIGNED_WORKSPACE,
        .forced = context->forced,
        .log = log,
        .tuning = &context->tuning,
        .vendor = context->use_vendor,
    };
}

static aw_status plan_part(const aw_context *context, const aw_problem *part, aw_policy policy,
                           part_plan *plan) {
    AW_TRY(aw_choose_kernel(&context->props, part, &policy, &plan->kernel));
    if (!aw_cut_to_workspace(plan->kernel, &context->props, part, policy.workspace_limit,
                             &plan->pieces, &plan->workspace_bytes)) {
        return AW_FAIL(AW_UNSUPPORTED, "%s needs a workspace above the limit of 1 GiB",
                       plan->kernel->name);
    }
    plan->workspace_bytes += aw_copies_bytes(&context->props, part);
    return AW_OK;
}

aw_status aw_plan_product(const aw_context *context, const aw_problem *problem, bool log,
                          aw_plan *plan) {
    aw_pieces parts;
    AW_TRY(cut_into_parts(problem, &parts));
    *plan = (aw_plan){0};
    for (int64_t i = 0; i < parts.count; i++) {
        aw_problem storage;
        part_plan next;
        AW_TRY(plan_part(context, aw_piece_at(problem, &parts, i, &storage),
                         policy_of(context, log && i == 0), &next));
        if (i == 0) {
            plan->kernel = next.kernel;
        }
        plan->chunks += next.pieces.count;
        plan->workspace_bytes =
            aw_max(plan->workspace_bytes, aw_with_room_to_align(next.workspace_bytes));
        if (log && i == parts.count - 1) {
            aw_log("  chose %s: %" PRId64 " piece%s, a workspace of %" PRId64 " bytes",
                   plan->kernel->name, plan->chunks, plan->chunks == 1 ? "" : "s",
                   plan->workspace_bytes);
        }
    }
    return AW_OK;
}

static aw_status launch_part(const aw_context *context, const aw_problem *part, aw_policy policy,
                             void *workspace, aw_stream stream) {
    part_plan plan;
    AW_TRY(plan_part(context, part, policy, &plan));
    for (int64_t i = 0; i < plan.pieces.count; i++) {
        aw_problem storage;
        AW_TRY(aw_launch_kernel(context, plan.kernel, aw_piece_at(part, &plan.pieces, i, &storage),
                                workspace, stream));
    }
    return AW_OK;
}

static aw_status launch_whole(const aw_context *context, const aw_problem *problem,
                              const aw_plan *plan, void *workspace, aw_stream stream) {
    const aw_kernel *kernel = plan->kernel;
    const aw_status status = aw_launch_kernel(context, kernel, problem, workspace, stream);
    if (status != AW_UNSUPPORTED || !kernel->vendor || kernel == context->forced) {
        return status;
    }
    /* A vendor's library tells only when it is called that it has no kernel. It has then written
     * nothing, and ours take over in its workspace. */
    if (context->log) {
        aw_log("  %s", aw_last_error());
    }
    aw_policy own = policy_of(context, context->log);
    own.vendor = false;
    own.workspace_limit = plan->workspace_bytes - AW_WORKSPACE_ALIGNMENT;
    return launch_part(context, problem, own, workspace, stream);
}

aw_status aw_launch_product(const aw_context *context, const aw_problem *problem,
                            const aw_plan *plan, void *workspace, aw_stream stream) {
    if (plan->chunks == 1) {
        return launch_whole(context, problem, plan, workspace, stream);
    }
    /* Planning again repeats the choices, and costs nothing beside a problem that had to be cut. */
    aw_pieces parts;
    AW_TRY(cut_into_parts(problem, &parts));
    for (int64_t i = 0; i < parts.count; i++) {
        aw_problem storage;
        AW_TRY(launch_part(context, aw_piece_at(problem, &parts, i, &storage),
                           policy_of(context, false), workspace, stream));
    }
    return AW_OK;
}
