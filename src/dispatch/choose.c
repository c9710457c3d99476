#include "dispatch/choose.h"

#include "core/elements.h"
#include "core/problem.h"
#include "core/status.h"
#include "core/weights.h"
#include "dispatch/copies.h"
#include "dispatch/order.h"
#include "dispatch/pieces.h"
#include "dispatch/tuning.h"
#include "internal.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

typedef struct candidate {
    const aw_kernel *kernel;
    const char *refusal;
    bool out_of_order, over_goal;
    int rank; /* in the tuned ranking */
    double cost;
} candidate;

typedef struct description {
    char text[256];
} description;

static description describe(const aw_problem *p) {
    description result;
    if (aw_is_product(p)) {
        const aw_product *q = &p->product;
        snprintf(result.text, sizeof result.text,
                 "%s %s to %s %s=%" PRId64 " M=%" PRId64 " N=%" PRId64 " K=%" PRId64,
                 p->op == AW_OP_DENSE ? "dense" : "grouped", aw_dtype_name(p->dtype),
                 aw_dtype_name(q->y.dtype), p->op == AW_OP_DENSE ? "B" : "G", q->batch, q->m, q->n,
                 q->k);
    } else if (p->op == AW_OP_ROUTE) {
        snprintf(result.text, sizeof result.text, "route %s T=%" PRId64 " G=%" PRId64 " k=%" PRId64,
                 aw_dtype_name(p->dtype), p->tokens, p->global_experts, p->top_k);
    } else {
        snprintf(result.text, sizeof result.text,
                 "%s %s T=%" PRId64 " H=%" PRId64 " I=%" PRId64 " S=%" PRId64 " E=%" PRId64
                 " G=%" PRId64 " k=%" PRId64,
                 p->op == AW_OP_MOE ? "moe" : "experts", aw_dtype_name(p->dtype), p->tokens,
                 p->hidden, p->width, p->shared_width, p->experts, p->global_experts, p->top_k);
    }
    if (aw_format_label(p)) {
        const size_t length = strlen(result.text);
        snprintf(result.text + length, sizeof result.text - length, " weights=%s%s",
                 aw_format_label(p), aw_allows_fp8(p) ? " activations=fp8" : "");
    }
    return result;
}

int64_t aw_workspace_for_tokens(const aw_kernel *kernel, const aw_device_props *props,
                                const aw_problem *problem, int64_t tokens) {
    if (problem->op == AW_OP_ROUTE) {
        return 0;
    }
    if (tokens == problem->tokens) {
        return aw_copies_bytes(props, problem) + kernel->workspace_bytes(props, problem);
    }
    aw_problem run = *problem;
    aw_narrow_to_tokens(&run, 0, tokens);
    return aw_copies_bytes(props, &run) + kernel->workspace_bytes(props, &run);
}

static candidate assess(const aw_kernel *kernel, const aw_device_props *props,
                        const aw_problem *problem, const aw_policy *policy, aw_sum_order order) {
    aw_problem storage;
    const aw_problem *seen = aw_with_copies(props, problem, &storage);
    candidate result = {.kernel = kernel,
                        .refusal = aw_refusal_of(kernel, props, seen),
                        .out_of_order = order != AW_NO_ORDER && kernel->caps.order != order};
    if (!result.refusal && result.out_of_order) {
        result.refusal = "other batches of these weights are summed in another order";
    }
    if (result.refusal) {
        return result;
    }
    result.cost = kernel->cost(props, seen);
    if (aw_is_product(problem)) {
        aw_pieces pieces;
        int64_t bytes;
        const int64_t limit = policy->workspace_limit - aw_copies_bytes(props, problem);
        if (!aw_cut_to_workspace(kernel, props, seen, limit, &pieces, &bytes)) {
            result.refusal = "no cut brings its workspace within the limit of 1 GiB";
        }
    } else if (aw_workspace_for_tokens(kernel, props, problem, problem->tokens) >
               policy->workspace_goal) {
        const int64_t least = aw_workspace_for_tokens(kernel, props, problem, 1);
        result.over_goal = least > policy->workspace_goal;
        if (least > policy->workspace_limit) {
            result.refusal = "one token needs a workspace above the limit of 1 GiB";
        }
    }
    return result;
}

static bool is_better(const candidate *a, const candidate *b) {
    if (a->refusal && b->refusal) { /* the reason to report */
        return b->out_of_order && !a->out_of_order;
    }
    if (a->refusal || b->refusal) {
        return !a->refusal;
    }
    if (a->over_goal != b->over_goal) {
        return b->over_goal;
    }
    return a->rank != b->rank ? a->rank < b->rank : a->cost < b->cost;
}

static void log_candidate(const candidate *c) {
    if (c->refusal) {
        aw_log("  %s refuses: %s", c->kernel->name, c->refusal);
    } else {
        aw_log("  %s would take about %.1f us%s", c->kernel->name, c->cost,
               c->over_goal ? ", but with an oversized workspace" : "");
    }
}

aw_status aw_choose_kernel(const aw_device_props *props, const aw_problem *problem,
                           const aw_policy *policy, const aw_kernel **kernel) {
    const bool forced = policy->forced && (policy->forced->ops & problem->op);
    if (policy->log) {
        aw_log("%s%s%s:", describe(problem).text, problem->invariant ? ", batch-invariant" : "",
               forced ? ", kernel forced" : "");
    }
    const aw_tuning_entry *tuned = forced ? NULL : aw_tuning_find(policy->tuning, problem);
    if (tuned && policy->log) {
        aw_log("  tuning at %" PRId64 " tokens ranked %s", tuned->tokens, tuned->kernels);
    }
    const aw_sum_order order = forced ? AW_NO_ORDER : aw_order_for(props, problem, policy->tuning);
    candidate best = {0};
    const int count = forced ? 1 : aw_kernel_count();
    for (int i = 0; i < count; i++) {
        const aw_kernel *entry = forced ? policy->forced : aw_kernel_at(i);
        if (entry->device != props->kind || !(entry->ops & problem->op) ||
            (entry->vendor && !forced && !policy->vendor)) {
            continue;
        }
        candidate next = assess(entry, props, problem, policy, order);
        next.rank = aw_tuning_rank(tuned, entry);
        if (policy->log) {
            log_candidate(&next);
        }
        if (!best.kernel || is_better(&next, &best)) {
            best = next;
        }
    }
    if (!best.kernel) {
        return AW_FAIL(AW_UNSUPPORTED, "this build has no kernel for %s on %s",
                       describe(problem).text, props->name);
    }
    if (best.refusal) {
        return AW_FAIL(AW_UNSUPPORTED, "%s %s; %s says: %s",
                       forced ? "the forced kernel cannot run" : "no kernel can run",
                       describe(problem).text, best.kernel->name, best.refusal);
    }
    *kernel = best.kernel;
    return AW_OK;
}
