/* The CPU's inner loops, called directly: their conversions, and the order of their sums. */
#include "each_set.h"

#include "support/trial.h"

#include "check/reference/tolerance.h"
#include "core/elements.h"
#include "cpu/multiply.h"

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

/* ---- The sums ---- */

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

int main(void) {
    const struct CMUnitTest tests[] = {
        FOR_EACH_SET(every_16_bit_value_and_tie_is_converted_as_one_by_one),
        FOR_EACH_SET(every_nan_is_stored_as_the_same),
        FOR_EACH_SET(silu_is_right_over_the_whole_range),
        FOR_EACH_SET(every_loop_has_one_order_whatever_the_scratch_held),
        FOR_EACH_SET(decoding_has_one_order_for_any_count_of_rows),
        FOR_EACH_SET(an_fp8_nan_spoils_only_its_feature),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
