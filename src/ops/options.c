/* A router's and an expert's options: aw_router_desc and aw_mlp_desc. */
#include "core/descriptor.h"
#include "ops/experts.h"

#include <inttypes.h>
#include <math.h>

static const float default_epsilon = 1e-20F; /* sigmoids can all be 0 */

static aw_status check_number(const char *name, float value, bool may_be_negative) {
    if (!isfinite(value) || (value < 0 && !may_be_negative)) {
        return AW_FAIL(AW_INVALID_ARGUMENT, "%s is %g, but must be finite%s", name, (double)value,
                       may_be_negative ? "" : ", and 0 or more");
    }
    return AW_OK;
}

/* ---- The router ---- */

static aw_status add_per_expert(aw_call *call, const char *name, aw_tensor *values) {
    if (!aw_is_given(values)) {
        return AW_OK;
    }
    AW_TRY(aw_add_operand(&call->operands, name, values, AW_INPUT, 1, AW_FLOATS));
    return aw_expect_size(name, values, 0, call->problem.global_experts, "G");
}

static aw_status check_rounding(const char *name, int32_t dtype) {
    if (dtype != AW_DTYPE_NONE && dtype != AW_BF16 && dtype != AW_F16) {
        return AW_FAIL(AW_INVALID_ARGUMENT, "%s is %d, but must be 0, AW_BF16 or AW_F16", name,
                       dtype);
    }
    return AW_OK;
}

/* Fills in their defaults too. */
static aw_status check_groups(const aw_problem *p, aw_router_desc *desc) {
    desc->groups += desc->groups == 0;
    desc->top_groups += desc->top_groups == 0;
    desc->group_top += desc->group_top == 0;
    if (desc->groups < 1 || p->global_experts % desc->groups != 0) {
        return AW_FAIL(AW_INVALID_ARGUMENT,
                       "routing.groups is %" PRId64 ", but must divide the %" PRId64 " experts",
                       desc->groups, p->global_experts);
    }
    if (desc->top_groups < 1 || desc->top_groups > desc->groups) {
        return AW_FAIL(AW_INVALID_ARGUMENT,
                       "routing.top_groups is %d, but there are %" PRId64 " groups",
                       desc->top_groups, desc->groups);
    }
    if (desc->group_top != 1 && desc->group_top != 2) {
        return AW_FAIL(AW_INVALID_ARGUMENT, "routing.group_top is %d, but must be 1 or 2",
                       desc->group_top);
    }
    if (desc->top_groups == desc->groups) {
        desc->groups = desc->top_groups = 1;
        return AW_OK;
    }
    const int64_t size = p->global_experts / desc->groups;
    if (desc->group_top > size) {
        return AW_FAIL(AW_INVALID_ARGUMENT,
                       "routing.group_top is %d, but a group has only %" PRId64 " experts",
                       desc->group_top, size);
    }
    if (p->top_k > desc->top_groups * size) {
        return AW_FAIL(AW_INVALID_ARGUMENT,
                       "routing.top_groups is %d, which leaves %" PRId64
                       " experts for a top-k of %" PRId64,
                       desc->top_groups, desc->top_groups * size, p->top_k);
    }
    if (desc->groups > AW_MAX_GROUPS) {
        return AW_FAIL(AW_UNSUPPORTED, "routing.groups is %" PRId64 ", above the limit of %d",
                       desc->groups, AW_MAX_GROUPS);
    }
    return AW_OK;
}

static aw_scoring scoring_of(const aw_router_desc *desc, bool renormalize) {
    const int32_t bias = desc->selection_bias.dtype;
    aw_scoring s = {.logit_bias = aw_floats_of(&desc->logit_bias),
                    .selection_bias = aw_floats_of(&desc->selection_bias),
                    .expert_scales = aw_floats_of(&desc->expert_scales),
                    .score = desc->score,
                    .renormalize = renormalize,
                    .bias_on_logits = bias && desc->bias_on_logits,
                    .groups = (int32_t)desc->groups,
                    .top_groups = desc->top_groups,
                    .group_top = desc->group_top,
                    .logits_dtype = desc->logits_dtype,
                    .scores_dtype = desc->scores_dtype,
                    .sums_dtype = !bias || bias == desc->scores_dtype ? desc->scores_dtype : 0,
                    .scale = desc->scale == 0 ? 1 : desc->scale,
                    .epsilon = desc->epsilon == 0 ? default_epsilon : desc->epsilon,
                    .softcap = desc->softcap,
                    .jitter = desc->jitter};
    /* The chosen p come to 1 / G or more, beside which the default epsilon is nothing. */
    s.plain_after_bias = s.score == AW_SOFTMAX && !bias && !s.expert_scales.dtype &&
                         s.groups == 1 && !s.scores_dtype && s.scale == 1 && s.softcap == 0 &&
                         (s.epsilon <= default_epsilon || !renormalize);
    s.plain = s.plain_after_bias && !s.logit_bias.dtype;
    return s;
}

aw_status aw_add_scoring(aw_call *call, const aw_router_desc *given, int64_t renormalize) {
    aw_router_desc *desc = &call->routing;
    *desc = (aw_router_desc){0};
    if (given) {
        AW_TRY(aw_read_descriptor("routing", given, AW_SIZE_THROUGH(aw_router_desc, scores_dtype),
                                  desc, sizeof *desc));
    }
    if (desc->score < AW_SOFTMAX || desc->score > AW_SPARSE_MIXER) {
        return AW_FAIL(AW_INVALID_ARGUMENT, "routing.score is %d, which is no aw_score",
                       desc->score);
    }
    AW_TRY(add_per_expert(call, "routing.logit_bias", &desc->logit_bias));
    AW_TRY(add_per_expert(call, "routing.selection_bias", &desc->selection_bias));
    AW_TRY(add_per_expert(call, "routing.expert_scales", &desc->expert_scales));
    AW_TRY(check_groups(&call->problem, desc));
    AW_TRY(check_number("routing.scale", desc->scale, true));
    AW_TRY(check_number("routing.epsilon", desc->epsilon, false));
    AW_TRY(check_number("routing.softcap", desc->softcap, false));
    AW_TRY(check_number("routing.jitter", desc->jitter, false));
    AW_TRY(check_rounding("routing.logits_dtype", desc->logits_dtype));
    AW_TRY(check_rounding("routing.scores_dtype", desc->scores_dtype));
    if (desc->score == AW_SPARSE_MIXER && (desc->selection_bias.dtype || desc->groups > 1)) {
        return AW_FAIL(AW_INVALID_ARGUMENT, "routing.%s is given, but AW_SPARSE_MIXER takes none",
                       desc->groups > 1 ? "groups" : "selection_bias");
    }
    if (desc->score != AW_SPARSE_MIXER && desc->jitter != 0) {
        return AW_FAIL(AW_INVALID_ARGUMENT,
                       "routing.jitter is %g, but only AW_SPARSE_MIXER takes one",
                       (double)desc->jitter);
    }
    call->problem.router.scoring = scoring_of(desc, renormalize != 0);
    return AW_OK;
}

/* ---- The experts ---- */

/* The first option that is set and means nothing without a gate, or NULL. */
static const char *option_of_gates(const aw_mlp_desc *mlp) {
    return mlp->interleaved         ? "interleaved"
           : mlp->limit != 0        ? "limit"
           : mlp->shared_limit != 0 ? "shared_limit"
           : mlp->slope != 1        ? "slope"
           : mlp->up_offset != 0    ? "up_offset"
                                    : NULL;
}

aw_status aw_read_mlp(aw_call *call, const aw_mlp_desc *given) {
    aw_mlp_desc *mlp = &call->mlp;
    *mlp = (aw_mlp_desc){0};
    if (given) {
        AW_TRY(aw_read_descriptor("mlp", given, AW_SIZE_THROUGH(aw_mlp_desc, down_bias), mlp,
                                  sizeof *mlp));
    }
    if (mlp->activation < AW_IDENTITY || mlp->activation > AW_RELU2) {
        return AW_FAIL(AW_INVALID_ARGUMENT,
                       "mlp.activation is %" PRId64 ", which is no aw_activation", mlp->activation);
    }
    mlp->activation = mlp->activation ? mlp->activation : AW_SILU;
    mlp->slope = mlp->slope == 0 ? 1 : mlp->slope;
    AW_TRY(check_number("mlp.limit", mlp->limit, false));
    AW_TRY(check_number("mlp.shared_limit", mlp->shared_limit, false));
    AW_TRY(check_number("mlp.slope", mlp->slope, false));
    AW_TRY(check_number("mlp.up_offset", mlp->up_offset, true));
    if (mlp->slope != 1 && mlp->activation != AW_SILU) {
        return AW_FAIL(AW_INVALID_ARGUMENT, "mlp.slope is %g, but only AW_SILU takes one",
                       (double)mlp->slope);
    }
    if (mlp->ungated && option_of_gates(mlp)) {
        return AW_FAIL(AW_INVALID_ARGUMENT, "mlp.%s is set, but so is mlp.ungated",
                       option_of_gates(mlp));
    }
    return AW_OK;
}

aw_gating aw_gating_of(const aw_mlp_desc *mlp, bool shared) {
    const float given = shared ? mlp->shared_limit : mlp->limit;
    const float limit = given > 0 ? given : INFINITY;
    const bool weighs = !shared && mlp->weight_on_input;
    const bool biased = !shared && mlp->gate_up_bias.dtype != AW_DTYPE_NONE;
    return (aw_gating){.activation = (int32_t)mlp->activation,
                       .slope = mlp->slope,
                       .gate_limit = mlp->limit_after ? INFINITY : limit,
                       .activated_limit = mlp->limit_after ? limit : INFINITY,
                       .up_limit = limit,
                       .up_offset = mlp->up_offset,
                       .ungated = mlp->ungated != 0,
                       .weight_on_input = weighs,
                       .swiglu = mlp->activation == AW_SILU && !mlp->ungated && mlp->slope == 1 &&
                                 given == 0 && mlp->up_offset == 0 && !weighs && !biased};
}
