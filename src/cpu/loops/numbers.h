/* Part of template.h: quantised weights on their way to the loops. core/layouts.h has the layouts.
 */
#ifndef AW_CPU_LOOPS_NUMBERS_H
#define AW_CPU_LOOPS_NUMBERS_H

#include "cpu/loops/words.h"

enum { UNIT_VECTORS = AW_UNIT_COLUMNS / LANES, RECORD_UNITS = AW_RECORD_COLUMNS / AW_UNIT_COLUMNS };

_Static_assert((int)AW_FP8_BLOCK == (int)AW_RECORD_COLUMNS, "one padding of the inputs suits both");

/* Where a word is two terms, the general loops take these weights, and the code for them is
 * dropped. */
INSTANCE bool is_bytes(aw_dtype dtype) { return WORD_TERMS == 1 && AW_IS_BYTES(dtype); }
INSTANCE bool is_packed(aw_dtype dtype) { return WORD_TERMS == 1 && AW_IS_PACKED(dtype); }

/* The type of an instance that reads the size of a group as it runs. */
#define ANY_INT4 AW_INT4_G32

INSTANCE int64_t record_bytes_of(aw_dtype known, aw_dtype dtype) {
    return AW_IS_FP4(known) ? AW_FP4_RECORD_BYTES(known) : AW_INT4_RECORD_BYTES(dtype);
}

/* By which the numbers of FP8 and int8 are too small as fp16, in which they are exact. */
static const float fp8_shortfall = 0x1p8F, int8_shortfall = 0x1p21F;

/* After FP8's shift, a copy of the sign is the exponent's top bit. That must be 0 but in a NaN,
 * whose magnitude alone carries into it. int8's magnitude becomes that of a subnormal. */
INSTANCE void block_to_f16(aw_dtype dtype, const char *from, uint16_t *to) {
    typedef uint16_t halves __attribute__((vector_size(sizeof(vector))));
    UNROLLED for (int i = 0; i < AW_FP8_BLOCK; i += 2 * LANES) {
        const halves bytes = (halves)extend_bytes(from + i);
        const halves moved = bytes << 7;
        const halves negative = bytes >> 15;
        put(to + i, dtype == AW_F8_E4M3
                        ? (vector)(moved ^ ((moved + 0x80) & 0x4000))
                        : (vector)(((bytes ^ -negative) + negative) << 3 | negative << 15));
    }
}

/* Zeros fill the last block. */
INSTANCE void blocks_to_f16(aw_dtype dtype, const char *from, int64_t terms, uint16_t *to) {
    for (; terms >= AW_FP8_BLOCK; terms -= AW_FP8_BLOCK, from += AW_FP8_BLOCK, to += AW_FP8_BLOCK) {
        block_to_f16(dtype, from, to);
    }
    if (terms > 0) {
        char last[AW_FP8_BLOCK] = {0};
        memcpy(last, from, (size_t)terms);
        block_to_f16(dtype, last, to);
    }
}

/* Some terms of a row of FP8 or int8 as fp16, and the factor of each of their groups. */
INSTANCE void widen_bytes(const aw_slice *s, int64_t feature, int64_t term, int64_t terms,
                          uint16_t *numbers, float *factors) {
    const char *from = s->weights.data + feature * s->weights.row_bytes + term;
    const bool fp8 = s->weights.dtype == AW_F8_E4M3;
    const aw_scales *scales = &s->scales;
    int64_t at = ((scales->first_row + feature) >> scales->row_shift) * scales->row_stride +
                 ((s->first_term + term) >> scales->column_shift) * scales->column_stride;
    for (int64_t i = 0; i << scales->column_shift < terms; i++, at += scales->column_stride) {
        factors[i] =
            aw_load_float(scales->data, scales->dtype, at) * (fp8 ? fp8_shortfall : int8_shortfall);
    }
    if (fp8) {
        blocks_to_f16(AW_F8_E4M3, from, terms, numbers);
    } else {
        blocks_to_f16(AW_INT8_CHANNEL, from, terms, numbers);
    }
}

INSTANCE vector scales_in(vector group_words) {
    return (vector)((bit_vector)group_words & ~(uint32_t)AW_ZERO_POINT_MASK);
}

INSTANCE vector fp4_nibbles(vector words) {
    return (vector)AW_FP4_NIBBLES((bit_vector)words, 0x00010001U);
}

#define SCALE_BITS(dtype, byte) (((byte) << AW_SCALE_SHIFT(dtype)) + AW_SCALE_BASE(dtype))
#define MXFP4_SCALE(byte)                                                                          \
    { SCALE_BITS(AW_MXFP4, (uint32_t)(byte)) }
#define NVFP4_SCALE(byte)                                                                          \
    { SCALE_BITS(AW_NVFP4, (uint32_t)(byte)) }

/* A load can fill the lanes, whereas arithmetic would take turns from the numbers. */
INSTANCE vector broadcast_fp4_scale(aw_dtype dtype, char byte) {
    static const union {
        uint32_t bits;
        float value;
    } scales[2][256] = {{AW_FOR_EACH_BYTE(MXFP4_SCALE)}, {AW_FOR_EACH_BYTE(NVFP4_SCALE)}};
    return load_to_all(&scales[dtype == AW_NVFP4][(uint8_t)byte].value);
}

/* Each lane's own, from the word that holds this block's. */
INSTANCE vector fp4_scales_in(aw_dtype dtype, vector words, int64_t block) {
    return (vector)SCALE_BITS(dtype, (bit_vector)words >> (int)(block % 4 * 8) & 0xFF);
}

#endif
