/* A checkpoint's int4 tensors into the layout of core/layouts.h and back, on the host. */
#include "core/descriptor.h"
#include "core/elements.h"
#include "core/layouts.h"
#include "core/sizes.h"
#include "core/status.h"
#include "ops/pack/order.h"
#include "ops/pack/records.h"

#include <inttypes.h>
#include <math.h>

enum {
    WORD_NUMBERS = 8,
    RECORD_UNITS = AW_RECORD_COLUMNS / AW_UNIT_COLUMNS,
    UNIT_VALUES = 8, /* of 16 bits */
    VALUE_NUMBERS = 4
};

static const unsigned int4_types = AW_TYPE(AW_INT4_G32) | AW_TYPE(AW_INT4_G64) |
                                   AW_TYPE(AW_INT4_G128) | AW_TYPE(AW_INT4_G32_ORDERED) |
                                   AW_TYPE(AW_INT4_G64_ORDERED) | AW_TYPE(AW_INT4_G128_ORDERED);

/* Words of eight equal numbers. */
static const uint32_t ones = 0x11111111U;
static const uint32_t eights = 0x88888888U;

/* One unit of each row of a row tile is 32 words of a checkpoint. Each quarter of them holds the
 * numbers that take one place in the 16-bit values. */
typedef struct unit_words {
    uint32_t quarter[VALUE_NUMBERS][8];
} unit_words;

/* [w][n] gathers number n of word w of each quarter. */
typedef struct unit_values {
    uint16_t of_word[8][WORD_NUMBERS];
} unit_values;

int64_t aw_int4_bytes(aw_dtype dtype, int64_t rows, int64_t columns) {
    return AW_IS_INT4(aw_format_of(dtype)->numbers) ? aw_packed_bytes(dtype, rows, columns) : -1;
}

static uint32_t *word_at(const aw_tensor *words, int64_t row, int64_t column) {
    return (uint32_t *)words->data + row * words->stride[0] + column * words->stride[1];
}

static char *unit_at(char *record, int64_t row, int unit) {
    return record + AW_UNIT_OFFSET(row, unit);
}

/* AWQ's words hold the even features in their low half, and the odd ones in their high. */
static int awq_place(int row) { return row % 2 * 4 + row / 2; }

/* A row tile's zero points, in the layout's order. */
static uint32_t zero_points(const aw_int4_desc *from, int64_t group, int64_t row_tile) {
    if (from->qzeros.dtype == AW_DTYPE_NONE) {
        return eights;
    }
    return *word_at(&from->qzeros, group, row_tile) + (from->layout == AW_GPTQ ? ones : 0);
}

static void pack_group(const aw_int4_desc *from, int64_t group, int64_t row_tile,
                       uint32_t words[AW_ROW_TILE]) {
    const aw_tensor *scales = &from->scales;
    const uint16_t *first = (const uint16_t *)scales->data + group * scales->stride[0] +
                            row_tile * AW_ROW_TILE * scales->stride[1];
    uint16_t bits[AW_ROW_TILE];
    for (int row = 0; row < AW_ROW_TILE; row++) {
        bits[row] = first[row * scales->stride[1]];
    }
    const uint32_t if_f16 = scales->dtype == AW_F16 ? UINT32_MAX : 0;
    for (int row = 0; row < AW_ROW_TILE; row++) {
        words[row] = (aw_float_to_bits(aw_f16_to_float(bits[row])) & if_f16) |
                     (aw_float_to_bits(aw_bf16_to_float(bits[row])) & ~if_f16);
    }
    const uint32_t zeros = zero_points(from, group, row_tile);
    for (int row = 0; row < AW_ROW_TILE; row++) {
        words[row] |= zeros >> 4 * (from->layout == AW_AWQ ? awq_place(row) : row) & 15;
    }
}

/* The words that GPTQ would have for the sorted columns from `column` on. */
static void gather_words(const aw_int4_desc *from, int64_t row_tile, int64_t column,
                         uint32_t to[AW_ROW_TILE]) {
    memset(to, 0, AW_ROW_TILE * sizeof *to);
    for (int p = 0; p < WORD_NUMBERS && column + p < from->packed.shape[1]; p++) {
        const int32_t source = *aw_order_at(from, column + p);
        const uint32_t *words =
            word_at(&from->qweight, source / WORD_NUMBERS, row_tile * AW_ROW_TILE);
        for (int row = 0; row < AW_ROW_TILE; row++) {
            to[row] |= (words[row * from->qweight.stride[1]] >> source % WORD_NUMBERS * 4 & 15)
                       << 4 * p;
        }
    }
}

/* GPTQ has a word for each row and 8 columns, and AWQ one for each column. Those past K are 0. */
static void read_unit(const aw_int4_desc *from, int64_t row_tile, int64_t column, unit_words *to) {
    const aw_tensor *qweight = &from->qweight;
    const bool awq = from->layout == AW_AWQ;
    const int64_t step = qweight->stride[awq ? 0 : 1];
    for (int i = 0; i < VALUE_NUMBERS; i++, column += WORD_NUMBERS) {
        const int64_t left = from->packed.shape[1] - column;
        if (left < WORD_NUMBERS) {
            memset(to->quarter[i], 0, sizeof to->quarter[i]);
        }
        if (left <= 0) {
            continue;
        }
        if (from->order.dtype) {
            gather_words(from, row_tile, column, to->quarter[i]);
            continue;
        }
        const uint32_t *first =
            awq ? word_at(qweight, column, row_tile)
                : word_at(qweight, column / WORD_NUMBERS, row_tile * AW_ROW_TILE);
        if (!awq && step == 1) {
            memcpy(to->quarter[i], first, sizeof to->quarter[i]);
            continue;
        }
        for (int w = 0; w < 8 && (!awq || w < left); w++) {
            to->quarter[i][w] = first[w * step];
        }
    }
}

/* On bytes, which compilers turn into vector instructions. */
static void interleave(const unit_words *words, unit_values *values) {
    const uint8_t *q[VALUE_NUMBERS];
    for (int i = 0; i < VALUE_NUMBERS; i++) {
        q[i] = (const uint8_t *)words->quarter[i];
    }
    uint8_t *to = (uint8_t *)values;
    for (size_t b = 0; b < sizeof words->quarter[0]; b++) {
        to[4 * b] = (uint8_t)((q[0][b] & 0x0F) | q[1][b] << 4);
        to[4 * b + 1] = (uint8_t)((q[2][b] & 0x0F) | q[3][b] << 4);
        to[4 * b + 2] = (uint8_t)(q[0][b] >> 4 | (q[1][b] & 0xF0));
        to[4 * b + 3] = (uint8_t)(q[2][b] >> 4 | (q[3][b] & 0xF0));
    }
}

static void pack_unit(const aw_int4_desc *from, int64_t row_tile, int64_t column, int unit,
                      char *record) {
    unit_words words;
    unit_values values;
    read_unit(from, row_tile, column, &words);
    interleave(&words, &values);
    if (from->layout != AW_AWQ) {
        for (int row = 0; row < AW_ROW_TILE; row++) {
            memcpy(unit_at(record, row, unit), values.of_word[row], AW_UNIT_BYTES);
        }
        return;
    }
    uint16_t of_place[WORD_NUMBERS][UNIT_VALUES];
    for (int p = 0; p < UNIT_VALUES; p++) {
        for (int place = 0; place < WORD_NUMBERS; place++) {
            of_place[place][p] = values.of_word[p][place];
        }
    }
    for (int row = 0; row < AW_ROW_TILE; row++) {
        memcpy(unit_at(record, row, unit), of_place[awq_place(row)], AW_UNIT_BYTES);
    }
}

/* A column past K gets its zero point, and so a weight of 0. */
static void pad_record(int32_t dtype, int columns, char *record) {
    for (int row = 0; row < AW_ROW_TILE; row++) {
        for (int column = columns; column < AW_RECORD_COLUMNS; column++) {
            uint32_t word;
            uint16_t value;
            char *at = unit_at(record, row, column / AW_UNIT_COLUMNS) +
                       column % UNIT_VALUES * sizeof value;
            const int shift = column % AW_UNIT_COLUMNS / UNIT_VALUES * 4;
            memcpy(&word, record + AW_WORD_OFFSET(row, column / AW_GROUP_COLUMNS(dtype)),
                   sizeof word);
            memcpy(&value, at, sizeof value);
            value = (uint16_t)((value & ~(15U << shift)) | (word & AW_ZERO_POINT_MASK) << shift);
            memcpy(at, &value, sizeof value);
        }
    }
}

static void pack_record(const aw_int4_desc *from, int64_t row_tile, int64_t index, char *record) {
    const int32_t dtype = from->packed.dtype;
    const int64_t column = index * AW_RECORD_COLUMNS;
    for (int unit = 0; unit < RECORD_UNITS; unit++) {
        pack_unit(from, row_tile, column + (int64_t)unit * AW_UNIT_COLUMNS, unit, record);
    }
    for (int group = 0; group < AW_RECORD_GROUPS(dtype); group++) {
        uint32_t words[AW_ROW_TILE] = {0};
        if (index * AW_RECORD_GROUPS(dtype) + group < from->scales.shape[0]) {
            pack_group(from, index * AW_RECORD_GROUPS(dtype) + group, row_tile, words);
        }
        memcpy(record + AW_WORD_OFFSET(0, group), words, sizeof words);
    }
    if (from->packed.shape[1] - column < AW_RECORD_COLUMNS) {
        pad_record(dtype, (int)(from->packed.shape[1] - column), record);
    }
}

static float scale_in(uint32_t word) {
    return aw_bits_to_float(word & ~(uint32_t)AW_ZERO_POINT_MASK);
}

/* Each number replaces that of its own column. The last one clears the rest of its word. */
static void scatter_word(const aw_int4_desc *to, int64_t row, int64_t column, uint32_t word) {
    const int64_t columns = to->packed.shape[1];
    for (int p = 0; p < WORD_NUMBERS && column + p < columns; p++) {
        const int32_t target = *aw_order_at(to, column + p);
        const int shift = target % WORD_NUMBERS * 4;
        const uint32_t replaced = (target == columns - 1 ? UINT32_MAX : 15U) << shift;
        uint32_t *own = word_at(&to->qweight, target / WORD_NUMBERS, row);
        *own = (*own & ~replaced) | (word >> 4 * p & 15) << shift;
    }
}

static void unpack_unit(const aw_int4_desc *to, int64_t row, int64_t column, const char *unit) {
    uint16_t values[UNIT_VALUES];
    memcpy(values, unit, sizeof values);
    for (int i = 0; i < VALUE_NUMBERS && column < to->packed.shape[1];
         i++, column += WORD_NUMBERS) {
        uint32_t word = 0;
        for (int p = 0; p < UNIT_VALUES; p++) {
            word |= (values[p] >> 4 * i & 15U) << 4 * p;
        }
        if (to->order.dtype) {
            scatter_word(to, row, column, word);
        } else {
            *word_at(&to->qweight, column / WORD_NUMBERS, row) = word;
        }
    }
}

static void unpack_record(const aw_int4_desc *to, int64_t row_tile, int64_t index, char *record) {
    const aw_tensor *scales = &to->scales;
    const int64_t first_row = row_tile * AW_ROW_TILE;
    for (int row = 0; row < AW_ROW_TILE; row++) {
        for (int unit = 0; unit < RECORD_UNITS; unit++) {
            unpack_unit(to, first_row + row, (index * RECORD_UNITS + unit) * AW_UNIT_COLUMNS,
                        unit_at(record, row, unit));
        }
    }
    const int groups = AW_RECORD_GROUPS(to->packed.dtype);
    for (int g = 0; g < groups && index * groups + g < scales->shape[0]; g++) {
        const int64_t group = index * groups + g;
        uint32_t words[AW_ROW_TILE];
        uint32_t zeros = 0;
        memcpy(words, record + AW_WORD_OFFSET(0, g), sizeof words);
        for (int row = 0; row < AW_ROW_TILE; row++) {
            zeros |= (words[row] & AW_ZERO_POINT_MASK) << 4 * row;
            aw_store_float(scales->data, scales->dtype,
                           group * scales->stride[0] + (first_row + row) * scales->stride[1],
                           scale_in(words[row]));
        }
        *word_at(&to->qzeros, group, row_tile) = zeros;
    }
}

static aw_status add_qweight(aw_operands *operands, aw_int4_desc *desc, aw_role role) {
    const int64_t n = desc->packed.shape[0];
    const int64_t k = desc->packed.shape[1];
    if (desc->layout == AW_AWQ) {
        return aw_add_matrix(operands, "qweight", &desc->qweight, role, AW_TYPE(AW_I32),
                             (aw_side){k, "K, for AWQ"},
                             (aw_side){n / WORD_NUMBERS, "N / 8, for AWQ"});
    }
    return aw_add_matrix(operands, "qweight", &desc->qweight, role, AW_TYPE(AW_I32),
                         (aw_side){aw_ceil_div(k, WORD_NUMBERS), "K / 8, for GPTQ"},
                         (aw_side){n, "N, for GPTQ"});
}

/* A stored 15 is a zero point of 0. Only as the last of its word does it leave the others alone. */
static bool wraps_inside(uint32_t word) {
    return (word & word >> 1 & word >> 2 & word >> 3 & ones >> 4) != 0;
}

/* After a zero point of 0, GPTQModel borrows from the next, QLLM does not, and AutoGPTQ 0.7 sets
 * every bit. A symmetric checkpoint holds 7s; with 8s, vLLM reads zero points of 8 and GPTQModel
 * of 9. */
static aw_status check_classic_zeros(const aw_tensor *qzeros) {
    bool all_eights = qzeros->shape[0] > 0 && qzeros->shape[1] > 0;
    for (int64_t group = 0; group < qzeros->shape[0]; group++) {
        for (int64_t row_tile = 0; row_tile < qzeros->shape[1]; row_tile++) {
            const uint32_t word = *word_at(qzeros, group, row_tile);
            all_eights = all_eights && word == eights;
            if (wraps_inside(word)) {
                return AW_FAIL(AW_UNSUPPORTED,
                               "qzeros[%" PRId64 ", %" PRId64 "] is 0x%08" PRIX32
                               ", which is ambiguous: GPTQ's writers store a zero point of 0 in "
                               "different ways. If GPTQModel wrote it, add 0x11111111 to each word "
                               "and use AW_GPTQ_V2",
                               group, row_tile, word);
            }
        }
    }
    if (all_eights) {
        return AW_FAIL(AW_UNSUPPORTED,
                       "qzeros is all 8s, which in the classic GPTQ format would mean 9. If the "
                       "checkpoint is symmetric (sym), give no qzeros (in Python, None): every "
                       "zero point is then 8");
    }
    return AW_OK;
}

/* A packed matrix does not record which type its scales came from. */
static aw_status check_scales_fit(const aw_int4_desc *desc) {
    const aw_tensor *packed = &desc->packed;
    const int groups = AW_RECORD_GROUPS(packed->dtype);
    for (int64_t row = 0; desc->scales.shape[0] > 0 && row < packed->shape[0]; row++) {
        const char *row_tile =
            (const char *)packed->data + (row - row % AW_ROW_TILE) * packed->stride[0];
        for (int64_t group = 0; group < desc->scales.shape[0]; group++) {
            uint32_t word;
            memcpy(&word,
                   row_tile + group / groups * AW_RECORD_BYTES(packed->dtype) +
                       AW_WORD_OFFSET(row % AW_ROW_TILE, group % groups),
                   sizeof word);
            const float scale = scale_in(word);
            const bool f16 = desc->scales.dtype == AW_F16;
            const uint16_t stored = f16 ? aw_float_to_f16(scale) : aw_float_to_bf16(scale);
            if (!isnan(scale) && scale != (f16 ? aw_f16_to_float : aw_bf16_to_float)(stored)) {
                return AW_FAIL(AW_INVALID_ARGUMENT,
                               "scales is %s, which cannot hold scales[%" PRId64 ", %" PRId64
                               "], %.9g: use the type that was packed",
                               f16 ? "fp16" : "bf16", group, row, (double)scale);
            }
        }
    }
    return AW_OK;
}

/* `role` is that of the checkpoint's tensors. */
static aw_status check_tensors(aw_int4_desc *desc, aw_role role) {
    if (desc->layout < AW_GPTQ || desc->layout > AW_AWQ) {
        return AW_FAIL(AW_INVALID_ARGUMENT, "layout is %" PRId64 ", which is no aw_int4_layout",
                       desc->layout);
    }
    if (role == AW_OUTPUT && desc->layout != AW_GPTQ_V2) {
        return AW_FAIL(AW_UNSUPPORTED, "layout is %" PRId64 ", but only AW_GPTQ_V2 is unpacked to",
                       desc->layout);
    }
    aw_operands operands = {0};
    AW_TRY(aw_add_packed(&operands, &desc->packed, role, int4_types));
    AW_TRY(aw_add_order(&operands, desc, role));
    desc->packed.dtype = aw_formats[desc->packed.dtype].numbers;
    const int64_t n = desc->packed.shape[0];
    const aw_side groups = {
        aw_ceil_div(desc->packed.shape[1], AW_GROUP_COLUMNS(desc->packed.dtype)),
        "one for each group"};
    AW_TRY(add_qweight(&operands, desc, role));
    AW_TRY(aw_add_matrix(&operands, "scales", &desc->scales, role,
                         AW_TYPE(AW_F16) | AW_TYPE(AW_BF16), groups, (aw_side){n, "N"}));
    if (aw_is_given(&desc->qzeros) || desc->layout == AW_AWQ || role == AW_OUTPUT) {
        AW_TRY(aw_add_matrix(&operands, "qzeros", &desc->qzeros, role, AW_TYPE(AW_I32), groups,
                             (aw_side){n / WORD_NUMBERS, "N / 8"}));
    }
    if (desc->layout == AW_GPTQ && aw_is_given(&desc->qzeros)) {
        AW_TRY(check_classic_zeros(&desc->qzeros));
    }
    AW_TRY(aw_check_overlaps(&operands, NULL, NULL, 0));
    return role == AW_OUTPUT ? check_scales_fit(desc) : AW_OK;
}

static aw_status convert(const aw_int4_desc *desc, aw_role role) {
    aw_int4_desc own;
    AW_TRY(
        aw_read_descriptor("desc", desc, AW_SIZE_THROUGH(aw_int4_desc, packed), &own, sizeof own));
    AW_TRY(check_tensors(&own, role));
    AW_TRY(role == AW_INPUT ? aw_order_from_groups(&own) : aw_groups_from_order(&own));
    const aw_tensor *packed = &own.packed;
    /* Records of the same columns read the same lines of the checkpoint. */
    for (int64_t record = 0; packed->shape[0] > 0 && record * AW_RECORD_COLUMNS < packed->shape[1];
         record++) {
        for (int64_t row_tile = 0; row_tile < packed->shape[0] / AW_ROW_TILE; row_tile++) {
            char *at = aw_record_at(packed, row_tile, record);
            (role == AW_INPUT ? pack_record : unpack_record)(&own, row_tile, record, at);
        }
    }
    return AW_OK;
}

aw_status aw_int4_pack(const aw_int4_desc *desc) { return convert(desc, AW_INPUT); }

aw_status aw_int4_unpack(const aw_int4_desc *desc) { return convert(desc, AW_OUTPUT); }
