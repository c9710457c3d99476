#include "core/kernel.h"

const char *aw_refuses_nothing(const aw_device_props *props, const aw_problem *problem) {
    (void)props;
    (void)problem;
    return NULL;
}

int64_t aw_needs_no_workspace(const aw_device_props *props, const aw_problem *problem) {
    (void)props;
    (void)problem;
    return 0;
}

static const char *caps_refusal(const aw_caps *caps, const aw_problem *problem) {
    if (problem->invariant && caps->order == AW_NO_ORDER) {
        return "it is not batch-invariant";
    }
    if (aw_formats_in(problem) & ~caps->formats) {
        return caps->formats ? "it has no loader for this format of weights"
                             : "it takes no quantised weights";
    }
    if (caps->rounds_to_fp8 && !aw_allows_fp8(problem)) {
        return "it rounds activations to FP8, which the call does not allow";
    }
    const int activation = aw_is_product(problem) ? (int)problem->product.activation
                                                  : problem->routed.gating.activation;
    if (activation != AW_IDENTITY && !(caps->activations >> activation & 1)) {
        return "it lacks this activation";
    }
    const bool routes = problem->op & (AW_OP_ROUTE | AW_OP_MOE);
    if (routes && !(caps->scores >> problem->router.scoring.score & 1)) {
        return "it lacks this router's score";
    }
    return NULL;
}

const char *aw_refusal_of(const aw_kernel *kernel, const aw_device_props *props,
                          const aw_problem *problem) {
    const char *reason = caps_refusal(&kernel->caps, problem);
    reason = reason ? reason : kernel->refusal(props, problem);
    /* Last, so that a card which cannot run the kernel at all says so. */
    return !reason && kernel->caps.one_token && problem->tokens > 1 ? "it takes one token" : reason;
}
