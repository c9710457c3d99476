/* The norm's edges: what it refuses, empty problems, buffers used twice, and values that are not
 * finite. norm_test has its results. */
#include "support/testing.h"
#include "support/trial.h"

#include "check/cases/norm_case.h"
#include "check/reference/norm_check.h"
#include "check/reference/view.h"
#include "check/trial/product_trial.h"

#include <math.h>

enum { T = 3, H = 64 };

typedef enum caller { ALONE, LINEAR, BLOCK, CALLERS } caller;

static test_case case_of(caller kind, aw_dtype dtype) {
    if (kind == ALONE) {
        return norm_alone(dtype, T, H);
    }
    test_case spec = case_plain(kind == BLOCK ? AW_OP_MOE : AW_OP_DENSE, dtype);
    spec.tokens = T;
    norm_prepend(&spec, H);
    return spec;
}

static aw_status call_with(const trial *call, const aw_norm_desc *norm) {
    const test_device *device = call->device;
    if (call->spec.op == AW_OP_MOE) {
        aw_moe_desc desc = trial_moe_desc(call, ON_DEVICE);
        desc.norm = norm;
        return aw_moe(device->context, &desc, call->workspace, call->workspace_bytes,
                      device->stream);
    }
    if (call->spec.product.call == CALL_NORM) {
        return aw_rms_norm(device->context, norm, device->stream);
    }
    aw_linear_desc desc = product_linear_desc(call, ON_DEVICE);
    desc.norm = norm;
    return aw_linear(device->context, &desc, call->workspace, call->workspace_bytes,
                     device->stream);
}

static void assert_right(trial *call, const char *verdict) {
    if (verdict) {
        char line[CASE_LINE_BYTES];
        STOP_TEST("%s%s", case_describe(&call->spec, line), verdict);
    }
    trial_destroy(call);
}

static void assert_runs(test_device *device, test_case spec) {
    trial *call = trial_create(device, &spec);
    assert_right(call, trial_run(call));
}

static void assert_refused(trial *call, const aw_norm_desc *norm, const char *words) {
    ASSERT_FAILS(call_with(call, norm), AW_INVALID_ARGUMENT, words);
    assert_true(trial_is_untouched(call));
}

/* Changes the valid descriptor `d` of `call`. */
#define REFUSED(change, words)                                                                     \
    do {                                                                                           \
        aw_norm_desc d;                                                                            \
        trial_norm_desc(call, ON_DEVICE, &d);                                                      \
        change;                                                                                    \
        assert_refused(call, &d, words);                                                           \
    } while (0)

static void for_each_caller(test_device *device, caller first, void (*spoil)(trial *call)) {
    for (caller kind = first; kind < CALLERS; kind++) {
        const test_case spec = case_of(kind, AW_BF16);
        trial *call = trial_create(device, &spec);
        spoil(call);
        assert_right(call, trial_run(call));
    }
}

static void spoil_options(trial *call) {
    REFUSED(d.struct_size = offsetof(aw_norm_desc, epsilon), "norm->struct_size is");
    REFUSED(d.epsilon = -0.5F, "norm.epsilon is -0.5, but must be finite, and 0 or more");
    REFUSED(d.epsilon = INFINITY, "norm.epsilon is inf");
    REFUSED(d.epsilon = NAN, "norm.epsilon is nan");
    REFUSED(d.sum = (aw_tensor){0}, "norm.residual is given, but norm.sum is absent");
    REFUSED(d.residual = (aw_tensor){0}, "norm.sum is given, but norm.residual is absent");
}

static void spoil_forms(trial *call) {
    REFUSED(d.x.dtype = AW_I32, "norm.x.dtype is int32");
    REFUSED(d.x.dtype = AW_U8, "norm.x.dtype is uint8");
    REFUSED(d.weight.dtype = AW_F16, "norm.weight.dtype is fp16");
    REFUSED(d.weight = (aw_tensor){0}, "norm.weight.dtype is");
    REFUSED(d.residual.dtype = AW_F32, "norm.residual.dtype is fp32");
    REFUSED(d.sum.dtype = AW_F16, "norm.sum.dtype is fp16");
    REFUSED(d.y.dtype = AW_F32, "norm.y.dtype is fp32");
    REFUSED(d.x.rank = 3, "norm.x.rank is 3, but must be 2");
    REFUSED(d.weight.rank = 2, "norm.weight.rank is 2, but must be 1");
    REFUSED(d.residual.stride[0] = -H, "norm.residual.stride[0] is -64");
}

static void spoil_sizes(trial *call) {
    REFUSED(d.weight.shape[0]--, "norm.weight.shape[0] is 63, but must be 64 (H, from norm.x)");
    REFUSED(d.residual.shape[0]--, "norm.residual.shape[0] is 2, but must be 3 (T, from norm.x)");
    REFUSED(d.sum.shape[1]--, "norm.sum.shape[1] is 63, but must be 64 (H, from norm.x)");
    REFUSED(d.y.shape[0]--, "norm.y.shape[0] is 2, but must be 3");
    REFUSED(d.x.bytes--, "norm.x.bytes is 383");
    REFUSED(d.residual.bytes--, "norm.residual.bytes is 383");
    REFUSED(d.weight.bytes--, "norm.weight.bytes is 127");
    REFUSED(d.sum.bytes--, "norm.sum.bytes is 383");
    REFUSED(d.y.bytes--, "norm.y.bytes is 383");
    REFUSED(d.weight.data = NULL, "norm.weight.data is NULL");
    REFUSED(d.x.data = (char *)d.x.data + 1, "not aligned");
}

static void spoil_places(trial *call) {
    REFUSED(d.sum.stride[0] = 0, "norm.sum is an output, but its elements overlap");
    REFUSED(d.sum = d.x, "overlaps norm.x");
    REFUSED(d.sum = d.y, "norm.sum (384 bytes at");
    REFUSED(d.residual = d.y, "overlaps norm.residual");
    REFUSED(d.weight.data = d.y.data, "overlaps norm.weight");
    REFUSED((d.x = d.y, d.x.stride[0] = 0), "overlaps norm.x");
    REFUSED((d.residual = d.sum, d.residual.stride[0] = 0), "overlaps norm.residual");
}

static void a_bad_norm_is_refused(void **state) {
    for_each_caller(*state, ALONE, spoil_options);
    for_each_caller(*state, ALONE, spoil_forms);
    for_each_caller(*state, ALONE, spoil_sizes);
    for_each_caller(*state, ALONE, spoil_places);
    const test_device *device = *state;
    ASSERT_FAILS(aw_rms_norm(device->context, NULL, NULL), AW_INVALID_ARGUMENT, "norm is NULL");
    ASSERT_FAILS(aw_rms_norm(NULL, NULL, NULL), AW_INVALID_ARGUMENT, "context is NULL");
}

static void spoil_the_joint(trial *call) {
    const aw_tensor *y = &call->operands[ROLE_Y].view;
    REFUSED(d.y = d.x, "must be exactly x");
    REFUSED((d.y.stride[0] = 1, d.y.stride[1] = T), "must be exactly x");
    REFUSED((d.x.dtype = d.residual.dtype = d.weight.dtype = d.sum.dtype = d.y.dtype = AW_F16),
            "must be exactly x");
    REFUSED(d.sum.data = y->data, "overlaps norm.sum");
    REFUSED(d.residual.data = y->data, "overlaps norm.residual");
    call->operands[ROLE_Y].view.bytes--;
    REFUSED((void)0, "y.bytes is");
    call->operands[ROLE_Y].view.bytes++;
}

static void a_norm_that_does_not_fit_its_call_is_refused(void **state) {
    for_each_caller(*state, LINEAR, spoil_the_joint);
}

/* The query reads no tensor, so it can be given any size. */
static void sizes_beyond_the_kernels_are_refused(void **state) {
    for (int wide = 0; wide < 2; wide++) {
        test_case spec = norm_alone(AW_BF16, wide ? 1 : 1 << 30, wide ? 1 << 30 : 1);
        int64_t bytes = 0;
        ASSERT_FAILS(trial_plan(*state, &spec, &bytes), AW_UNSUPPORTED,
                     "above the limit of 1073741823");
        *(wide ? &spec.product.depth : &spec.tokens) -= 1;
        ASSERT_OK(trial_plan(*state, &spec, &bytes));
    }
}

static void an_empty_norm_writes_nothing(void **state) {
    for (int i = 0; i < 2 * CALLERS; i++) {
        test_case spec = case_of((caller)(i / 2), AW_BF16);
        *(i % 2 ? &spec.tokens : (case_is_product(&spec) ? &spec.product.depth : &spec.hidden)) = 0;
        spec.ids_dtype = spec.weights_dtype = AW_DTYPE_NONE;
        assert_runs(*state, spec);
    }
}

/* The next layer still needs the sum. */
static void the_norm_runs_before_an_empty_call(void **state) {
    test_case specs[] = {case_of(LINEAR, AW_BF16), case_of(LINEAR, AW_F16), case_of(LINEAR, AW_F32),
                         case_of(BLOCK, AW_BF16)};
    specs[0].product.features = 0;
    specs[1].product.alpha = specs[2].product.alpha = 0;
    specs[2].product.beta = 1;
    specs[3].width = 0;
    specs[3].ids_dtype = specs[3].weights_dtype = AW_DTYPE_NONE;
    for (int i = 0; i < COUNT_OF(specs); i++) {
        assert_runs(*state, specs[i]);
    }
}

/* The block's y overwrites the normed tokens, or those before the norm, or both. */
static void one_buffer_may_hold_the_tokens_throughout(void **state) {
    for (int i = 0; i < 3; i++) {
        test_case spec = case_of(BLOCK, AW_BF16);
        spec.norm.x_in_place = spec.norm.sum_in_place = i == 2;
        trial *call = trial_create(*state, &spec);
        assert_null(trial_run(call));
        operand *y = &call->operands[ROLE_Y];
        operand *reused = &call->operands[i ? ROLE_X : ROLE_NORM_X];
        y->view = reused->view;
        trial_rewind(call);
        ASSERT_OK(trial_launch(call, call->device->stream));
        operand_download(reused, call->device);
        assert_memory_equal(reused->after.data, y->after.data, (size_t)y->after.bytes);
        trial_destroy(call);
    }
}

static void offsets_pass_32_bits(void **state) {
    static const role roles[] = {ROLE_NORM_X, ROLE_RESIDUAL, ROLE_SUM, ROLE_X};
    if (!device_far_memory(*state)) {
        skip();
    }
    for (int i = 0; i < COUNT_OF(roles) * CALLERS * 2; i++) {
        test_case spec = case_of((caller)(i / 2 % CALLERS), AW_BF16);
        spec.layouts[roles[i / 2 / CALLERS]] = i % 2 ? LAYOUT_FAR_1 : LAYOUT_FAR_0;
        assert_runs(*state, spec);
    }
    test_case spec = case_of(ALONE, AW_BF16);
    spec.layouts[ROLE_NORM_WEIGHT] = LAYOUT_FAR_0;
    assert_runs(*state, spec);
}

/* Token 0 has a NaN and token 1 is all zeros. */
static void a_bad_token_spoils_only_itself(void **state) {
    for (caller kind = ALONE; kind < CALLERS; kind++) {
        test_case spec = case_of(kind, AW_BF16);
        spec.norm.adds = false;
        trial *call = trial_create(*state, &spec);
        const aw_tensor *x = &call->operands[ROLE_NORM_X].before;
        view_set_real(x, 0, 5, NAN);
        for (int64_t h = 0; h < H; h++) {
            view_set_real(x, 1, h, 0);
        }
        operand_fill_byte(&call->operands[ROLE_X], 0x11);
        trial_rewind(call);
        ASSERT_OK(trial_launch(call, call->device->stream));
        trial_collect(call);
        aw_norm_desc norm;
        const check_report report = check_norm(trial_norm_desc(call, ON_HOST, &norm));
        assert_int_equal(report.wrong_tokens, 1);
        for (int64_t h = 0; h < H; h++) {
            assert_true(isnan(view_real(&norm.y, 0, h)));
        }
        trial_destroy(call);
    }
}

/* Two steps of its type in y, and one in the sum. */
static void the_check_finds_one_wrong_element(void **state) {
    for (int i = 0; i < 4; i++) {
        const test_case spec = case_of(ALONE, i / 2 ? AW_F16 : AW_BF16);
        trial *call = trial_create(*state, &spec);
        assert_null(trial_run(call));
        aw_norm_desc norm;
        trial_norm_desc(call, ON_HOST, &norm);
        ((uint16_t *)(i % 2 ? norm.y : norm.sum).data)[H + 9] += 1 + i % 2;
        const check_report report = check_norm(&norm);
        assert_int_equal(report.wrong, 1);
        assert_string_equal(report.worst[0].tensor, i % 2 ? "norm.y" : "norm.sum");
        assert_true(!report.passed && report.worst[0].token == 1 && report.worst[0].column == 9);
        trial_destroy(call);
    }
}

#define ON_THE_DEVICE(test) cmocka_unit_test_prestate(test, device)

/* ANYWARP_TEST_KERNEL=cpu or gpu picks the device. */
int main(void) {
    const char *wanted = getenv("ANYWARP_TEST_KERNEL");
    test_device *device =
        device_open(wanted && strcmp(wanted, "gpu") == 0 ? AW_DEVICE_GPU : AW_DEVICE_CPU);
    if (!device) {
        return EXIT_SKIPPED;
    }
    const struct CMUnitTest tests[] = {
        ON_THE_DEVICE(a_bad_norm_is_refused),
        ON_THE_DEVICE(a_norm_that_does_not_fit_its_call_is_refused),
        ON_THE_DEVICE(sizes_beyond_the_kernels_are_refused),
        ON_THE_DEVICE(an_empty_norm_writes_nothing),
        ON_THE_DEVICE(the_norm_runs_before_an_empty_call),
        ON_THE_DEVICE(one_buffer_may_hold_the_tokens_throughout),
        ON_THE_DEVICE(offsets_pass_32_bits),
        ON_THE_DEVICE(a_bad_token_spoils_only_itself),
        ON_THE_DEVICE(the_check_finds_one_wrong_element),
    };
    const int failed = cmocka_run_group_tests(tests, NULL, NULL);
    device_close_all();
    return failed;
}
