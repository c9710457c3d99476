/* A router's and an expert's options, and per-channel scales: known answers,
 * refusals, and what the kernels declare. */
#include "support/testing.h"
#include "support/trial.h"

#include "check/cases/quantised_case.h"
#include "dispatch/choose.h"
#include "internal.h"

#include <math.h>
#include <string.h>

static aw_context *cpu(void) { return device_open(AW_DEVICE_CPU)->context; }

typedef struct routed {
    float logits[4], bias[4], weights[2];
    int32_t ids[2];
    aw_router_desc routing;
    aw_route_desc desc;
} routed;

/* The scores are 1/2, 3/4, 1/4 and 1/2. With the bias, 2 comes first, and 0 and 3 tie. */
static void set_up(routed *r) {
    *r = (routed){.logits = {0, logf(3), -logf(3), 0}, .bias = {0, -1, 1, 0}};
    r->routing = (aw_router_desc){.struct_size = sizeof r->routing,
                                  .score = AW_SIGMOID,
                                  .selection_bias = aw_vector(r->bias, sizeof r->bias, AW_F32, 4)};
    r->desc = (aw_route_desc){.struct_size = sizeof r->desc,
                              .logits = aw_matrix(r->logits, sizeof r->logits, AW_F32, 1, 4),
                              .weights = aw_matrix(r->weights, sizeof r->weights, AW_F32, 1, 2),
                              .ids = aw_matrix(r->ids, sizeof r->ids, AW_I32, 1, 2),
                              .routing = &r->routing};
}

static void expect_routes(routed *r, int first, float its_weight, int second, float and_its) {
    ASSERT_OK(aw_route(cpu(), &r->desc, NULL));
    assert_int_equal(r->ids[0], first);
    assert_int_equal(r->ids[1], second);
    assert_true(fabsf(r->weights[0] - its_weight) < 1e-6F);
    assert_true(fabsf(r->weights[1] - and_its) < 1e-6F);
}

static void the_bias_chooses_but_does_not_weight(void **state) {
    (void)state;
    routed r;
    set_up(&r);
    expect_routes(&r, 2, 0.25F, 0, 0.5F);
    r.desc.renormalize = 1;
    expect_routes(&r, 2, 1.0F / 3, 0, 2.0F / 3);
    r.routing.selection_bias = (aw_tensor){0};
    expect_routes(&r, 1, 0.6F, 0, 0.4F);
}

static void sigmoids_that_all_vanish_give_zeros(void **state) {
    (void)state;
    routed r;
    set_up(&r);
    r.logits[0] = r.logits[1] = r.logits[2] = r.logits[3] = -200;
    r.desc.renormalize = 1;
    expect_routes(&r, 2, 0, 0, 0);
}

/* The keys are 1/2 and 3/4 in the first group, and 0.85 and 0.1 in the second. */
static void only_the_best_group_counts(void **state) {
    (void)state;
    routed r;
    set_up(&r);
    memcpy(r.bias, (float[]){0, 0, 0.6F, -0.4F}, sizeof r.bias);
    r.routing.groups = 2;
    r.routing.scale = 2;
    expect_routes(&r, 2, 0.5F, 3, 1);
    r.routing.group_top = 2;
    expect_routes(&r, 1, 1.5F, 0, 1);
}

static void logits_that_round_together_tie(void **state) {
    (void)state;
    routed r;
    set_up(&r);
    memcpy(r.logits, (float[]){0, 1, 1.001F, 0}, sizeof r.logits);
    r.routing = (aw_router_desc){.struct_size = sizeof r.routing};
    r.desc.renormalize = 1;
    expect_routes(&r, 2, 0.50025F, 1, 0.49975F);
    r.routing.logits_dtype = AW_BF16;
    expect_routes(&r, 1, 0.5F, 2, 0.5F);
}

/* 10 and 9.9 are within 2 jitter of each other, and 9 is of neither. */
static void the_sparse_mixer_shares_among_close_logits(void **state) {
    (void)state;
    routed r;
    set_up(&r);
    memcpy(r.logits, (float[]){9, 9.9F, 10, 0}, sizeof r.logits);
    r.routing = (aw_router_desc){
        .struct_size = sizeof r.routing, .score = AW_SPARSE_MIXER, .jitter = 0.01F};
    expect_routes(&r, 2, 1 / (1 + expf(-0.1F)), 1, 1);
}

/* Sets up afresh, makes the changes, and expects nothing to be written. */
#define REFUSES_ROUTER(changes, status, message)                                                   \
    do {                                                                                           \
        routed r;                                                                                  \
        set_up(&r);                                                                                \
        aw_router_desc *d = &r.routing;                                                            \
        (void)(changes);                                                                           \
        ASSERT_FAILS(aw_route(cpu(), &r.desc, NULL), status, message);                             \
        assert_true(r.weights[0] == 0 && r.ids[0] == 0);                                           \
    } while (0)

static void a_bad_router_is_refused(void **state) {
    (void)state;
    const aw_status invalid = AW_INVALID_ARGUMENT;
    REFUSES_ROUTER(d->score = 4, invalid, "routing.score is 4");
    REFUSES_ROUTER(d->struct_size = offsetof(aw_router_desc, groups), invalid, "struct_size");
    REFUSES_ROUTER(d->selection_bias.shape[0] = 3, invalid, "selection_bias.shape[0] is 3");
    REFUSES_ROUTER(d->selection_bias.dtype = AW_U8, invalid, "selection_bias.dtype is uint8");
    REFUSES_ROUTER(d->selection_bias.dtype = AW_I32, invalid, "selection_bias.dtype is int32");
    REFUSES_ROUTER(d->selection_bias.data = r.weights, invalid, "overlaps");
    REFUSES_ROUTER(d->groups = 3, invalid, "must divide the 4 experts");
    REFUSES_ROUTER(d->top_groups = 2, invalid, "there are 1 groups");
    REFUSES_ROUTER(d->groups = 4, invalid, "leaves 1 experts for a top-k of 2");
    REFUSES_ROUTER((d->groups = 4, d->group_top = 2), invalid, "a group has only 1");
    REFUSES_ROUTER(d->group_top = 3, invalid, "group_top is 3");
    REFUSES_ROUTER(d->scale = NAN, invalid, "routing.scale is nan");
    REFUSES_ROUTER(d->epsilon = -1, invalid, "routing.epsilon is -1");
    REFUSES_ROUTER(d->softcap = INFINITY, invalid, "routing.softcap is inf");
    REFUSES_ROUTER(d->jitter = 0.5F, invalid, "only AW_SPARSE_MIXER");
    REFUSES_ROUTER(d->score = AW_SPARSE_MIXER, invalid, "selection_bias is given");
    REFUSES_ROUTER(d->logits_dtype = AW_F32, invalid, "logits_dtype is 1");
}

static void too_many_groups_are_refused(void **state) {
    (void)state;
    routed r;
    set_up(&r);
    r.desc.logits.shape[1] = 2 * (int64_t)(AW_MAX_GROUPS + 1);
    r.desc.logits.stride[1] = 0;
    r.routing = (aw_router_desc){.struct_size = sizeof r.routing, .groups = AW_MAX_GROUPS + 1};
    ASSERT_FAILS(aw_route(cpu(), &r.desc, NULL), AW_UNSUPPORTED, "groups is 33");
}

/* One expert with H = 1 and x = 2, whose four rows of gate_up give 2, -4, 6 and 8. */
typedef struct expert {
    float x, gate_up[4], down[4], bias[4], weight, y;
    int32_t id;
    aw_mlp_desc mlp;
    aw_experts_desc desc;
} expert;

static void set_up_expert(expert *e) {
    *e = (expert){.x = 2,
                  .gate_up = {1, -2, 3, 4},
                  .down = {1, 10, 100, 1000},
                  .bias = {1, 5, 2, -7},
                  .weight = 0.5F};
    e->mlp = (aw_mlp_desc){.struct_size = sizeof e->mlp, .activation = AW_RELU};
    e->desc = (aw_experts_desc){.struct_size = sizeof e->desc,
                                .x = aw_matrix(&e->x, 4, AW_F32, 1, 1),
                                .gate_up = aw_matrices(e->gate_up, 16, AW_F32, 1, 4, 1),
                                .down = aw_matrices(e->down, 16, AW_F32, 1, 1, 2),
                                .ids = aw_matrix(&e->id, 4, AW_I32, 1, 1),
                                .weights = aw_matrix(&e->weight, 4, AW_F32, 1, 1),
                                .y = aw_matrix(&e->y, 4, AW_F32, 1, 1),
                                .mlp = &e->mlp};
}

static aw_status run_expert(const expert *e) {
    static char workspace[1 << 14];
    return aw_experts(cpu(), &e->desc, workspace, sizeof workspace, NULL);
}

#define EXPERT_GIVES(changes, expected)                                                            \
    do {                                                                                           \
        expert e;                                                                                  \
        set_up_expert(&e);                                                                         \
        aw_mlp_desc *d = &e.mlp;                                                                   \
        (void)(changes);                                                                           \
        ASSERT_OK(run_expert(&e));                                                                 \
        assert_true(fabsf(e.y - (expected)) < 1e-5F * fabsf(expected));                            \
    } while (0)

static void each_option_of_an_expert_has_its_answer(void **state) {
    (void)state;
    EXPERT_GIVES(d->activation = AW_RELU2, 0.5F * 4 * 6);
    EXPERT_GIVES(d->interleaved = 1, 0.5F * (2 * -4 + 10 * 6 * 8));
    EXPERT_GIVES(d->weight_on_input = 1, 1.0F * 3);
    EXPERT_GIVES((d->limit = 1.5F, d->up_offset = 1), 0.5F * 1.5F * 2.5F);
    EXPERT_GIVES((d->activation = AW_RELU2, d->limit = 3, d->limit_after = 1), 0.5F * 3 * 3);
    EXPERT_GIVES((d->activation = AW_SILU, d->slope = 2),
                 0.5F * (2 / (1 + expf(-4)) * 6 - 10 * 4 / (1 + expf(8)) * 8));
    EXPERT_GIVES(d->gate_up_bias = aw_matrix(e.bias, 16, AW_F32, 1, 4),
                 0.5F * (3 * 8 + 10 * 1 * 1));
    EXPERT_GIVES(d->down_bias = aw_matrix(e.bias + 1, 4, AW_F32, 1, 1), 0.5F * (2 * 6 + 5));
    EXPERT_GIVES((d->ungated = 1, e.desc.down.shape[2] = 4), 0.5F * (2 + 100 * 6 + 1000 * 8));
}

#define REFUSES_EXPERT(changes, message)                                                           \
    do {                                                                                           \
        expert e;                                                                                  \
        set_up_expert(&e);                                                                         \
        aw_mlp_desc *d = &e.mlp;                                                                   \
        (void)(changes);                                                                           \
        ASSERT_FAILS(run_expert(&e), AW_INVALID_ARGUMENT, message);                                \
        assert_true(e.y == 0);                                                                     \
    } while (0)

static void a_bad_expert_is_refused(void **state) {
    (void)state;
    REFUSES_EXPERT(d->activation = AW_RELU2 + 1, "mlp.activation is 6");
    REFUSES_EXPERT(d->limit = -1, "mlp.limit is -1");
    REFUSES_EXPERT(d->up_offset = NAN, "mlp.up_offset is nan");
    REFUSES_EXPERT(d->slope = 2, "only AW_SILU");
    REFUSES_EXPERT((d->ungated = 1, d->limit = 7), "mlp.limit is set");
    REFUSES_EXPERT(d->ungated = 1, "down.shape[2] is 2");
    REFUSES_EXPERT(d->gate_up_bias = aw_matrix(e.bias, 16, AW_F32, 1, 2), "bias.shape[1] is 2");
    REFUSES_EXPERT(d->down_bias = aw_matrix(&e.y, 4, AW_F32, 1, 1), "overlaps");
}

static void each_channel_has_its_own_scale(void **state) {
    (void)state;
    const uint16_t x[] = {0x3F80, 0x4000};            /* 1 and 2 in bf16 */
    const uint8_t codes[] = {0x38, 0x40, 0xB8, 0x48}; /* 1, 2; -1, 4 */
    const float scales[] = {0.5F, 3};
    float y[2];
    aw_linear_desc layer = {.struct_size = sizeof layer,
                            .x = aw_matrix(x, sizeof x, AW_BF16, 1, 2),
                            .weight = aw_matrix(codes, sizeof codes, AW_F8_E4M3_CHANNEL, 2, 2),
                            .weight_scales = aw_matrix(scales, sizeof scales, AW_F32, 2, 1),
                            .y = aw_matrix(y, sizeof y, AW_F32, 1, 2)};
    ASSERT_OK(aw_linear(cpu(), &layer, NULL, 0, NULL));
    assert_true(y[0] == 2.5F && y[1] == 21);
    layer.weight_scales.shape[0] = 1;
    ASSERT_FAILS(aw_linear(cpu(), &layer, NULL, 0, NULL), AW_INVALID_ARGUMENT,
                 "a scale for each row");
}

static const char *choice_for(const aw_problem *problem) {
    const aw_policy policy = {.workspace_goal = INT32_MAX, .workspace_limit = INT32_MAX};
    const aw_kernel *kernel = NULL;
    ASSERT_OK(aw_choose_kernel(&recorded_h100, problem, &policy, &kernel));
    return kernel->name;
}

static const char *choice_on_an_h100(const test_case *spec) {
    const aw_problem problem = trial_problem(spec);
    return choice_for(&problem);
}

static void hopper_leaves_what_it_does_not_declare(void **state) {
    (void)state;
    for (int64_t tokens = 1; tokens <= 4096; tokens *= 64) {
        test_case spec = case_plain(AW_OP_MOE, AW_BF16);
        spec.tokens = tokens;
        spec.hidden = 2048;
        spec.width = 512;
        spec.experts = 256;
        spec.top_k = 8;
        spec.router.score = AW_SIGMOID;
        assert_contains(choice_on_an_h100(&spec), "sm90");
        spec.mlp.activation = AW_GELU;
        assert_contains(choice_on_an_h100(&spec), "sm90");
        spec.mlp.activation = AW_SILU;
        case_set_formats(&spec, AW_F8_E4M3_CHANNEL, AW_DTYPE_NONE);
        assert_contains(choice_on_an_h100(&spec), "sm90");
        case_set_formats(&spec, AW_INT8_G32, AW_DTYPE_NONE);
        assert_contains(choice_on_an_h100(&spec), "portable");
        case_set_formats(&spec, AW_INT4_G128_ORDERED, AW_DTYPE_NONE);
        assert_contains(choice_on_an_h100(&spec), "portable");
    }
}

/* The doubled stride is aligned, but up begins 8 bytes off. */
static void a_query_sees_where_interleaved_rows_begin(void **state) {
    (void)state;
    const aw_mlp_desc mlp = {.struct_size = sizeof mlp, .interleaved = 1};
    const aw_tensor x = aw_matrix(NULL, INT32_MAX, AW_BF16, 64, 128);
    aw_moe_desc block = {.struct_size = sizeof block,
                         .x = x,
                         .y = x,
                         .router = aw_matrix(NULL, INT32_MAX, AW_BF16, 8, 128),
                         .gate_up = aw_matrices(NULL, INT32_MAX, AW_BF16, 8, 256, 132),
                         .down = aw_matrices(NULL, INT32_MAX, AW_BF16, 8, 128, 128),
                         .top_k = 2,
                         .mlp = &mlp};
    block.gate_up.shape[2] = 128;
    aw_problem problem;
    ASSERT_OK(aw_moe_problem(&block, &problem));
    assert_contains(choice_for(&problem), "portable");
    block.gate_up.stride[1] = 128;
    ASSERT_OK(aw_moe_problem(&block, &problem));
    assert_contains(choice_for(&problem), "sm90");
}

/* The sum is (-1, 2), so the second expert runs, though x would have chosen the first. */
static void the_router_may_read_the_norms_sum(void **state) {
    (void)state;
    float x[] = {3, 1}, residual[] = {-4, 1}, weight[] = {-1, 0}, y[2];
    const float router[] = {1, 0, 0, 1}, zeros[8] = {0};
    int32_t id = -1;
    const aw_norm_desc norm = {.struct_size = sizeof norm,
                               .x = aw_matrix(x, sizeof x, AW_F32, 1, 2),
                               .residual = aw_matrix(residual, sizeof residual, AW_F32, 1, 2),
                               .weight = aw_vector(weight, sizeof weight, AW_F32, 2),
                               .sum = aw_matrix(residual, sizeof residual, AW_F32, 1, 2),
                               .y = aw_matrix(y, sizeof y, AW_F32, 1, 2)};
    aw_moe_desc block = {.struct_size = sizeof block,
                         .x = norm.y,
                         .y = norm.y,
                         .router = aw_matrix(router, sizeof router, AW_F32, 2, 2),
                         .gate_up = aw_matrices(zeros, sizeof zeros, AW_F32, 2, 2, 2),
                         .down = aw_matrices(zeros, sizeof zeros, AW_F32, 2, 2, 1),
                         .ids = aw_matrix(&id, sizeof id, AW_I32, 1, 1),
                         .top_k = 1,
                         .norm = &norm,
                         .router_x = norm.sum};
    static char workspace[1 << 14];
    ASSERT_OK(aw_moe(cpu(), &block, workspace, sizeof workspace, NULL));
    assert_int_equal(id, 1);
}

static void a_kernel_is_not_asked_about_a_score_that_it_lacks(void **state) {
    (void)state;
    test_case spec = case_plain(AW_OP_ROUTE, AW_F32);
    spec.router.score = AW_SIGMOID;
    const aw_problem problem = trial_problem(&spec);
    const aw_kernel kernel = {.caps = {.scores = 1U << AW_SOFTMAX}, .refusal = aw_refuses_nothing};
    assert_contains(aw_refusal_of(&kernel, &recorded_h100, &problem), "score");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_bias_chooses_but_does_not_weight),
        cmocka_unit_test(sigmoids_that_all_vanish_give_zeros),
        cmocka_unit_test(a_bad_router_is_refused),
        cmocka_unit_test(only_the_best_group_counts),
        cmocka_unit_test(logits_that_round_together_tie),
        cmocka_unit_test(the_sparse_mixer_shares_among_close_logits),
        cmocka_unit_test(too_many_groups_are_refused),
        cmocka_unit_test(each_option_of_an_expert_has_its_answer),
        cmocka_unit_test(a_bad_expert_is_refused),
        cmocka_unit_test(each_channel_has_its_own_scale),
        cmocka_unit_test(hopper_leaves_what_it_does_not_declare),
        cmocka_unit_test(a_query_sees_where_interleaved_rows_begin),
        cmocka_unit_test(the_router_may_read_the_norms_sum),
        cmocka_unit_test(a_kernel_is_not_asked_about_a_score_that_it_lacks),
    };
    const int failed = cmocka_run_group_tests(tests, NULL, NULL);
    device_close_all();
    return failed;
}
