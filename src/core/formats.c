#include "core/formats.h"

#include "core/elements.h"

static void decode_bytes(const aw_format *format, const aw_tensor *weight, const aw_tensor *scales,
                         int64_t matrix, int64_t row, int64_t first, int64_t end, double *values) {
    const int64_t block = aw_element_index(scales, matrix, row / format->block_rows,
                                           aw_scale_columns(format, first + 1) - 1);
    const double scale = aw_load_float(scales->data, scales->dtype, block);
    const uint8_t *codes =
        (const uint8_t *)weight->data + aw_element_index(weight, matrix, row, first);
    for (int64_t i = 0; i < end - first; i++) {
        values[i] = scale * (format->numbers == AW_F8_E4M3 ? aw_e4m3_to_float(codes[i])
                                                           : (float)(int8_t)codes[i]);
    }
}

static const char *record_at(const aw_tensor *weight, int64_t matrix, int64_t row, int64_t column) {
    const int64_t *shape = &weight->shape[weight->rank - 2];
    const int64_t row_tile = (matrix * shape[0] + row) / AW_ROW_TILE;
    const int64_t index = row_tile * ((shape[1] + AW_RECORD_COLUMNS - 1) / AW_RECORD_COLUMNS) +
                          column / AW_RECORD_COLUMNS;
    return (const char *)weight->data + index * AW_RECORD_BYTES(aw_formats[weight->dtype].numbers);
}

/* Columns `first` to `end` of a row, where each half of their unit has a value for each number. */
static void look_up(const char *record, int64_t row, int64_t first, int64_t end, bool fp4,
                    const double *const tables[2], double *values) {
    uint16_t unit[AW_UNIT_BYTES / 2];
    memcpy(unit,
           record + AW_UNIT_OFFSET(row % AW_ROW_TILE, first % AW_RECORD_COLUMNS / AW_UNIT_COLUMNS),
           sizeof unit);
    double part[AW_UNIT_COLUMNS];
    double *all = end - first == AW_UNIT_COLUMNS ? values : part;
    for (int p = 0; p < 8; p++) {
        const int nibbles = fp4 ? AW_FP4_NIBBLES(unit[p], 1) : unit[p];
        for (int i = 0; i < 4; i++) {
            all[8 * i + p] = tables[i / 2][nibbles >> 4 * i & 15];
        }
    }
    if (all == part) {
        memcpy(values, part + first % AW_UNIT_COLUMNS, (size_t)(end - first) * sizeof *values);
    }
}

static void decode_int4(const aw_format *format, const aw_tensor *weight, const aw_tensor *scales,
                        int64_t matrix, int64_t row, int64_t first, int64_t end, double *values) {
    (void)scales;
    const char *record = record_at(weight, matrix, row, first);
    const int64_t column = first % AW_RECORD_COLUMNS;
    uint32_t word;
    memcpy(&word,
           record +
               AW_WORD_OFFSET(row % AW_ROW_TILE,
                              (unsigned)column >> __builtin_ctz((unsigned)format->block_columns)),
           sizeof word);
    const double scale = aw_bits_to_float(word & ~(uint32_t)AW_ZERO_POINT_MASK);
    const int zero_point = (int)(word & AW_ZERO_POINT_MASK);
    double table[16];
    for (int number = 0; number < 16; number++) {
        table[number] = (number - zero_point) * scale;
    }
    look_up(record, row, first, end, false, (const double *const[]){table, table}, values);
}

static void decode_fp4(const aw_format *format, const aw_tensor *weight, const aw_tensor *scales,
                       int64_t matrix, int64_t row, int64_t first, int64_t end, double *values) {
    static const double numbers[] = {0,    0.5,  1,  1.5,  2,  3,  4,  6,
                                     -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    (void)format;
    (void)scales;
    const char *record = record_at(weight, matrix, row, first);
    float global_scale = 1;
    if (weight->dtype == AW_NVFP4) {
        memcpy(&global_scale, record + AW_GLOBAL_SCALE_OFFSET, sizeof global_scale);
    }
    const int blocks = weight->dtype == AW_NVFP4 ? 2 : 1; /* in a unit */
    const int64_t first_block = first % AW_RECORD_COLUMNS / AW_UNIT_COLUMNS * blocks;
    double tables[2][16];
    for (int i = 0; i < blocks; i++) {
        const uint32_t byte = (uint8_t)record[AW_SCALE_OFFSET(row % AW_ROW_TILE, first_block + i)];
        const double scale =
            (double)global_scale * aw_bits_to_float((byte << AW_SCALE_SHIFT(weight->dtype)) +
                                                    AW_SCALE_BASE(weight->dtype));
        for (int number = 0; number < 16; number++) {
            tables[i][number] = numbers[number] * scale;
        }
    }
    look_up(record, row, first, end, true, (const double *const[]){tables[0], tables[blocks - 1]},
            values);
}

int64_t aw_packed_bytes(aw_dtype dtype, int64_t rows, int64_t columns) {
    const aw_format *format = aw_format_of(dtype);
    if (!format->packed || rows < 0 || rows % AW_ROW_TILE != 0 || columns < 0) {
        return -1;
    }
    const int64_t records = columns / AW_RECORD_COLUMNS + (columns % AW_RECORD_COLUMNS != 0);
    int64_t bytes;
    const bool overflow = __builtin_mul_overflow(records, rows / AW_ROW_TILE, &bytes) ||
                          __builtin_mul_overflow(bytes, AW_RECORD_BYTES(format->numbers), &bytes);
    return overflow ? -1 : bytes;
}

#define PLAIN(label, size)                                                                         \
    { .name = (label), .stride_bytes = (size), .bytes = (size) }

#define BYTES(label, dtype, rows, columns, rule)                                                   \
    {                                                                                              \
        .name = (label), .stride_bytes = 1, .bytes = 1, .numbers = (dtype), .block_rows = (rows),  \
        .block_columns = (columns), .scale_rule = (rule), .row_multiple = 1,                       \
        .decode = decode_bytes                                                                     \
    }
#define FP8(label, ...) BYTES(label, AW_F8_E4M3, __VA_ARGS__)
#define INT8(label, ...) BYTES(label, AW_INT8_CHANNEL, 1, __VA_ARGS__)

#define PACKED(label, dtype, record_bytes, columns, ...)                                           \
    {                                                                                              \
        .name = (label), .stride_bytes = 1,                                                        \
        .bytes = (double)(record_bytes) / (AW_ROW_TILE * AW_RECORD_COLUMNS), .numbers = (dtype),   \
        .block_rows = 1, .block_columns = (columns), .packed = true, .row_multiple = AW_ROW_TILE,  \
        __VA_ARGS__                                                                                \
    }
#define INT4(label, dtype)                                                                         \
    PACKED(label, dtype, AW_INT4_RECORD_BYTES(dtype), AW_GROUP_COLUMNS(dtype),                     \
           .decode = decode_int4)
#define ORDERED(label, dtype)                                                                      \
    PACKED(label, dtype, AW_INT4_RECORD_BYTES(dtype), AW_GROUP_COLUMNS(dtype),                     \
           .decode = decode_int4, .ordered = true,                                                 \
           .scale_rule = "the order that aw_int4_pack wrote")
#define FP4(label, dtype)                                                                          \
    PACKED(label, dtype, AW_FP4_RECORD_BYTES(dtype), AW_BLOCK_COLUMNS(dtype), .decode = decode_fp4)

const aw_format aw_formats[] = {
    [AW_DTYPE_NONE] = PLAIN("none", 0),
    [AW_F32] = PLAIN("fp32", 4),
    [AW_F16] = PLAIN("fp16", 2),
    [AW_BF16] = PLAIN("bf16", 2),
    [AW_I32] = PLAIN("int32", 4),
    [AW_I64] = PLAIN("int64", 8),
    [AW_F8_E4M3] = FP8("fp8", AW_FP8_BLOCK, AW_FP8_BLOCK, "a scale for each 128 x 128 block"),
    [AW_INT4_G32] = INT4("int4-g32", AW_INT4_G32),
    [AW_INT4_G64] = INT4("int4-g64", AW_INT4_G64),
    [AW_INT4_G128] = INT4("int4-g128", AW_INT4_G128),
    [AW_F8_E4M3_CHANNEL] = FP8("fp8-channel", 1, 0, "a scale for each row"),
    [AW_MXFP4] = FP4("mxfp4", AW_MXFP4),
    [AW_NVFP4] = FP4("nvfp4", AW_NVFP4),
    [AW_U8] = PLAIN("uint8", 1),
    [AW_INT8_CHANNEL] = INT8("int8-channel", 0, "a scale for each row"),
    [AW_INT8_G32] = INT8("int8-g32", 32, "a scale for each 32 columns of a row"),
    [AW_INT8_G128] = INT8("int8-g128", 128, "a scale for each 128 columns of a row"),
    [AW_INT4_G32_ORDERED] = ORDERED("int4-g32-ordered", AW_INT4_G32),
    [AW_INT4_G64_ORDERED] = ORDERED("int4-g64-ordered", AW_INT4_G64),
    [AW_INT4_G128_ORDERED] = ORDERED("int4-g128-ordered", AW_INT4_G128),
};

const int aw_format_count = sizeof aw_formats / sizeof aw_formats[0];
