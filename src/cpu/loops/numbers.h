/* Part of template.h: the numbers of quantised weights, before their scales, a unit of 32 columns
 * at a time. Here AW_INT4_G32 stands for any int4, since only the groups differ. */
#ifndef AW_CPU_LOOPS_NUMBERS_H
#define AW_CPU_LOOPS_NUMBERS_H

#include "cpu/loops/words.h"

#define FOR_FORMAT(dtype, loop, ...)                                                               \
    ((dtype) == AW_F8_E4M3 ? loop(AW_F8_E4M3, __VA_ARGS__) : loop(AW_INT4_G32, __VA_ARGS__))

enum { UNIT_VECTORS = AW_UNIT_COLUMNS / LANES, RECORD_UNITS = AW_RECORD_COLUMNS / AW_UNIT_COLUMNS };

_Static_assert((int)AW_FP8_BLOCK == (int)AW_RECORD_COLUMNS, "a block is walked as a record");

/* Where a word is two terms, the general loops take these weights, and their code here is dropped.
 */
INSTANCE bool is_quantised(aw_dtype dtype) { return WORD_TERMS == 1 && AW_IS_QUANTISED(dtype); }

/* The way along a row, group by group. Rows at one place in their bands can share it. */
typedef struct walk {
    int64_t record_bytes, record_at;
    int64_t row; /* within its band */
    int64_t group_units;
    int64_t unit, group; /* within the record; FP8's groups count on along the row */
} walk;

INSTANCE walk walk_of(aw_dtype format, aw_dtype dtype, int64_t feature) {
    if (format == AW_F8_E4M3) {
        return (walk){.record_bytes = AW_FP8_BLOCK, .group_units = RECORD_UNITS};
    }
    return (walk){.record_bytes = AW_RECORD_BYTES(dtype),
                  .row = feature % AW_BAND_ROWS,
                  .group_units = AW_GROUP_COLUMNS(dtype) / AW_UNIT_COLUMNS};
}

/* After the group's units. */
INSTANCE void end_group(aw_dtype format, walk *w) {
    w->group++;
    if (w->unit == RECORD_UNITS) {
        w->record_at += w->record_bytes;
        w->unit = 0;
        w->group = format == AW_F8_E4M3 ? w->group : 0;
    }
}

/* From the start of a row of FP8, or of a band of int4. */
INSTANCE int64_t unit_at(aw_dtype format, const walk *w) {
    return w->record_at +
           (format == AW_F8_E4M3 ? w->unit * AW_UNIT_COLUMNS : AW_UNIT_OFFSET(w->row, w->unit));
}

INSTANCE const char *word_of(const walk *w, const char *band) {
    return band + w->record_at + AW_WORD_OFFSET(w->row, w->group);
}

/* Bytes that aw_int4_pack did not write must not lead outside a table. */
INSTANCE zero_point zero_of(aw_dtype format, const walk *w, const char *band) {
    return zero_point_of(format == AW_F8_E4M3 ? 0 : *word_of(w, band) & (AW_ZERO_POINTS - 1));
}

INSTANCE vector scale_of(aw_dtype format, const walk *w, const char *band, const float *scales) {
    if (format == AW_F8_E4M3) {
        return broadcast(scales[w->group]);
    }
    float word;
    memcpy(&word, word_of(w, band), sizeof word);
    return (vector)((bit_vector)broadcast(word) & ~(uint32_t)AW_ZERO_POINT_MASK);
}

INSTANCE vector load_numbers(aw_dtype format, const char *unit, int part, zero_point zero) {
    return format == AW_F8_E4M3 ? widen_fp8(unit, part) : widen_int4(unit, part, zero);
}

/* A row of FP8 may end within a unit, and the memory with it. */
static __attribute__((noinline)) void pad_block(const char *from, int64_t terms, char *block) {
    memset(block, 0, AW_FP8_BLOCK);
    memcpy(block, from, (size_t)terms);
}

/* A row's weights as floats, up to a whole unit. */
INSTANCE void dequantise(aw_dtype format, const aw_slice *s, int64_t feature, int64_t term,
                         int64_t terms, float *to) {
    walk w = walk_of(format, s->weights.dtype, feature);
    const char *from = aw_cpu_corner(s->weights, feature - w.row, term).data;
    const float *scales = aw_block_scales_at(s->scales, feature, term);
    char last[AW_FP8_BLOCK];
    for (; terms > 0; end_group(format, &w)) {
        if (format == AW_F8_E4M3 && terms < AW_FP8_BLOCK) {
            pad_block(from + w.record_at, terms, last);
            from = last;
            w.record_at = 0;
        }
        const zero_point zero = zero_of(format, &w, from);
        const vector scale = scale_of(format, &w, from, scales);
        for (int64_t i = 0; i < w.group_units && terms > 0; i++, w.unit++) {
            const char *unit = from + unit_at(format, &w);
            vector numbers[UNIT_VECTORS];
            UNROLLED for (int part = 0; part < UNIT_VECTORS; part++) {
                numbers[part] = load_numbers(format, unit, part, zero);
            }
            UNROLLED for (int part = 0; part < UNIT_VECTORS; part++, to += LANES) {
                put(to, numbers[part] * scale);
            }
            terms -= AW_UNIT_COLUMNS;
        }
    }
}

#endif
