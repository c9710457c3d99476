/* The kernel table, the choice among its entries, and the variables that force and explain it. */
#include "support/testing.h"
#include "support/trial.h"

#include "check/cases/quantised_case.h"

#include "context.h"
#include "dispatch/choose.h"
#include "dispatch/table.h"

#include <stdio.h>
#include <unistd.h>

static const aw_policy free_choice = {.workspace_goal = INT64_MAX, .workspace_limit = INT64_MAX};

static const aw_kernel *first_kernel(aw_device_kind kind, aw_op op) {
    for (int i = 0; i < aw_kernel_count(); i++) {
        if (aw_kernel_at(i)->device == kind && (aw_kernel_at(i)->ops & op)) {
            return aw_kernel_at(i);
        }
    }
    return NULL;
}

static const aw_kernel *cpu_kernel(aw_op op) {
    const aw_kernel *kernel = first_kernel(AW_DEVICE_CPU, op);
    if (!kernel) {
        STOP_TEST("the CPU has no kernel for operation %d", op);
    }
    return kernel;
}

static void every_kernel_is_complete(void **state) {
    (void)state;
    assert_null(aw_kernel_at(-1));
    assert_null(aw_kernel_at(aw_kernel_count()));
    for (int i = 0; i < aw_kernel_count(); i++) {
        const aw_kernel *kernel = aw_kernel_at(i);
        assert_int_equal(strspn(kernel->name, "abcdefghijklmnopqrstuvwxyz0123456789_"),
                         strlen(kernel->name));
        assert_in_range(kernel->ops, 1, 2 * AW_OP_GROUPED - 1);
        assert_in_range(kernel->device, AW_DEVICE_CPU, AW_DEVICE_GPU);
        assert_true(kernel->tile.m > 0 && kernel->tile.n > 0 && kernel->tile.k > 0);
        assert_true(kernel->refusal && kernel->cost && kernel->launch);
        assert_true(kernel->workspace_bytes || kernel->ops == AW_OP_ROUTE);
        for (int earlier = 0; earlier < i; earlier++) {
            assert_string_not_equal(kernel->name, aw_kernel_at(earlier)->name);
        }
    }
}

static test_case any_valid_case(random_state *random) {
    test_case spec = case_plain((aw_op)(1 << random_below(random, 3)),
                                (aw_dtype)(AW_F32 + random_below(random, 3)));
    const bool plain = random_below(random, 2);
    const int64_t step = plain ? 64 : 1;
    spec.tokens = 1 + random_below(random, 20000 >> random_below(random, 15));
    spec.hidden = step * (1 + random_below(random, 100));
    spec.width = step * (1 + random_below(random, 40));
    spec.shared_width = step * random_below(random, 9);
    spec.experts = 1 + random_below(random, 6000 >> random_below(random, 10));
    spec.top_k = 1 + random_below(random, spec.experts < 40 ? spec.experts : 40);
    for (role each = 0; !plain && each < ROLE_COUNT; each++) {
        spec.layouts[each] = (layout)random_below(random, LAYOUT_SPREAD + 1);
    }
    return spec;
}

static void assert_cheapest_is_chosen(const aw_device_props *props, const test_case *spec) {
    const aw_problem problem = trial_problem(spec);
    const aw_kernel *chosen = NULL;
    ASSERT_OK(aw_choose_kernel(props, &problem, &free_choice, &chosen));
    assert_int_equal(chosen->device, props->kind);
    assert_true(chosen->ops & spec->op);
    assert_null(aw_refusal_of(chosen, props, &problem));
    assert_true(props->hopper || !strstr(chosen->name, "sm90"));
    for (int i = 0; i < aw_kernel_count(); i++) {
        const aw_kernel *kernel = aw_kernel_at(i);
        if (kernel->device == props->kind && (kernel->ops & spec->op) &&
            !aw_refusal_of(kernel, props, &problem)) {
            assert_true(chosen->cost(props, &problem) <= kernel->cost(props, &problem));
        }
    }
}

static void every_valid_call_gets_the_cheapest_kernel(void **state) {
    (void)state;
    aw_device_props older = recorded_h100; /* as small as a T4 */
    older.compute_capability = 75;
    older.matrix_types = 0;
    older.processors = 40;
    older.shared_bytes = 64 * 1024;
    older.hopper = false;
    random_state random = {1};
    for (int i = 0; i < 3000; i++) {
        const test_case spec = any_valid_case(&random);
        assert_cheapest_is_chosen(device_open(AW_DEVICE_CPU)->props, &spec);
        if (first_kernel(AW_DEVICE_GPU, spec.op)) {
            assert_cheapest_is_chosen(&recorded_h100, &spec);
            assert_cheapest_is_chosen(&older, &spec);
        }
    }
}

static const char *kernel_for_fp8_row(aw_dtype scales, int64_t blocks, layout lie) {
    test_case spec = case_plain(AW_OP_DENSE, AW_BF16);
    case_set_formats(&spec, AW_F8_E4M3, AW_DTYPE_NONE);
    spec.quantised.scale_dtype = scales;
    spec.layouts[ROLE_W_SCALES] = lie;
    spec.tokens = 1;
    spec.product.features = (int64_t)17 * 128;
    spec.product.depth = blocks * 128;
    const aw_problem problem = trial_problem(&spec);
    const aw_kernel *chosen = NULL;
    ASSERT_OK(aw_choose_kernel(&recorded_h100, &problem, &free_choice, &chosen));
    return chosen->name;
}

/* The kernel for one token reads scales in aligned words. */
static void no_word_of_scales_is_half_outside_their_buffer(void **state) {
    (void)state;
    const aw_kernel *lone = NULL;
    if (aw_find_kernel("gemv_sm90_lone", AW_DEVICE_GPU, &lone) != AW_OK) {
        skip();
    }
    assert_string_equal(kernel_for_fp8_row(AW_F32, 15, LAYOUT_DENSE), lone->name);
    assert_string_equal(kernel_for_fp8_row(AW_BF16, 16, LAYOUT_DENSE), lone->name);
    assert_string_not_equal(kernel_for_fp8_row(AW_BF16, 15, LAYOUT_DENSE), lone->name);
    assert_string_not_equal(kernel_for_fp8_row(AW_BF16, 16, LAYOUT_MISALIGNED), lone->name);
}

static const char *refuse_everything(const aw_device_props *props, const aw_problem *problem) {
    (void)props;
    (void)problem;
    return "the moon is not full";
}

static void a_forced_kernel_that_refuses_gives_its_reason(void **state) {
    (void)state;
    test_device *device = device_open(AW_DEVICE_CPU);
    const test_case experts = case_plain(AW_OP_EXPERTS, AW_BF16);
    const test_case block = case_plain(AW_OP_MOE, AW_BF16);
    trial *served = trial_create(device, &experts);
    trial *other = trial_create(device, &block);
    aw_kernel kernel = *cpu_kernel(AW_OP_EXPERTS);
    kernel.name = "choosy";
    kernel.ops = AW_OP_EXPERTS;
    kernel.refusal = refuse_everything;

    device->context->forced = &kernel;
    const char *verdict = trial_run(other);
    const aw_status status = trial_launch(served, NULL);
    ASSERT_OK(aw_context_force_kernel(device->context, NULL));
    assert_null(verdict);
    assert_int_equal(status, AW_UNSUPPORTED);
    assert_contains(aw_last_error(), "choosy");
    assert_contains(aw_last_error(), "the moon is not full");
    assert_true(trial_is_untouched(served));
    assert_null(trial_run(served));
    trial_destroy(served);
    trial_destroy(other);
}

static void an_empty_problem_needs_no_kernel(void **state) {
    (void)state;
    test_case spec = case_plain(AW_OP_MOE, AW_BF16);
    spec.tokens = 0;
    trial *call = trial_create(device_open(AW_DEVICE_CPU), &spec);
    const aw_moe_desc desc = trial_moe_desc(call, ON_DEVICE);
    const aw_kernel *kernel = cpu_kernel(AW_OP_MOE);
    ASSERT_OK(aw_moe_kernel(call->device->context, &desc, &kernel));
    assert_null(kernel);
    assert_int_equal(call->workspace_bytes, 0);
    trial_destroy(call);
}

/* The variable is set only while the context is made, which is when it is read. */
static aw_status create_with(const char *variable, const char *value, aw_context **context) {
    aw_context_options options = AW_INIT(aw_context_options);
    options.device = AW_DEVICE_CPU;
    assert_int_equal(setenv(variable, value, 1), 0);
    const aw_status status = aw_context_create(&options, context);
    assert_int_equal(unsetenv(variable), 0);
    return status;
}

static void anywarp_kernel_forces_one_by_name(void **state) {
    (void)state;
    aw_context *context = NULL;
    for (int i = 0; i < aw_kernel_count(); i++) {
        const aw_kernel *kernel = aw_kernel_at(i);
        const aw_status status = create_with("ANYWARP_KERNEL", kernel->name, &context);
        if (kernel->device == AW_DEVICE_CPU) {
            ASSERT_OK(status);
            assert_ptr_equal(context->forced, kernel);
        } else {
            assert_int_equal(status, AW_INVALID_ARGUMENT);
            assert_contains(aw_last_error(), kernel->name);
        }
        aw_context_destroy(context);
    }
    ASSERT_OK(create_with("ANYWARP_KERNEL", "", &context));
    assert_null(context->forced);
    aw_context_destroy(context);

    assert_int_equal(create_with("ANYWARP_KERNEL", "misspelt", &context), AW_INVALID_ARGUMENT);
    assert_null(context);
    assert_contains(aw_last_error(), "ANYWARP_KERNEL");
    assert_contains(aw_last_error(), "misspelt");
    assert_contains(aw_last_error(), cpu_kernel(AW_OP_MOE)->name);
}

/* All that is printed while a context is made, runs an untuned shape, and refuses a bad call. */
static void output_with_log(const char *value, char *text, size_t size) {
    test_case spec = case_plain(AW_OP_MOE, AW_F16);
    spec.experts = 24;
    spec.width = 24;
    trial *call = trial_create(device_open(AW_DEVICE_CPU), &spec);
    const aw_moe_desc desc = trial_moe_desc(call, ON_DEVICE);
    FILE *capture = tmpfile();
    assert_non_null(capture);
    int saved[STDERR_FILENO + 1];
    fflush(NULL);
    for (int stream = STDOUT_FILENO; stream <= STDERR_FILENO; stream++) {
        saved[stream] = dup(stream);
        dup2(fileno(capture), stream);
    }
    aw_context *context = NULL;
    aw_status status = create_with("ANYWARP_LOG", value, &context);
    int64_t bytes = 0;
    status = status == AW_OK ? aw_moe_workspace_size(context, &desc, &bytes) : status;
    void *workspace = allocate_or_stop(bytes);
    status = status == AW_OK ? aw_moe(context, &desc, workspace, bytes, NULL) : status;
    const aw_status refusal = aw_route(context, NULL, NULL);
    aw_context_destroy(context);
    fflush(NULL);
    for (int stream = STDOUT_FILENO; stream <= STDERR_FILENO; stream++) {
        dup2(saved[stream], stream);
        close(saved[stream]);
    }
    assert_int_equal(fseek(capture, 0, SEEK_SET), 0);
    text[fread(text, 1, size - 1, capture)] = '\0';
    fclose(capture);
    free(workspace);
    ASSERT_OK(status);
    assert_int_equal(refusal, AW_INVALID_ARGUMENT);
    assert_null(trial_verdict(call));
    trial_destroy(call);
}

static void the_library_is_silent_unless_asked(void **state) {
    (void)state;
    char text[4096];
    output_with_log("", text, sizeof text);
    assert_string_equal(text, "");
    output_with_log("0", text, sizeof text);
    assert_string_equal(text, "");
    output_with_log("1", text, sizeof text);
    assert_contains(text, "moe fp16 T=5 H=64 I=24");
    assert_contains(text, cpu_kernel(AW_OP_MOE)->name);
    assert_contains(text, "chose");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_kernel_is_complete),
        cmocka_unit_test(every_valid_call_gets_the_cheapest_kernel),
        cmocka_unit_test(no_word_of_scales_is_half_outside_their_buffer),
        cmocka_unit_test(a_forced_kernel_that_refuses_gives_its_reason),
        cmocka_unit_test(an_empty_problem_needs_no_kernel),
        cmocka_unit_test(anywarp_kernel_forces_one_by_name),
        cmocka_unit_test(the_library_is_silent_unless_asked),
    };
    const int failed = cmocka_run_group_tests(tests, NULL, NULL);
    device_close_all();
    return failed != 0;
}
