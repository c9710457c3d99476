/* The CPU back end: its instruction sets, the edges of its blocks, and its threads. */
#include "support/testing.h"
#include "support/trial.h"

#include "check/cases/packed/fp4_draw.h"
#include "check/cases/quantised_case.h"
#include "check/reference/tolerance.h"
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

typedef struct set {
    const char *name;
    const aw_loops *loops;
    unsigned needs;
    const char *flags[5]; /* as Linux names them */
} set;

static const set sets[] = {
    {"plain", &aw_plain_loops, 0, {NULL}},
    {"avx2", &aw_avx2_loops, AW_CPU_AVX2, {" avx2 ", " fma ", " f16c "}},
    {"avx512", &aw_avx512_loops, AW_CPU_AVX512, {" avx512f ", " avx512bw ", " avx512dq "}},
    {"avx512_bf16", &aw_avx512_bf16_loops, AW_CPU_AVX512_BF16, {" avx512bw ", " avx512_bf16 "}}};

static const set *usable_or_skipped(void **state) {
    const set *own = *state;
    if ((aw_cpu_sets() & own->needs) != own->needs || !own->loops->stage) {
        skip();
    }
#ifdef __SANITIZE_THREAD__ /* it does not see into the loops, so one set will do */
    if (own->needs != (aw_cpu_sets() & AW_CPU_AVX2)) {
        skip();
    }
#endif
    return own;
}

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

/* ---- The loops around a product ---- */

enum { PATTERNS = 1 << 16 };

static void assert_same_value(float got, float wanted) {
    if (!(isnan(got) && isnan(wanted))) {
        assert_int_equal(aw_float_to_bits(got), aw_float_to_bits(wanted));
    }
}

static void every_16_bit_value_and_tie_is_converted_as_one_by_one(void **state) {
    const aw_loops *loops = usable_or_skipped(state)->loops;
    static uint16_t narrow[PATTERNS];
    static float wide[PATTERNS];
    for (aw_dtype dtype = AW_F16; dtype <= AW_BF16; dtype++) {
        const aw_cpu_matrix row = {(char *)narrow, dtype, 0, 2};
        for (int i = 0; i < PATTERNS; i++) {
            narrow[i] = (uint16_t)i;
        }
        (loops->general ? loops->general : loops)->stage(row, PATTERNS, wide);
        for (int i = 0; i < PATTERNS; i++) {
            assert_same_value(wide[i], aw_load_float(narrow, dtype, i));
        }
        static const uint32_t low_halves[] = {0, 1, 0x0FFF, 0x1000, 0x3000, 0x7FFF, 0x8000, 0xFFFF};
        for (int h = 0; h < COUNT_OF(low_halves); h++) {
            for (uint32_t i = 0; i < PATTERNS; i++) {
                wide[i] = aw_bits_to_float(i << 16 | low_halves[h]);
            }
            loops->store(wide, PATTERNS, row);
            for (int i = 0; i < PATTERNS; i++) {
                uint16_t wanted;
                aw_store_float(&wanted, dtype, 0, wide[i]);
                assert_same_value(aw_load_float(narrow, dtype, i),
                                  aw_load_float(&wanted, dtype, 0));
            }
        }
    }
}

static void every_nan_is_stored_as_the_same(void **state) {
    const aw_loops *loops = usable_or_skipped(state)->loops;
    enum { COUNT = 19 }; /* vectors, and single values after them */
    static const uint32_t kinds[] = {0x7F800001, 0xFFC00000, 0x7FFFFFFF, 0xFF80A000};
    static const uint32_t wanted[] = {[AW_F32] = 0x7FC00000, [AW_F16] = 0x7E00, [AW_BF16] = 0x7FC0};
    float values[COUNT];
    for (int i = 0; i < COUNT; i++) {
        values[i] = aw_bits_to_float(kinds[i % COUNT_OF(kinds)]);
    }
    for (aw_dtype dtype = AW_F32; dtype <= AW_BF16; dtype++) {
        const int64_t bytes = aw_dtype_bytes(dtype);
        float row[COUNT];
        loops->store(values, COUNT, (aw_cpu_matrix){(char *)row, dtype, 0, bytes});
        for (int64_t i = 0; i < COUNT; i++) {
            assert_memory_equal((char *)row + i * bytes, &wanted[dtype], (size_t)bytes);
        }
    }
}

static void silu_is_right_over_the_whole_range(void **state) {
    const aw_loops *loops = usable_or_skipped(state)->loops;
    static float gate[PATTERNS];
    static float up[PATTERNS];
    for (uint32_t i = 0; i < PATTERNS; i++) {
        gate[i] = aw_bf16_to_float((uint16_t)i);
        up[i] = 1;
    }
    loops->swiglu(gate, up, 1, PATTERNS);
    for (uint32_t i = 0; i < PATTERNS; i++) {
        const double z = aw_bf16_to_float((uint16_t)i);
        const double wanted = z / (1 + exp(-z));
        /* As in the reference, a sigmoid below the normal range may be flushed. */
        const double room = 4 * TOLERANCE_ULP * fabs(wanted) + FLT_MIN * (1 + fmin(fabs(z), 104));
        if (isfinite(z) ? !(fabs(gate[i] - wanted) <= room) : isnan(gate[i]) != isnan(wanted)) {
            fail_msg("silu(%a) is %a, not %a", z, gate[i], wanted);
        }
    }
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

/* Under a sanitizer a test takes every `quick_step`th case, which still meets each type and size.
 */
static int step_of(int quick_step) { return getenv("ANYWARP_TEST_QUICK") ? quick_step : 1; }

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

enum {
    LOOP_ROWS = AW_STREAMED_ROWS + 7,
    EXACT_ROWS = 8,
    LOOP_FEATURES = 83,
    LOOP_TERMS = 2 * AW_STREAMED_WORDS + 77
};

/* Dense along the terms, along the features or along neither, with the same values. */
static aw_cpu_matrix factor_in(float *memory, aw_dtype dtype, int arrangement, int64_t terms,
                               bool exact) {
    const int64_t bytes = aw_dtype_bytes(dtype);
    const int64_t strides[][2] = {{terms, 1}, {1, LOOP_FEATURES}, {2 * terms, 2}};
    const int64_t *stride = strides[arrangement];
    random_state random = {(uint64_t)terms};
    for (int64_t i = 0; i < LOOP_FEATURES * terms; i++) {
        const float whole = (float)(random_below(&random, 17) - 8);
        aw_store_float(memory, dtype, i / terms * stride[0] + i % terms * stride[1],
                       exact ? whole : whole / (float)(1 + random_below(&random, 999)));
    }
    return (aw_cpu_matrix){(char *)memory, dtype, stride[0] * bytes, stride[1] * bytes};
}

/* The sums of one input at a time, which must be the true ones if those are exact. */
static void sum_one_by_one(const aw_loops *loops, aw_block block, bool exact, aw_scratch *scratch,
                           float sums[][LOOP_FEATURES]) {
    const aw_cpu_matrix w = block.weights.values;
    for (int64_t i = 0; i < LOOP_ROWS; i++, block.inputs.data += block.inputs.row_bytes) {
        aw_multiply(loops, &block, scratch);
        memcpy(sums[i], scratch->sums[0], sizeof sums[i]);
        for (int64_t f = 0; exact && i < EXACT_ROWS && f < LOOP_FEATURES; f++) {
            float wanted = 0;
            for (int64_t term = 0; term < block.terms; term++) {
                wanted += aw_load_float(block.inputs.data, block.inputs.dtype, term) *
                          aw_load_float(w.data + f * w.row_bytes, w.dtype, term);
            }
            assert_same_value(sums[i][f], wanted);
        }
    }
}

/* For each count of rows and each part of a line, in short sums and long ones. The activations of
 * fp16 experts are fp32. */
static void every_loop_has_one_order_whatever_the_scratch_held(void **state) {
    const aw_loops *loops = usable_or_skipped(state)->loops;
    static const aw_dtype types[][2] = {
        {AW_BF16, AW_BF16}, {AW_F16, AW_F16}, {AW_F32, AW_F16}, {AW_F32, AW_F32}};
    static const int64_t long_sums[] = {300, AW_PIECE_WORDS + 32, LOOP_TERMS};
    static float factors[2][2 * LOOP_FEATURES * LOOP_TERMS];
    static float wanted[LOOP_ROWS][LOOP_FEATURES];
    static aw_scratch scratch;
    enum { SHORT_SIZES = 70, SIZES = SHORT_SIZES + AW_STAGED_TERMS };
    for (int i = 0; i < (SIZES + COUNT_OF(long_sums)) * 2 * COUNT_OF(types); i += step_of(19)) {
        const bool exact = i % 2 == 0;
        const aw_dtype *type = types[i / 2 % COUNT_OF(types)];
        const int64_t size = i / 2 / COUNT_OF(types);
        const int64_t terms = size < SHORT_SIZES ? size + 1
                              : size < SIZES     ? AW_SHORT_TERMS + 1 + size - SHORT_SIZES
                                                 : long_sums[size - SIZES];
        aw_block block = {.inputs = factor_in(factors[0], type[0], 0, terms, exact),
                          .rows = 1,
                          .features = LOOP_FEATURES,
                          .terms = terms};
        for (int arrangement = 0; arrangement < 3; arrangement++) {
            block.weights.values = factor_in(factors[1], type[1], arrangement, terms, exact);
            if (arrangement == 0) {
                sum_one_by_one(loops, block, exact, &scratch, wanted);
            }
            for (int many = 0; many < 2; many++) {
                block.rows = many ? LOOP_ROWS - i % 59 : 1 + i % 13;
                memset(scratch.panel, 0xFF, sizeof scratch.panel);
                memset(scratch.inputs, 0xFF, sizeof(float) * LOOP_ROWS * AW_PIECE_WORDS);
                aw_multiply(loops, &block, &scratch);
                for (int64_t row = 0; row < block.rows; row++) {
                    assert_memory_equal(scratch.sums[row], wanted[row], sizeof wanted[row]);
                }
            }
        }
    }
}

/* FP8 codes of 2 to 7.5, or int4 records with a scale of 1, so that sums of small inputs are exact.
 */
static aw_cpu_weights whole_weights(aw_dtype dtype, int64_t terms, int64_t features,
                                    uint8_t *bytes) {
    static float one = 1;
    const int64_t record = AW_INT4_RECORD_BYTES(AW_INT4_G128);
    const bool packed = dtype == AW_INT4_G128;
    const int64_t row_bytes = packed ? terms / AW_RUN_TERMS * record / AW_ROW_TILE : terms;
    random_state random = {1};
    for (int64_t i = 0; i < features * row_bytes; i++) {
        const int64_t drawn = random_below(&random, 256);
        const uint8_t word[] = {(uint8_t)(drawn % 17), 0, 0x80, 0x3F};
        bytes[i] = !packed                               ? (uint8_t)(0x40 | (drawn & 0x8F))
                   : i % record < AW_RECORD_NUMBER_BYTES ? (uint8_t)drawn
                                                         : word[i % 4];
    }
    return (aw_cpu_weights){
        {(char *)bytes, dtype, row_bytes, 1},
        {.data = packed ? NULL : (char *)&one, .dtype = AW_F32, .column_shift = 7}};
}

/* The count of an expert's rows follows from other tokens' routes. */
static void decoding_has_one_order_for_any_count_of_rows(void **state) {
    const aw_loops *loops = usable_or_skipped(state)->loops;
    enum { TERMS = 35 * AW_RUN_TERMS, FEATURES = 72 };
    static const int64_t counts[] = {2, 3, 9, AW_DECODED_ROWS};
    static uint8_t bytes[FEATURES * TERMS];
    static float inputs[TERMS];
    static aw_scratch scratch;
    random_state random = {2};
    for (int i = 0; i < 4; i++) {
        const bool exact = i % 2;
        for (int term = 0; term < TERMS; term++) {
            inputs[term] = (float)(random_below(&random, 17) - 8) / (exact ? 1.0F : 7.0F);
        }
        aw_block block = {
            .inputs = {(char *)inputs, AW_F32, 0, sizeof *inputs},
            .weights = whole_weights(i < 2 ? AW_F8_E4M3 : AW_INT4_G128, TERMS, FEATURES, bytes),
            .rows = 1,
            .features = FEATURES,
            .terms = TERMS,
            .decodes = !exact};
        float wanted[FEATURES];
        aw_multiply(loops, &block, &scratch);
        memcpy(wanted, scratch.sums[0], sizeof wanted);
        block.decodes = true;
        for (int count = 0; count < COUNT_OF(counts); count++) {
            block.rows = counts[count];
            aw_multiply(loops, &block, &scratch);
            for (int64_t row = 0; row < block.rows; row++) {
                assert_memory_equal(scratch.sums[row], wanted, sizeof wanted);
            }
        }
    }
}

/* Every third feature has one, each in another place. The other codes are the largest numbers. */
static void an_fp8_nan_spoils_only_its_feature(void **state) {
    const aw_loops *loops = usable_or_skipped(state)->loops;
    enum { TERMS = AW_RUN_TERMS + 37, FEATURES = 3 * TERMS, ROWS = 14 };
    static uint8_t codes[FEATURES][TERMS];
    static float zeros[TERMS];
    static aw_scratch scratch;
    float scale = 1;
    for (int i = 0; i < FEATURES * TERMS; i++) {
        const int f = i / TERMS;
        codes[f][i % TERMS] = (uint8_t)(i / 3 % 2 << 7 | (f == 3 * (i % TERMS) ? 0x7F : 0x7E));
    }
    aw_block block = {.inputs = {(char *)zeros, AW_F32, 0, sizeof *zeros},
                      .weights = {{(char *)codes, AW_F8_E4M3, TERMS, 1},
                                  {.data = (char *)&scale, .dtype = AW_F32, .column_shift = 7}},
                      .features = FEATURES,
                      .terms = TERMS};
    for (block.rows = 1; block.rows <= ROWS; block.rows += ROWS - 1) {
        aw_multiply(loops, &block, &scratch);
        for (int64_t i = 0; i < block.rows * FEATURES; i++) {
            assert_same_value(scratch.sums[i / FEATURES][i % FEATURES], i % 3 ? 0 : NAN);
        }
    }
    block.decodes = true;
    block.terms = AW_RUN_TERMS;
    block.rows = 3;
    aw_multiply(loops, &block, &scratch);
    for (int64_t i = 0; i < block.rows * FEATURES; i++) {
        const int64_t f = i % FEATURES;
        assert_same_value(scratch.sums[i / FEATURES][f], f % 3 || f / 3 >= block.terms ? 0 : NAN);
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

#define WITH_SET(test, index, name)                                                                \
    { #test " (" name ")", test, NULL, NULL, (void *)&sets[index] }
#define FOR_EACH_SET(test)                                                                         \
    WITH_SET(test, 0, "plain"), WITH_SET(test, 1, "avx2"), WITH_SET(test, 2, "avx512"),            \
        WITH_SET(test, 3, "avx512_bf16")

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_sets_are_those_that_linux_lists),
        cmocka_unit_test(a_set_that_the_processor_lacks_is_refused_and_not_chosen),
        FOR_EACH_SET(every_16_bit_value_and_tie_is_converted_as_one_by_one),
        FOR_EACH_SET(every_nan_is_stored_as_the_same),
        FOR_EACH_SET(silu_is_right_over_the_whole_range),
        FOR_EACH_SET(products_across_each_edge_of_a_block),
        FOR_EACH_SET(every_loop_has_one_order_whatever_the_scratch_held),
        FOR_EACH_SET(decoding_has_one_order_for_any_count_of_rows),
        FOR_EACH_SET(an_fp8_nan_spoils_only_its_feature),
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
