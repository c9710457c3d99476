/* Part of template.h: dot products of an input or two with FP8, int8 or int4 weights, which are
 * read where they lie. Without a turn that is quicker than panels.h, but has another order: each
 * lane sums its terms of a group, and adds that times the scale to its total. The lanes are added
 * last. It follows panels.h, whose ways of widening it shares.
 *
 * A core reads fastest from several long runs of addresses, so a tile takes its features from four
 * parts of the slice. Tiles of two inputs take them two at a time. */

enum {
    PARTS = 4,
    NUMBERS_WORDS = 2 * AW_PIECE_WORDS, /* of a slice */
    NUMBERS_STRIDE = NUMBERS_WORDS + AW_ROW_PADDING,
    AHEAD_BYTES = 4096 /* about how far to fetch in each part */
};

_Static_assert(AW_DECODED_ROWS *NUMBERS_STRIDE <= AW_INPUT_WORDS, "the inputs fit");

typedef struct number_tile {
    const aw_slice *slice;
    const int64_t *features;
    const float *inputs;
    uintptr_t ahead; /* from a row's start to what it fetches, modulo 2^64 */
} number_tile;

/* bytes_to_f16 takes a vector's even terms, and then its odd ones. */
static void stage_for_bytes(aw_cpu_matrix row, int64_t terms, int64_t index, int64_t rows,
                            float *inputs) {
    (void)rows;
    float *own = inputs + index * NUMBERS_STRIDE;
    stage(row, terms, own);
    for (float *first = own; first < own + terms; first += sizeof(vector)) {
        float in_order[sizeof(vector)];
        memcpy(in_order, first, sizeof in_order);
        for (size_t i = 0; i < sizeof(vector) / 2; i++) {
            first[i] = in_order[2 * i];
            first[sizeof(vector) / 2 + i] = in_order[2 * i + 1];
        }
    }
}

/* The sums are [feature][input]. */
INSTANCE void add_numbers(int rows, vector *sums, vector numbers, const float *inputs) {
    UNROLLED for (int64_t i = 0; i < rows; i++) {
        sums[i] = multiply_add(sums[i], numbers, load(inputs + i * NUMBERS_STRIDE));
    }
}

/* The totals are to stay in memory, and leave the registers to a group's sums. */
INSTANCE void add_scaled(int rows, volatile vector *totals, vector *sums, vector scale) {
    UNROLLED for (int i = 0; i < rows; i++) {
        totals[i] = multiply_add(totals[i], sums[i], scale);
        sums[i] = (vector){0};
    }
}

INSTANCE void add_byte_rows(aw_dtype dtype, int rows, number_tile t, vector *totals) {
    enum { RUN_VECTORS = AW_RUN_TERMS / sizeof(vector) };
    const aw_slice *s = t.slice;
    const aw_scales scales = s->scales;
    const float shortfall = dtype == AW_F8_E4M3 ? fp8_shortfall : int8_shortfall;
    vector(*halves)[2 * RUN_VECTORS] = (vector(*)[2 * RUN_VECTORS]) s->panel;
    vector sums[PARTS] = {0};
    vector largest[PARTS] = {0};
    const char *from[PARTS];
    int64_t scale_at[PARTS];
    UNROLLED for (int f = 0; f < PARTS / rows; f++) {
        from[f] = s->weights.data + t.features[f] * s->weights.row_bytes;
        scale_at[f] = ((scales.first_row + t.features[f]) >> scales.row_shift) * scales.row_stride;
    }
    for (int64_t term = 0; term < s->terms; term += AW_RUN_TERMS) {
        UNROLLED for (int f = 0; f < PARTS / rows; f++) {
            prefetch((uintptr_t)(from[f] + term) + t.ahead);
            prefetch((uintptr_t)(from[f] + term) + t.ahead + LINE_BYTES);
            UNROLLED for (size_t v = 0; v < RUN_VECTORS; v++) {
                const vector pairs = load_once(from[f] + term + v * sizeof(vector));
                halves[f][2 * v] = bytes_to_f16(dtype, pairs, false);
                halves[f][2 * v + 1] = bytes_to_f16(dtype, pairs, true);
                largest[f] = note_magnitudes(largest[f], pairs);
            }
        }
        __asm__("" ::: "memory"); /* widening from memory saves a shuffle */
        UNROLLED for (int64_t i = 0; i < AW_RUN_TERMS; i += LANES) {
            UNROLLED for (int64_t f = 0; f < PARTS / rows; f++) {
                add_numbers(rows, sums + f * rows, widen(AW_F16, (const char *)halves[f] + 2 * i),
                            t.inputs + term + i);
            }
        }
        const int64_t group = (s->first_term + term) / AW_RUN_TERMS * scales.column_stride;
        UNROLLED for (int64_t f = 0; f < PARTS / rows; f++) {
            const float scale = aw_load_float(scales.data, scales.dtype, scale_at[f] + group);
            add_scaled(rows, totals + f * rows, sums + f * rows, broadcast(scale * shortfall));
        }
    }
    UNROLLED for (int i = 0; i < PARTS; i++) {
        if (dtype == AW_F8_E4M3) {
            totals[i] =
                (vector)((integers)totals[i] | ((integers)fp8_nans(largest[i / rows]) != 0));
        }
    }
}

#ifdef LOOKS_UP_INT4
INSTANCE void add_int4_rows(int rows, number_tile t, vector *totals) {
    enum { RECORD_BYTES = AW_INT4_RECORD_BYTES(AW_INT4_G128), SHARE = RECORD_BYTES / AW_ROW_TILE };
    const aw_slice *s = t.slice;
    const int64_t row = t.features[0] % AW_ROW_TILE;
    vector sums[PARTS] = {0};
    const char *records[PARTS];
    UNROLLED for (int f = 0; f < PARTS / rows; f++) {
        records[f] = s->weights.data + (t.features[f] - row) * s->weights.row_bytes;
    }
    /* Each row of a row tile fetches the next eighth of a later one. */
    uintptr_t ahead = t.ahead + (uintptr_t)(row * s->weights.row_bytes);
    for (const float *inputs = t.inputs; inputs < t.inputs + s->terms; inputs += AW_RUN_TERMS) {
        vector tables[PARTS];
        UNROLLED for (int f = 0; f < PARTS / rows; f++) {
            prefetch((uintptr_t)records[f] + ahead);
            prefetch((uintptr_t)records[f] + ahead + SHARE / 2);
            tables[f] = int4_table((uint8_t)records[f][AW_WORD_OFFSET(row, 0)]);
        }
        UNROLLED for (int64_t unit = 0; unit < RECORD_UNITS; unit++) {
            UNROLLED for (int64_t f = 0; f < PARTS / rows; f++) {
                vector two[2];
                look_up_int4(records[f] + AW_UNIT_OFFSET(row, unit), tables[f], two);
                UNROLLED for (int64_t i = 0; i < 2; i++) {
                    add_numbers(rows, sums + f * rows, two[i], inputs + (2 * unit + i) * LANES);
                }
            }
        }
        UNROLLED for (int64_t f = 0; f < PARTS / rows; f++) {
            const vector words = load_to_all((const float *)(records[f] + AW_WORD_OFFSET(row, 0)));
            add_scaled(rows, totals + f * rows, sums + f * rows, int4_scales((bit_vector)words));
            records[f] += RECORD_BYTES;
        }
        ahead -= RECORD_BYTES - SHARE;
    }
}

static void stage_for_int4(aw_cpu_matrix row, int64_t terms, int64_t index, int64_t rows,
                           float *inputs) {
    (void)rows;
    stage(row, terms, inputs + index * NUMBERS_STRIDE);
}
#endif

/* Adds one step's features, from each part, to the sums of one or two inputs. */
INSTANCE void add_number_tiles(aw_dtype dtype, int rows, number_tile t, float *to,
                               int64_t part_step) {
    for (int64_t first = 0; first < PARTS; first += PARTS / rows, t.features += PARTS / rows) {
        vector totals[PARTS] = {0};
        if (AW_IS_BYTES(dtype)) {
            add_byte_rows(dtype, rows, t, totals);
        } else {
#ifdef LOOKS_UP_INT4
            add_int4_rows(rows, t, totals);
#endif
        }
        const quad sums = sum_lanes_of_four(totals);
        UNROLLED for (int64_t i = 0; i < PARTS; i++) {
            to[i % rows * AW_SUMS_STRIDE + (first + i / rows) * part_step] += sums[i];
        }
    }
}

/* The type and the tile's rows are constants, which keeps divisions out of short tiles. */
INSTANCE void numbers_as(aw_dtype dtype, const aw_slice *s) {
    const int64_t together = aw_rows_together(dtype);
    const int64_t steps = aw_round_up(aw_ceil_div(s->features, PARTS), together);
    const int64_t lead =
        aw_round_up(aw_ceil_div(AHEAD_BYTES, aw_bytes_along(s->weights, s->terms)), together);
    for (int64_t step = 0; step < steps; step++) {
        int64_t features[PARTS]; /* past the end the last row, or row tile, is repeated */
        UNROLLED for (int64_t f = 0; f < PARTS; f++) {
            const int64_t row = step % together;
            features[f] = aw_min(f * steps + step - row, s->features - together) + row;
        }
        number_tile t = {
            .slice = s, .features = features, .ahead = (uintptr_t)(lead * s->weights.row_bytes)};
        if (s->next && step + lead >= steps) {
            t.ahead += (uintptr_t)s->next - (uintptr_t)s->weights.data -
                       (uintptr_t)(steps * s->weights.row_bytes);
        }
        for (int64_t row = 0; row < s->rows; row += 2) {
            float *to = s->sums + row * AW_SUMS_STRIDE + step;
            t.inputs = s->inputs + row * NUMBERS_STRIDE;
            if (row + 1 == s->rows) {
                add_number_tiles(dtype, 1, t, to, steps);
            } else {
                add_number_tiles(dtype, 2, t, to, steps);
            }
        }
    }
}

/* In both, the terms are whole runs, each of which is a group. */
static void byte_numbers(const aw_slice *s) {
    if (s->weights.dtype == AW_F8_E4M3) {
        numbers_as(AW_F8_E4M3, s);
    } else {
        numbers_as(AW_INT8_CHANNEL, s);
    }
}

#ifdef LOOKS_UP_INT4
static void int4_numbers(const aw_slice *s) { numbers_as(AW_INT4_G128, s); }
#endif
