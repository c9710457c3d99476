/* A case that a kernel refuses counts as skipped, so a run on a GPU could pass without trying an
 * option. This plans that run for an H100, and holds each kernel to every option at every size. */
#include "support/testing.h"
#include "support/trial.h"

#include "check/suites/option_suite.h"
#include "check/suites/suites.h"

#include "context.h"

enum { ONE_TOKEN, A_FEW, OVER_16, MANY, SIZES };

static int cases_of[SIZES][2]; /* without and with a shared expert */

static void count_case(fixture *fix, test_case spec, bool of_sweep) {
    (void)of_sweep;
    char line[CASE_LINE_BYTES];
    if (!fixture_accepts(fix, &spec)) {
        STOP_TEST("%s: %s", case_describe(&spec, line), aw_last_error());
    }
    cases_of[(spec.tokens > 1) + (spec.tokens > 16) + (spec.tokens >= 32)][spec.shared_width > 0]++;
}

static void plan_test(const aw_kernel *kernel, const fixture_test *test, aw_op op,
                      void (*take)(fixture *, test_case, bool)) {
    aw_context planner = {.props = recorded_h100, .forced = kernel};
    test_device device = {.context = &planner, .props = &recorded_h100};
    fixture fix = {.name = kernel->name,
                   .kernel = kernel,
                   .device = &device,
                   .tile = kernel->tile,
                   .take = take};
    assert_true(fixture_run(&fix, test, op, 0));
}

static void assert_reaches(const aw_kernel *kernel, const fixture_test *test) {
    memset(cases_of, 0, sizeof cases_of);
    plan_test(kernel, test, AW_OP_MOE, count_case);
    assert_true(cases_of[ONE_TOKEN][0] > 0);
    /* No case was cut down to fewer tokens than the kernel takes. */
    const int sizes = kernel->caps.one_token ? A_FEW : SIZES;
    for (int size = ONE_TOKEN; size < sizes; size++) {
        assert_int_equal(cases_of[size][0], cases_of[ONE_TOKEN][0]);
        assert_int_equal(cases_of[size][1], cases_of[ONE_TOKEN][0]);
    }
}

static void each_option_reaches_each_gpu_kernel(void **state) {
    (void)state;
    static const fixture_test tests[] = {
        FIXTURE_TEST(each_router_option, AW_OP_MOE), FIXTURE_TEST(each_expert_option, AW_OP_MOE),
        FIXTURE_TEST(each_family, AW_OP_MOE),
        QUANTISED_TEST(each_expert_option, AW_OP_MOE, IN_SOME_FORMAT),
        QUANTISED_TEST(each_family, AW_OP_MOE, IN_SOME_FORMAT)};
    int kernels = 0;
    for (int i = 0; i < aw_kernel_count(); i++) {
        const aw_kernel *kernel = aw_kernel_at(i);
        if (kernel->device != AW_DEVICE_GPU || !(kernel->ops & AW_OP_MOE)) {
            continue;
        }
        for (int j = 0; j < COUNT_OF(tests); j++) {
            if (tests[j].weights == IN_TYPE_OF_X ? !kernel->caps.rounds_to_fp8
                                                 : kernel->caps.formats != 0) {
                assert_reaches(kernel, &tests[j]);
            }
        }
        kernels++;
    }
    if (kernels == 0) {
        skip();
    }
}

static int cases_by_scaling[AW_STATIC + 1];

static void count_rounded_case(fixture *fix, test_case spec, bool of_sweep) {
    count_case(fix, spec, of_sweep);
    cases_by_scaling[spec.fp8.scaling]++;
}

/* Such a kernel refuses every call without the permission. */
static void each_scaling_reaches_each_kernel_that_rounds(void **state) {
    (void)state;
    int runs = 0;
    for (int i = 0; i < aw_kernel_count(); i++) {
        const aw_kernel *kernel = aw_kernel_at(i);
        const bool dense = kernel->ops & AW_OP_DENSE;
        const trial_suite suite = dense ? product_suite : moe_suite;
        for (int j = 0;
             kernel->caps.rounds_to_fp8 && kernel->device == AW_DEVICE_GPU && j < suite.count;
             j++) {
            if (suite.tests[j].weights == WITH_FP8_ACTIVATIONS) {
                memset(cases_by_scaling, 0, sizeof cases_by_scaling);
                plan_test(kernel, &suite.tests[j], dense ? AW_OP_DENSE : AW_OP_MOE,
                          count_rounded_case);
                assert_true(cases_by_scaling[AW_PER_128] && cases_by_scaling[AW_PER_TOKEN] &&
                            cases_by_scaling[AW_STATIC]);
                runs++;
            }
        }
    }
    if (runs == 0) {
        skip();
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_option_reaches_each_gpu_kernel),
        cmocka_unit_test(each_scaling_reaches_each_kernel_that_rounds)};
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}
