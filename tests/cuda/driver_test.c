/* The GPU back end's host side, against the fake driver: loading, contexts, launches, failures. */
#include "fake_driver/fake_driver.h"
#include "fake_driver/images.h"
#include "support/testing.h"

#include "check/cases/norm_case.h"
#include "check/suites/families.h"
#include "check/trial/trial.h"

#include "context.h"
#include "core/status.h"
#include "cuda/device.h"
#include "cuda/launch.h"
#include "cuda/library.h"
#include "cuda/modules.h"
#include "internal.h"

#include <dlfcn.h>

static fake_state *fake;

static void use_sdk(const char *folder, const char *driver) {
    setenv("ANYWARP_SDK", folder, 1);
    void *library = dlopen(driver, RTLD_NOW | RTLD_NODELETE);
    assert_non_null(library);
    fake = dlsym(library, "fake_driver");
    dlclose(library);
    *fake = (fake_state)FAKE_DEFAULTS;
}

#define USE_SDK(folder, driver) use_sdk(FAKE_SDKS "/" folder, FAKE_SDKS "/" folder "/" driver)

static int start_afresh(void **state) {
    (void)state;
    unsetenv("ANYWARP_KERNEL");
    fake_images_include(true, true);
    USE_SDK("current", "lib64/libcuda.so.1");
    return 0;
}

static int nothing_is_left(void **state) {
    (void)state;
    assert_int_equal(fake->live_objects, 0);
    assert_int_equal(fake->retained[0], 0);
    assert_int_equal(fake->retained[1], 0);
    assert_int_equal(fake->depth, 0);
    assert_int_equal(fake->stale_uses, 0);
    return 0;
}

static aw_status try_gpu(int index, aw_context **context) {
    const aw_context_options options = {
        .struct_size = sizeof options, .device = AW_DEVICE_GPU, .device_index = index};
    return aw_context_create(&options, context);
}

static aw_context *open_gpu(int index) {
    aw_context *context = NULL;
    ASSERT_OK(try_gpu(index, &context));
    return context;
}

static void expect_no_gpu(int index, const char *words) {
    aw_context *context = NULL;
    ASSERT_FAILS(try_gpu(index, &context), AW_NO_DEVICE, words);
    assert_null(context);
}

static aw_status launch(aw_context *context, aw_launch how) {
    const int64_t zeros[8] = {0};
    bool switched = false;
    AW_TRY(context->backend->enter(context->device, &switched));
    const aw_status status = aw_gpu_launch(context->device, &how, zeros, NULL);
    context->backend->leave(context->device, switched);
    return status;
}

static void names_are_tried_in_order_and_reported(void **state) {
    (void)state;
    const char *const second_exists[] = {"libcublas.so.14", "libcublas.so.13", NULL};
    void *library = NULL;
    ASSERT_OK(aw_library_open("cuBLAS", second_exists, &library));
    assert_non_null(dlsym(library, "fake_driver"));
    aw_library_close(library);

    const char *const absent[] = {"libabsent.so.1", "libabsent.so", NULL};
    ASSERT_FAILS(aw_library_open("widget", absent, &library), AW_NO_DEVICE,
                 "no widget: tried libabsent.so.1, libabsent.so in ANYWARP_SDK (" FAKE_SDKS);
    unsetenv("ANYWARP_SDK");
    assert_int_equal(aw_library_open("widget", absent, &library), AW_NO_DEVICE);
    assert_string_equal(aw_last_error(),
                        "no widget: tried libabsent.so.1, libabsent.so on the library path");
}

static void a_broken_sdk_is_explained_and_not_passed_over(void **state) {
    (void)state;
    const char *const not_a_library[] = {"images.c", "libc.so.6", NULL};
    void *library = NULL;
    setenv("ANYWARP_SDK", FAKE_SDKS, 1);
    ASSERT_FAILS(aw_library_open("widget", not_a_library, &library), AW_NO_DEVICE,
                 "; " FAKE_SDKS "/images.c: ");
}

static void props_come_from_the_chosen_device(void **state) {
    (void)state;
    aw_context *context = open_gpu(1);
    const aw_device_props *props = aw_context_props(context);
    assert_string_equal(props->name, "Fake GPU 1");
    assert_int_equal(props->index, 1);
    assert_int_equal(props->processors, 131);
    assert_int_equal(props->warp_lanes, 32);
    assert_int_equal(props->compute_capability, 90);
    assert_int_equal(props->shared_bytes, FAKE_SHARED_BYTES);
    assert_int_equal(props->cache_bytes, 1 << 20);
    assert_int_equal(props->memory_bytes, 1 << 30);
    assert_int_equal(props->driver_version, 12040);
    assert_true(props->hopper);
    assert_int_equal(fake->functions_loaded, AW_ENTRY_COUNT);
    aw_context_destroy(context);
}

static void each_lack_of_a_gpu_is_named(void **state) {
    (void)state;
    expect_no_gpu(2, "device_index 2: the driver finds 2");
    fake->load_result = AW_CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    expect_no_gpu(0, "the driver (CUDA 12.4) is too old");
    fake->device_count = 0;
    expect_no_gpu(0, "the driver finds none");
    fake->init_result = AW_CUDA_ERROR_NO_DEVICE;
    expect_no_gpu(0, "the driver does not start");
    nothing_is_left(NULL);
    USE_SDK("partial", "libcuda.so.1");
    expect_no_gpu(0, "it lacks cuModuleLoadData");
    USE_SDK("current", "lib64/libcuda.so.1");
    fake_images_include(false, false);
    expect_no_gpu(0, "has no GPU kernels");

    aw_context *context = NULL;
    ASSERT_OK(aw_context_create(NULL, &context));
    assert_int_equal(aw_context_props(context)->kind, AW_DEVICE_CPU);
    aw_context_destroy(context);
}

#define COUNT_ENTRY(module, name) +1 /* NOLINT(bugprone-macro-parentheses): a term of a sum */
enum { HOPPER_ENTRIES = 0 AW_HOPPER_ENTRIES(COUNT_ENTRY) };

static void expect_portable_kernels_alone(void) {
    fake->functions_loaded = 0;
    aw_context *context = open_gpu(0);
    assert_false(aw_context_props(context)->hopper);
    assert_int_equal(fake->functions_loaded, AW_ENTRY_COUNT - HOPPER_ENTRIES);
    aw_context_destroy(context);
}

static void hopper_kernels_load_on_hopper_alone(void **state) {
    (void)state;
    fake->compute_capability = 89;
    expect_portable_kernels_alone();
    fake->compute_capability = 100;
    expect_portable_kernels_alone();
}

static void hopper_runs_without_its_own_kernels(void **state) {
    (void)state;
    if (HOPPER_ENTRIES == 0) {
        skip();
    }
    fake->refused_image = "hopper/";
    fake->load_result = AW_CUDA_ERROR_NO_BINARY_FOR_GPU;
    expect_portable_kernels_alone();
    fake->load_result = AW_CUDA_SUCCESS;
    fake_images_include(true, false);
    expect_portable_kernels_alone();
}

static void *read_memory;

static aw_status read_twice(void *context, aw_stream stream) {
    AW_TRY(aw_probe_read(context, read_memory, 1000, stream));
    return aw_probe_read(context, read_memory, 1 << 20, stream);
}

static void an_old_driver_launches_and_times_without_graphs(void **state) {
    (void)state;
    USE_SDK("old", "lib/libcuda.so");
    aw_context *context = open_gpu(0);
    assert_false(aw_context_props(context)->hopper);
    ASSERT_OK(launch(context, (aw_launch){AW_ENTRY_spin, 1, 32, .pdl = true}));
    assert_false(fake->last_launch.pdl);
    aw_stream stream = NULL;
    aw_recording *recording = NULL;
    ASSERT_OK(aw_stream_create(context, &stream));
    double microseconds = 0;
    assert_false(aw_records_graphs(context));
    ASSERT_OK(aw_malloc(context, 1 << 20, &read_memory));
    ASSERT_OK(aw_record(context, stream, read_twice, context, &recording));
    ASSERT_OK(aw_replay(recording, &microseconds));
    assert_float_equal(microseconds, 2 * FAKE_LAUNCH_MICROSECONDS, 1e-3);
    aw_recording_destroy(recording);
    ASSERT_OK(aw_free(context, read_memory));
    ASSERT_OK(aw_stream_destroy(context, stream));
    aw_context_destroy(context);
}

static void two_devices_leave_the_current_context_alone(void **state) {
    (void)state;
    struct CUctx_st callers = {.device = 1};
    fake->stack[fake->depth++] = &callers;
    aw_context *contexts[] = {open_gpu(0), open_gpu(1)};
    assert_int_equal(fake->retained[0], 1);
    assert_int_equal(fake->retained[1], 0);
    for (int device = 0; device < 2; device++) {
        const int pushes = fake->pushes;
        ASSERT_OK(aw_probe_occupy(contexts[device], 3, 10, NULL));
        assert_int_equal(fake->last_launch.device, device);
        assert_int_equal(fake->pushes - pushes, device == 0);
        aw_context_destroy(contexts[device]);
        assert_int_equal(fake->depth, 1);
        assert_ptr_equal(fake->stack[0], &callers);
    }
    fake->depth = 0;
}

static aw_cu_context primary_of(const aw_context *context) {
    const aw_gpu *gpu = context->device;
    assert_true(gpu->holds_primary);
    return gpu->context;
}

/* Of one element, through the path that every operation takes. */
static aw_status multiply(aw_context *context, aw_stream stream) {
    static float x;
    static float y;
    aw_linear_desc desc = AW_INIT(aw_linear_desc);
    desc.x = desc.weight = aw_matrix(&x, sizeof x, AW_F32, 1, 1);
    desc.y = aw_matrix(&y, sizeof y, AW_F32, 1, 1);
    return aw_linear(context, &desc, NULL, 0, stream);
}

static void set_current(aw_cu_context context) {
    fake->stack[0] = context;
    fake->depth = context != NULL;
}

static void expect_work_in(aw_cu_context wanted, aw_context *context, aw_stream stream) {
    const fake_state before = *fake;
    ASSERT_OK(multiply(context, stream));
    assert_true(fake->launches > before.launches);
    assert_ptr_equal(fake->last_launch.context, wanted);
    assert_int_equal(fake->depth, before.depth);
    assert_memory_equal(fake->stack, before.stack, (size_t)before.depth * sizeof(aw_cu_context));
}

static void expect_default_streams_refused(aw_context *context, aw_status status,
                                           const char *words) {
    const int launches = fake->launches;
    char byte = 0;
    for (uintptr_t handle = 0; handle <= 2; handle++) {
        aw_stream stream = (aw_stream)handle;
        ASSERT_FAILS(multiply(context, stream), status, words);
        ASSERT_FAILS(aw_copy_to_device(context, &byte, &byte, 1, stream), status, words);
        ASSERT_FAILS(aw_copy_to_host(context, &byte, &byte, 1, stream), status, words);
        ASSERT_FAILS(aw_stream_synchronize(context, stream), status, words);
    }
    assert_int_equal(fake->launches, launches);
}

static void a_current_primary_context_is_held_and_never_pushed(void **state) {
    (void)state;
    aw_context *first = open_gpu(0);
    aw_cu_context primary = primary_of(first);
    set_current(primary);
    fake->pushes = 0;
    aw_context *second = open_gpu(0);
    aw_context_destroy(first);
    assert_int_equal(fake->retained[0], 1);
    expect_work_in(primary, second, NULL);
    aw_context_destroy(second);
    assert_int_equal(fake->pushes, 0);
    set_current(NULL);
}

static void work_follows_the_caller_into_and_out_of_green_contexts(void **state) {
    (void)state;
    aw_context *outside = open_gpu(0);
    aw_cu_context primary = primary_of(outside);
    struct CUctx_st greens[] = {{.green = true}, {.green = true}};
    set_current(&greens[0]);
    aw_context *contexts[] = {outside, open_gpu(0)};
    for (int g = 0; g < 2; g++) {
        for (int i = 0; i < 2; i++) {
            set_current(&greens[g]);
            expect_work_in(&greens[g], contexts[i], NULL);
            set_current(primary);
            expect_work_in(primary, contexts[i], NULL);
            set_current(NULL);
            expect_work_in(primary, contexts[i], NULL);
        }
        greens[g].destroyed = true;
    }
    aw_context_destroy(contexts[0]);
    aw_context_destroy(contexts[1]);
}

static void another_contexts_default_stream_is_refused(void **state) {
    (void)state;
    struct CUctx_st own = {0};
    struct CUctx_st green = {.green = true};
    set_current(&own);
    aw_context *in_own = open_gpu(0);
    assert_int_equal(fake->primary_starts, 0);
    set_current(NULL);
    aw_context *in_primary = open_gpu(0);
    aw_stream stream = NULL;

    set_current(&own);
    aw_context_destroy(open_gpu(0));
    expect_default_streams_refused(in_primary, AW_UNSUPPORTED, "GPU 0 was opened in another");
    expect_work_in(&own, in_own, NULL);
    aw_cu_context others[] = {primary_of(in_primary), &green};
    for (int i = 0; i < COUNT_OF(others); i++) {
        set_current(others[i]);
        expect_default_streams_refused(in_own, AW_UNSUPPORTED, "GPU 0 was opened in another");
        ASSERT_OK(aw_stream_create(in_own, &stream));
        expect_work_in(&own, in_own, stream);
        ASSERT_OK(aw_stream_destroy(in_own, stream));
    }
    aw_context_destroy(in_own);
    aw_context_destroy(in_primary);
    set_current(NULL);
}

static void an_old_driver_refuses_another_contexts_default_stream(void **state) {
    (void)state;
    USE_SDK("old", "lib/libcuda.so");
    struct CUctx_st own = {0};
    aw_context *context = open_gpu(0);
    set_current(&own);
    expect_default_streams_refused(context, AW_UNSUPPORTED, "GPU 0 was opened in another");
    set_current(NULL);
    aw_context_destroy(context);
}

static void a_context_that_was_reset_is_refused_though_its_handle_is_reused(void **state) {
    (void)state;
    aw_context *context = open_gpu(0);
    aw_cu_context primary = primary_of(context);
    void *memory = NULL;
    primary->destroyed = true;
    expect_default_streams_refused(context, AW_DEVICE_ERROR, "has been destroyed");
    ASSERT_FAILS(aw_malloc(context, 1, &memory), AW_DEVICE_ERROR, "has been destroyed");

    primary->destroyed = false;
    primary->reuses++;
    set_current(primary);
    expect_default_streams_refused(context, AW_DEVICE_ERROR, "has been destroyed");
    set_current(NULL);

    /* Its modules went with it, and must not be unloaded again. */
    aw_gpu twin = *(aw_gpu *)context->device;
    const int modules = fake->live_objects;
    aw_context_destroy(context);
    assert_int_equal(fake->live_objects, modules);
    set_current(primary);
    aw_modules_unload(&twin);
    set_current(NULL);
}

static void launches_carry_their_attributes(void **state) {
    (void)state;
    aw_context *context = open_gpu(0);
    ASSERT_OK(launch(context, (aw_launch){AW_ENTRY_spin, 6, 96, FAKE_SHARED_BYTES, 2, true}));
    const fake_launch *seen = &fake->last_launch;
    assert_string_equal(seen->name, "aw_spin");
    assert_int_equal(seen->blocks, 6);
    assert_int_equal(seen->threads, 96);
    assert_int_equal(seen->shared_bytes, FAKE_SHARED_BYTES);
    assert_int_equal(seen->cluster, 2);
    assert_true(seen->pdl);
    ASSERT_FAILS(launch(context, (aw_launch){AW_ENTRY_spin, 1, .threads = 2048}), AW_DEVICE_ERROR,
                 "cannot launch aw_spin (1 blocks of 2048 threads");
    ASSERT_FAILS(launch(context, (aw_launch){AW_ENTRY_spin, INT64_C(1) << 32, .threads = 32}),
                 AW_UNSUPPORTED, "4294967296 blocks");
    aw_context_destroy(context);

    fake->compute_capability = 80;
    context = open_gpu(0);
    ASSERT_OK(launch(context, (aw_launch){AW_ENTRY_spin, 1, 32, .pdl = true}));
    assert_false(seen->pdl);
    ASSERT_FAILS(launch(context, (aw_launch){AW_ENTRY_spin, 2, 32, .cluster = 2}), AW_UNSUPPORTED,
                 "aw_spin cannot run on Fake GPU 0");
    aw_context_destroy(context);

    fake->compute_capability = 90;
    fake->built_for = 80;
    context = open_gpu(0);
    ASSERT_OK(launch(context, (aw_launch){AW_ENTRY_spin, 1, 32, .pdl = true}));
    assert_false(seen->pdl);
    aw_context_destroy(context);
}

static void tensor_maps_drop_the_first_stride(void **state) {
    (void)state;
    _Alignas(64) char map[128];
    aw_tma_view view = {map, 3, {2048, 1024, 256}, {0, 4096, 1 << 22}, {64, 128, 1}, 256, false};
    aw_context *context = open_gpu(0);
    bool switched = false;
    ASSERT_OK(context->backend->enter(context->device, &switched));
    ASSERT_OK(aw_gpu_encode_tma(context->device, &view, map));
    const fake_tensor_map *seen = &fake->last_map;
    const uint64_t size[5] = {2048, 1024, 256};
    const uint64_t stride_bytes[4] = {4096, 1 << 22};
    const uint32_t box[5] = {64, 128, 1};
    assert_memory_equal(seen->size, size, sizeof size);
    assert_memory_equal(seen->stride_bytes, stride_bytes, sizeof stride_bytes);
    assert_memory_equal(seen->box, box, sizeof box);
    assert_int_equal(seen->swizzle, AW_CU_TENSOR_MAP_SWIZZLE_128B);
    assert_int_equal(seen->promotion, AW_CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
    view.stride_bytes[1] = 4098;
    ASSERT_FAILS(aw_gpu_encode_tma(context->device, &view, map), AW_DEVICE_ERROR, "4098 bytes");
    context->backend->leave(context->device, switched);
    aw_context_destroy(context);
}

static void memory_holds_copies_and_clears_by_strides(void **state) {
    (void)state;
    aw_context *context = open_gpu(0);
    void *memory = NULL;
    ASSERT_FAILS(aw_malloc(context, INT64_C(1) << 40, &memory), AW_OUT_OF_MEMORY,
                 "cannot allocate 1099511627776 bytes on Fake GPU 0: out of memory");
    float values[] = {1, 2, 3, 4, 5, 6, 7, 8};
    ASSERT_OK(aw_malloc(context, sizeof values, &memory));
    ASSERT_OK(aw_copy_to_device(context, memory, values, sizeof values, NULL));
    const aw_tensor matrix = {memory, sizeof values, AW_F32, 2, {2, 3}, {1, 3}};
    bool switched = false;
    ASSERT_OK(context->backend->enter(context->device, &switched));
    ASSERT_OK(context->backend->clear(context->device, &matrix, NULL));
    context->backend->leave(context->device, switched);
    ASSERT_OK(aw_copy_to_host(context, values, memory, sizeof values, NULL));
    const float expected[] = {0, 0, 3, 0, 0, 6, 0, 0};
    assert_memory_equal(values, expected, sizeof expected);
    ASSERT_OK(aw_free(context, memory));
    aw_context_destroy(context);
}

/* Everything that a benchmark does with a device, releasing what it got whatever fails. */
static aw_status time_two_reads(double *microseconds) {
    aw_context *context = NULL;
    aw_stream stream = NULL;
    aw_recording *recording = NULL;
    read_memory = NULL;
    AW_TRY(try_gpu(0, &context));
    aw_status status = aw_stream_create(context, &stream);
    if (status == AW_OK) {
        status = aw_malloc(context, 1 << 20, &read_memory);
    }
    if (status == AW_OK) {
        status = aw_record(context, stream, read_twice, context, &recording);
    }
    if (status == AW_OK) {
        status = aw_replay(recording, microseconds);
    }
    aw_recording_destroy(recording);
    ASSERT_OK(aw_free(context, read_memory));
    if (stream) {
        ASSERT_OK(aw_stream_destroy(context, stream));
    }
    aw_context_destroy(context);
    return status;
}

static void a_replay_times_the_recorded_work_alone(void **state) {
    (void)state;
    double microseconds = 0;
    ASSERT_OK(time_two_reads(&microseconds));
    assert_int_equal(fake->bytes_read, 1000 + (1 << 20));
    assert_float_equal(microseconds, 3 * FAKE_LAUNCH_MICROSECONDS, 1e-3);
}

static void no_failing_driver_call_leaks(void **state) {
    (void)state;
    int failures = 0;
    for (int call = 1; fake->calls_until_failure == 0; call++) {
        double microseconds = 0;
        fake->calls_until_failure = call;
        const aw_status status = time_two_reads(&microseconds);
        if (status != AW_OK) {
            ASSERT_FAILS(status, AW_OUT_OF_MEMORY, ": out of memory");
            failures++;
        }
        nothing_is_left(NULL);
    }
    assert_true(failures > 4 * AW_ENTRY_COUNT);
}

static int count_launches(test_device *device, test_case spec) {
    trial *call = trial_create(device, &spec);
    const int before = fake->launches;
    ASSERT_OK(trial_launch(call, device->stream));
    trial_destroy(call);
    return fake->launches - before;
}

static int launches_of_norm(test_device *device, test_case spec) {
    const int with = count_launches(device, spec);
    spec.norm.present = false;
    return with - count_launches(device, spec);
}

/* The norm's conformance cases count on these limits to reach both ways of running it. */
static void hopper_fuses_the_norm_of_one_token(void **state) {
    (void)state;
    static const int sizes[][3] = {
        {1, 8256, 0}, {1, 8192, 0}, {2, 64, 1}, {1, 64, 0}, {1, 2048, 0}};
    test_device device = {.context = open_gpu(0)};
    device.props = aw_context_props(device.context);
    ASSERT_OK(aw_stream_create(device.context, &device.stream));
    for (int block = 0; block < 2; block++) {
        test_case spec = case_plain(block ? AW_OP_MOE : AW_OP_DENSE, AW_BF16);
        spec.product.features = 2048;
        for (int i = 0; i < COUNT_OF(sizes); i++) {
            spec.tokens = sizes[i][0];
            norm_prepend(&spec, sizes[i][1]);
            assert_int_equal(launches_of_norm(&device, spec), sizes[i][2]);
        }
        test_case others[] = {spec, spec, spec, spec, spec};
        others[0].layouts[ROLE_NORM_X] = LAYOUT_PADDED;
        others[1].layouts[ROLE_RESIDUAL] = LAYOUT_MISALIGNED;
        others[2].norm.x_in_place = true;
        others[3].norm.sum_in_place = true;
        others[4].norm.wide_weight = true;
        for (int i = 0; i < COUNT_OF(others); i++) {
            assert_int_equal(launches_of_norm(&device, others[i]), i > 0);
        }
    }
    device_close(&device);
}

/* No kernel runs here, but the driver checks each tensor map and launch. */
static void hopper_launches_every_family(void **state) {
    (void)state;
    static const char *const kernels[] = {"moe_sm90_stream", "moe_sm90_64x128", "moe_sm90_176x256",
                                          "moe_sm90_lone"};
    static const char *const entries[] = {"stream_down", "narrow", "wide", "lone_down"};
    test_device device = {.context = open_gpu(0)};
    device.props = aw_context_props(device.context);
    ASSERT_OK(aw_stream_create(device.context, &device.stream));
    for (int i = 0; i < COUNT_OF(kernels) * FAMILY_COUNT; i++) {
        const int kernel = i / FAMILY_COUNT;
        ASSERT_OK(aw_context_force_kernel(device.context, kernels[kernel]));
        test_case spec = case_plain(AW_OP_MOE, AW_BF16);
        spec.tokens = kernel == 3 ? 1 : spec.tokens;
        spec.shared_width = 64;
        family_apply((family)(i % FAMILY_COUNT), &spec);
        assert_true(count_launches(&device, spec) >= 3);
        const bool any = spec.mlp.down_bias || spec.mlp.weight_on_input;
        assert_contains(fake->last_launch.name,
                        kernel == 0 && any ? "stream_any_down" : entries[kernel]);
    }
    device_close(&device);
}

#define DRIVER_TEST(test) cmocka_unit_test_setup_teardown(test, start_afresh, nothing_is_left)

int main(void) {
    const struct CMUnitTest tests[] = {
        DRIVER_TEST(names_are_tried_in_order_and_reported),
        DRIVER_TEST(a_broken_sdk_is_explained_and_not_passed_over),
        DRIVER_TEST(props_come_from_the_chosen_device),
        DRIVER_TEST(each_lack_of_a_gpu_is_named),
        DRIVER_TEST(hopper_kernels_load_on_hopper_alone),
        DRIVER_TEST(hopper_runs_without_its_own_kernels),
        DRIVER_TEST(an_old_driver_launches_and_times_without_graphs),
        DRIVER_TEST(two_devices_leave_the_current_context_alone),
        DRIVER_TEST(a_current_primary_context_is_held_and_never_pushed),
        DRIVER_TEST(work_follows_the_caller_into_and_out_of_green_contexts),
        DRIVER_TEST(another_contexts_default_stream_is_refused),
        DRIVER_TEST(an_old_driver_refuses_another_contexts_default_stream),
        DRIVER_TEST(a_context_that_was_reset_is_refused_though_its_handle_is_reused),
        DRIVER_TEST(launches_carry_their_attributes),
        DRIVER_TEST(tensor_maps_drop_the_first_stride),
        DRIVER_TEST(memory_holds_copies_and_clears_by_strides),
        DRIVER_TEST(a_replay_times_the_recorded_work_alone),
        DRIVER_TEST(hopper_fuses_the_norm_of_one_token),
        DRIVER_TEST(hopper_launches_every_family),
        DRIVER_TEST(no_failing_driver_call_leaks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
