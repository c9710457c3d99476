/* The values of a product's inputs. */
#include "product_case.h"

#include "fp8_case.h"
#include "quantised_case.h"
#include "stop.h"

#include "core/elements.h"
#include "core/sizes.h"

#include <math.h>

/* A large matrix repeats this many rows in a random order. The reference then has few sums to
 * compute, and a kernel that takes a wrong row still shows it 30 times in 31. */
enum { DISTINCT_ROWS = 31 };

/* In 16 bits, only one sum in about a thousand shows that its order has changed. */
enum { DISTINCT_COMPARED_TOKENS = 600 };

/* Large enough that a sum kept in 16 bits goes wrong, and small enough for fp16's range. */
static float random_value(const test_case *spec, float deviation, random_state *random) {
    const int64_t depth = spec->product.depth;
    const int64_t most = depth <= 8192 ? 8 : depth <= 131072 ? 4 : 1;
    return product_is_exact(spec) ? (float)(random_below(random, 2 * most + 1) - most)
                                  : random_centered(random, deviation);
}

static void copy_row(char *to, int64_t stride, const char *from, int64_t count, int64_t bytes) {
    if (stride == 1) {
        memcpy(to, from, (size_t)(count * bytes));
    } else if (bytes == 2) {
        for (int64_t i = 0; i < count; i++) {
            ((uint16_t *)to)[i * stride] = ((const uint16_t *)from)[i];
        }
    } else {
        for (int64_t i = 0; i < count; i++) {
            ((uint32_t *)to)[i * stride] = ((const uint32_t *)from)[i];
        }
    }
}

static void fill_matrices(const test_case *spec, role which, const operand *operands,
                          float deviation, random_state *random) {
    const aw_tensor view = product_view(spec, which, operands[which].before);
    const int64_t bytes = aw_dtype_bytes(view.dtype);
    const int64_t rows = view.shape[0] * view.shape[1];
    const int64_t columns = view.shape[2];
    const bool compared = spec->parts > 0 && which == ROLE_X;
    const int64_t distinct = aw_min(rows, compared ? DISTINCT_COMPARED_TOKENS : DISTINCT_ROWS);
    char *pool = allocate_or_stop(distinct * columns * bytes);
    for (int64_t i = 0; i < distinct * columns; i++) {
        aw_store_float(pool, view.dtype, i, random_value(spec, deviation, random));
    }
    if (which == ROLE_X && !product_is_exact(spec)) {
        const aw_tensor tokens = aw_matrix(pool, 0, (aw_dtype)view.dtype, distinct, columns);
        fp8_shape_tokens(spec, &tokens);
    }
    for (int64_t row = 0; row < rows && columns > 0; row++) {
        const int64_t source = row < distinct ? row : random_below(random, distinct);
        const int64_t at =
            row / view.shape[1] * view.stride[0] + row % view.shape[1] * view.stride[1];
        copy_row((char *)view.data + at * bytes, view.stride[2], pool + source * columns * bytes,
                 columns, bytes);
    }
    free(pool);
}

static void fill_pointers(const test_case *spec, const operand *operands) {
    const aw_tensor *table = &operands[ROLE_POINTERS].before;
    for (int i = 0; i < PRODUCT_MATRICES; i++) {
        const role which = product_matrices[i];
        const aw_tensor view = product_view(spec, which, operands[which].view);
        for (int64_t b = 0; b < spec->product.batch; b++) {
            const int64_t offset = b * view.stride[0] * aw_dtype_bytes(view.dtype);
            aw_store_integer(table->data, AW_I64, i * table->stride[0] + b,
                             (intptr_t)view.data + offset);
        }
    }
}

/* With alpha 0 the factors stay NaN, here and below. */
void product_fill_model(const test_case *spec, operand operands[ROLE_COUNT], random_state *random) {
    const product_spec *p = &spec->product;
    /* Sums of deviation 2 cover the bend of every activation. */
    const float deviation = 2 / sqrtf((float)aw_max(p->depth, 1));
    if (p->alpha != 0 && case_is_quantised(spec)) {
        quantised_fill(spec, operands, ROLE_W, deviation, random);
    } else if (p->alpha != 0) {
        fill_matrices(spec, ROLE_W, operands, deviation, random);
    }
    const aw_tensor *bias = &operands[ROLE_BIAS].before;
    for (int64_t i = 0; i < bias->shape[0]; i++) {
        aw_store_float(bias->data, bias->dtype, i * bias->stride[0], random_value(spec, 1, random));
    }
    if (operands[ROLE_POINTERS].before.dtype != AW_DTYPE_NONE) {
        fill_pointers(spec, operands);
    }
}

static int64_t bad_offset(const test_case *spec, int64_t group, random_state *random) {
    const int64_t m = spec->tokens;
    const bool wide = spec->product.wide_offsets;
    /* The last two of each list look harmless if cut to 32 bits, or overflow a sum. */
    const int64_t low[] = {-1, 0, random_below(random, m + 1) / 4, wide ? INT64_MIN : INT32_MIN,
                           wide ? m - (INT64_C(1) << 32) : -m};
    const int64_t high[] = {m + 1, 2 * m, wide ? INT64_MAX : INT32_MAX,
                            wide ? (INT64_C(1) << 32) + 1 : m + 1000};
    if (group >= spec->product.batch * 3 / 4 && random_below(random, 2)) {
        return high[random_below(random, COUNT_OF(high))];
    }
    return random_below(random, 2) ? low[random_below(random, COUNT_OF(low))]
                                   : m * (group + 1) / (spec->product.batch + 1);
}

static int64_t next_offset(const test_case *spec, int64_t group, int64_t begin,
                           random_state *random) {
    const product_spec *p = &spec->product;
    const int64_t m = p->groups == GROUPS_SHORT ? spec->tokens * 2 / 3 : spec->tokens;
    const int64_t left = p->batch - group;
    const int64_t tile = p->group_tile;
    const int64_t around[] = {tile + 1, 0, tile - 1, 1, tile, 0, 2 * tile + 1};
    if (p->groups == GROUPS_BAD || p->groups == GROUPS_EMPTY) {
        return p->groups == GROUPS_BAD ? bad_offset(spec, group, random) : 0;
    }
    if (left <= 1) {
        return m;
    }
    switch (p->groups) {
    case GROUPS_EVEN:
        return m * (group + 1) / p->batch;
    case GROUPS_AROUND_TILE:
        return aw_min(begin + around[group % COUNT_OF(around)], m);
    case GROUPS_ONE:
        return group < p->batch / 2 ? 0 : m;
    case GROUPS_SKEWED:
        return random_below(random, 2) ? begin : begin + random_below(random, (m - begin) / 2 + 1);
    default:
        return aw_min(begin + random_below(random, 2 * aw_ceil_div(m - begin, left) + 1), m);
    }
}

void product_fill_batch(const test_case *spec, operand operands[ROLE_COUNT], random_state *random) {
    if (spec->product.alpha != 0) {
        fill_matrices(spec, ROLE_X, operands, ldexpf(1, spec->scale_log2), random);
    }
    if (spec->product.beta != 0) {
        fill_matrices(spec, ROLE_Y, operands, 1, random);
    }
    const aw_tensor *offsets = &operands[ROLE_OFFSETS].before;
    for (int64_t group = 0, end = 0; group < offsets->shape[0]; group++) {
        end = next_offset(spec, group, end, random);
        aw_store_integer(offsets->data, offsets->dtype, group * offsets->stride[0], end);
    }
}
