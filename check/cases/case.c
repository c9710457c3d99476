#include "case.h"

#include "fp8_case.h"
#include "norm_case.h"
#include "option_case.h"
#include "product_case.h"
#include "quantised_case.h"

#include "core/elements.h"
#include "core/sizes.h"

#include <stdio.h>

static aw_tensor shaped(bool present, aw_dtype dtype, int rank, int64_t a, int64_t b, int64_t c) {
    return present && dtype != AW_DTYPE_NONE
               ? (aw_tensor){.dtype = (int32_t)dtype, .rank = rank, .shape = {a, b, c}}
               : (aw_tensor){0};
}

static aw_dtype bias_dtype(const test_case *spec, bias_kind kind) {
    return kind == BIAS_NONE ? AW_DTYPE_NONE : (kind == BIAS_WIDE ? AW_F32 : spec->dtype);
}

static aw_tensor moe_tensor(const test_case *spec, role which) {
    const aw_dtype format = case_weight_dtype(spec, which);
    const bool experts = spec->op != AW_OP_ROUTE;
    const bool block = spec->op == AW_OP_MOE;
    const bool shared = block && spec->shared_width > 0;
    const int64_t global = case_global_experts(spec);
    const bool routes = spec->op != AW_OP_EXPERTS;
    const int64_t gate_up_rows = (spec->mlp.ungated ? 1 : 2) * spec->width;
    switch (which) {
    case ROLE_X:
        return shaped(experts, spec->dtype, 2, spec->tokens, spec->hidden, 0);
    case ROLE_LOGITS:
        return shaped(!experts, spec->dtype, 2, spec->tokens, global, 0);
    case ROLE_ROUTER:
        return shaped(block, spec->router.wide_weights ? AW_F32 : spec->dtype, 2, global,
                      spec->hidden, 0);
    case ROLE_ROUTER_X:
        return shaped(block && spec->router.own_input, spec->dtype, 2, spec->tokens, spec->hidden,
                      0);
    case ROLE_GATE_UP:
        return shaped(experts, format, 3, spec->experts, gate_up_rows, spec->hidden);
    case ROLE_GATE_UP_BIAS:
        return shaped(experts, bias_dtype(spec, spec->mlp.gate_up_bias), 2, spec->experts,
                      gate_up_rows, 0);
    case ROLE_DOWN_BIAS:
        return shaped(experts, bias_dtype(spec, spec->mlp.down_bias), 2, spec->experts,
                      spec->hidden, 0);
    case ROLE_DOWN:
        return shaped(experts, format, 3, spec->experts, spec->hidden, spec->width);
    case ROLE_EXPERT_MAP:
        return shaped(experts, spec->map_dtype, 1, global, 0, 0);
    case ROLE_SHARED_GATE_PROJ:
        return shaped(shared && !spec->mlp.ungated, format, 2, spec->shared_width, spec->hidden, 0);
    case ROLE_SHARED_UP_PROJ:
        return shaped(shared, format, 2, spec->shared_width, spec->hidden, 0);
    case ROLE_SHARED_DOWN_PROJ:
        return shaped(shared, format, 2, spec->hidden, spec->shared_width, 0);
    case ROLE_SHARED_GATE:
        return shaped(shared && spec->shared_gate, spec->dtype, 2, 1, spec->hidden, 0);
    case ROLE_SELECTION_BIAS:
        return shaped(routes, spec->router.selection_bias, 1, global, 0, 0);
    case ROLE_LOGIT_BIAS:
        return shaped(routes, spec->router.logit_bias, 1, global, 0, 0);
    case ROLE_EXPERT_SCALES:
        return shaped(routes, spec->router.expert_scales, 1, global, 0, 0);
    case ROLE_IDS:
        return shaped(true, spec->ids_dtype, 2, spec->tokens, spec->top_k, 0);
    case ROLE_WEIGHTS:
        return shaped(true, spec->weights_dtype, 2, spec->tokens, spec->top_k, 0);
    case ROLE_Y:
        return shaped(experts && !spec->in_place, spec->dtype, 2, spec->tokens, spec->hidden, 0);
    default:
        return (aw_tensor){0};
    }
}

aw_tensor case_tensor(const test_case *spec, role which) {
    if (which == ROLE_NORM_WEIGHT || (which >= ROLE_NORM_X && which <= ROLE_SUM)) {
        return norm_tensor(spec, which);
    }
    if (which == ROLE_X_SCALE || which == ROLE_ACTIVATION_SCALE) {
        return fp8_scale_tensor(spec, which);
    }
    const role scaled = role_scaled_by(which);
    const aw_tensor tensor = (case_is_product(spec) ? product_tensor : moe_tensor)(
        spec, scaled == ROLE_COUNT ? which : scaled);
    return scaled == ROLE_COUNT ? tensor : scales_tensor(spec, which, tensor);
}

static layout valid_layout(const test_case *spec, role which) {
    const aw_tensor weight = case_tensor(spec, which);
    const layout wanted = spec->layouts[which];
    if (aw_format_of(weight.dtype)->packed) {
        return wanted == LAYOUT_DENSE ? LAYOUT_DENSE : LAYOUT_PADDED;
    }
    const bool has_gaps = wanted == LAYOUT_TRANSPOSED || wanted == LAYOUT_SPREAD ||
                          (int)wanted == LAYOUT_FAR_0 + weight.rank - 1;
    return aw_needs_scales(weight.dtype) && has_gaps ? LAYOUT_ODD_STRIDE : wanted;
}

static int64_t valid_rows(int64_t rows, aw_dtype format, int64_t step) {
    return aw_round_up(rows, aw_format_of(format)->packed ? aw_max(step, AW_ROW_TILE) : step);
}

test_case quantised_valid_case(test_case spec, int64_t step) {
    const quantised_spec *q = &spec.quantised;
    product_spec *p = &spec.product;
    spec.hidden = valid_rows(valid_rows(spec.hidden, q->down, step), q->shared_down, step);
    spec.width = valid_rows(spec.width, q->first, step);
    spec.shared_width = valid_rows(spec.shared_width, q->shared_first, step);
    p->features = valid_rows(p->features, q->first, step);
    p->depth = aw_round_up(p->depth, step);
    spec.mlp.interleaved = spec.mlp.interleaved && q->first == AW_DTYPE_NONE;
    spec.quantised.scaled_apart = q->scaled_apart && !spec.mlp.ungated;
    p->call = CALL_LINEAR;
    p->forms[ROLE_W] &= FORM_SHARED;
    p->forms[ROLE_X] &= FORM_SHARED | FORM_TRANSPOSED;
    p->forms[ROLE_Y] &= FORM_TRANSPOSED;
    for (role which = 0; which < ROLE_COUNT; which++) {
        spec.layouts[which] = valid_layout(&spec, which);
    }
    return spec;
}

static void describe_formats(const test_case *spec, char line[CASE_LINE_BYTES]) {
    static const char *const patterns[] = {"", "lone-codes", "some-scales-vanish", "tiny-scales"};
    const quantised_spec *q = &spec->quantised;
    for (role which = 0; which < ROLE_COUNT; which++) {
        const int32_t dtype = case_tensor(spec, which).dtype;
        case_append(line, aw_is_quantised(dtype), " %s=%s", role_name(which), aw_dtype_name(dtype));
    }
    case_append(line, q->scale_dtype != AW_DTYPE_NONE, " scales=%s", aw_dtype_name(q->scale_dtype));
    case_append(line, case_tensor(spec, ROLE_UP_SCALES).rank > 0, " scaled-apart");
    case_append(line, q->values != VALUES_RANDOM, " %s", patterns[q->values]);
}

static void describe_moe(const test_case *spec, char line[CASE_LINE_BYTES]) {
    static const char *const patterns[] = {"random", "same",     "one-expert", "skewed",
                                           "ladder", "some-bad", "all-bad",    "tied",
                                           "masked", "spoiled"};
    const bool experts = spec->op != AW_OP_ROUTE;
    const bool block = spec->op == AW_OP_MOE;
    case_append(line, true, " %s %s T=%lld E=%lld k=%lld",
                block ? "moe" : (experts ? "experts" : "route"), aw_dtype_name(spec->dtype),
                (long long)spec->tokens, (long long)spec->experts, (long long)spec->top_k);
    case_append(line, experts, " H=%lld I=%lld", (long long)spec->hidden, (long long)spec->width);
    case_append(line, block && spec->shared_width > 0, " S=%lld%s", (long long)spec->shared_width,
                spec->shared_gate ? " gated" : "");
    case_append(line, spec->map_dtype != AW_DTYPE_NONE, " G=%lld map=%s",
                (long long)case_global_experts(spec), aw_dtype_name(spec->map_dtype));
    case_append(line, true, " ids=%s weights=%s routes=%s", aw_dtype_name(spec->ids_dtype),
                aw_dtype_name(spec->weights_dtype), patterns[spec->routes]);
    case_append(line, spec->routes == ROUTES_LADDER, " from %lld", (long long)spec->first_rows);
    case_append(line, spec->op != AW_OP_EXPERTS && spec->renormalize, " renormalize");
    options_describe(spec, line);
    case_append(line, experts && spec->in_place, " in-place");
}

const char *case_describe(const test_case *spec, char line[CASE_LINE_BYTES]) {
    const bool weighted = spec->op != AW_OP_ROUTE;
    snprintf(line, CASE_LINE_BYTES, "seed=%llu", (unsigned long long)spec->seed);
    (case_is_product(spec) ? product_describe : describe_moe)(spec, line);
    describe_formats(spec, line);
    fp8_describe(spec, line);
    if (spec->norm.present) {
        norm_describe(spec, line);
    }
    case_append(line, spec->invariant, " invariant");
    case_append(line, spec->parts > 0, " parts=%lld", (long long)spec->parts);
    case_append(line, spec->scale_log2 != 0, " scale=2^%d", spec->scale_log2);
    case_append(line, weighted && spec->constant_weights, " constant_weights");
    case_append(line, weighted && spec->workspace_offset, " workspace+%lld",
                (long long)spec->workspace_offset);
    for (role which = 0; which < ROLE_COUNT; which++) {
        case_append(line, spec->layouts[which] != LAYOUT_DENSE && case_tensor(spec, which).rank > 0,
                    " %s:%s", role_name(which), layout_name(spec->layouts[which]));
    }
    return line;
}
