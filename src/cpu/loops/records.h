/* Part of template.h: turns a record of int4 or FP4 weights into a narrow panel, and reads its
 * scales. core/layouts.h has their layout. */
#include "cpu/loops/tiles.h"

enum {
    RECORD_UNITS = AW_RECORD_COLUMNS / AW_UNIT_COLUMNS,
    UNIT_VALUES = AW_UNIT_BYTES / 2,
    FP4_TERMS_APART = LANES < 8 ? 1 : AW_UNIT_COLUMNS /* the two in the halves of a vector */
};

/* The rows of one vector of features. */
typedef struct record_rows {
    const char *record;
    int64_t row;
    int64_t next_tile; /* the bytes to the record of rows 8 and on */
} record_rows;

/* Past the end the last row tile is repeated, and its sums are not used. */
INSTANCE record_rows rows_of_part(aw_cpu_matrix from, int64_t features, int64_t part) {
    const int64_t row = (int)LANES < AW_ROW_TILE ? part * LANES % AW_ROW_TILE : 0;
    const int64_t first = aw_min(part * LANES - row, features - AW_ROW_TILE);
    return (record_rows){from.data + first * from.row_bytes, row,
                         first + AW_ROW_TILE < features ? AW_ROW_TILE * from.row_bytes : 0};
}

INSTANCE bit_vector group_words(record_rows from, int64_t group) {
    return (bit_vector)load_quads(from.record + AW_WORD_OFFSET(from.row, group), sizeof(quad),
                                  from.next_tile);
}

INSTANCE vector int4_scales(bit_vector words) {
    return (vector)(words & ~(uint32_t)AW_ZERO_POINT_MASK);
}

/* A unit's share of it, to the first-level cache. */
INSTANCE void fetch_next_record(record_rows from, int64_t record_bytes, int64_t unit) {
    const uintptr_t share =
        (uintptr_t)from.record + (uintptr_t)(record_bytes + unit * 2 * LINE_BYTES);
    __builtin_prefetch((const void *)(share + LINE_BYTES / 2));
    __builtin_prefetch((const void *)(share + 3 * LINE_BYTES / 2));
}

/* A row of the panel is one value of a unit, under an exponent of all ones. */
static void turn_int4(aw_cpu_matrix from, int64_t features, panel_row *values, panel_row *scales,
                      panel_row *zeros) {
    const vector exponents = (vector)(0x7F80 | (half_bits){0});
    UNROLLED for (int64_t part = 0; part < PANEL_VECTORS; part++) {
        const record_rows rows = rows_of_part(from, features, part);
        UNROLLED for (int64_t unit = 0; unit < RECORD_UNITS; unit++) {
            fetch_next_record(rows, AW_INT4_RECORD_BYTES(from.dtype), unit);
            vector words[4];
            UNROLLED for (int64_t i = 0; i < 4; i++) {
                const int64_t at = AW_UNIT_OFFSET(rows.row + i, unit);
                words[i] = load_quads(rows.record + at, AW_UNIT_OFFSET(rows.row + i + 4, unit) - at,
                                      rows.next_tile);
            }
            zip_all(2, 4, 1, words);
            UNROLLED for (int64_t i = 0; i < 4; i++) {
                vector two[2];
                zip(2, words[i], exponents, two);
                values[unit * UNIT_VALUES + 2 * i][part] = two[0];
                values[unit * UNIT_VALUES + 2 * i + 1][part] = two[1];
            }
        }
        for (int64_t group = 0; group < AW_RECORD_GROUPS(from.dtype); group++) {
            const bit_vector words = group_words(rows, group);
            scales[group][part] = int4_scales(words);
            zeros[group][part] =
                __builtin_convertvector((integers)words & AW_ZERO_POINT_MASK, vector);
        }
    }
}

/* Told the factor, gcc would shift and add. */
INSTANCE half_bits times(half_bits bits, uint16_t factor) {
    __asm__("" : "+r"(factor));
    return bits * factor;
}

/* By which FP4's numbers are too small as fp16. */
static const float fp4_shortfall = 0x1p14F;

/* Number i of each value. One product moves both its sign and its magnitude, since no two of the
 * copies that it makes meet. */
INSTANCE vector fp4_to_f16(vector values, int i) {
    const half_bits bits = (half_bits)values;
    switch (i) {
    case 0:
        return (vector)(times(bits & 0x0207, 1 << 9 | 1 << 6) & 0x8E00);
    case 1:
        return (vector)(times(bits & 0x1038, 1 << 6 | 1 << 3) & 0x8E00);
    case 2:
        return (vector)((times(bits & 0x0C00, 1 << 4 | 1 << 1) & 0x8800) | (bits >> 4 & 0x0600));
    default:
        return (vector)(times(bits & 0x81C0, 1 << 3 | 1) & 0x8E00);
    }
}

/* To fp16, with a row of scales for each block. */
INSTANCE void turn_fp4(aw_dtype dtype, aw_cpu_matrix from, int64_t features, panel_row *panel,
                       panel_row *scales) {
    enum { ROWS = LANES < 8 ? 4 : 8, UNITS = ROWS / 4 }; /* that are turned at once */
    const int blocks = AW_RECORD_COLUMNS / AW_BLOCK_COLUMNS(dtype);
    for (int64_t part = 0; part < PANEL_VECTORS; part++) {
        const record_rows rows = rows_of_part(from, features, part);
        UNROLLED for (int64_t unit = 0; unit < RECORD_UNITS; unit += UNITS) {
            vector values[ROWS];
            UNROLLED for (int64_t i = 0; i < ROWS; i++) {
                const int64_t at = AW_UNIT_OFFSET(rows.row + i, unit);
                const int64_t next_unit = AW_UNIT_OFFSET(rows.row + i, unit + 1) - at;
                values[i] =
                    load_quads(rows.record + at, LANES > 8 ? rows.next_tile : next_unit, next_unit);
            }
            zip_all(2, ROWS, 1, values);
            UNROLLED for (int i = 0; i < 4 * ROWS; i++) {
                panel[unit * AW_UNIT_COLUMNS / 2 + (i % 4 * ROWS + i / 4)][part] =
                    fp4_to_f16(values[i / 4], i % 4);
            }
        }
        UNROLLED for (int block = 0; block < blocks; block++) {
            const bit_vector bytes = group_words(rows, block / 4) >> block % 4 * 8 & 0xFF;
            scales[block][part] =
                (vector)((bytes << AW_SCALE_SHIFT(dtype)) + AW_SCALE_BASE(dtype)) * fp4_shortfall;
        }
    }
}
