/* The values of quantised weights. A large tensor repeats a few rows or row tiles in a random
 * order, as in product_inputs.c. The reference reads them through weight_value.h, which is held to
 * what was drawn before a packed format is used. */
#include "packed/fp4_draw.h"
#include "packed/int4_draw.h"
#include "product_case.h"
#include "quantised_case.h"
#include "stop.h"

#include "check/reference/view.h"

#include "core/elements.h"
#include "core/sizes.h"

#include <math.h>

enum { DISTINCT_ROWS = 31, DISTINCT_ROW_TILES = 11, DISTINCT_SCALE_ROWS = 7, FINITE_CODES = 254 };

typedef struct drawing {
    value_pattern values;
    bool exact;
    float deviation;
    random_state *random;
    bool varied; /* as many different sums as may show a change of order */
} drawing;

/* Neighbours in both directions differ by a third at least, so that a wrong index shows. */
static float random_scale(const drawing *how, int64_t row, int64_t column, float of_numbers) {
    static const float levels[] = {0.125F, 0.625F, 0.25F, 0.875F, 0.375F};
    const float sign = random_below(how->random, 3) ? 1 : -1;
    const float level = sign * levels[(2 * row + column) % COUNT_OF(levels)];
    const int64_t turn = (row + column) % 3;
    if (how->values == VALUES_TINY_SCALES || (how->values == VALUES_SOME_SCALES_VANISH && turn)) {
        return turn == 1 ? 0 : sign * 1e-37F;
    }
    const float jitter = 2 + random_centered(how->random, 0.03F);
    return how->exact ? level : level * jitter * how->deviation / of_numbers;
}

static int64_t start_of_row(const aw_tensor *view, int64_t row) {
    return view->rank == 2 ? row * view->stride[0]
                           : view_offset(view, row / view->shape[1], row % view->shape[1]);
}

static int64_t row_count(const aw_tensor *view) {
    return view->shape[0] * (view->rank == 3 ? view->shape[1] : 1);
}

static void fill_scales(const drawing *how, const aw_tensor *scales) {
    const int64_t rows = scales->shape[scales->rank - 2];
    const int64_t columns = scales->shape[scales->rank - 1];
    const float of_numbers = how->values == VALUES_LONE_CODES ? 200 * how->deviation : 100;
    const int64_t first = random_below(how->random, DISTINCT_SCALE_ROWS);
    float *pool = allocate_or_stop(DISTINCT_SCALE_ROWS * columns * (int64_t)sizeof *pool);
    for (int64_t i = 0; i < DISTINCT_SCALE_ROWS * columns; i++) {
        pool[i] = random_scale(how, i / columns, i % columns, of_numbers);
    }
    for (int64_t row = 0; row < row_count(scales); row++) {
        const int64_t source = (first + row / rows * 3 + row % rows) % DISTINCT_SCALE_ROWS;
        for (int64_t i = 0; i < columns; i++) {
            aw_store_float(scales->data, scales->dtype,
                           start_of_row(scales, row) + i * scales->stride[scales->rank - 1],
                           pool[source * columns + i]);
        }
    }
    free(pool);
}

static uint8_t finite_code(int64_t index) { return (uint8_t)(index % 2 << 7 | index / 2); }

static uint8_t random_code(const drawing *how, bool fp8) {
    if (!fp8) {
        return (uint8_t)(how->exact ? random_below(how->random, 17) - 8
                                    : random_below(how->random, 256));
    }
    static const int64_t whole_numbers[] = {0, 0x38, 0x40, 0x44, 0x48, 0x4A, 0x4C, 0x4E, 0x50};
    const int64_t index = random_below(how->random, FINITE_CODES);
    if (how->values == VALUES_LONE_CODES) {
        return finite_code(index % 2);
    }
    return finite_code(how->exact ? 2 * whole_numbers[index / 2 % 9] + index % 2 : index);
}

static void fill_bytes(const drawing *how, const aw_tensor *view) {
    const bool lone = how->values == VALUES_LONE_CODES;
    const int64_t columns = view->shape[view->rank - 1];
    const int64_t distinct =
        aw_min(row_count(view), lone || how->varied ? FINITE_CODES : DISTINCT_ROWS);
    uint8_t *pool = allocate_or_stop(distinct * columns);
    for (int64_t i = 0; i < distinct * columns; i++) {
        pool[i] = random_code(how, aw_is_fp8(view->dtype));
    }
    for (int64_t row = 0; lone && row < distinct; row++) {
        pool[row * columns + random_below(how->random, columns)] = finite_code(row);
    }
    for (int64_t row = 0; row < row_count(view); row++) {
        const int64_t source = row < distinct ? row : random_below(how->random, distinct);
        memcpy((char *)view->data + start_of_row(view, row), pool + source * columns,
               (size_t)columns);
    }
    free(pool);
}

static int64_t distinct_rows(const aw_tensor *view) {
    return aw_min(row_count(view), (int64_t)DISTINCT_ROW_TILES * AW_ROW_TILE);
}

/* Packed row tiles that lie back to back are a matrix, and a stack. */
static void deal_row_tiles(const drawing *how, const aw_tensor *packed, const aw_tensor *view) {
    const int64_t distinct = packed->shape[0] / AW_ROW_TILE;
    const int64_t bytes = packed->bytes / distinct;
    for (int64_t row_tile = 0; row_tile < row_count(view) / AW_ROW_TILE; row_tile++) {
        const int64_t source = row_tile < distinct ? row_tile : random_below(how->random, distinct);
        memcpy((char *)view->data + row_tile * bytes, (char *)packed->data + source * bytes,
               (size_t)bytes);
    }
}

static void fill_int4(const drawing *how, const aw_tensor *view, aw_dtype scale_dtype) {
    const int64_t kind = random_below(how->random, 4);
    int4_draw drawn = {.dtype = aw_format_of(view->dtype)->numbers,
                       .scale_dtype = scale_dtype == AW_F16 ? AW_F16 : AW_BF16,
                       .layout = (aw_int4_layout)aw_max(kind, AW_GPTQ),
                       .symmetric = kind == 0,
                       .rows = distinct_rows(view),
                       .columns = view->shape[view->rank - 1]};
    int4_draw_fill(&drawn, how->random);
    for (int64_t group = 0; group < drawn.groups; group++) {
        for (int64_t row = 0; row < drawn.rows; row++) {
            view_set_real(&drawn.scales, group, row, random_scale(how, row, group, 6));
        }
    }
    const aw_int4_desc checkpoint = int4_draw_checkpoint(&drawn);
    OK_OR_STOP(aw_int4_pack(&checkpoint));
    if (!int4_draw_equals(&drawn, &checkpoint.packed)) {
        trial_stop("the packed weights are not those that aw_int4_pack was given");
    }
    deal_row_tiles(how, &checkpoint.packed, view);
    int4_checkpoint_free(&checkpoint);
    int4_draw_free(&drawn);
}

/* Each matrix's is a shuffle of its own. */
static void fill_orders(const drawing *how, const aw_tensor *orders) {
    const int last = orders->rank - 1;
    for (int64_t matrix = 0; matrix < row_count(orders); matrix++) {
        random_order(how->random, (int32_t *)orders->data + start_of_row(orders, matrix),
                     orders->shape[last], orders->stride[last]);
    }
}

/* Neighbours differ, as in random_scale. NVFP4's have either sign, and some are subnormal. */
static uint8_t fp4_scale(const drawing *how, aw_dtype dtype, int64_t row, int64_t block) {
    static const uint8_t exact_e4m3[] = {0x30, 0x42, 0x38, 0x3C}; /* 0.5, 2.5, 1, 1.5 */
    const int level = (int)((3 * row + block + block / 4) % 4);
    const bool vanishes = how->values == VALUES_TINY_SCALES ||
                          (how->values == VALUES_SOME_SCALES_VANISH && (row + block) % 3);
    if (dtype == AW_MXFP4) {
        const int least = vanishes ? -100 : how->exact ? -2 : ilogbf(how->deviation) - 4;
        return (uint8_t)(127 + least + level);
    }
    const int size = vanishes     ? level * 2
                     : how->exact ? exact_e4m3[level]
                                  : 0x28 + 8 * level + (int)random_below(how->random, 8);
    return (uint8_t)(size | (random_below(how->random, 3) ? 0 : 0x80));
}

static void fill_fp4(const drawing *how, const aw_tensor *view) {
    const aw_dtype dtype = (aw_dtype)view->dtype;
    const aw_fp4_desc drawn =
        fp4_draw(dtype, distinct_rows(view), view->shape[view->rank - 1], how->random);
    const int64_t blocks = drawn.scales.shape[1];
    for (int64_t i = 0; i < drawn.scales.bytes; i++) {
        ((uint8_t *)drawn.scales.data)[i] = fp4_scale(how, dtype, i / blocks, i % blocks);
    }
    for (int64_t i = 0; i < drawn.global_scales.shape[0]; i++) {
        ((float *)drawn.global_scales.data)[i] =
            how->exact ? (i % 2 ? -0.5F : 1) : random_scale(how, i, 0, 5);
    }
    OK_OR_STOP(aw_fp4_pack(&drawn));
    if (!fp4_draw_is_packed(&drawn)) {
        trial_stop("the packed weights are not those that aw_fp4_pack was given");
    }
    deal_row_tiles(how, &drawn.packed, view);
    fp4_draw_free(&drawn);
}

void quantised_fill(const test_case *spec, operand operands[ROLE_COUNT], role which,
                    float deviation, random_state *random) {
    const aw_tensor *view = &operands[which].before;
    const drawing how = {spec->quantised.values, case_is_product(spec) && product_is_exact(spec),
                         deviation, random, spec->parts > 0};
    if (view->bytes == 0) {
        return;
    }
    const aw_format *format = aw_format_of(view->dtype);
    if (AW_IS_INT4(format->numbers)) {
        fill_int4(&how, view, spec->quantised.scale_dtype);
    } else if (AW_IS_FP4(format->numbers)) {
        fill_fp4(&how, view);
    } else {
        fill_bytes(&how, view);
    }
    for (role scales = 0; scales < ROLE_COUNT; scales++) {
        if (role_scaled_by(scales) == which && view_is_present(&operands[scales].before)) {
            (format->ordered ? fill_orders : fill_scales)(&how, &operands[scales].before);
        }
    }
}
