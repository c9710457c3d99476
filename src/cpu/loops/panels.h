/* Part of template.h: many inputs times weights of any layout.
 *
 * Two vectors of features are turned into a panel, word by word, that stays in the first-level
 * cache. Tiles of up to PANEL_ROWS inputs then pass over it, and meanwhile fetch the next features.
 */
#include "cpu/loops/numbers.h"

enum {
    PANEL_FEATURES = 2 * LANES,
    PANEL_DEPTH = AW_PANEL_WORDS / PANEL_FEATURES,
    PANEL_TERMS = PANEL_DEPTH * WORD_TERMS,
    TURN_WORDS = 4 /* between two fetches */
};

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "a word's low half is taken for its first term");

/* Quad j of rows[r] is four words of feature 4 j + r. Gives each word of all the features. */
INSTANCE void turn_quads(const vector rows[4], vector words[4]) {
    vector halves[2][2];
    interleave(rows[0], rows[1], halves[0]);
    interleave(rows[2], rows[3], halves[1]);
    pair_up(halves[0][0], halves[1][0], words);
    pair_up(halves[0][1], halves[1][1], words + 2);
}

/* Sixteen bytes of each of LANES dense rows. */
INSTANCE void turn_sixteen_bytes(aw_dtype dtype, const char *from, int64_t row_bytes, float *to) {
    vector rows[4];
    UNROLLED for (int r = 0; r < 4; r++) {
        rows[r] = load_quads(from + r * row_bytes, 4 * row_bytes, 8 * row_bytes);
    }
    vector words[4];
    turn_quads(rows, words);
    UNROLLED for (int64_t w = 0; w < 4; w++) {
        if (vector_bytes(dtype) == sizeof(vector)) {
            put(to + w * PANEL_FEATURES, words[w]);
            continue;
        }
        vector terms[2] = {(vector)((bit_vector)words[w] << 16),
                           (vector)((bit_vector)words[w] & 0xFFFF0000U)};
        if (dtype == AW_F16) {
            split_f16(words[w], terms);
        }
        put(to + 2 * w * PANEL_FEATURES, terms[0]);
        put(to + (2 * w + 1) * PANEL_FEATURES, terms[1]);
    }
}

/* The word that begins at one term of each of up to LANES features. */
INSTANCE vector word_of_each(aw_dtype dtype, aw_cpu_matrix from, int64_t features, int64_t terms) {
    if (WORD_TERMS == 1) {
        return features >= LANES && aw_has_dense_columns(from)
                   ? load_words(dtype, from.data)
                   : gather_words(dtype, from.data, from.row_bytes, features);
    }
    uint16_t pairs[LANES][2] = {{0}};
    for (int64_t f = 0; f < aw_min(features, LANES); f++) {
        memcpy(pairs[f], from.data + f * from.row_bytes, terms > 1 ? 4 : 2);
    }
    return load(pairs);
}

/* One vector of a panel's features, with zeros where there are none. */
INSTANCE void pack_vector(aw_dtype dtype, aw_cpu_matrix from, int64_t features, int64_t terms,
                          float *to) {
    const int64_t step = 16 / aw_cpu_element_bytes(dtype);
    int64_t term = 0;
    if (features >= LANES && aw_has_dense_rows(from)) {
        for (; term + step <= terms; term += step) {
            turn_sixteen_bytes(dtype, from.data + term * aw_cpu_element_bytes(dtype),
                               from.row_bytes, to + term / WORD_TERMS * PANEL_FEATURES);
        }
    }
    for (; term < terms; term += WORD_TERMS) {
        put(to + term / WORD_TERMS * PANEL_FEATURES,
            word_of_each(dtype, aw_cpu_corner(from, 0, term), features, terms - term));
    }
}

static void pack_panel(aw_cpu_matrix from, int64_t features, int64_t terms, float *panel) {
    FOR_TYPE(from.dtype, pack_vector, from, features, terms, panel);
    from.data += features > LANES ? LANES * from.row_bytes : 0;
    FOR_TYPE(from.dtype, pack_vector, from, features - LANES, terms, panel + LANES);
}

/* The rows become floats first. */
static void pack_byte_vector(const aw_slice *s, int64_t first, int64_t term, int64_t terms,
                             float *to) {
    _Alignas(LINE_BYTES) float rows[LANES][PANEL_DEPTH];
    _Alignas(LINE_BYTES) uint16_t numbers[LANES][PANEL_DEPTH];
    float factors[LANES][PANEL_DEPTH / AW_UNIT_COLUMNS];
    const int64_t features = aw_min(s->features - first, LANES);
    for (int64_t f = 0; f < features; f++) {
        widen_bytes(s, first + f, term, terms, numbers[f], factors[f]);
    }
    for (int64_t f = 0; f < features; f++) {
        for (int64_t unit = 0; unit < terms; unit += AW_UNIT_COLUMNS) {
            const vector factor = broadcast(factors[f][unit >> s->scales.column_shift]);
            UNROLLED for (int64_t i = 0; i < AW_UNIT_COLUMNS; i += LANES) {
                put(&rows[f][unit + i],
                    widen(AW_F16, (const char *)&numbers[f][unit + i]) * factor);
            }
        }
    }
    pack_vector(AW_F32, (aw_cpu_matrix){(char *)rows, AW_F32, sizeof rows[0], sizeof(float)},
                features, terms, to);
}

/* Each word has two values of a unit, of its own feature. Under the exponent of 2^(23 - 4 i),
 * nibble i counts in ones where it lies, so a mask gives that power plus q. */
INSTANCE void put_int4_unit(const vector words[4], vector group_words, float *to) {
    /* Told its value, gcc would set the exponent anew for each nibble. */
    static const volatile uint32_t any_exponent = 0xFF << 23;
    const bit_vector exponent = any_exponent | (bit_vector){0};
    const vector scales = scales_in(group_words);
    const vector zeros =
        __builtin_convertvector((integers)group_words & AW_ZERO_POINT_MASK, vector);
    UNROLLED for (int64_t p = 0; p < 8; p++) {
        const bit_vector value = (bit_vector)words[p / 2] >> (p % 2 * 16) | exponent;
        UNROLLED for (int64_t i = 0; i < 4; i++) {
            const uint32_t power = (uint32_t)(127 + 23 - 4 * i) << 23;
            const vector numbers = (vector)(value & (power | 15U << 4 * i));
            put(to + (8 * i + p) * PANEL_FEATURES,
                (numbers - (zeros + aw_bits_to_float(power))) * scales);
        }
    }
}

/* Likewise, with the scales of the unit's first and last 16 columns. The products are exact. */
INSTANCE void put_fp4_unit(const vector words[4], vector first, vector last, float *to) {
    UNROLLED for (int64_t w = 0; w < 4; w++) {
        vector numbers[8];
        split_fp4(fp4_nibbles(words[w]), numbers);
        UNROLLED for (int64_t i = 0; i < 8; i++) {
            put(to + (i % 4 * 8 + 2 * w + i / 4) * PANEL_FEATURES,
                numbers[i] * (i % 4 < 2 ? first : last));
        }
    }
}

/* The words are turned while they are still packed. Past the end the last row tile is repeated. */
INSTANCE void turn_records(aw_dtype known, const aw_slice *s, int64_t first, int64_t term,
                           int64_t terms, float *to) {
    const aw_dtype dtype = known == ANY_INT4 ? s->weights.dtype : known;
    const int64_t row = (int)LANES < AW_ROW_TILE ? first % AW_ROW_TILE : 0;
    const int64_t row_tile = aw_min(first - row, s->features - AW_ROW_TILE);
    const int64_t row_tile_step =
        row_tile + AW_ROW_TILE < s->features ? AW_ROW_TILE * s->weights.row_bytes : 0;
    const char *record = aw_cpu_corner(s->weights, row_tile, term).data;
    for (; terms > 0; terms -= AW_RECORD_COLUMNS, record += record_bytes_of(known, dtype)) {
        for (int64_t unit = 0; unit < RECORD_UNITS; unit++) {
            vector rows[4];
            UNROLLED for (int r = 0; r < 4; r++) {
                const int64_t at = AW_UNIT_OFFSET(row + r, unit);
                rows[r] =
                    load_quads(record + at, AW_UNIT_OFFSET(row + r + 4, unit) - at, row_tile_step);
            }
            vector words[4];
            turn_quads(rows, words);
            const int64_t blocks = AW_UNIT_COLUMNS / AW_BLOCK_COLUMNS(known); /* of FP4 */
            const int64_t group =
                unit * (AW_IS_FP4(known) ? blocks : AW_RECORD_GROUPS(dtype)) / RECORD_UNITS;
            const vector group_words =
                load_quads(record + AW_WORD_OFFSET(row, group), sizeof(quad), row_tile_step);
            if (AW_IS_FP4(known)) {
                put_fp4_unit(words, fp4_scales_in(known, group_words, unit * blocks),
                             fp4_scales_in(known, group_words, (unit + 1) * blocks - 1), to);
            } else {
                put_int4_unit(words, group_words, to);
            }
            to += (int64_t)AW_UNIT_COLUMNS * PANEL_FEATURES;
        }
    }
}

static void pack_records_vector(const aw_slice *s, int64_t first, int64_t term, int64_t terms,
                                float *to) {
    if (s->weights.dtype == AW_MXFP4) {
        turn_records(AW_MXFP4, s, first, term, terms, to);
    } else if (s->weights.dtype == AW_NVFP4) {
        turn_records(AW_NVFP4, s, first, term, terms, to);
    } else {
        turn_records(ANY_INT4, s, first, term, terms, to);
    }
}

/* The lines of the weights that come next. Bursts of prefetches would stall the arithmetic. */
typedef struct fetcher {
    uintptr_t run, run_step; /* runs of contiguous bytes */
    uintptr_t at, run_bytes;
    int64_t lines_left, lines_at_once;
} fetcher;

static fetcher fetcher_of(aw_cpu_matrix weights, int64_t terms, int64_t turns) {
    const bool along = aw_has_dense_rows(weights);
    const int64_t together = aw_rows_together(weights.dtype);
    const int64_t run_bytes = along ? aw_bytes_along(weights, terms)
                                    : PANEL_FEATURES * aw_cpu_element_bytes(weights.dtype);
    const int64_t lines = weights.data ? (along ? PANEL_FEATURES / together : terms) *
                                             aw_ceil_div(run_bytes, LINE_BYTES)
                                       : 0;
    return (fetcher){.run = (uintptr_t)weights.data,
                     .run_step =
                         (uintptr_t)(along ? weights.row_bytes * together : weights.column_bytes),
                     .run_bytes = (uintptr_t)run_bytes,
                     .lines_left = lines,
                     .lines_at_once = aw_ceil_div(lines, turns)};
}

INSTANCE void fetch_some(fetcher *next) {
    for (int64_t i = 0; i < next->lines_at_once; i++) {
        prefetch(next->run + next->at);
        next->at += LINE_BYTES;
        next->run += next->at >= next->run_bytes ? next->run_step : 0;
        next->at = next->at >= next->run_bytes ? 0 : next->at;
    }
    next->lines_left -= next->lines_at_once;
}

INSTANCE void add_word(int rows, vector sums[][2], const float *panel, const float *inputs) {
    const vector left = load(panel);
    const vector right = load(panel + LANES);
    UNROLLED for (int64_t i = 0; i < rows; i++) {
        const vector input = broadcast_word(inputs + i * AW_BLOCKED_STRIDE);
        sums[i][0] = multiply_add(sums[i][0], left, input);
        sums[i][1] = multiply_add(sums[i][1], right, input);
    }
}

INSTANCE void multiply_panel_tile(int rows, const float *panel, int64_t words, const float *inputs,
                                  float *to, fetcher *next) {
    vector sums[PANEL_ROWS][2];
    UNROLLED for (int64_t i = 0; i < rows; i++) {
        __builtin_prefetch(to + i * AW_SUMS_STRIDE);
        __builtin_prefetch(to + i * AW_SUMS_STRIDE + LANES);
        sums[i][0] = sums[i][1] = (vector){0};
    }
    int64_t word = 0;
    for (; word + TURN_WORDS <= words; word += TURN_WORDS) {
        if (next->lines_left > 0) {
            fetch_some(next);
        }
        UNROLLED for (int w = 0; w < TURN_WORDS; w++) {
            add_word(rows, sums, panel + (word + w) * PANEL_FEATURES, inputs + word + w);
        }
    }
    for (; word < words; word++) {
        add_word(rows, sums, panel + word * PANEL_FEATURES, inputs + word);
    }
    UNROLLED for (int64_t i = 0; i < rows; i++, to += AW_SUMS_STRIDE) {
        put(to, load(to) + sums[i][0]);
        put(to + LANES, load(to + LANES) + sums[i][1]);
    }
}

static void multiply_panel(const aw_slice *s, int64_t feature, int64_t term, fetcher *next) {
    const int64_t terms = aw_min(s->terms - term, PANEL_TERMS);
    const int tiles = (int)aw_ceil_div(s->rows, PANEL_ROWS);
    if (is_bytes(s->weights.dtype)) {
        pack_byte_vector(s, feature, term, terms, s->panel);
        pack_byte_vector(s, feature + LANES, term, terms, s->panel + LANES);
    } else if (is_packed(s->weights.dtype)) {
        pack_records_vector(s, feature, term, terms, s->panel);
        pack_records_vector(s, feature + LANES, term, terms, s->panel + LANES);
    } else {
        pack_panel(aw_cpu_corner(s->weights, feature, term), s->features - feature, terms,
                   s->panel);
    }
    for (int t = 0; t < tiles; t++) {
        const int64_t row = first_of_tile((int)s->rows, tiles, t);
        const int rows = first_of_tile((int)s->rows, tiles, t + 1) - (int)row;
        UNROLLED for (int count = 1; count <= PANEL_ROWS; count++) {
            if (rows == count) {
                multiply_panel_tile(count, s->panel, aw_ceil_div(terms, WORD_TERMS),
                                    s->inputs + row * AW_BLOCKED_STRIDE + term / WORD_TERMS,
                                    s->sums + row * AW_SUMS_STRIDE + feature, next);
            }
        }
    }
}

static void panels(const aw_slice *s) {
    const int64_t turns =
        aw_ceil_div(s->rows, PANEL_ROWS) * aw_ceil_div(s->terms, (int64_t)TURN_WORDS * WORD_TERMS);
    for (int64_t feature = 0; feature < s->features; feature += PANEL_FEATURES) {
        aw_cpu_matrix following = s->weights;
        following.data = feature + PANEL_FEATURES < s->features
                             ? aw_cpu_corner(following, feature + PANEL_FEATURES, 0).data
                             : (char *)s->next;
        fetcher next = fetcher_of(following, s->terms, turns);
        for (int64_t term = 0; term < s->terms; term += PANEL_TERMS) {
            multiply_panel(s, feature, term, &next);
        }
    }
}
