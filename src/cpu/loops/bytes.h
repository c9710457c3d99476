/* Part of template.h: turns a run of FP8 or int8 weights into a narrow panel of fp16, in which they
 * are exact, and reads their scales. */
#include "cpu/loops/tiles.h"

/* By which their numbers are too small there. */
static const float fp8_shortfall = 0x1p8F, int8_shortfall = 0x1p21F;

enum {
    BYTE_TERMS_APART = LANES < 8 ? 2 : 16, /* the two in the halves of a vector */
    FETCHES_A_TURN = (LANES * sizeof(vector) - 1) / LINE_BYTES / STREAMS + 1
};

/* Of the low or the high byte of each pair, but for NaN. FP8's shift leaves a copy of the sign in
 * the exponent's top bit. int8's magnitude becomes that of a subnormal. */
INSTANCE vector bytes_to_f16(aw_dtype dtype, vector pairs, bool high) {
    if (dtype == AW_F8_E4M3) {
        return (vector)((half_bits)shift_bytes(pairs, high, 7) & 0xBFFF);
    }
    const half_integers moved = (half_integers)shift_bytes(pairs, high, 3);
    const half_integers negative = moved >> 15;
    return (vector)((half_bits)((moved + negative) ^ negative) | ((half_bits)moved & 0x8000));
}

/* The largest magnitudes so far, under a sign of 1. */
INSTANCE vector note_magnitudes(vector largest, vector pairs) {
    return larger_bytes(largest, (vector)((half_bits)pairs | 0x8080));
}

/* All ones in each pair of those that has a NaN. */
INSTANCE half_integers fp8_nans(vector largest) {
    const half_bits bits = (half_bits)largest;
    return (bits >> 8 == 0xFF) | ((bits & 0xFF) == 0xFF);
}

/* A vector from each of LANES rows. */
INSTANCE void turn_vectors(aw_dtype dtype, const char *const *rows, int64_t at, int64_t part,
                           panel_row *to, vector *largest) {
    vector pairs[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) { pairs[i] = load_once(rows[i] + at); }
    transpose(2, pairs);
    UNROLLED for (int64_t i = 0; i < LANES; i++) {
        to[2 * i][part] = bytes_to_f16(dtype, pairs[i], false);
        to[2 * i + 1][part] = bytes_to_f16(dtype, pairs[i], true);
        *largest = note_magnitudes(*largest, pairs[i]);
    }
}

/* Terms `first` to `end` of a panel's rows. Zeros fill a last vector. A NaN spoils its feature's
 * whole sum, so it may stand in any place, and is looked for once. */
INSTANCE void turn_bytes(aw_dtype dtype, const char *const *strip, int64_t first, int64_t end,
                         panel_row *panel, fetcher *next) {
    fetcher own = *next;
    for (int64_t part = 0; part < PANEL_VECTORS; part++, strip += LANES) {
        const char *rows[LANES];
        memcpy(rows, strip, sizeof rows);
        vector largest = {0};
        panel_row *to = panel;
        int64_t at = first;
        for (; at + (int64_t)sizeof(vector) <= end;
             at += sizeof(vector), to += sizeof(vector) / 2) {
            UNROLLED for (int i = 0; i < FETCHES_A_TURN; i++) { fetch(&own); }
            turn_vectors(dtype, rows, at, part, to, &largest);
        }
        if (at < end) {
            vector last[LANES] = {0};
            for (int i = 0; i < LANES; i++) {
                rows[i] = memcpy(&last[i], rows[i] + at, (size_t)(end - at));
            }
            turn_vectors(dtype, rows, 0, part, to, &largest);
        }
        if (dtype == AW_F8_E4M3) {
            panel[0][part] = (vector)((half_integers)panel[0][part] | fp8_nans(largest));
        }
    }
    catch_up(next, &own);
}

INSTANCE void read_scales_as(aw_dtype dtype, const aw_scales *scales, int64_t first, int64_t last,
                             int64_t at, float *to) {
    for (int64_t row = first; row <= last; row++) {
        *to++ = aw_load_float(scales->data, dtype,
                              (row >> scales->row_shift) * scales->row_stride + at);
    }
}

/* A row of scales for each group among these terms. */
static void read_scales(const aw_slice *s, int64_t feature, int64_t term, int64_t terms,
                        panel_row *groups) {
    const aw_scales scales = s->scales;
    const float shortfall = s->weights.dtype == AW_F8_E4M3 ? fp8_shortfall : int8_shortfall;
    const int64_t first = scales.first_row + feature;
    const int64_t last = first + aw_min(s->features - feature, PANEL_FEATURES) - 1;
    const bool shared = first >> scales.row_shift == last >> scales.row_shift;
    const int64_t count = ((terms - 1) >> scales.column_shift) + 1;
    int64_t at = ((s->first_term + term) >> scales.column_shift) * scales.column_stride;
    for (int64_t group = 0; group < count; group++, at += scales.column_stride) {
        FOR_TYPE(scales.dtype, read_scales_as, &scales, first, shared ? first : last, at,
                 (float *)groups[group]);
    }
    for (int64_t group = 0; group < count; group++) {
        const vector all = broadcast(groups[group][0][0]);
        UNROLLED for (int part = 0; part < PANEL_VECTORS; part++) {
            groups[group][part] *= shortfall;
            if (shared) {
                groups[group][part] = all * shortfall;
            }
        }
    }
}
