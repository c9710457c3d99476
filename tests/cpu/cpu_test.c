/* The CPU back end through its contexts: the choice of a set, and calls on any count of threads. */
#include "each_set.h"

#include "support/testing.h"
#include "support/trial.h"

#include "check/cases/packed/fp4_draw.h"
#include "check/cases/quantised_case.h"
#include "check/reference/weight_value.h"
#include "check/trial/parts.h"
#include "context.h"
#include "core/elements.h"
#include "cpu/multiply.h"
#include "cpu/sets.h"

#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <time.h>

_Static_assert(sizeof(aw_scratch) <= 8 << 20, "the documented bound on a thread's scratch");

static aw_context *open_cpu(int64_t threads) {
    const aw_context_options options = {
        .struct_size = sizeof options, .device = AW_DEVICE_CPU, .cpu_threads = threads};
    aw_context *context = NULL;
    ASSERT_OK(aw_context_create(&options, &context));
    return context;
}

static void force(aw_context *context, const set *own, const test_case *spec) {
    char name[64];
    snprintf(name, sizeof name, "%s_cpu_%s", case_is_product(spec) ? "product" : "moe", own->name);
    ASSERT_OK(aw_context_force_kernel(context, name));
}

/* ---- Instruction sets ---- */

static void the_sets_are_those_that_linux_lists(void **state) {
    (void)state;
    char line[8192] = "";
    FILE *file = fopen("/proc/cpuinfo", "r");
    assert_non_null(file);
    while (strncmp(line, "flags", 5) != 0 && fgets(line, sizeof line, file)) {
    }
    fclose(file);
    line[strcspn(line, "\n")] = ' ';
    for (int i = 1; i < COUNT_OF(sets); i++) {
        bool listed = true;
        for (const char *const *flag = sets[i].flags; *flag; flag++) {
            listed = listed && strstr(line, *flag);
        }
        assert_int_equal((aw_cpu_sets() & sets[i].needs) != 0, listed);
    }
#ifdef __x86_64__ /* every compiler that we support has these */
    assert_true(aw_avx2_loops.stage && aw_avx512_loops.stage);
#endif
}

static void a_set_that_the_processor_lacks_is_refused_and_not_chosen(void **state) {
    (void)state;
    const test_case spec = case_plain(AW_OP_EXPERTS, AW_BF16);
    test_device *device = device_open(AW_DEVICE_CPU);
    trial *call = trial_create(device, &spec);
    const aw_experts_desc desc = trial_experts_desc(call, ON_DEVICE);
    device->context->props.cpu_sets = 0;
    const aw_kernel *chosen = NULL;
    ASSERT_OK(aw_experts_kernel(device->context, &desc, &chosen));
    assert_string_equal(chosen->name, "moe_cpu_plain");
    for (int i = 1; i < COUNT_OF(sets); i++) {
        force(device->context, &sets[i], &spec);
        ASSERT_FAILS(trial_launch(call, NULL), AW_UNSUPPORTED, "this processor lacks AVX");
    }
    assert_true(trial_is_untouched(call));
    ASSERT_OK(aw_context_force_kernel(device->context, NULL));
    device->context->props.cpu_sets = aw_cpu_sets();
    ASSERT_OK(aw_experts_kernel(device->context, &desc, &chosen));
    assert_int_equal(strstr(chosen->name, "avx") != NULL, aw_cpu_sets() != 0);
    trial_destroy(call);
}

/* ---- Blocks and threads ---- */

static void assert_right_on_any_threads(const set *own, const test_case *spec) {
    if (own->loops->general && spec->dtype != AW_BF16) {
        return;
    }
    test_device device = *device_open(AW_DEVICE_CPU);
    trial *call = trial_create(device_open(AW_DEVICE_CPU), spec);
    call->device = &device;
    uint64_t bits = 0;
    for (int64_t threads = 1; threads <= 16; threads = threads * 3 + 1) {
        device.context = open_cpu(threads);
        force(device.context, own, spec);
        trial_rewind(call);
        if (threads == 1) {
            const char *verdict = trial_run(call);
            if (verdict) {
                char line[CASE_LINE_BYTES];
                STOP_TEST("%s: %s", case_describe(spec, line), verdict);
            }
            bits = trial_collect(call);
        } else {
            ASSERT_OK(trial_launch(call, NULL));
            assert_int_equal(trial_collect(call), bits);
        }
        aw_context_destroy(device.context);
    }
    call->device = device_open(AW_DEVICE_CPU);
    trial_destroy(call);
}

static void products_across_each_edge_of_a_block(void **state) {
    const set *own = usable_or_skipped(state);
    static const int64_t sizes[][3] = {{1, AW_MOST_FEATURES + 3, 2 * AW_STREAMED_WORDS + 37},
                                       {5, 2 * AW_MOST_FEATURES + 1, 300},
                                       {13, 45, 2 * AW_STREAMED_WORDS + 1},
                                       {AW_MOST_ROWS + 1, AW_MOST_FEATURES + 33, 35},
                                       {47, 70, 2 * AW_PIECE_WORDS + 3}};
    for (int i = 0; i < 6 * COUNT_OF(sizes); i += step_of(5)) {
        test_case spec = case_plain(i % 6 == 5 ? AW_OP_GROUPED : AW_OP_DENSE, AW_F32 + i % 3);
        spec.tokens = sizes[i / 6][0];
        spec.product.features = sizes[i / 6][1];
        spec.product.depth = sizes[i / 6][2];
        spec.product.fractions = true;
        spec.layouts[ROLE_W] = (i + i / 6) % 2 ? LAYOUT_TRANSPOSED : LAYOUT_DENSE;
        assert_right_on_any_threads(own, &spec);
    }
}

static void experts_with_few_and_with_many_rows(void **state) {
    const set *own = usable_or_skipped(state);
    static const int64_t tokens[] = {1, 70, 2 * AW_MOST_ROWS + 5};
    for (int i = 0; i < 3 * COUNT_OF(tokens); i += step_of(4)) {
        test_case spec = case_plain(i % 2 ? AW_OP_EXPERTS : AW_OP_MOE, AW_F32 + i % 3);
        spec.tokens = tokens[i / 3];
        spec.hidden = spec.tokens > 100 ? 75 : AW_MOST_FEATURES + 9;
        spec.width = spec.tokens > 100 ? 40 : AW_SECOND_SUMS + 5;
        spec.experts = 8;
        spec.routes = i % 2 ? ROUTES_SKEWED : ROUTES_RANDOM;
        spec.shared_width = i % 2 ? 0 : 50;
        spec.layouts[ROLE_SHARED_UP_PROJ] = i % 4 ? LAYOUT_TRANSPOSED : LAYOUT_DENSE;
        assert_right_on_any_threads(own, &spec);
    }
}

/* Each size meets each format, and crosses slices, runs and tasks. */
static void quantised_products_across_each_edge(void **state) {
    const set *own = usable_or_skipped(state);
    static const int64_t sizes[][3] = {{1, 72, AW_STREAMED_WORDS + 2048 + 165},
                                       {3, AW_MOST_FEATURES + 136, 300},
                                       {13, 40, AW_STREAMED_WORDS + 1},
                                       {47, 264, 6 * AW_RUN_TERMS + 3}};
    for (int i = 0; i < QUANTISED_FORMATS * COUNT_OF(sizes); i += step_of(3)) {
        const int64_t *size = sizes[i / QUANTISED_FORMATS];
        test_case spec =
            case_plain(i % 5 == 4 ? AW_OP_GROUPED : AW_OP_DENSE, i % 3 ? AW_BF16 : AW_F16);
        spec.tokens = size[0];
        spec.product.features = size[1];
        spec.product.depth = size[2];
        spec.product.fractions = true;
        case_set_formats(&spec, quantised_formats[i % QUANTISED_FORMATS], AW_DTYPE_NONE);
        assert_right_on_any_threads(own, &spec);
    }
}

/* Each input picks out one column, so each sum is a weight. An odd width ends within a unit. */
static void fp4_weights_are_exact_under_every_scale(void **state) {
    const set *own = usable_or_skipped(state);
    enum { FEATURES = 72, TERMS = 149 };
    static uint16_t ones[TERMS][TERMS];
    static float sums[TERMS][FEATURES];
    aw_context *context = open_cpu(1);
    force(context, own, &(test_case){.op = AW_OP_DENSE});
    for (int i = 0; i < TERMS; i++) {
        ones[i][i] = aw_float_to_bf16(1);
    }
    for (aw_dtype dtype = AW_MXFP4; dtype <= AW_NVFP4; dtype++) {
        const aw_fp4_desc drawn = fp4_draw(dtype, FEATURES, TERMS, &(random_state){1});
        for (int64_t i = 0; i < drawn.scales.bytes; i++) {
            ((uint8_t *)drawn.scales.data)[i] =
                (uint8_t)(i % (dtype == AW_MXFP4 ? AW_MXFP4_MOST_SCALE + 1 : 127));
        }
        for (int64_t i = 0; i < drawn.global_scales.shape[0]; i++) {
            ((float *)drawn.global_scales.data)[i] = (float)i - 2.5F;
        }
        ASSERT_OK(aw_fp4_pack(&drawn));
        for (int64_t first = 0, rows = 1; first < TERMS; first += rows, rows = rows % 5 + 1) {
            rows = aw_min(rows, TERMS - first);
            aw_linear_desc desc = AW_INIT(aw_linear_desc);
            desc.x = aw_matrix(ones[first], rows * (int64_t)sizeof *ones, AW_BF16, rows, TERMS);
            desc.y = aw_matrix(sums[first], rows * (int64_t)sizeof *sums, AW_F32, rows, FEATURES);
            desc.weight = drawn.packed;
            ASSERT_OK(aw_linear(context, &desc, NULL, 0, NULL));
        }
        for (int i = 0; i < TERMS * FEATURES; i++) {
            assert_true(sums[i / FEATURES][i % FEATURES] ==
                        weight_value(&drawn.packed, NULL, 0, i % FEATURES, i / FEATURES));
        }
        fp4_draw_free(&drawn);
    }
    aw_context_destroy(context);
}

static void quantised_experts_with_few_and_with_many_rows(void **state) {
    const set *own = usable_or_skipped(state);
    static const int64_t tokens[] = {1, 9, 100};
    for (int i = 0; i < QUANTISED_FORMATS * COUNT_OF(tokens); i += step_of(5)) {
        test_case spec = case_plain(AW_OP_MOE, i % 3 ? AW_BF16 : AW_F16);
        spec.tokens = tokens[i / QUANTISED_FORMATS];
        spec.hidden = 264;
        spec.width = 168;
        spec.experts = 8;
        spec.routes = ROUTES_SKEWED;
        spec.shared_width = 136;
        case_set_formats(&spec, quantised_formats[i % QUANTISED_FORMATS],
                         quantised_formats[(i + 1) % QUANTISED_FORMATS]);
        assert_right_on_any_threads(own, &spec);
    }
}

/* The parts are 1, 2 and 3 of the 3 tokens, so the last has each. */
static void the_check_of_parts_finds_one_bit(void **state) {
    (void)state;
    test_case spec = case_plain(AW_OP_DENSE, AW_F32);
    spec.tokens = spec.parts = 3;
    trial *whole = trial_create(device_open(AW_DEVICE_CPU), &spec);
    assert_null(trial_run(whole));
    assert_null(trial_verdict_of_parts(whole));
    ((uint32_t *)whole->operands[ROLE_Y].after.data)[3 * spec.product.features - 1] ^= 1;
    const char *verdict = trial_verdict_of_parts(whole);
    assert_true(verdict && strstr(verdict, "token 2 has other bits in y"));
    trial_destroy(whole);
}

static int threads_of_a_new_context(void) {
    aw_context *context = open_cpu(0);
    const int threads = aw_context_props(context)->processors;
    aw_context_destroy(context);
    return threads;
}

/* On a thread of its own, whose mask ends with it. */
static void *count_threads_on_one_processor(void *count) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET((size_t)sched_getcpu(), &one);
    *(int *)count = sched_setaffinity(0, sizeof one, &one) == 0 ? threads_of_a_new_context() : -1;
    return NULL;
}

static void threads_follow_the_option_the_variable_and_the_mask(void **state) {
    (void)state;
    setenv("OMP_NUM_THREADS", "5,2", 1);
    assert_int_equal(threads_of_a_new_context(), 5);
    aw_context *context = open_cpu(3);
    assert_int_equal(aw_context_props(context)->processors, 3);
    aw_context_destroy(context);
    unsetenv("OMP_NUM_THREADS");
    pthread_t thread;
    int count = 0;
    assert_int_equal(pthread_create(&thread, NULL, count_threads_on_one_processor, &count), 0);
    assert_int_equal(pthread_join(thread, NULL), 0);
    assert_int_equal(count, 1);
}

static void idle_threads_sleep(void **state) {
    (void)state;
    aw_context *context = open_cpu(4);
    int64_t operations = 0;
    ASSERT_OK(aw_probe_arithmetic(context, AW_F32, &operations));
    assert_true(operations > 0);
    const struct timespec pause = {.tv_nsec = 100000000};
    nanosleep(&pause, NULL);
    const clock_t before = clock();
    nanosleep(&pause, NULL);
    assert_true(clock() - before < CLOCKS_PER_SEC / 100);
    aw_context_destroy(context);
}

static size_t allocated_bytes(void) {
#if __GLIBC_PREREQ(2, 33)
    const struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
#else
    return 0;
#endif
}

static void the_first_call_allocates_nothing(void **state) {
    (void)state;
    const size_t at_first = allocated_bytes();
    aw_context *context = open_cpu(1);
    const size_t before = allocated_bytes();
    float factor = 3;
    float product = 0;
    aw_linear_desc desc = AW_INIT(aw_linear_desc);
    desc.x = desc.weight = aw_matrix(&factor, sizeof factor, AW_F32, 1, 1);
    desc.y = aw_matrix(&product, sizeof product, AW_F32, 1, 1);
    ASSERT_OK(aw_linear(context, &desc, NULL, 0, NULL));
    const size_t after = allocated_bytes();
    aw_context_destroy(context);
    if (after == at_first) { /* an old C library or a sanitizer, which keeps no such count */
        skip();
    }
    assert_true(product == 9);
    assert_int_equal(after, before);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_sets_are_those_that_linux_lists),
        cmocka_unit_test(a_set_that_the_processor_lacks_is_refused_and_not_chosen),
        FOR_EACH_SET(products_across_each_edge_of_a_block),
        FOR_EACH_SET(experts_with_few_and_with_many_rows),
        FOR_EACH_SET(quantised_products_across_each_edge),
        FOR_EACH_SET(fp4_weights_are_exact_under_every_scale),
        FOR_EACH_SET(quantised_experts_with_few_and_with_many_rows),
        cmocka_unit_test(the_check_of_parts_finds_one_bit),
        cmocka_unit_test(threads_follow_the_option_the_variable_and_the_mask),
        cmocka_unit_test(idle_threads_sleep),
        cmocka_unit_test(the_first_call_allocates_nothing),
    };
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    device_close_all();
    return failures;
}
