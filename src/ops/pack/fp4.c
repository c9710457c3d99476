/* A checkpoint's MXFP4 or NVFP4 tensors into the layout of core/layouts.h and back, on the host. */
#include "core/descriptor.h"
#include "core/sizes.h"
#include "ops/pack/records.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum {
    RECORD_UNITS = AW_RECORD_COLUMNS / AW_UNIT_COLUMNS,
    ROW_BYTES = AW_RECORD_COLUMNS / 2, /* of numbers, in a record */
    WORD_COLUMNS = 16,                 /* of 64 bits, which are a block of NVFP4 */
    ROW_WORDS = AW_RECORD_COLUMNS / WORD_COLUMNS,
    SIGN = 0x80 /* of an E4M3 scale */
};

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a word's first column is its lowest");

int64_t aw_fp4_bytes(aw_dtype dtype, int64_t rows, int64_t columns) {
    return AW_IS_FP4(dtype) ? aw_packed_bytes(dtype, rows, columns) : -1;
}

static uint8_t *byte_at(const aw_tensor *bytes, int64_t row, int64_t column) {
    return (uint8_t *)bytes->data + row * bytes->stride[0] + column * bytes->stride[1];
}

static float *global_scale_of(const aw_fp4_desc *desc, int64_t row_tile) {
    return (float *)desc->global_scales.data + row_tile * desc->global_scales.stride[0];
}

/* As aw_ceil_div, for any count: nothing bounds the columns of a matrix without rows. */
static int64_t parts_of(int64_t columns, int part) {
    return columns / part + (columns % part != 0);
}

/* Of a scale without its sign. 0 stays 0. */
static uint8_t e5m3_of(uint8_t e4m3) {
    static const uint8_t of_subnormal[] = {0, 8, 16, 20, 24, 26, 28, 30};
    _Static_assert(AW_NVFP4_BIAS == 10, "the least of them, 2^-9, has the exponent 1");
    return e4m3 < 8 ? of_subnormal[e4m3] : (uint8_t)(e4m3 + ((AW_NVFP4_BIAS - 7) << 3));
}

static uint8_t e4m3_of(uint8_t e5m3) {
    const int exponent = (e5m3 >> 3) - (AW_NVFP4_BIAS - 7);
    if (exponent > 0) {
        return (uint8_t)(exponent << 3 | (e5m3 & 7));
    }
    return e5m3 == 0 ? 0 : (uint8_t)((8 | (e5m3 & 7)) >> (1 - exponent));
}

/* Exchanges the bits of `low` with those `distance` above them. */
static uint64_t exchange(uint64_t word, uint64_t low, int distance) {
    const uint64_t changes = (word ^ word >> distance) & low;
    return word ^ changes ^ changes << distance;
}

static void exchange_across(uint64_t unit[2]) {
    const uint64_t changes = (unit[0] >> 16 ^ unit[1]) & 0x0000FFFF0000FFFF;
    unit[0] ^= changes << 16;
    unit[1] ^= changes;
}

static const uint64_t each_value = 0x0001000100010001;

/* The inverse of AW_FP4_NIBBLES. */
static uint64_t shuffled(uint64_t nibbles) {
    return (nibbles & 0x8C07 * each_value) | (nibbles & 0x7000 * each_value) >> 6 |
           (nibbles & 0x0008 * each_value) << 6 | (nibbles & 0x0070 * each_value) >> 1 |
           (nibbles & 0x0380 * each_value) << 5;
}

/* A checkpoint has a unit's column 8 i + p at that nibble, and a record at nibble 4 p + i. Each
 * step swaps two bits of a nibble's index: 4 with 2, 3 with 1, 2 with 1, and 2 with 0. */
static void pack_unit(uint64_t unit[2]) {
    exchange_across(unit);
    for (int i = 0; i < 2; i++) {
        unit[i] = exchange(unit[i], 0x00000000FF00FF00, 24);
        unit[i] = exchange(unit[i], 0x0000FF000000FF00, 8);
        unit[i] = shuffled(exchange(unit[i], 0x0000F0F00000F0F0, 12));
    }
}

static void unpack_unit(uint64_t unit[2]) {
    for (int i = 0; i < 2; i++) {
        unit[i] = exchange(AW_FP4_NIBBLES(unit[i], each_value), 0x0000F0F00000F0F0, 12);
        unit[i] = exchange(unit[i], 0x0000FF000000FF00, 8);
        unit[i] = exchange(unit[i], 0x00000000FF00FF00, 24);
    }
    exchange_across(unit);
}

/* Up to a row of a record. */
static void copy_numbers(uint8_t *to, int64_t to_step, const uint8_t *from, int64_t from_step,
                         int64_t columns) {
    if (columns == AW_RECORD_COLUMNS && to_step == 1 && from_step == 1) {
        memcpy(to, from, ROW_BYTES);
        return;
    }
    for (int64_t i = 0; 2 * i < columns; i++) {
        to[i * to_step] = from[i * from_step];
    }
}

/* Where one record's columns lie in the checkpoint's tensors. It is passed by value, since a store
 * of a byte could change whatever lies behind a pointer. */
typedef struct stretch {
    uint8_t *numbers, *scales;
    int64_t number_strides[2], scale_strides[2];
    int64_t columns, blocks; /* before K */
    bool nv;
} stretch;

static stretch stretch_of(const aw_fp4_desc *desc, int64_t row_tile, int64_t index) {
    const bool nv = desc->packed.dtype == AW_NVFP4;
    const int64_t first = index * AW_RECORD_COLUMNS;
    const int64_t columns = aw_min(desc->packed.shape[1] - first, AW_RECORD_COLUMNS);
    const int block = AW_BLOCK_COLUMNS(desc->packed.dtype);
    return (stretch){byte_at(&desc->numbers, row_tile * AW_ROW_TILE, first / 2),
                     byte_at(&desc->scales, row_tile * AW_ROW_TILE, first / block),
                     {desc->numbers.stride[0], desc->numbers.stride[1]},
                     {desc->scales.stride[0], desc->scales.stride[1]},
                     columns,
                     parts_of(columns, block),
                     nv};
}

static void pack_row(stretch from, int64_t row, uint8_t *record) {
    uint64_t words[ROW_WORDS] = {0};
    copy_numbers((uint8_t *)words, 1, from.numbers + row * from.number_strides[0],
                 from.number_strides[1], from.columns);
    for (int64_t block = 0; block < from.blocks; block++) {
        uint8_t scale = from.scales[row * from.scale_strides[0] + block * from.scale_strides[1]];
        if (from.nv) {
            words[block] ^= scale / SIGN * 0x8888888888888888;
            scale = e5m3_of(scale % SIGN);
            words[block] = scale ? words[block] : 0;
        }
        record[AW_SCALE_OFFSET(row, block)] = scale;
    }
    if (from.columns % WORD_COLUMNS != 0) {
        words[from.columns / WORD_COLUMNS] &= (UINT64_C(1) << from.columns % WORD_COLUMNS * 4) - 1;
    }
    for (int64_t unit = 0; unit < RECORD_UNITS; unit++) {
        pack_unit(words + 2 * unit);
        memcpy(record + AW_UNIT_OFFSET(row, unit), words + 2 * unit, AW_UNIT_BYTES);
    }
}

static void unpack_row(stretch to, int64_t row, const uint8_t *record) {
    uint64_t words[ROW_WORDS];
    for (int64_t unit = 0; unit < RECORD_UNITS; unit++) {
        memcpy(words + 2 * unit, record + AW_UNIT_OFFSET(row, unit), AW_UNIT_BYTES);
        unpack_unit(words + 2 * unit);
    }
    copy_numbers(to.numbers + row * to.number_strides[0], to.number_strides[1],
                 (const uint8_t *)words, 1, to.columns);
    for (int64_t block = 0; block < to.blocks; block++) {
        const uint8_t scale = record[AW_SCALE_OFFSET(row, block)];
        to.scales[row * to.scale_strides[0] + block * to.scale_strides[1]] =
            to.nv ? e4m3_of(scale) : scale;
    }
}

static void pack_record(const aw_fp4_desc *from, int64_t row_tile, int64_t index) {
    uint8_t *record = (uint8_t *)aw_record_at(&from->packed, row_tile, index);
    const stretch own = stretch_of(from, row_tile, index);
    memset(record + AW_RECORD_NUMBER_BYTES, 0,
           AW_FP4_RECORD_BYTES(from->packed.dtype) - AW_RECORD_NUMBER_BYTES);
    for (int64_t row = 0; row < AW_ROW_TILE; row++) {
        pack_row(own, row, record);
    }
    if (own.nv) {
        memcpy(record + AW_GLOBAL_SCALE_OFFSET, global_scale_of(from, row_tile), sizeof(float));
    }
}

static void unpack_record(const aw_fp4_desc *to, int64_t row_tile, int64_t index) {
    const uint8_t *record = (const uint8_t *)aw_record_at(&to->packed, row_tile, index);
    const stretch own = stretch_of(to, row_tile, index);
    for (int64_t row = 0; row < AW_ROW_TILE; row++) {
        unpack_row(own, row, record);
    }
    if (own.nv) {
        memcpy(global_scale_of(to, row_tile), record + AW_GLOBAL_SCALE_OFFSET, sizeof(float));
    }
}

static aw_status check_scale(int32_t dtype, int scale, int64_t row, int64_t block) {
    if (dtype == AW_NVFP4 ? (scale | SIGN) == UINT8_MAX : scale == UINT8_MAX) {
        return AW_FAIL(AW_INVALID_ARGUMENT, "scales[%" PRId64 ", %" PRId64 "] is NaN", row, block);
    }
    if (dtype == AW_MXFP4 && scale > AW_MXFP4_MOST_SCALE) {
        return AW_FAIL(AW_UNSUPPORTED,
                       "scales[%" PRId64 ", %" PRId64 "] is 2^%d, above the limit of 2^%d", row,
                       block, scale - 127, AW_MXFP4_MOST_SCALE - 127);
    }
    return AW_OK;
}

static aw_status check_scales(const aw_fp4_desc *desc) {
    const aw_tensor *scales = &desc->scales;
    for (int64_t row = 0; scales->shape[1] > 0 && row < scales->shape[0]; row++) {
        for (int64_t block = 0; block < scales->shape[1]; block++) {
            AW_TRY(check_scale(desc->packed.dtype, *byte_at(scales, row, block), row, block));
        }
    }
    const int64_t count = desc->global_scales.shape[0];
    for (int64_t i = 0; i < (desc->global_scales.stride[0] ? count : aw_min(count, 1)); i++) {
        if (!isfinite(*global_scale_of(desc, i))) {
            return AW_FAIL(AW_INVALID_ARGUMENT, "global_scales[%" PRId64 "] is %g", i,
                           (double)*global_scale_of(desc, i));
        }
    }
    return AW_OK;
}

/* `role` is that of the checkpoint's tensors. */
static aw_status check_tensors(aw_fp4_desc *desc, aw_role role) {
    aw_operands operands = {0};
    AW_TRY(aw_add_packed(&operands, &desc->packed, role, AW_TYPE(AW_MXFP4) | AW_TYPE(AW_NVFP4)));
    const int32_t dtype = desc->packed.dtype;
    const aw_side rows = {desc->packed.shape[0], "N"};
    const int64_t k = desc->packed.shape[1];
    AW_TRY(aw_add_matrix(&operands, "numbers", &desc->numbers, role, AW_TYPE(AW_U8), rows,
                         (aw_side){parts_of(k, 2), "K / 2"}));
    AW_TRY(aw_add_matrix(&operands, "scales", &desc->scales, role, AW_TYPE(AW_U8), rows,
                         (aw_side){parts_of(k, AW_BLOCK_COLUMNS(dtype)),
                                   dtype == AW_NVFP4 ? "K / 16, for NVFP4" : "K / 32, for MXFP4"}));
    const bool global = aw_is_given(&desc->global_scales);
    if (global != (dtype == AW_NVFP4)) {
        return AW_FAIL(AW_INVALID_ARGUMENT, "global_scales is %s, but packed.dtype is %s",
                       global ? "given" : "absent", aw_dtype_name(dtype));
    }
    if (global) {
        AW_TRY(aw_add_operand(&operands, "global_scales", &desc->global_scales, role, 1,
                              AW_TYPE(AW_F32)));
        AW_TRY(aw_expect_size("global_scales", &desc->global_scales, 0, rows.size / AW_ROW_TILE,
                              "N / 8"));
    }
    AW_TRY(aw_check_overlaps(&operands, NULL, NULL, 0));
    return role == AW_INPUT ? check_scales(desc) : AW_OK;
}

static aw_status convert(const aw_fp4_desc *desc, aw_role role) {
    aw_fp4_desc own;
    AW_TRY(
        aw_read_descriptor("desc", desc, AW_SIZE_THROUGH(aw_fp4_desc, packed), &own, sizeof own));
    AW_TRY(check_tensors(&own, role));
    const int64_t records = parts_of(own.packed.shape[1], AW_RECORD_COLUMNS);
    for (int64_t i = 0; role == AW_OUTPUT && records == 0 && i < own.global_scales.shape[0]; i++) {
        *global_scale_of(&own, i) = 1;
    }
    for (int64_t i = 0; i < own.packed.shape[0] / AW_ROW_TILE * records; i++) {
        (role == AW_INPUT ? pack_record : unpack_record)(&own, i / records, i % records);
    }
    return AW_OK;
}

aw_status aw_fp4_pack(const aw_fp4_desc *desc) { return convert(desc, AW_INPUT); }

aw_status aw_fp4_unpack(const aw_fp4_desc *desc) { return convert(desc, AW_OUTPUT); }
