/* The batch-invariant option, and the one order that dispatch keeps to for the same weights. */
#include "support/testing.h"
#include "support/trial.h"

#include "check/cases/quantised_case.h"

#include "dispatch/moe_plan.h"
#include "dispatch/product_plan.h"
#include "dispatch/table.h"
#include "dispatch/tuning.h"

static const int64_t batches[] = {1, 2, 16, 17, 64, 300, 4096, 20000};

static aw_status plan_for(const aw_context *context, const test_case *spec, aw_plan *plan) {
    aw_problem problem = trial_problem(spec);
    problem.invariant = context->invariant;
    return (aw_is_product(&problem) ? aw_plan_product : aw_plan_moe)(context, &problem, false,
                                                                     plan);
}

static const aw_kernel *kernel_for(const aw_context *context, const test_case *spec) {
    aw_plan plan;
    ASSERT_OK(plan_for(context, spec, &plan));
    assert_in_range(plan.workspace_bytes, 0, 1 << 30);
    return plan.kernel;
}

static void force(aw_context *context, const char *name) {
    ASSERT_OK(aw_find_kernel(name, context->props.kind, &context->forced));
}

/* The order of every batch, in any layout of its own operands. */
static aw_sum_order only_order(const aw_context *context, test_case spec, random_state *random) {
    const aw_sum_order order = kernel_for(context, &spec)->caps.order;
    assert_int_not_equal(order, AW_NO_ORDER);
    for (int i = 0; i < 2 * COUNT_OF(batches); i++) {
        spec.tokens = batches[i % COUNT_OF(batches)];
        for (role each = 0; i >= COUNT_OF(batches) && each < ROLE_COUNT; each++) {
            if (role_is_of_batch(each)) {
                spec.layouts[each] = (layout)random_below(random, LAYOUT_SPREAD + 1);
            }
        }
        assert_int_equal(kernel_for(context, &spec)->caps.order, order);
    }
    return order;
}

static void the_weights_alone_settle_the_order(void **state) {
    (void)state;
    aw_context context = {.props = recorded_h100, .invariant = true, .use_vendor = true};
    context.props.cublas_version = 130100;
    memset(context.props.vendor_capabilities, 0xFF, sizeof context.props.vendor_capabilities);
    random_state random = {1};
    for (int i = 0; i < 400; i++) {
        test_case spec = case_plain((aw_op)(AW_OP_EXPERTS << i % 4), AW_BF16);
        const bool ragged = i / 4 % 5 == 0;
        const int64_t step = ragged ? 1 : 128;
        spec.hidden = spec.product.depth = step * (1 + 2 * random_below(&random, 30));
        spec.width = spec.product.features = step * (1 + 2 * random_below(&random, 20));
        spec.experts = 2 + random_below(&random, 200);
        spec.router.own_input = random_below(&random, 2);
        const aw_dtype format = quantised_formats[random_below(&random, QUANTISED_FORMATS)];
        if (!ragged && random_below(&random, 2)) {
            case_set_formats(&spec, format, AW_DTYPE_NONE);
        }
        const bool on_hopper = ragged ? spec.op == AW_OP_DENSE
                                      : spec.quantised.first != AW_INT8_G32 &&
                                            spec.quantised.first != AW_INT4_G64_ORDERED;
        assert_int_equal(only_order(&context, spec, &random),
                         on_hopper ? AW_HOPPER_ORDER : AW_PORTABLE_ORDER);
    }
}

/* The first entry ranks for one token, and the second for 64. */
static void tune(aw_context *context, aw_tuning_entry entries[2], const char *few,
                 const char *many) {
    static const char key[] = "dense/bf16/bf16/rrr/aligned/B1/N128/K128";
    entries[0] =
        (aw_tuning_entry){.device = "", .build = "", .problem = key, .tokens = 1, .kernels = few};
    entries[1] = entries[0];
    entries[1].tokens = 64;
    entries[1].kernels = many;
    context->tuning = (aw_tuning_file){.entries = entries, .count = 2};
}

static void a_ranking_counts_only_within_the_order(void **state) {
    (void)state;
    aw_context context = {.props = recorded_h100};
    aw_tuning_entry entries[2];
    tune(&context, entries, "gemm_portable_64x128,gemm_sm90_pair", "gemv_portable_direct");
    test_case spec = case_plain(AW_OP_DENSE, AW_BF16);
    spec.tokens = 1;
    assert_string_equal(kernel_for(&context, &spec)->name, "gemm_portable_64x128");
    context.invariant = true;
    assert_string_equal(kernel_for(&context, &spec)->name, "gemm_sm90_pair");
    assert_int_equal(only_order(&context, spec, &(random_state){2}), AW_HOPPER_ORDER);
}

static void the_cpus_rankings_never_mix_instruction_sets(void **state) {
    (void)state;
    aw_context context = {.props = *device_open(AW_DEVICE_CPU)->props};
    test_case spec = case_plain(AW_OP_DENSE, AW_BF16);
    const aw_kernel *untuned = kernel_for(&context, &spec);
    if (untuned->caps.order == AW_CPU_PLAIN_ORDER) {
        skip();
    }
    aw_tuning_entry entries[2];
    random_state random = {3};
    tune(&context, entries, "product_cpu_plain", untuned->name);
    assert_int_equal(only_order(&context, spec, &random), untuned->caps.order);
    tune(&context, entries, untuned->name, "product_cpu_plain");
    assert_int_equal(only_order(&context, spec, &random), AW_CPU_PLAIN_ORDER);
    spec.layouts[ROLE_W] = LAYOUT_TRANSPOSED;
    assert_int_equal(only_order(&context, spec, &random), AW_CPU_PLAIN_ORDER);
    context.invariant = true;
    assert_int_equal(only_order(&context, spec, &random), untuned->caps.order);
}

static void what_has_no_order_is_refused_with_a_reason(void **state) {
    (void)state;
    aw_context context = {.props = recorded_h100, .invariant = true};
    test_case spec = case_plain(AW_OP_EXPERTS, AW_BF16);
    aw_plan plan;
    spec.experts = 6000;
    assert_int_equal(plan_for(&context, &spec, &plan), AW_UNSUPPORTED);
    assert_contains(aw_last_error(), "5120");

    spec.experts = 4;
    force(&context, "moe_portable_direct");
    assert_int_equal(plan_for(&context, &spec, &plan), AW_UNSUPPORTED);
    assert_contains(aw_last_error(), "moe_portable_direct says: it is not batch-invariant");
    force(&context, "moe_portable_64x128");
    ASSERT_OK(plan_for(&context, &spec, &plan));
}

static void fp8_activations_go_unused(void **state) {
    (void)state;
    aw_context context = {.props = recorded_h100};
    const aw_fp8_desc fp8 = AW_INIT(aw_fp8_desc);
    aw_linear_desc layer = AW_INIT(aw_linear_desc);
    layer.x = layer.y = aw_matrix(NULL, INT64_MAX, AW_BF16, 4096, 4096);
    layer.weight = aw_matrix(NULL, INT64_MAX, AW_F8_E4M3, 4096, 4096);
    layer.weight_scales = aw_matrix(NULL, INT64_MAX, AW_F32, 32, 32);
    layer.fp8_activations = &fp8;
    for (int i = 0; i < 2; i++) {
        const aw_kernel *kernel = NULL;
        context.invariant = i;
        ASSERT_OK(aw_linear_kernel(&context, &layer, &kernel));
        assert_int_equal(kernel->caps.rounds_to_fp8, !context.invariant);
    }
}

/* Experts are cut into runs of tokens, but groups cannot be. */
static void copies_count_towards_the_workspaces_limit(void **state) {
    (void)state;
    const aw_context context = {.props = recorded_h100, .invariant = true};
    test_case spec = case_plain(AW_OP_EXPERTS, AW_BF16);
    spec.tokens = 200000;
    spec.hidden = spec.product.depth = 4096;
    spec.layouts[ROLE_X] = LAYOUT_MISALIGNED;
    assert_int_equal(kernel_for(&context, &spec)->caps.order, AW_HOPPER_ORDER);
    spec.op = AW_OP_GROUPED;
    aw_plan plan;
    assert_int_equal(plan_for(&context, &spec, &plan), AW_UNSUPPORTED);
    assert_contains(aw_last_error(), "1 GiB");
}

/* -1 if the context is refused. */
static int mode_with(int64_t option, const char *variable) {
    aw_context_options options = AW_INIT(aw_context_options);
    options.device = AW_DEVICE_CPU;
    options.batch_invariant = option;
    aw_context *context = NULL;
    assert_int_equal(setenv("ANYWARP_BATCH_INVARIANT", variable, 1), 0);
    const int mode = aw_context_create(&options, &context) == AW_OK ? context->invariant : -1;
    assert_int_equal(unsetenv("ANYWARP_BATCH_INVARIANT"), 0);
    aw_context_destroy(context);
    return mode;
}

static void the_option_comes_before_the_variable(void **state) {
    (void)state;
    assert_int_equal(mode_with(AW_INVARIANCE_DEFAULT, ""), 0);
    assert_int_equal(mode_with(AW_INVARIANCE_DEFAULT, "1"), 1);
    assert_int_equal(mode_with(AW_INVARIANCE_ON, "0"), 1);
    assert_int_equal(mode_with(AW_INVARIANCE_OFF, "1"), 0);
    assert_int_equal(mode_with(AW_INVARIANCE_DEFAULT, "yes"), -1);
    assert_contains(aw_last_error(), "ANYWARP_BATCH_INVARIANT is 'yes'");
    assert_int_equal(mode_with(3, ""), -1);
    assert_contains(aw_last_error(), "batch_invariant is 3");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_weights_alone_settle_the_order),
        cmocka_unit_test(a_ranking_counts_only_within_the_order),
        cmocka_unit_test(the_cpus_rankings_never_mix_instruction_sets),
        cmocka_unit_test(what_has_no_order_is_refused_with_a_reason),
        cmocka_unit_test(fp8_activations_go_unused),
        cmocka_unit_test(copies_count_towards_the_workspaces_limit),
        cmocka_unit_test(the_option_comes_before_the_variable),
    };
    const int failed = cmocka_run_group_tests(tests, NULL, NULL);
    device_close_all();
    return failed != 0;
}
