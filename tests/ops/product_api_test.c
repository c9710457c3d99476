/* What the products refuse: each by name, and before anything is written. */
#include "support/device.h"
#include "support/testing.h"

#include "util/random.h"

enum { M = 3, N = 4, K = 5, COUNT = 2, ROOM = 64 };

static struct {
    float a[ROOM], b[ROOM], c[ROOM], bias[ROOM];
    int32_t offsets[COUNT];
    void *pointers[COUNT];
} memory;

static aw_context *context(void) { return device_open(AW_DEVICE_CPU)->context; }

static void reset_memory(void) {
    for (int i = 0; i < ROOM; i++) {
        memory.a[i] = memory.b[i] = memory.c[i] = memory.bias[i] = 7;
    }
    memory.offsets[0] = 1;
    memory.offsets[1] = M;
    memory.pointers[0] = memory.c;
    memory.pointers[1] = memory.c + ROOM / 2;
}

static void assert_refused(aw_status status, const char *words) {
    if (status != AW_INVALID_ARGUMENT) {
        STOP_TEST("the status is '%s' where \"%s\" was due", aw_status_name(status), words);
    }
    assert_contains(aw_last_error(), words);
    for (int i = 0; i < ROOM; i++) {
        assert_true(memory.a[i] == 7 && memory.b[i] == 7 && memory.c[i] == 7 &&
                    memory.bias[i] == 7);
    }
}

/* Makes a valid descriptor `d`, changes it, and calls. */
#define REFUSED(kind, change, words)                                                               \
    do {                                                                                           \
        aw_##kind##_desc d = valid_##kind();                                                       \
        change;                                                                                    \
        assert_refused(run_##kind(&d), words);                                                     \
    } while (0)

#define ACCEPTED(kind, change)                                                                     \
    do {                                                                                           \
        aw_##kind##_desc d = valid_##kind();                                                       \
        change;                                                                                    \
        ASSERT_OK(run_##kind(&d));                                                                 \
    } while (0)

static aw_array array(void *data, int64_t step, int64_t batch_stride) {
    return (aw_array){data, sizeof memory.a, AW_F32, 0, step, batch_stride};
}

static aw_gemm_desc valid_gemm(void) {
    reset_memory();
    return (aw_gemm_desc){.struct_size = sizeof(aw_gemm_desc),
                          .m = M,
                          .n = N,
                          .k = K,
                          .a = array(memory.a, K, 15),
                          .b = array(memory.b, N, 20),
                          .c = array(memory.c, N, 12)};
}

static aw_gemv_desc valid_gemv(void) {
    reset_memory();
    return (aw_gemv_desc){.struct_size = sizeof(aw_gemv_desc),
                          .m = M,
                          .n = N,
                          .a = array(memory.a, N, 0),
                          .x = array(memory.b, 1, 0),
                          .y = array(memory.c, -2, 0)};
}

static aw_linear_desc valid_linear(void) {
    reset_memory();
    return (aw_linear_desc){.struct_size = sizeof(aw_linear_desc),
                            .x = aw_matrices(memory.a, sizeof memory.a, AW_F32, COUNT, M, K),
                            .weight = aw_matrix(memory.b, sizeof memory.b, AW_F32, N, K),
                            .bias = aw_vector(memory.bias, sizeof memory.bias, AW_F32, N),
                            .y = aw_matrices(memory.c, sizeof memory.c, AW_F32, COUNT, M, N)};
}

static aw_grouped_desc valid_grouped(void) {
    reset_memory();
    return (aw_grouped_desc){.struct_size = sizeof(aw_grouped_desc),
                             .x = aw_matrix(memory.a, sizeof memory.a, AW_F32, M, K),
                             .weight = aw_matrices(memory.b, sizeof memory.b, AW_F32, COUNT, N, K),
                             .offsets =
                                 aw_vector(memory.offsets, sizeof memory.offsets, AW_I32, COUNT),
                             .y = aw_matrix(memory.c, sizeof memory.c, AW_F32, M, N)};
}

static aw_status run_gemm(const aw_gemm_desc *d) {
    return aw_gemm_batched(context(), d, COUNT, NULL, 0, NULL);
}
static aw_status run_gemv(const aw_gemv_desc *d) { return aw_gemv(context(), d, NULL, 0, NULL); }
static aw_status run_linear(const aw_linear_desc *d) {
    return aw_linear(context(), d, NULL, 0, NULL);
}
static aw_status run_grouped(const aw_grouped_desc *d) {
    return aw_grouped(context(), d, NULL, 0, NULL);
}

static void a_buffer_too_small(void **state) {
    (void)state;
    ACCEPTED(gemm, (d.a.bytes = 120, d.b.bytes = 160, d.c.bytes = 96));
    REFUSED(gemm, d.a.bytes = 119, "a.bytes is 119");
    REFUSED(gemm, d.b.bytes = 159, "b.bytes is 159");
    REFUSED(gemm, d.c.bytes = 95, "c.bytes is 95");
    ACCEPTED(gemm, (d.c = (aw_array){memory.pointers, 48, AW_F32, 1, N, -1}));
    REFUSED(gemm, (d.c = (aw_array){memory.pointers, 47, AW_F32, 1, N, 0}), "c.bytes is 47");
    ACCEPTED(gemv, (d.a.bytes = 48, d.x.bytes = 16, d.y.bytes = 20));
    REFUSED(gemv, d.a.bytes = 47, "a.bytes is 47");
    REFUSED(gemv, d.x.bytes = 15, "x.bytes is 15");
    REFUSED(gemv, d.y.bytes = 19, "y.bytes is 19");
    REFUSED(linear, d.weight.bytes = 79, "weight.bytes is 79");
    REFUSED(linear, d.bias.bytes = 15, "bias.bytes is 15");
    REFUSED(grouped, d.offsets.bytes = 7, "offsets.bytes is 7");
    REFUSED(grouped, d.y.bytes = -1, "y.bytes is -1");
}

static void a_leading_dimension_too_short(void **state) {
    (void)state;
    for (int i = 0; i < 8; i++) {
        aw_gemm_desc exact = valid_gemm();
        exact.order = i & 1;
        exact.transpose_a = i & 2;
        exact.transpose_b = i & 4;
        exact.a.step = !(i & 1) == !(i & 2) ? K : M;
        exact.b.step = !(i & 1) == !(i & 4) ? N : K;
        exact.c.step = i & 1 ? M : N;
        ACCEPTED(gemm, d = exact);
        REFUSED(gemm, (d = exact, d.a.step--), "a.step");
        REFUSED(gemm, (d = exact, d.b.step--), "b.step");
        REFUSED(gemm, (d = exact, d.c.step--), "c.step");
    }
    REFUSED(gemv, d.a.step = N - 1, "a.step is 3");
    REFUSED(gemv, (d.order = AW_COLUMN_MAJOR, d.transpose = 1, d.a.step = M - 1), "a.step is 2");
    REFUSED(gemv, d.x.step = 0, "x.step is 0");
    REFUSED(gemv, d.y.step = INT64_MIN, "y.step");
    REFUSED(gemm, d.b.batch_stride = -20, "b.batch_stride is -20");
    REFUSED(linear, d.x.stride[1] = -K, "x.stride[1] is -5");
}

static void a_size_that_overflows(void **state) {
    (void)state;
    REFUSED(gemm, d.m = INT64_MAX, "a has shape [2, 9223372036854775807, 5]");
    REFUSED(gemm, d.b.step = INT64_C(1) << 62, "b has shape");
    REFUSED(gemm, d.c.batch_stride = INT64_MAX, "overflows");
    REFUSED(gemm, (d.c = (aw_array){memory.pointers, 48, AW_F32, 1, INT64_MAX, 0}), "overflows");
    REFUSED(gemv, d.y.step = -INT64_MAX, "y has shape");
    REFUSED(linear, d.weight.stride[0] = INT64_MAX / 3, "weight has shape");
    REFUSED(grouped, d.weight.shape[0] = INT64_C(1) << 61, "weight has shape");
    REFUSED(gemm, d.k = -1, "k is -1");
    REFUSED(gemv, d.n = INT64_MIN, "n is -9223372036854775808");
    const aw_gemm_desc d = valid_gemm();
    assert_refused(aw_gemm_batched(context(), &d, -1, NULL, 0, NULL), "count is -1");
    assert_refused(aw_gemm_batched(context(), &d, INT64_MAX, NULL, 0, NULL), "overflows");
}

static void a_null_pointer(void **state) {
    (void)state;
    REFUSED(gemm, d.a.data = NULL, "a.data is NULL");
    REFUSED(gemm, (d.b.data = NULL, d.b.pointers = 1), "b.data is NULL");
    REFUSED(gemm, d.c.data = NULL, "c.data is NULL");
    REFUSED(gemv, d.y.data = NULL, "y.data is NULL");
    REFUSED(linear, d.bias.data = NULL, "bias.data is NULL");
    REFUSED(grouped, d.offsets.data = NULL, "offsets.data is NULL");
    REFUSED(gemm, d.a.data = (char *)memory.a + 2, "not aligned");
    REFUSED(gemm, (d.c = (aw_array){(char *)memory.pointers + 4, 48, AW_F32, 1, N, 0}),
            "not aligned");
    const aw_gemm_desc valid = valid_gemm();
    assert_refused(aw_gemm(NULL, &valid, NULL, 0, NULL), "context is NULL");
    assert_refused(aw_gemm_workspace_size(context(), &valid, NULL), "bytes is NULL");
    assert_refused(run_gemm(NULL), "desc is NULL");
    assert_refused(run_gemv(NULL), "desc is NULL");
    assert_refused(run_linear(NULL), "desc is NULL");
    assert_refused(run_grouped(NULL), "desc is NULL");
}

static void what_is_not_read_may_be_null(void **state) {
    (void)state;
    const float zero = 0;
    const float two = 2;
    ACCEPTED(gemm, (d.a.data = d.b.data = NULL, d.alpha = &zero, d.beta = &two));
    assert_true(memory.c[0] == 14 && memory.c[23] == 14 && memory.c[24] == 7);
    ACCEPTED(gemv, (d.a.data = d.x.data = NULL, d.n = 0, d.beta = &two));
    assert_true(memory.c[0] == 14 && memory.c[1] == 7 && memory.c[4] == 14);
    aw_gemv_desc query = valid_gemv();
    query.a.data = query.x.data = query.y.data = NULL;
    int64_t bytes = -1;
    ASSERT_OK(aw_gemv_workspace_size(context(), &query, &bytes));
    assert_int_equal(bytes, 0);
}

static void an_output_that_overlaps(void **state) {
    (void)state;
    REFUSED(gemm, d.c.data = memory.a + 29, "overlaps a");
    ACCEPTED(gemm, d.c.data = memory.a + 30);
    REFUSED(gemm, d.c.data = memory.b, "overlaps b");
    REFUSED(gemm, d.c.batch_stride = 11, "c is an output, but its elements overlap");
    REFUSED(gemm, d.c.batch_stride = 0, "c is an output, but its elements overlap");
    REFUSED(gemm, (d.a.pointers = 1, d.a.data = memory.c + 2), "overlaps a");
    REFUSED(gemv, d.y.data = memory.b + 3, "overlaps x");
    ACCEPTED(gemv, (d.x.step = 2, d.y.data = memory.b + 1));
    REFUSED(linear, d.y.data = memory.bias, "overlaps bias");
    REFUSED(linear, (d.x.shape[2] = d.weight.shape[1] = N, d.x = d.y), "overlaps x");
    REFUSED(grouped, d.offsets.data = memory.c + 11, "overlaps offsets");
    REFUSED(grouped, d.y.stride[0] = N - 1, "y is an output, but its elements overlap");
    const aw_gemm_desc d = valid_gemm();
    assert_refused(aw_gemm(context(), &d, memory.c + 11, 4, NULL), "workspace (4 bytes");
    assert_refused(aw_gemm(context(), &d, memory.b, 1, NULL), "overlaps b");
}

/* Against a count of the places that the elements take. */
static void a_batch_overlaps_itself_exactly_when_two_elements_meet(void **state) {
    (void)state;
    random_state random = {5};
    int refusals = 0;
    for (int round = 0; round < 20000; round++) {
        aw_linear_desc d = AW_INIT(aw_linear_desc);
        d.y = aw_matrices(NULL, 0, AW_F32, 1, 1, 1);
        for (int i = 0; i < 3; i++) {
            d.y.shape[i] = 1 + random_below(&random, 5);
            d.y.stride[i] = random_below(&random, 20);
        }
        const int64_t *shape = d.y.shape;
        d.x = aw_matrices(NULL, 0, AW_F32, shape[0], shape[1], 1);
        d.weight = aw_matrix(NULL, 0, AW_F32, shape[2], 1);
        bool taken[3 * 5 * 20] = {false};
        bool meet = false;
        for (int64_t i = 0; i < shape[0] * shape[1] * shape[2]; i++) {
            const int64_t at = i / shape[2] / shape[1] * d.y.stride[0] +
                               i / shape[2] % shape[1] * d.y.stride[1] +
                               i % shape[2] * d.y.stride[2];
            meet |= taken[at];
            taken[at] = true;
        }
        int64_t bytes;
        assert_int_equal(aw_linear_workspace_size(context(), &d, &bytes),
                         meet ? AW_INVALID_ARGUMENT : AW_OK);
        refusals += meet;
    }
    assert_in_range(refusals, 2000, 18000);
}

static void a_wrong_option_type_or_shape(void **state) {
    (void)state;
    REFUSED(gemm, d.order = 2, "order is 2");
    REFUSED(gemv, d.order = -1, "order is -1");
    REFUSED(linear, d.activation = AW_RELU2 + 1, "activation is 6");
    REFUSED(linear, d.activation = -1, "activation is -1");
    REFUSED(gemm, d.struct_size = 0, "struct_size is 0");
    REFUSED(gemm, d.a.dtype = 77, "a.dtype is unknown (77)");
    REFUSED(gemm, (d.a.dtype = AW_I32, d.a.pointers = 1), "a.dtype is int32");
    REFUSED(gemm, d.b.dtype = AW_F16, "b.dtype is fp16");
    REFUSED(gemm, d.c.dtype = AW_BF16, "c.dtype is bf16");
    REFUSED(gemv, (d.a.dtype = d.x.dtype = AW_F16, d.y.dtype = AW_BF16), "y.dtype is bf16");
    REFUSED(gemm, d.a.dtype = d.b.dtype = d.c.dtype = AW_U8, "dtype is uint8");
    REFUSED(gemv, d.a.dtype = d.x.dtype = d.y.dtype = AW_U8, "dtype is uint8");
    REFUSED(linear, d.weight.dtype = AW_U8, "weight.dtype is uint8");
    REFUSED(linear, d.bias.dtype = AW_U8, "bias.dtype is uint8");
    REFUSED(gemv, d.a.pointers = 1, "a.pointers is 1");
    REFUSED(gemv, d.y.pointers = 1, "y.pointers is 1");
    REFUSED(linear, d.x = (aw_tensor){0}, "x.dtype is none");
    REFUSED(linear, d.bias.dtype = AW_F16, "bias.dtype is fp16");
    REFUSED(linear, d.weight.rank = 7, "weight.rank is 7");
    REFUSED(linear, d.y.rank = 2, "y.rank is 2");
    REFUSED(linear, d.weight.shape[1] = K - 1, "weight.shape[1] is 4, but must be 5");
    REFUSED(linear, d.weight = aw_matrices(memory.b, 80, AW_F32, 1, N, K), "weight.shape[0] is 1");
    REFUSED(linear, d.bias.shape[0] = N + 1, "bias.shape[0] is 5");
    REFUSED(grouped, d.offsets.dtype = AW_F32, "offsets.dtype is fp32");
    REFUSED(grouped, d.offsets.shape[0] = 1, "offsets.shape[0] is 1");
    REFUSED(grouped, d.weight.shape[2] = K - 1, "weight.shape[2] is 4");
    for (int i = 0; i < 3; i++) {
        REFUSED(linear, d.y.shape[i]--, "y.shape[");
        REFUSED(grouped, d.y.shape[i % 2]--, "y.shape[");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_buffer_too_small),
        cmocka_unit_test(a_leading_dimension_too_short),
        cmocka_unit_test(a_size_that_overflows),
        cmocka_unit_test(a_null_pointer),
        cmocka_unit_test(what_is_not_read_may_be_null),
        cmocka_unit_test(an_output_that_overlaps),
        cmocka_unit_test(a_batch_overlaps_itself_exactly_when_two_elements_meet),
        cmocka_unit_test(a_wrong_option_type_or_shape),
    };
    const int failed = cmocka_run_group_tests(tests, NULL, NULL);
    device_close_all();
    return failed;
}
