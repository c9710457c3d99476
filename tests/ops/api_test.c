/* What the public API refuses: each refusal names its argument and writes nothing. Validation is
 * the same on every device, so the CPU stands for all. */
#include "check/cases/quantised_case.h"
#include "check/trial/product_trial.h"
#include "support/testing.h"
#include "support/trial.h"

#include <pthread.h>
#include <stdio.h>

static const aw_op all_ops[] = {AW_OP_ROUTE, AW_OP_EXPERTS, AW_OP_MOE};

/* A call in which every optional tensor is present, and no two sizes are equal. */
static test_case full_case(aw_op op) {
    test_case spec = case_plain(op, AW_BF16);
    spec.hidden = 24;
    spec.width = 8;
    spec.shared_width = 40;
    spec.shared_gate = true;
    spec.map_dtype = op == AW_OP_ROUTE ? AW_DTYPE_NONE : AW_I32;
    spec.absent_experts = 2;
    spec.renormalize = false;
    return spec;
}

static trial *full_call(aw_op op) {
    const test_case spec = full_case(op);
    return trial_create(device_open(AW_DEVICE_CPU), &spec);
}

static trial *quantised_call(aw_op op, aw_dtype format) {
    test_case spec = full_case(op);
    case_set_formats(&spec, format, format);
    spec.quantised.scaled_apart = op == AW_OP_MOE;
    spec.hidden = spec.product.depth = 136;
    spec.product.features = 264;
    return trial_create(device_open(AW_DEVICE_CPU), &spec);
}

static void assert_refusal(aw_status status, aw_status expected, const char *words) {
    if (status != expected) {
        STOP_TEST("\"%s\" should give %s, not %s", words, aw_status_name(expected),
                  aw_status_name(status));
    }
    assert_contains(aw_last_error(), words);
    assert_null(strchr(aw_last_error(), '\n'));
}

static void assert_invalid(aw_status status, const char *words) {
    assert_refusal(status, AW_INVALID_ARGUMENT, words);
}

/* Makes the call with one tensor replaced. The message holds the tensor's name and `words`. */
static void assert_refused_with(trial *call, role which, aw_tensor replacement, const char *words) {
    const aw_tensor original = call->operands[which].view;
    call->operands[which].view = replacement;
    const aw_status status = trial_launch(call, NULL);
    call->operands[which].view = original;
    assert_invalid(status, which == ROLE_W ? "weight" : role_name(which));
    assert_contains(aw_last_error(), words);
    assert_true(trial_is_untouched(call));
}

/* A refusal must not spoil later calls either. */
static void finish(trial *call) {
    assert_null(trial_run(call));
    trial_destroy(call);
}

static void for_every_tensor(void (*spoil)(trial *call, role which, aw_tensor good)) {
    for (int i = 0; i < COUNT_OF(all_ops); i++) {
        trial *call = full_call(all_ops[i]);
        for (role which = 0; which < ROLE_COUNT; which++) {
            if (call->operands[which].view.rank > 0) {
                spoil(call, which, call->operands[which].view);
            }
        }
        finish(call);
    }
}

static void spoil_buffer(trial *call, role which, aw_tensor good) {
    aw_tensor bad = good;
    bad.data = NULL;
    assert_refused_with(call, which, bad, "NULL");
    bad.data = (char *)good.data + 1;
    assert_refused_with(call, which, bad, "aligned");
    bad = good;
    char value[32];
    snprintf(value, sizeof value, "bytes is %lld", (long long)--bad.bytes);
    assert_refused_with(call, which, bad, value);
    bad.bytes = -1;
    assert_refused_with(call, which, bad, "bytes is -1");
}

static void spoil_type(trial *call, role which, aw_tensor good) {
    const bool is_integer = good.dtype == AW_I32;
    /* x and the logits set the type, and routing's weights may have any. */
    const bool takes_any_float = which == ROLE_X || call->spec.op == AW_OP_ROUTE;
    aw_tensor bad = good;
    bad.dtype = 77;
    assert_refused_with(call, which, bad, "77");
    bad.dtype = -1;
    assert_refused_with(call, which, bad, "-1");
    bad.dtype = AW_U8;
    assert_refused_with(call, which, bad, "dtype is uint8");
    bad.dtype = is_integer ? AW_F32 : AW_I32;
    assert_refused_with(call, which, bad, is_integer ? "fp32" : "int32");
    if (!takes_any_float) {
        bad.dtype = AW_F16;
        assert_refused_with(call, which, bad, "fp16");
    }
}

static void spoil_form(trial *call, role which, aw_tensor good) {
    const int32_t ranks[] = {0, good.rank + 1, -1, 1000};
    for (int i = 0; i < COUNT_OF(ranks); i++) {
        aw_tensor bad = good;
        bad.rank = ranks[i];
        assert_refused_with(call, which, bad, "rank");
    }
    for (int d = 0; d < good.rank; d++) {
        aw_tensor bad = good;
        bad.shape[d] = -3;
        assert_refused_with(call, which, bad, "-3");
        bad = good;
        bad.stride[d] = -7;
        assert_refused_with(call, which, bad, "-7");
        if (good.shape[d] > 1) {
            bad.stride[d] = good.stride[d] + 1;
            assert_refused_with(call, which, bad, "bytes");
            bad.stride[d] = INT64_C(1) << 62; /* four times this wraps to zero */
            bad.bytes = INT64_MAX;
            assert_refused_with(call, which, bad, "overflow");
        }
    }
}

/* Each size also appears in another tensor; the message names the one that disagrees or the one
 * that it is compared with. */
static void spoil_size(trial *call, role which, aw_tensor good) {
    for (int d = 0; d < good.rank; d++) {
        const bool stands_alone = (which == ROLE_LOGITS && d == 1) ||
                                  (which == ROLE_EXPERT_MAP && call->spec.op == AW_OP_EXPERTS);
        aw_tensor bad = good;
        bad.shape[d]--;
        if (!stands_alone) {
            assert_refused_with(call, which, bad, "shape");
        }
    }
}

static void spoil_output(trial *call, role which, aw_tensor good) {
    if (!case_is_output(&call->spec, which)) {
        return;
    }
    for (int i = 0; i < 3; i++) {
        aw_tensor bad = good;
        bad.stride[i % 2] = i < 2 ? 0 : good.stride[0] - 1;
        assert_refused_with(call, which, bad, "overlap");
    }
    for (role other = 0; other < ROLE_COUNT; other++) {
        const aw_tensor *victim = &call->operands[other].view;
        if (other != which && victim->rank > 0) {
            aw_tensor bad = good;
            bad.data = (char *)victim->data + 4;
            assert_refused_with(call, which, bad, role_name(other));
        }
    }
}

static void a_bad_buffer_is_refused(void **state) {
    (void)state;
    for_every_tensor(spoil_buffer);
}

static void a_bad_type_is_refused(void **state) {
    (void)state;
    for_every_tensor(spoil_type);
}

static void a_bad_rank_shape_or_stride_is_refused(void **state) {
    (void)state;
    for_every_tensor(spoil_form);
}

static void sizes_that_disagree_are_refused(void **state) {
    (void)state;
    for_every_tensor(spoil_size);
}

static void an_overlapping_output_is_refused(void **state) {
    (void)state;
    for_every_tensor(spoil_output);
}

static void for_every_quantised_call(void (*spoil)(trial *call, role which, aw_tensor good)) {
    for (aw_op op = AW_OP_EXPERTS; op <= AW_OP_GROUPED; op *= 2) {
        for (int i = 0; i < QUANTISED_FORMATS; i++) {
            trial *call = quantised_call(op, quantised_formats[i]);
            for (role which = 0; which < ROLE_COUNT; which++) {
                spoil(call, which, call->operands[which].view);
            }
            finish(call);
        }
    }
}

static void spoil_scales(trial *call, role which, aw_tensor good) {
    const role weight = role_scaled_by(which);
    if (weight == ROLE_COUNT || call->operands[weight].view.rank == 0) {
        return;
    }
    const aw_tensor weights = call->operands[weight].view;
    if (!aw_needs_scales(weights.dtype)) {
        const aw_tensor any = call->operands[ROLE_X].view;
        assert_refused_with(call, which, any, "takes no scales");
        return;
    }
    if (good.rank == 0) {
        return;
    }
    if (which != ROLE_UP_SCALES) {
        assert_refused_with(call, which, (aw_tensor){0}, "is absent");
    }
    spoil_buffer(call, which, good);
    spoil_form(call, which, good);
    spoil_size(call, which, good);
    aw_tensor bad = good;
    bad.dtype = AW_F8_E4M3;
    assert_refused_with(call, which, bad, "dtype is fp8");
    const aw_format *format = aw_format_of(weights.dtype);
    bad.dtype = format->ordered ? AW_F32 : AW_I32;
    assert_refused_with(call, which, bad, format->ordered ? "dtype is fp32" : "dtype is int32");
    bad = good;
    /* As if for each row, or else for each block. */
    const bool by_row = aw_scale_rows(format, 2) == 2;
    bad.shape[good.rank - 2] = by_row ? 1 : weights.shape[good.rank - 2];
    bad.stride[good.rank - 2] = 0;
    assert_refused_with(call, which, bad, format->scale_rule);
}

static void spoil_quantised_weight(trial *call, role which, aw_tensor good) {
    if (!aw_is_quantised(good.dtype)) {
        return;
    }
    const int last = good.rank - 1;
    aw_tensor bad[] = {good, good, good, good, good, good, good, good};
    bad[0].data = NULL;
    bad[1].bytes--;
    bad[2].stride[last] = 0;
    bad[3].dtype = 99;
    bad[4].data = (char *)good.data + 8;
    bad[5].stride[last - 1]++;
    bad[6].shape[last - 1] -= 4;
    bad[7].shape[last] = -3;
    static const char *const words[] = {"NULL",  "bytes is",           "stride", "(99)", "16 bytes",
                                        "dense", "multiple of 8 rows", "-3"};
    for (int i = 0; i < (aw_format_of(good.dtype)->packed ? COUNT_OF(bad) : 4); i++) {
        assert_refused_with(call, which, bad[i], words[i]);
    }
}

/* No other tensor may be quantised, none may be plain bytes, and none lie under y. */
static void spoil_others(trial *call, role which, aw_tensor good) {
    if (good.rank == 0) {
        return;
    }
    aw_tensor bad = good;
    bad.dtype = AW_U8;
    assert_refused_with(call, which, bad, "dtype is uint8");
    if (!aw_is_quantised(good.dtype)) {
        bad.dtype = AW_F8_E4M3;
        assert_refused_with(call, which, bad, "dtype is fp8");
        bad.dtype = AW_INT4_G64;
        assert_refused_with(call, which, bad, "dtype is int4-g64");
        bad.dtype = AW_NVFP4;
        assert_refused_with(call, which, bad, "dtype is nvfp4");
    }
    if (aw_is_quantised(good.dtype) || role_scaled_by(which) != ROLE_COUNT) {
        bad = call->operands[ROLE_Y].view;
        bad.data = (char *)good.data + (good.bytes - 1) / 2 * 2;
        assert_refused_with(call, ROLE_Y, bad, "overlaps");
    }
}

static void bad_scales_are_refused(void **state) {
    (void)state;
    for_every_quantised_call(spoil_scales);
    trial *call = full_call(AW_OP_MOE);
    for (role which = ROLE_GATE_UP_SCALES; which < ROLE_W_SCALES; which++) {
        spoil_scales(call, which, (aw_tensor){0});
    }
    finish(call);
}

static void a_bad_quantised_weight_is_refused(void **state) {
    (void)state;
    for_every_quantised_call(spoil_quantised_weight);
    for_every_quantised_call(spoil_others);
}

static void formats_that_do_not_go_together_are_refused(void **state) {
    (void)state;
    int64_t bytes = 0;
    for (aw_op op = AW_OP_EXPERTS; op <= AW_OP_GROUPED; op *= 2) {
        for (int i = 0; i < QUANTISED_FORMATS; i++) {
            test_case spec = case_plain(op, AW_F32);
            case_set_formats(&spec, quantised_formats[i], AW_DTYPE_NONE);
            assert_invalid(trial_plan(device_open(AW_DEVICE_CPU), &spec, &bytes),
                           "x.dtype is fp32");
        }
    }
    test_case spec = case_plain(AW_OP_DENSE, AW_BF16);
    spec.quantised.first = AW_F8_E4M3;
    spec.tokens = 1;
    for (spec.product.call = CALL_GEMM; spec.product.call <= CALL_GEMV; spec.product.call++) {
        assert_invalid(trial_plan(device_open(AW_DEVICE_CPU), &spec, &bytes), "dtype is fp8");
    }
    spec = case_plain(AW_OP_EXPERTS, AW_BF16);
    spec.quantised.first = AW_INT4_G32;
    spec.width = 12;
    assert_invalid(trial_plan(device_open(AW_DEVICE_CPU), &spec, &bytes), "gate_up.shape[1] is 24");

    trial *call = quantised_call(AW_OP_MOE, AW_INT4_G32);
    aw_tensor up = call->operands[ROLE_SHARED_UP_PROJ].view;
    up.dtype = AW_INT4_G128;
    assert_refused_with(call, ROLE_SHARED_UP_PROJ, up, "must be int4-g32");
    finish(call);
}

/* Version 0.1's structs end before the scales, so whatever lies there must go unread. */
#define OLDER(type, desc, first_new)                                                               \
    (const type *)older(&(desc), offsetof(type, first_new), sizeof(type))

static const void *older(void *desc, size_t old_size, size_t size) {
    memset((char *)desc + old_size, 0xFF, size - old_size);
    return memcpy(desc, &old_size, sizeof old_size);
}

static aw_status launch_as_older(const trial *call) {
    aw_context *context = call->device->context;
    void *room = call->workspace;
    const int64_t bytes = call->workspace_bytes;
    if (call->spec.op == AW_OP_EXPERTS) {
        aw_experts_desc desc = trial_experts_desc(call, ON_DEVICE);
        return aw_experts(context, OLDER(aw_experts_desc, desc, gate_up_scales), room, bytes, NULL);
    }
    if (call->spec.op == AW_OP_MOE) {
        aw_moe_desc desc = trial_moe_desc(call, ON_DEVICE);
        return aw_moe(context, OLDER(aw_moe_desc, desc, gate_up_scales), room, bytes, NULL);
    }
    if (call->spec.op == AW_OP_DENSE) {
        aw_linear_desc desc = product_linear_desc(call, ON_DEVICE);
        return aw_linear(context, OLDER(aw_linear_desc, desc, weight_scales), room, bytes, NULL);
    }
    aw_grouped_desc desc = product_grouped_desc(call, ON_DEVICE);
    return aw_grouped(context, OLDER(aw_grouped_desc, desc, weight_scales), room, bytes, NULL);
}

static void descriptors_without_scales_still_work(void **state) {
    (void)state;
    for (aw_op op = AW_OP_EXPERTS; op <= AW_OP_GROUPED; op *= 2) {
        trial *call = full_call(op);
        ASSERT_OK(launch_as_older(call));
        assert_null(trial_verdict(call));
        trial_destroy(call);
        call = quantised_call(op, AW_F8_E4M3);
        assert_invalid(launch_as_older(call), "scales is absent");
        finish(call);
    }
}

static void a_missing_tensor_is_refused(void **state) {
    (void)state;
    trial *call = full_call(AW_OP_MOE);
    const role needed[] = {
        ROLE_X,         ROLE_ROUTER,           ROLE_GATE_UP,        ROLE_DOWN,
        ROLE_Y,         ROLE_SHARED_GATE_PROJ, ROLE_SHARED_UP_PROJ, ROLE_SHARED_DOWN_PROJ,
        ROLE_EXPERT_MAP /* since the router knows more experts */};
    for (int i = 0; i < COUNT_OF(needed); i++) {
        assert_refused_with(call, needed[i], (aw_tensor){0}, role_name(needed[i]));
    }
    aw_moe_desc desc = trial_moe_desc(call, ON_DEVICE);
    desc.shared_gate_proj = desc.shared_up_proj = desc.shared_down_proj = (aw_tensor){0};
    assert_invalid(
        aw_moe(call->device->context, &desc, call->workspace, call->workspace_bytes, NULL),
        "shared_gate is given");
    finish(call);
}

static void more_routes_than_experts_are_refused(void **state) {
    (void)state;
    trial *call = full_call(AW_OP_MOE);
    call->spec.top_k = 7;
    assert_invalid(trial_launch(call, NULL), "top_k is 7");
    call->spec.top_k = -1;
    assert_invalid(trial_launch(call, NULL), "top_k is -1");
    call->spec.top_k = 0;
    assert_invalid(trial_launch(call, NULL), "top_k is 0");
    call->spec.top_k = 2;
    assert_true(trial_is_untouched(call));
    finish(call);

    call = full_call(AW_OP_ROUTE);
    aw_tensor one_expert = call->operands[ROLE_LOGITS].view;
    one_expert.shape[1] = 1;
    assert_refused_with(call, ROLE_LOGITS, one_expert, "is 2");
    finish(call);
}

static void a_bad_workspace_is_refused(void **state) {
    (void)state;
    for (aw_op op = AW_OP_EXPERTS; op <= AW_OP_MOE; op *= 2) {
        trial *call = full_call(op);
        trial bad = *call;
        bad.workspace_bytes--;
        assert_invalid(trial_launch(&bad, NULL), "workspace_bytes");
        bad.workspace_bytes = -1;
        assert_invalid(trial_launch(&bad, NULL), "workspace_bytes is -1");
        bad.workspace_bytes = call->workspace_bytes;
        bad.workspace = NULL;
        assert_invalid(trial_launch(&bad, NULL), "workspace is NULL");
        bad.workspace = call->operands[ROLE_GATE_UP].view.data;
        assert_invalid(trial_launch(&bad, NULL), "workspace");
        assert_true(trial_is_untouched(call));
        finish(call);
    }
}

/* As when x and y are the two halves of one framework tensor's rows. */
static void slices_of_one_buffer_do_not_overlap(void **state) {
    (void)state;
    trial *call = full_call(AW_OP_EXPERTS);
    assert_null(trial_run(call));
    uint16_t rows[5][2][24];
    aw_experts_desc desc = trial_experts_desc(call, ON_DEVICE);
    for (int64_t t = 0; t < 5; t++) {
        memcpy(rows[t][0], (uint16_t *)desc.x.data + t * 24, sizeof rows[t][0]);
    }
    desc.x = aw_matrix(rows[0][0], sizeof rows, AW_BF16, 5, 24);
    desc.y = aw_matrix(rows[0][1], sizeof rows - sizeof rows[0][0], AW_BF16, 5, 24);
    desc.x.stride[0] = desc.y.stride[0] = 48;
    ASSERT_OK(
        aw_experts(call->device->context, &desc, call->workspace, call->workspace_bytes, NULL));
    for (int64_t t = 0; t < 5; t++) {
        assert_memory_equal(rows[t][1], (uint16_t *)call->operands[ROLE_Y].after.data + t * 24,
                            sizeof rows[t][1]);
    }
    trial_destroy(call);
}

static void null_and_negative_arguments_are_refused(void **state) {
    (void)state;
    trial *call = full_call(AW_OP_MOE);
    aw_context *context = call->device->context;
    const aw_moe_desc desc = trial_moe_desc(call, ON_DEVICE);
    int64_t bytes = 0;
    void *memory = &bytes;
    assert_invalid(aw_moe(NULL, &desc, call->workspace, call->workspace_bytes, NULL), "context");
    assert_invalid(aw_moe(context, NULL, call->workspace, call->workspace_bytes, NULL), "desc");
    assert_invalid(aw_experts(context, NULL, NULL, 0, NULL), "desc");
    assert_invalid(aw_route(context, NULL, NULL), "desc");
    assert_invalid(aw_moe_workspace_size(NULL, &desc, &bytes), "context");
    assert_invalid(aw_moe_workspace_size(context, &desc, NULL), "bytes");
    assert_invalid(aw_experts_workspace_size(context, NULL, &bytes), "desc");
    assert_invalid(aw_context_create(NULL, NULL), "context");
    assert_invalid(aw_context_device(context, NULL), "info");
    assert_invalid(aw_malloc(context, 8, NULL), "memory");
    assert_invalid(aw_malloc(context, -8, &memory), "bytes is -8");
    assert_null(memory);
    assert_invalid(aw_copy_to_device(context, NULL, &bytes, 8, NULL), "device");
    assert_invalid(aw_copy_to_host(context, NULL, desc.x.data, 8, NULL), "host");
    assert_invalid(aw_copy_to_host(context, &bytes, desc.x.data, -8, NULL), "bytes is -8");
    assert_invalid(aw_stream_create(context, NULL), "stream");
    assert_invalid(aw_stream_synchronize(NULL, NULL), "context");
    finish(call);
}

static void bad_options_are_refused(void **state) {
    (void)state;
    const struct {
        aw_context_options options;
        const char *words;
    } cases[] = {{{sizeof(aw_context_options), .device = 3}, "device is 3"},
                 {{sizeof(aw_context_options), .device_index = -1}, "device_index is -1"},
                 {{sizeof(aw_context_options), .cpu_threads = -2}, "cpu_threads is -2"},
                 {{0}, "struct_size is 0"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        aw_context *context = device_open(AW_DEVICE_CPU)->context;
        assert_invalid(aw_context_create(&cases[i].options, &context), cases[i].words);
        assert_null(context);
    }
}

static void memory_is_aligned_and_may_be_empty(void **state) {
    (void)state;
    aw_context *context = device_open(AW_DEVICE_CPU)->context;
    for (int64_t bytes = 0; bytes < 8; bytes++) {
        void *memory = context;
        ASSERT_OK(aw_malloc(context, bytes, &memory));
        assert_int_equal(memory == NULL, bytes == 0);
        assert_int_equal((uintptr_t)memory % 256, 0);
        ASSERT_OK(aw_free(context, memory));
    }
}

/* A program built against an older header passes a shorter struct, and a newer one a longer. */
static void descriptors_may_grow(void **state) {
    (void)state;
    trial *call = full_call(AW_OP_MOE);
    aw_context *context = call->device->context;
    struct {
        aw_moe_desc known;
        int64_t added;
    } desc = {trial_moe_desc(call, ON_DEVICE), 1};

    desc.known.struct_size = sizeof desc;
    assert_refusal(aw_moe(context, &desc.known, call->workspace, call->workspace_bytes, NULL),
                   AW_UNSUPPORTED, "struct_size");
    desc.known.struct_size = offsetof(aw_moe_desc, y);
    assert_invalid(aw_moe(context, &desc.known, call->workspace, call->workspace_bytes, NULL),
                   "struct_size");
    assert_true(trial_is_untouched(call));

    desc.known.struct_size = sizeof desc;
    desc.added = 0;
    ASSERT_OK(aw_moe(context, &desc.known, call->workspace, call->workspace_bytes, NULL));
    assert_null(trial_verdict(call));

    /* The trial is judged without renormalize, so the field past the end must go unread. */
    trial_rewind(call);
    desc.known.struct_size = offsetof(aw_moe_desc, renormalize);
    desc.known.renormalize = 1;
    ASSERT_OK(aw_moe(context, &desc.known, call->workspace, call->workspace_bytes, NULL));
    assert_null(trial_verdict(call));
    trial_destroy(call);
}

static void device_info_fills_only_its_size(void **state) {
    (void)state;
    const aw_context *context = device_open(AW_DEVICE_CPU)->context;
    struct {
        aw_device_info known;
        int64_t added;
    } info = {.known = {offsetof(aw_device_info, warp_lanes), .warp_lanes = -1}, .added = -1};
    ASSERT_OK(aw_context_device(context, &info.known));
    assert_int_equal(info.known.device, AW_DEVICE_CPU);
    assert_int_equal(info.known.processors, 3);
    assert_int_equal(info.known.warp_lanes, -1);
    info.known.struct_size = sizeof info;
    ASSERT_OK(aw_context_device(context, &info.known));
    assert_int_equal(info.known.struct_size, sizeof info);
    assert_int_equal(info.known.warp_lanes, 0);
    assert_int_equal(info.added, 0);
}

static void *fail_on_another_thread(void *saw_only_its_own) {
    *(bool *)saw_only_its_own = !strstr(aw_last_error(), "-5") &&
                                aw_route(NULL, NULL, NULL) != AW_OK &&
                                strstr(aw_last_error(), "context");
    return NULL;
}

static void each_thread_has_its_own_error(void **state) {
    (void)state;
    void *result = NULL;
    assert_invalid(aw_malloc(device_open(AW_DEVICE_CPU)->context, -5, &result), "-5");
    pthread_t thread;
    bool saw_only_its_own = false;
    assert_int_equal(pthread_create(&thread, NULL, fail_on_another_thread, &saw_only_its_own), 0);
    assert_int_equal(pthread_join(thread, NULL), 0);
    assert_true(saw_only_its_own);
    assert_contains(aw_last_error(), "-5");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_bad_buffer_is_refused),
        cmocka_unit_test(a_bad_type_is_refused),
        cmocka_unit_test(a_bad_rank_shape_or_stride_is_refused),
        cmocka_unit_test(sizes_that_disagree_are_refused),
        cmocka_unit_test(an_overlapping_output_is_refused),
        cmocka_unit_test(bad_scales_are_refused),
        cmocka_unit_test(a_bad_quantised_weight_is_refused),
        cmocka_unit_test(formats_that_do_not_go_together_are_refused),
        cmocka_unit_test(descriptors_without_scales_still_work),
        cmocka_unit_test(a_missing_tensor_is_refused),
        cmocka_unit_test(more_routes_than_experts_are_refused),
        cmocka_unit_test(a_bad_workspace_is_refused),
        cmocka_unit_test(slices_of_one_buffer_do_not_overlap),
        cmocka_unit_test(null_and_negative_arguments_are_refused),
        cmocka_unit_test(bad_options_are_refused),
        cmocka_unit_test(memory_is_aligned_and_may_be_empty),
        cmocka_unit_test(descriptors_may_grow),
        cmocka_unit_test(device_info_fills_only_its_size),
        cmocka_unit_test(each_thread_has_its_own_error),
    };
    const int failed = cmocka_run_group_tests(tests, NULL, NULL);
    device_close_all();
    return failed != 0;
}
