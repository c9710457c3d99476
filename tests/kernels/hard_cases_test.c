/* Inputs of the kinds that have broken other MoE libraries, on every kernel that can run them and
 * on the library's own choice. hard_calls_test.c has the ways of calling that have. */
#include "support/fixture.h"
#include "support/overflow.h"
#include "support/testing.h"

#include "check/reference/view.h"
#include "check/suites/families.h"

#include "core/sizes.h"

#include <math.h>

/* Runs a case of aw_experts with these ids, row by row. */
static void try_with_ids(fixture *fix, test_case spec, const int64_t *ids) {
    trial *call = fixture_start(fix, spec);
    if (!call) {
        return;
    }
    for (int64_t i = 0; i < spec.tokens * spec.top_k; i++) {
        view_set_integer(&call->operands[ROLE_IDS].before, i / spec.top_k, i % spec.top_k, ids[i]);
    }
    trial_rewind(call);
    fixture_finish(fix, call, trial_run(call));
}

static void empty_experts_leave_no_row_unwritten(fixture *fix) {
    test_case spec = fixture_case(fix);
    spec.tokens = 8;
    spec.top_k = 1;
    try_with_ids(fix, spec, (const int64_t[]){1, 1, 1, 3, 3, 3, 3, 3});
    try_with_ids(fix, spec, (const int64_t[]){-1, -1, -1, -1, -1, -1, -1, -1});
}

/* The reference allows no error in an empty sum, so y must be exactly zero. */
static void empty_problems_succeed(fixture *fix) {
    for (int i = 0; i < (fix->op == AW_OP_ROUTE ? 2 : 5); i++) {
        test_case spec = fixture_case(fix);
        int64_t *const sizes[] = {&spec.tokens, &spec.top_k, &spec.width, &spec.hidden,
                                  &spec.experts};
        if (fix->op == AW_OP_MOE && sizes[i] == &spec.top_k) {
            continue; /* which is refused */
        }
        *sizes[i] = 0;
        spec.layouts[ROLE_Y] = i % 2 ? LAYOUT_TRANSPOSED : LAYOUT_PADDED;
        if (fix->op == AW_OP_MOE && spec.tokens > 0) {
            spec.ids_dtype = spec.weights_dtype = AW_DTYPE_NONE;
            spec.top_k = aw_min(spec.top_k, spec.experts);
        }
        fixture_try(fix, spec);
    }
}

/* Every dimension of every tensor in turn reaches 2^33 bytes from its start: 2^32 elements of 16
 * bits. With two experts one stride is that large by itself. */
static void offsets_pass_32_bits(fixture *fix) {
    if (!device_far_memory(fix->device)) {
        fix->cases.skipped++;
        return;
    }
    for (role far = 0; far < PLAIN_ROLE_COUNT; far++) {
        for (int dimension = 0; dimension < AW_MAX_RANK; dimension++) {
            test_case spec = fixture_case(fix);
            spec.dtype = fix->dtypes[0];
            spec.tokens = 3;
            spec.experts = spec.top_k = far == ROLE_DOWN ? 2 : 3;
            spec.shared_width = 64;
            spec.shared_gate = true;
            spec.map_dtype = far == ROLE_EXPERT_MAP ? AW_I32 : AW_DTYPE_NONE;
            spec.layouts[far] = (layout)(LAYOUT_FAR_0 + dimension);
            if (case_tensor(&spec, far).shape[dimension] > 1) {
                fixture_sweep(fix, spec);
            }
        }
    }
}

static void alignment_is_not_assumed(fixture *fix) {
    for (int i = 0; i < 4; i++) {
        test_case spec = fixture_case(fix);
        spec.dtype = fix->dtypes[0];
        spec.tokens = 8;
        spec.top_k = 1;
        spec.hidden = 1025;
        spec.width = i < 2 ? 256 : 7;
        spec.shared_width = 7;
        for (role each = 0; each < ROLE_COUNT; each++) {
            spec.layouts[each] = i % 2 ? LAYOUT_PADDED : LAYOUT_DENSE;
        }
        if (fix->op == AW_OP_EXPERTS) {
            try_with_ids(fix, spec, (const int64_t[]){0, 0, 1, 1, 2, 2, 3, 3});
        } else {
            fixture_try(fix, spec);
        }
    }
}

static void bad_ids_add_nothing(fixture *fix) {
    const int64_t high = INT64_C(1) << 32;
    const int64_t bad[] = {-1, 4, INT32_MIN, high + 1, 1 - high, INT64_MIN + 2};
    for (int64_t i = 0; i < 2 * COUNT_OF(bad); i++) {
        const int64_t id = bad[i / 2];
        test_case spec = fixture_case(fix);
        spec.tokens = 2;
        spec.ids_dtype = id == (int32_t)id ? AW_I32 : AW_I64;
        spec.map_dtype = i % 2 ? AW_I64 : AW_DTYPE_NONE;
        try_with_ids(fix, spec, (const int64_t[]){0, id, id, id});
    }
    /* Such a route adds nothing even if its weight is NaN: zero times it would. */
    for (pattern routes = ROUTES_SOME_BAD; routes <= ROUTES_ALL_BAD; routes++) {
        test_case spec = fixture_case(fix);
        spec.ids_dtype = AW_I64;
        spec.routes = routes;
        fixture_try(fix, spec);
    }
}

/* A trial's y starts as NaN. Here it also starts as zeros and as huge values. */
static void y_is_never_read(fixture *fix) {
    for (int i = 0; i < 2; i++) {
        test_case spec = fixture_case(fix);
        spec.tokens = 33;
        spec.hidden = spec.width = spec.shared_width = i ? 64 : 33;
        fixture_fit_tokens(fix, &spec);
        trial *call = fixture_start(fix, spec);
        if (!call) {
            continue;
        }
        const char *verdict = trial_run(call);
        const uint64_t bits = trial_collect(call);
        for (int filler = 0; filler <= 0x7B && !verdict; filler += 0x7B) {
            operand_fill_byte(&call->operands[ROLE_Y], (unsigned char)filler);
            trial_rewind(call);
            ASSERT_OK(trial_launch(call, fix->device->stream));
            verdict = trial_collect(call) == bits ? NULL : "y depends on what it held before";
        }
        fixture_finish(fix, call, verdict);
    }
}

typedef enum change { TO_NAN, TO_INFINITY, TO_OTHER_ROUTES, TO_NO_ROUTES, CHANGE_COUNT } change;

static void change_token(trial *call, int64_t token, change how) {
    const test_case *spec = &call->spec;
    const aw_tensor *input = &call->operands[spec->op == AW_OP_ROUTE ? ROLE_LOGITS : ROLE_X].before;
    const aw_tensor *ids = &call->operands[ROLE_IDS].before;
    if (how <= TO_INFINITY) {
        view_set_real(input, token, 1, how == TO_NAN ? NAN : INFINITY);
    } else if (spec->op == AW_OP_EXPERTS) {
        for (int64_t j = 0; j < spec->top_k; j++) {
            const int64_t next = (view_integer(ids, token, j) + 1) % spec->experts;
            view_set_integer(ids, token, j, how == TO_NO_ROUTES ? -1 : next);
        }
    } else {
        for (int64_t column = 0; column < input->shape[1]; column++) {
            const float opposite = -view_real(input, token, column);
            view_set_real(input, token, column, how == TO_NO_ROUTES ? 0 : opposite);
        }
    }
}

/* Compares the dense outputs of two trials of one case. */
static const char *compare_other_tokens(const trial *clean, const trial *changed, int64_t token) {
    for (role each = 0; each < ROLE_COUNT; each++) {
        const aw_tensor *a = &clean->operands[each].after;
        const aw_tensor *b = &changed->operands[each].after;
        const int64_t bytes = a->shape[1] * aw_dtype_bytes(a->dtype);
        for (int64_t t = 0; case_is_output(&clean->spec, each) && t < a->shape[0]; t++) {
            if (t != token && memcmp((char *)a->data + t * bytes, (char *)b->data + t * bytes,
                                     (size_t)bytes) != 0) {
                return "a change in one token changed another token's bits";
            }
        }
    }
    return NULL;
}

static const char *inspect_ids(const trial *call, int64_t token) {
    const aw_tensor *ids = &call->operands[ROLE_IDS].after;
    for (int64_t j = 0; call->spec.op != AW_OP_EXPERTS && j < call->spec.top_k; j++) {
        const int64_t id = view_integer(ids, token, j);
        bool valid = id >= 0 && id < call->spec.experts;
        for (int64_t earlier = 0; earlier < j; earlier++) {
            valid = valid && view_integer(ids, token, earlier) != id;
        }
        if (!valid) {
            return "the changed token's ids are not distinct and valid";
        }
    }
    return NULL;
}

/* A change of routes moves the other tokens within their tiles, and across a tile's edge. */
static void change_one_token(fixture *fix, test_case spec) {
    fixture_fit_tokens(fix, &spec);
    trial *clean = fixture_start(fix, spec);
    if (!clean) {
        return;
    }
    const char *verdict = trial_run(clean);
    for (change how = 0; how < CHANGE_COUNT && !verdict; how++) {
        const int64_t token = how % 2 ? spec.tokens / 2 : 0;
        trial *changed = trial_create(fix->device, &clean->spec);
        change_token(changed, token, how);
        trial_rewind(changed);
        ASSERT_OK(trial_launch(changed, fix->device->stream));
        trial_collect(changed);
        verdict = compare_other_tokens(clean, changed, token);
        verdict = verdict ? verdict : inspect_ids(changed, token);
        if (!verdict && how == TO_NAN && changed->rounds_to_fp8 &&
            !isnan(view_real(&changed->operands[ROLE_Y].after, token, 0))) {
            verdict = "a NaN was lost in the rounding to FP8";
        }
        trial_destroy(changed);
    }
    fixture_finish(fix, clean, verdict);
}

static void one_token_does_not_spoil_the_others(fixture *fix) {
    for (int i = 0; i < 3; i++) {
        test_case spec = fixture_case(fix);
        spec.tokens = (const int64_t[]){3, 9, fix->tile.m + 1}[i];
        spec.routes = i > 0 ? ROUTES_SAME : ROUTES_RANDOM;
        spec.experts = 5;
        spec.top_k = 3;
        spec.hidden = 256;
        spec.shared_width = 64;
        change_one_token(fix, spec);
    }
}

static void one_token_spoils_no_other_in_any_family(fixture *fix) {
    static const family families[] = {DEEPSEEK_V3, LLAMA_4, PHI_MOE, GPT_OSS};
    for (int i = 0; i < (fix->quick ? 2 : COUNT_OF(families)); i++) {
        test_case spec = fixture_case(fix);
        family_apply(families[i], &spec);
        spec.tokens = 3;
        change_one_token(fix, spec);
    }
}

/* Of three. */
static void spoil_all_but_expert_1(trial *call, role which) {
    const aw_tensor *stack = &call->operands[which].before;
    const int64_t bytes = stack->bytes / 3;
    memset(stack->data, 0xFF, (size_t)bytes);
    memset((char *)stack->data + 2 * bytes, 0xFF, (size_t)bytes);
    operand_upload(&call->operands[which], call->device);
}

/* A kernel that pads a tile with another expert's rows, or multiplies by a zero weight, lets these
 * NaNs in. */
static void unused_experts_are_not_summed(fixture *fix) {
    test_case spec = fixture_case(fix);
    spec.experts = 3;
    spec.top_k = 1;
    spec.hidden = spec.width = 72;
    if (!fixture_accepts(fix, &spec)) {
        spec.hidden = spec.width = 64;
    }
    trial *call = fixture_start(fix, spec);
    if (!call) {
        return;
    }
    spoil_all_but_expert_1(call, ROLE_GATE_UP);
    spoil_all_but_expert_1(call, ROLE_DOWN);
    for (int64_t t = 0; t < spec.tokens; t++) {
        view_set_integer(&call->operands[ROLE_IDS].before, t, 0, t == 2 ? -1 : 1);
    }
    trial_rewind(call);
    fixture_finish(fix, call, trial_run(call));
}

static void unused_biases_are_not_summed(fixture *fix) {
    test_case spec = fixture_case(fix);
    spec.mlp = (mlp_spec){.gate_up_bias = BIAS_NARROW, .down_bias = BIAS_WIDE};
    spec.experts = 3;
    trial *call = fixture_start(fix, spec);
    if (!call) {
        return;
    }
    spoil_all_but_expert_1(call, ROLE_GATE_UP_BIAS);
    spoil_all_but_expert_1(call, ROLE_DOWN_BIAS);
    for (int64_t i = 0; i < spec.tokens * spec.top_k; i++) {
        view_set_integer(&call->operands[ROLE_IDS].before, i / 2, i % 2, i % 4 && i > 1 ? 1 : -1);
    }
    trial_rewind(call);
    fixture_finish(fix, call, trial_run(call));
}

/* fminf and fmaxf drop a NaN. One in any row of gate or up spoils all of y. */
static void a_nan_passes_the_clamps(fixture *fix) {
    static const mlp_spec clamped[] = {{.limit = 1, .shared_limit = 1},
                                       {.limit = 1, .shared_limit = 1, .limit_after = true},
                                       {.activation = AW_RELU2}};
    for (int i = 0; i < 2 * COUNT_OF(clamped); i++) {
        const bool in_gate = i % 2 == 0;
        test_case spec = fixture_case(fix);
        spec.mlp = clamped[i / 2];
        spec.tokens = 2;
        spec.experts = spec.top_k;
        spec.shared_width = 64;
        trial *call = fixture_start(fix, spec);
        if (!call) {
            continue;
        }
        const role shared = in_gate ? ROLE_SHARED_GATE_PROJ : ROLE_SHARED_UP_PROJ;
        operand *weight = &call->operands[fix->op == AW_OP_MOE ? shared : ROLE_GATE_UP];
        const aw_tensor *view = &weight->before;
        aw_store_float(view->data, view->dtype,
                       in_gate ? 0 : view->bytes / aw_dtype_bytes(view->dtype) - 1, NAN);
        operand_upload(weight, fix->device);
        ASSERT_OK(trial_launch(call, fix->device->stream));
        trial_collect(call);
        const bool kept = isnan(view_real(&call->operands[ROLE_Y].after, 1, 5));
        fixture_finish(fix, call, kept ? NULL : "a NaN was lost");
    }
}

/* A NaN spoils every token, even from a group that is not among the best. -Inf masks its expert. */
static void biases_that_are_not_finite(fixture *fix) {
    static const float values[] = {NAN, -INFINITY, INFINITY};
    for (int i = 0; i < 4 * COUNT_OF(values); i++) {
        test_case spec = fixture_case(fix);
        family_apply(i & 2 ? DEEPSEEK_V3 : DEEPSEEK_V2, &spec);
        spec.router.logit_bias = spec.router.selection_bias = AW_BF16;
        spec.experts = 200;
        trial *call = fixture_start(fix, spec);
        if (call) {
            operand *bias = &call->operands[i & 1 ? ROLE_LOGIT_BIAS : ROLE_SELECTION_BIAS];
            aw_store_float(bias->before.data, AW_BF16, spec.experts - 1 - i, values[i / 4]);
            operand_upload(bias, fix->device);
            fixture_finish(fix, call, trial_run(call));
        }
    }
}

static void offsets_of_the_options_pass_32_bits(fixture *fix) {
    for (int i = 2 * PLAIN_ROLE_COUNT; device_far_memory(fix->device) && i < 2 * ROLE_COUNT; i++) {
        test_case spec = fixture_case(fix);
        spec.tokens = spec.experts = spec.top_k = 3;
        spec.router =
            (router_spec){.logit_bias = AW_BF16, .expert_scales = AW_F16, .own_input = true};
        spec.mlp = (mlp_spec){.gate_up_bias = BIAS_NARROW, .down_bias = BIAS_NARROW};
        spec.layouts[i / 2] = (layout)(LAYOUT_FAR_0 + i % 2);
        if (case_tensor(&spec, (role)(i / 2)).shape[i % 2] > 1) {
            fixture_sweep(fix, spec);
        }
    }
}

/* A conversion that only moves bits reads a NaN as 480. In gate or up it spoils all of y, and in
 * down one column. */
static void an_fp8_nan_reaches_y(fixture *fix) {
    const role matrices[] = {ROLE_GATE_UP, ROLE_DOWN, ROLE_SHARED_UP_PROJ, ROLE_SHARED_DOWN_PROJ};
    for (int i = 0; i < (fix->op == AW_OP_MOE ? 8 : 4); i++) {
        test_case spec = fixture_case(fix);
        case_set_formats(&spec, AW_F8_E4M3, AW_F8_E4M3);
        spec.tokens = i % 2 ? 20 : 1;
        spec.experts = spec.top_k;
        spec.shared_width = 64;
        fixture_fit_tokens(fix, &spec);
        trial *call = case_weight_dtype(&spec, matrices[i / 2]) == AW_F8_E4M3
                          ? fixture_start(fix, spec)
                          : NULL;
        if (!call) {
            continue;
        }
        const char *verdict = trial_run(call);
        operand *weight = &call->operands[matrices[i / 2]];
        ((uint8_t *)weight->before.data)[weight->before.bytes - 1] = i % 3 ? 0x7F : 0xFF;
        operand_upload(weight, fix->device);
        ASSERT_OK(trial_launch(call, fix->device->stream));
        trial_collect(call);
        for (int64_t at = 0; at < spec.tokens * spec.hidden && !verdict; at++) {
            const int64_t h = at % spec.hidden;
            const bool spoiled = i / 2 % 2 == 0 || h == spec.hidden - 1;
            if ((isnan(view_real(&call->operands[ROLE_Y].after, at / spec.hidden, h)) != 0) !=
                spoiled) {
                verdict = spoiled ? "a NaN was lost" : "a NaN reached another column";
            }
        }
        fixture_finish(fix, call, verdict);
    }
}

static void shapes_that_nobody_tuned(fixture *fix) {
    for (int i = 0; i < 3; i++) {
        test_case spec = fixture_case(fix);
        spec.dtype = fix->dtypes[0];
        spec.experts = 24;
        spec.width = 384;
        spec.hidden = 1024;
        spec.tokens = (const int64_t[]){37, 11, 2}[i];
        spec.top_k = i < 2 ? 1 : spec.experts;
        spec.routes = i == 0 ? ROUTES_SAME : ROUTES_RANDOM;
        /* These take long to fill, and the block adds nothing to the first two. */
        if (fix->op != AW_OP_MOE || i == 2) {
            fixture_sweep(fix, spec);
        }
    }
}

static void a_wide_output_is_right(fixture *fix) {
    test_case spec = fixture_case(fix);
    spec.dtype = fix->dtypes[0];
    spec.hidden = 248320;
    spec.experts = spec.top_k = 1;
    spec.tokens = fix->op == AW_OP_MOE ? 1 : 3;
    spec.width = 8;
    if (!fixture_accepts(fix, &spec)) {
        spec.width = 64;
    }
    fixture_try(fix, spec);
}

static void fp16_overflows_only_where_y_does(fixture *fix) {
    static const struct {
        int64_t tokens, hidden, width, shared_width;
    } shapes[] = {{1, 128, 128, 128}, {70, 128, 128, 0}, {20, 128, 128, 384},
                  {1, 2176, 128, 0},  {3, 100, 60, 20},  {1500, 2048, 128, 128}};
    /* The last has outputs that Hopper sums in several slices. */
    for (int i = 0; i < 2 * (COUNT_OF(shapes) - !fixture_is_on_gpu(fix)); i++) {
        test_case spec = fixture_case(fix);
        spec.dtype = spec.weights_dtype = AW_F16;
        spec.tokens = shapes[i / 2].tokens;
        spec.hidden = shapes[i / 2].hidden;
        spec.width = shapes[i / 2].width;
        spec.shared_width = shapes[i / 2].shared_width;
        spec.experts = fix->op == AW_OP_MOE ? 128 : 3;
        spec.map_dtype = i == 2 ? AW_I32 : AW_DTYPE_NONE;
        spec.absent_experts = 2;
        spec.shared_gate = true;
        spec.renormalize = false;
        spec.in_place = i % 2;
        fixture_fit_tokens(fix, &spec);
        trial *call = fixture_start(fix, spec);
        if (call) {
            make_overflow(call);
            fixture_finish(fix, call, trial_run(call));
        }
    }
}

/* Of a dense tensor, if the case has it and it is not quantised. */
static void multiply(trial *call, role which, float factor) {
    const aw_tensor *view = &call->operands[which].before;
    if (aw_dtype_is_float(view->dtype)) {
        for (int64_t i = 0; i < view->bytes / aw_dtype_bytes(view->dtype); i++) {
            aw_store_float(view->data, view->dtype, i,
                           factor * aw_load_float(view->data, view->dtype, i));
        }
        operand_upload(&call->operands[which], call->device);
    }
}

/* What computes an overflowing token again must know every option too. The limits, the offset and
 * the biases are as large as what they meet. A weight on the input must itself be near 1, so there
 * a small down keeps y in range. */
static void fp16_overflows_with_every_option(fixture *fix) {
    static const mlp_spec experts[] = {
        {.interleaved = true,
         .limit = 600,
         .shared_limit = 400,
         .slope = 0.002F,
         .up_offset = 100,
         .gate_up_bias = BIAS_NARROW,
         .down_bias = BIAS_NARROW},
        {.activation = AW_RELU2, .ungated = true, .down_bias = BIAS_WIDE},
        {.activation = AW_GELU_TANH, .limit = 500, .limit_after = true},
        {.weight_on_input = true, .gate_up_bias = BIAS_WIDE, .down_bias = BIAS_NARROW}};
    const int count = COUNT_OF(experts) - (fix->format_count > 0);
    for (int i = 0; i < count * (fix->quick || !fixture_is_on_gpu(fix) ? 1 : 3); i++) {
        test_case spec = fixture_case(fix);
        spec.mlp = experts[i % count];
        const bool on_input = spec.mlp.weight_on_input;
        spec.dtype = AW_F16;
        spec.tokens = (const int64_t[]){3, 1, 20}[i / count];
        spec.shared_width = 64;
        spec.shared_gate = spec.renormalize = true;
        spec.in_place = i % 2;
        spec.router = (router_spec){.score = i % 2 ? AW_SIGMOID : AW_SOFTMAX,
                                    .logit_bias = AW_F16,
                                    .logits_dtype = AW_F16,
                                    .scale = on_input ? 2 : 1.0F / 128,
                                    .wide_weights = i % 3 == 0,
                                    .own_input = i % 3 == 1};
        if (spec.mlp.limit_after) { /* a router that each block may run for itself */
            spec.router = (router_spec){.logits_dtype = AW_BF16};
            spec.experts = 128;
            spec.renormalize = false;
        }
        fixture_fit_tokens(fix, &spec);
        trial *call = fixture_start(fix, spec);
        if (call) {
            multiply(call, ROLE_GATE_UP_BIAS, 128);
            multiply(call, ROLE_DOWN_BIAS, on_input ? 512 : 16384);
            if (on_input) {
                multiply(call, ROLE_DOWN, 1.0F / 256);
            }
            if (on_input && fix->op == AW_OP_EXPERTS) {
                multiply(call, ROLE_WEIGHTS, 256);
            }
            make_overflow(call);
            fixture_finish(fix, call, trial_run(call));
        }
    }
}

int main(void) {
    static const fixture_test tests[] = {
        FIXTURE_TEST(empty_experts_leave_no_row_unwritten, AW_OP_EXPERTS),
        FIXTURE_TEST(empty_problems_succeed, MOE_OPS),
        FIXTURE_TEST(offsets_pass_32_bits, MOE_OPS),
        FIXTURE_TEST(alignment_is_not_assumed, EXPERT_OPS),
        FIXTURE_TEST(bad_ids_add_nothing, AW_OP_EXPERTS),
        FIXTURE_TEST(y_is_never_read, EXPERT_OPS),
        FIXTURE_TEST(one_token_does_not_spoil_the_others, MOE_OPS),
        FIXTURE_TEST(unused_experts_are_not_summed, AW_OP_EXPERTS),
        FIXTURE_TEST(shapes_that_nobody_tuned, MOE_OPS),
        FIXTURE_TEST(a_wide_output_is_right, EXPERT_OPS),
        FIXTURE_TEST(fp16_overflows_only_where_y_does, EXPERT_OPS),
        QUANTISED_TEST(fp16_overflows_only_where_y_does, EXPERT_OPS, IN_SOME_FORMAT),
        QUANTISED_TEST(an_fp8_nan_reaches_y, EXPERT_OPS, IN_FP8),
        QUANTISED_TEST(unused_experts_are_not_summed, AW_OP_EXPERTS, IN_EVERY_FORMAT),
        QUANTISED_TEST(one_token_does_not_spoil_the_others, AW_OP_EXPERTS, IN_SOME_FORMAT),
        QUANTISED_TEST(empty_problems_succeed, EXPERT_OPS, IN_SOME_FORMAT),
        QUANTISED_TEST(offsets_pass_32_bits, AW_OP_EXPERTS, IN_FP8),
        FIXTURE_TEST(one_token_spoils_no_other_in_any_family, AW_OP_ROUTE | AW_OP_MOE),
        FIXTURE_TEST(unused_biases_are_not_summed, AW_OP_EXPERTS),
        FIXTURE_TEST(a_nan_passes_the_clamps, EXPERT_OPS),
        FIXTURE_TEST(biases_that_are_not_finite, AW_OP_ROUTE),
        FIXTURE_TEST(offsets_of_the_options_pass_32_bits, MOE_OPS),
        FIXTURE_TEST(fp16_overflows_with_every_option, EXPERT_OPS),
        QUANTISED_TEST(fp16_overflows_with_every_option, EXPERT_OPS, IN_SOME_FORMAT),
    };
    return fixture_run_all(tests, COUNT_OF(tests), true);
}
