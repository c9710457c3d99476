/* A checkpoint's MXFP4 or NVFP4 tensors into the layout of core/layouts.h and back, on the host. */
#include "core/descriptor.h"
#include "core/elements.h"
#include "core/sizes.h"
#include "ops/pack/records.h"

#include <inttypes.h>
#include <math.h>

enum {
    RECORD_UNITS = AW_RECORD_COLUMNS / AW_UNIT_COLUMNS,
    ROW_BYTES = AW_RECORD_COLUMNS / 2, /* of numbers, in a record */
    SIGN = 0x80,                       /* of an E4M3 scale */
    BOTH_SIGNS = 0x88                  /* of two numbers */
};

int64_t aw_fp4_bytes(aw_dtype dtype, int64_t rows, int64_t columns) {
    return AW_IS_FP4(dtype) ? aw_packed_bytes(dtype, rows, columns) : -1;
}

static uint8_t *byte_at(const aw_tensor *bytes, int64_t row, int64_t column) {
    return (uint8_t *)bytes->data + row * bytes->stride[0] + column * bytes->stride[1];
}

static float *global_scale_of(const aw_fp4_desc *desc, int64_t row_tile) {
    return (float *)desc->global_scales.data + row_tile * desc->global_scales.stride[0];
}

/* Of a size. 0 stays 0. */
static uint8_t e5m3_of(uint8_t e4m3) {
    const uint32_t bits = aw_float_to_bits(aw_e4m3_to_float(e4m3));
    return e4m3 == 0 ? 0 : (uint8_t)((bits - AW_SCALE_BASE(AW_NVFP4)) >> AW_SCALE_SHIFT(AW_NVFP4));
}

static uint8_t e4m3_of(uint8_t e5m3) {
    const int exponent = (e5m3 >> 3) - (AW_NVFP4_BIAS - 7);
    if (exponent > 0) {
        return (uint8_t)(exponent << 3 | (e5m3 & 7));
    }
    return e5m3 == 0 ? 0 : (uint8_t)((8 | (e5m3 & 7)) >> (1 - exponent));
}

/* A checkpoint has a unit's column c at nibble c, and a record at this one. */
static int packed_nibble(int column) { return column % 8 * 4 + column / 8; }

static void turn_unit(const uint8_t *from, uint8_t *to, bool packs) {
    uint8_t nibbles[AW_UNIT_COLUMNS];
    for (int column = 0; column < AW_UNIT_COLUMNS; column++) {
        const int source = packs ? column : packed_nibble(column);
        nibbles[packs ? packed_nibble(column) : column] = from[source / 2] >> source % 2 * 4 & 15;
    }
    for (size_t i = 0; i < AW_UNIT_BYTES; i++) {
        to[i] = (uint8_t)(nibbles[2 * i] | nibbles[2 * i + 1] << 4);
    }
}

/* One row of one record. */
typedef struct stretch {
    int64_t row, first_byte, first_block;
    int columns, bytes, blocks; /* before K */
    int block_bytes;
} stretch;

static stretch stretch_of(const aw_tensor *packed, int64_t row, int64_t index) {
    const int block = AW_BLOCK_COLUMNS(packed->dtype);
    const int columns =
        (int)aw_min(packed->shape[1] - index * AW_RECORD_COLUMNS, AW_RECORD_COLUMNS);
    return (stretch){row,      index * ROW_BYTES, index * (AW_RECORD_COLUMNS / block),
                     columns,  (columns + 1) / 2, (columns + block - 1) / block,
                     block / 2};
}

/* The record is all zeros, which is what its columns past K stay. */
static void pack_row(const aw_fp4_desc *from, stretch own, uint8_t *record) {
    uint8_t numbers[ROW_BYTES] = {0};
    const uint8_t *source = byte_at(&from->numbers, own.row, own.first_byte);
    for (int i = 0; i < own.bytes; i++) {
        numbers[i] = source[i * from->numbers.stride[1]];
    }
    for (int block = 0; block < own.blocks; block++) {
        uint8_t scale = *byte_at(&from->scales, own.row, own.first_block + block);
        if (from->packed.dtype == AW_NVFP4) {
            const uint8_t size = scale & (SIGN - 1);
            for (int i = block * own.block_bytes;
                 (size == 0 || size != scale) && i < (block + 1) * own.block_bytes; i++) {
                numbers[i] = size == 0 ? 0 : numbers[i] ^ BOTH_SIGNS;
            }
            scale = e5m3_of(size);
        }
        record[AW_SCALE_OFFSET(own.row % AW_ROW_TILE, block)] = scale;
    }
    numbers[own.bytes - 1] &= own.columns % 2 ? 15 : 255;
    for (int64_t unit = 0; unit < RECORD_UNITS; unit++) {
        turn_unit(numbers + unit * AW_UNIT_BYTES,
                  record + AW_UNIT_OFFSET(own.row % AW_ROW_TILE, unit), true);
    }
}

static void unpack_row(const aw_fp4_desc *to, stretch own, const uint8_t *record) {
    uint8_t numbers[ROW_BYTES];
    for (int64_t unit = 0; unit < RECORD_UNITS; unit++) {
        turn_unit(record + AW_UNIT_OFFSET(own.row % AW_ROW_TILE, unit),
                  numbers + unit * AW_UNIT_BYTES, false);
    }
    uint8_t *target = byte_at(&to->numbers, own.row, own.first_byte);
    for (int i = 0; i < own.bytes; i++) {
        target[i * to->numbers.stride[1]] = numbers[i];
    }
    for (int block = 0; block < own.blocks; block++) {
        const uint8_t scale = record[AW_SCALE_OFFSET(own.row % AW_ROW_TILE, block)];
        *byte_at(&to->scales, own.row, own.first_block + block) =
            to->packed.dtype == AW_NVFP4 ? e4m3_of(scale) : scale;
    }
}

static void pack_record(const aw_fp4_desc *from, int64_t row_tile, int64_t index) {
    uint8_t *record = (uint8_t *)aw_record_at(&from->packed, row_tile, index);
    memset(record, 0, AW_FP4_RECORD_BYTES(from->packed.dtype));
    for (int64_t row = row_tile * AW_ROW_TILE; row < (row_tile + 1) * AW_ROW_TILE; row++) {
        pack_row(from, stretch_of(&from->packed, row, index), record);
    }
    if (from->packed.dtype == AW_NVFP4) {
        memcpy(record + AW_GLOBAL_SCALE_OFFSET, global_scale_of(from, row_tile), sizeof(float));
    }
}

static void unpack_record(const aw_fp4_desc *to, int64_t row_tile, int64_t index) {
    const uint8_t *record = (const uint8_t *)aw_record_at(&to->packed, row_tile, index);
    for (int64_t row = row_tile * AW_ROW_TILE; row < (row_tile + 1) * AW_ROW_TILE; row++) {
        unpack_row(to, stretch_of(&to->packed, row, index), record);
    }
    if (to->packed.dtype == AW_NVFP4) {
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
    for (int64_t i = 0; i < desc->global_scales.shape[0]; i++) {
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
                         (aw_side){aw_ceil_div(k, 2), "K / 2"}));
    AW_TRY(aw_add_matrix(&operands, "scales", &desc->scales, role, AW_TYPE(AW_U8), rows,
                         (aw_side){aw_ceil_div(k, AW_BLOCK_COLUMNS(dtype)),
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
    const int64_t records = aw_ceil_div(own.packed.shape[1], AW_RECORD_COLUMNS);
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
