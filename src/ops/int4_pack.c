/* aw_int4_pack: a checkpoint's int4 tensors into the layout of base/formats.h, on the host. */
#include "base/descriptor.h"
#include "base/elements.h"
#include "base/formats.h"
#include "base/sizes.h"
#include "base/status.h"
#include "ops/overlap.h"
#include "ops/weight_operands.h"

#include <inttypes.h>

enum { WORD_NUMBERS = 8, SYMMETRIC_ZERO = 8 };

int64_t aw_int4_bytes(aw_dtype dtype, int64_t rows, int64_t columns) {
    if (!AW_IS_INT4(dtype) || rows < 0 || rows % AW_BAND_ROWS != 0 || columns < 0) {
        return -1;
    }
    const int64_t records = columns / AW_RECORD_COLUMNS + (columns % AW_RECORD_COLUMNS != 0);
    int64_t bytes;
    const bool overflow = __builtin_mul_overflow(records, rows / AW_BAND_ROWS, &bytes) ||
                          __builtin_mul_overflow(bytes, AW_RECORD_BYTES(dtype), &bytes);
    return overflow ? -1 : bytes;
}

static uint32_t word_at(const aw_tensor *words, int64_t row, int64_t column) {
    return ((const uint32_t *)words->data)[row * words->stride[0] + column * words->stride[1]];
}

/* AWQ's words hold the even features in their low half, and the odd ones in their high. */
static uint32_t awq_number(uint32_t word, int feature) {
    return word >> (feature % 2 * 16 + feature / 2 * 4) & 15;
}

static uint32_t zero_point(const aw_int4_desc *from, int64_t group, int64_t band, int row) {
    if (from->qzeros.dtype == AW_DTYPE_NONE) {
        return SYMMETRIC_ZERO;
    }
    const uint32_t word = word_at(&from->qzeros, group, band);
    if (from->layout == AW_AWQ) {
        return awq_number(word, row);
    }
    return (word + (from->layout == AW_GPTQ ? 0x11111111U : 0)) >> (row * 4) & 15;
}

static uint32_t number_at(const aw_int4_desc *from, int64_t band, int row, int64_t column) {
    if (from->layout == AW_AWQ) {
        return awq_number(word_at(&from->qweight, column, band), row);
    }
    const uint32_t word = word_at(&from->qweight, column / WORD_NUMBERS, band * AW_BAND_ROWS + row);
    return word >> (column % WORD_NUMBERS * 4) & 15;
}

static uint32_t group_word(const aw_int4_desc *from, int64_t group, int64_t band, int row) {
    const aw_tensor *scales = &from->scales;
    const int64_t at = group * scales->stride[0] + (band * AW_BAND_ROWS + row) * scales->stride[1];
    return aw_float_to_bits(aw_load_float(scales->data, scales->dtype, at)) |
           zero_point(from, group, band, row);
}

static void pack_record(const aw_int4_desc *from, int64_t band, int64_t first_column, char *to) {
    const int group_columns = AW_GROUP_COLUMNS(from->packed.dtype);
    const int64_t columns = from->packed.shape[1];
    for (int row = 0; row < AW_BAND_ROWS; row++) {
        for (int unit = 0; unit < AW_RECORD_COLUMNS / AW_UNIT_COLUMNS; unit++) {
            const int64_t first = first_column + (int64_t)unit * AW_UNIT_COLUMNS;
            const int64_t group = first / group_columns;
            const uint32_t word =
                group < from->scales.shape[0] ? group_word(from, group, band, row) : 0;
            uint16_t values[8] = {0};
            for (int i = 0; i < AW_UNIT_COLUMNS; i++) {
                const uint32_t number = first + i < columns ? number_at(from, band, row, first + i)
                                                            : word & AW_ZERO_POINT_MASK;
                values[i % 8] |= (uint16_t)(number << (i / 8 * 4));
            }
            memcpy(to + AW_UNIT_OFFSET(row, unit), values, sizeof values);
            memcpy(to + AW_WORD_OFFSET(row, unit * AW_UNIT_COLUMNS / group_columns), &word,
                   sizeof word);
        }
    }
}

static aw_status add_input(aw_operands *operands, const char *name, aw_tensor *tensor,
                           unsigned types, int64_t rows, const char *rows_are, int64_t columns,
                           const char *columns_are) {
    AW_TRY(aw_add_operand(operands, name, tensor, AW_INPUT, 2, types));
    AW_TRY(aw_expect_size(name, tensor, 0, rows, rows_are));
    return aw_expect_size(name, tensor, 1, columns, columns_are);
}

static aw_status add_qweight(aw_operands *operands, aw_int4_desc *desc) {
    const int64_t n = desc->packed.shape[0];
    const int64_t k = desc->packed.shape[1];
    if (desc->layout == AW_AWQ) {
        return add_input(operands, "qweight", &desc->qweight, AW_TYPE(AW_I32), k, "K, for AWQ",
                         n / WORD_NUMBERS, "N / 8, for AWQ");
    }
    return add_input(operands, "qweight", &desc->qweight, AW_TYPE(AW_I32),
                     aw_ceil_div(k, WORD_NUMBERS), "K / 8, for GPTQ", n, "N, for GPTQ");
}

static aw_status check_order(aw_operands *operands, aw_int4_desc *desc) {
    aw_tensor *g_idx = &desc->g_idx;
    if (!aw_is_given(g_idx)) {
        return AW_OK;
    }
    AW_TRY(aw_add_operand(operands, "g_idx", g_idx, AW_INPUT, 1, AW_INTEGERS));
    AW_TRY(aw_expect_size("g_idx", g_idx, 0, desc->packed.shape[1], "K"));
    for (int64_t column = 0; column < g_idx->shape[0]; column++) {
        const int64_t group = aw_load_integer(g_idx->data, g_idx->dtype, column * g_idx->stride[0]);
        const int64_t in_order = column / AW_GROUP_COLUMNS(desc->packed.dtype);
        if (group != in_order) {
            return AW_FAIL(AW_UNSUPPORTED,
                           "g_idx[%" PRId64 "] is %" PRId64 ", not %" PRId64
                           ": activation order (desc_act) is not supported",
                           column, group, in_order);
        }
    }
    return AW_OK;
}

static aw_status check_tensors(aw_int4_desc *desc) {
    if (desc->layout < AW_GPTQ || desc->layout > AW_AWQ) {
        return AW_FAIL(AW_INVALID_ARGUMENT, "layout is %" PRId64 ", which is no aw_int4_layout",
                       desc->layout);
    }
    AW_TRY(aw_check_form("packed", &desc->packed, 2, AW_INT4_TYPES));
    aw_operands operands = {0};
    AW_TRY(aw_add_weight(&operands, "packed", &desc->packed, AW_OUTPUT, 2, AW_BF16));
    const int64_t n = desc->packed.shape[0];
    const int64_t groups = aw_ceil_div(desc->packed.shape[1], AW_GROUP_COLUMNS(desc->packed.dtype));
    AW_TRY(add_qweight(&operands, desc));
    AW_TRY(add_input(&operands, "scales", &desc->scales, AW_TYPE(AW_F16) | AW_TYPE(AW_BF16), groups,
                     "one for each group", n, "N"));
    if (aw_is_given(&desc->qzeros) || desc->layout == AW_AWQ) {
        AW_TRY(add_input(&operands, "qzeros", &desc->qzeros, AW_TYPE(AW_I32), groups,
                         "one for each group", n / WORD_NUMBERS, "N / 8"));
    }
    AW_TRY(check_order(&operands, desc));
    const aw_problem no_problem = {0};
    return aw_check_overlaps(&operands, &no_problem, NULL, 0);
}

aw_status aw_int4_pack(const aw_int4_desc *desc) {
    aw_int4_desc own;
    AW_TRY(
        aw_read_descriptor("desc", desc, AW_SIZE_THROUGH(aw_int4_desc, packed), &own, sizeof own));
    AW_TRY(check_tensors(&own));
    const aw_tensor *packed = &own.packed;
    /* Records of the same columns read the same lines of the checkpoint. */
    for (int64_t record = 0; packed->shape[0] > 0 && record * AW_RECORD_COLUMNS < packed->shape[1];
         record++) {
        for (int64_t band = 0; band < packed->shape[0] / AW_BAND_ROWS; band++) {
            pack_record(&own, band, record * AW_RECORD_COLUMNS,
                        (char *)packed->data + band * AW_BAND_ROWS * packed->stride[0] +
                            record * AW_RECORD_BYTES(packed->dtype));
        }
    }
    return AW_OK;
}
