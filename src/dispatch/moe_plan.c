#include "dispatch/moe_plan.h"

#include "core/problem.h"
#include "core/sizes.h"
#include "dispatch/choose.h"
#include "dispatch/copies.h"

#include <inttypes.h>

enum {
    MOST_SIZE = (1 << 30) - 1, /* kernels count rows and columns in 32 bits */
    FREE_WORKSPACE = 8 << 20,  /* allowed however few the tokens */
};

/* Far above what fits a workspace, and low enough that no kernel's sum of sizes overflows. */
static const int64_t most_elements = INT64_C(1) << 44;

static aw_status check_size(const char *name, int64_t size) {
    if (size > MOST_SIZE) {
        return AW_FAIL(AW_UNSUPPORTED, "%s is %" PRId64 ", above the limit of %d", name, size,
                       MOST_SIZE);
    }
    return AW_OK;
}

static int64_t elements_per_token(const aw_problem *p) {
    return (p->top_k + 1) * (p->hidden + p->width);
}

/* The most tokens that a kernel may be shown at once. */
static aw_status limit_tokens(const aw_problem *p, int64_t *tokens) {
    AW_TRY(check_size("the hidden size H", p->hidden));
    AW_TRY(check_size("the expert width I", p->width));
    AW_TRY(check_size("the shared expert's width S", p->shared_width));
    AW_TRY(check_size("the number of experts G", p->global_experts));
    AW_TRY(check_size("the number of experts E", p->experts));
    AW_TRY(check_size("top_k + 1", p->top_k + 1));
    const int64_t elements = elements_per_token(p) + p->shared_width + p->global_experts;
    if (elements > most_elements) {
        return AW_FAIL(AW_UNSUPPORTED,
                       "a token with k = %" PRId64 ", H = %" PRId64 " and I = %" PRId64
                       " needs a workspace above the limit of 1 GiB",
                       p->top_k, p->hidden, p->width);
    }
    *tokens = aw_min(p->tokens, aw_min(MOST_SIZE / (p->top_k + 1), most_elements / elements));
    return AW_OK;
}

/* The most tokens whose workspace is within the budget; one is known to be. */
static int64_t tokens_within(const aw_kernel *kernel, const aw_device_props *props,
                             const aw_problem *problem, int64_t budget) {
    int64_t fits = 1;
    int64_t most = problem->tokens;
    while (fits < most) {
        const int64_t middle = most - (most - fits) / 2;
        if (aw_workspace_for_tokens(kernel, props, problem, middle) <= budget) {
            fits = middle;
        } else {
            most = middle - 1;
        }
    }
    return fits;
}

/* `head` is as many of the call's `tokens` as a kernel may be shown. */
static aw_status plan_from_head(const aw_context *context, const aw_problem *head, int64_t tokens,
                                bool log, aw_plan *plan) {
    const aw_device_props *props = &context->props;
    /* Cutting the call to make room for x in FP8 would read all the weights again. */
    const int64_t elements = elements_per_token(head) + (aw_allows_fp8(head) ? head->hidden : 0);
    const int64_t bound = head->tokens * elements * aw_dtype_bytes(head->dtype) + FREE_WORKSPACE;
    const aw_policy policy = {
        .workspace_goal = aw_min(bound - AW_WORKSPACE_ALIGNMENT, AW_MOST_ALIGNED_WORKSPACE),
        .workspace_limit = AW_MOST_ALIGNED_WORKSPACE,
        .forced = context->forced,
        .log = log,
        .tuning = &context->tuning,
    };
    AW_TRY(aw_choose_kernel(props, head, &policy, &plan->kernel));

    int64_t chunk_tokens = head->tokens;
    int64_t bytes = aw_workspace_for_tokens(plan->kernel, props, head, chunk_tokens);
    if (bytes > policy.workspace_goal) {
        /* Where the goal is lost anyway, it is spent on top of the first token, or every token
         * would be a chunk. */
        const int64_t least = aw_workspace_for_tokens(plan->kernel, props, head, 1);
        const int64_t budget = least <= policy.workspace_goal
                                   ? policy.workspace_goal
                                   : aw_min(least + policy.workspace_goal, policy.workspace_limit);
        chunk_tokens = tokens_within(plan->kernel, props, head, budget);
    }
    plan->chunks = aw_ceil_div(tokens, chunk_tokens);
    if (plan->chunks > 1) {
        bytes =
            aw_workspace_for_tokens(plan->kernel, props, head, aw_ceil_div(tokens, plan->chunks));
    }
    plan->workspace_bytes = aw_with_room_to_align(bytes);
    if (log) {
        aw_log("  chose %s: %" PRId64 " chunk%s, a workspace of %" PRId64 " bytes",
               plan->kernel->name, plan->chunks, plan->chunks == 1 ? "" : "s",
               plan->workspace_bytes);
    }
    return AW_OK;
}

aw_status aw_plan_moe(const aw_context *context, const aw_problem *problem, bool log,
                      aw_plan *plan) {
    int64_t tokens;
    AW_TRY(limit_tokens(problem, &tokens));
    if (tokens == problem->tokens) {
        return plan_from_head(context, problem, tokens, log, plan);
    }
    aw_problem head = *problem;
    aw_narrow_to_tokens(&head, 0, tokens);
    return plan_from_head(context, &head, problem->tokens, log, plan);
}

aw_status aw_launch_moe(const aw_context *context, const aw_problem *problem, const aw_plan *plan,
                        void *workspace, aw_stream stream) {
    if (plan->chunks == 1) {
        return aw_launch_kernel(context, plan->kernel, problem, workspace, stream);
    }
    for (int64_t first = 0, left = plan->chunks; left > 0; left--) {
        aw_problem chunk = *problem;
        aw_narrow_to_tokens(&chunk, first, aw_ceil_div(problem->tokens - first, left));
        AW_TRY(aw_launch_kernel(context, plan->kernel, &chunk, workspace, stream));
        first += chunk.tokens;
    }
    return AW_OK;
}
