/* Floats are drawn on the device. For a quantised format the host draws a few row tiles, deals
 * them at random into a pool, and copies stretches of the pool that begin at random row tiles. */
#include "random_weights.h"

#include "util/random.h"
#include "util/weight_format.h"

#include "core/elements.h"
#include "core/layouts.h"
#include "core/sizes.h"
#include "core/status.h"
#include "internal.h"

#include <math.h>
#include <stdlib.h>

enum { DRAWN_ROW_TILES = 32, STRETCH_BYTES = 4 << 20, WORD_NUMBERS = 8 };

/* The root mean squares of the numbers below, before their scales. */
static const float fp8_deviation = 100.0F, int4_deviation = 4.8F, fp4_deviation = 2.9F;

static void draw_bytes(random_state *random, void *to, int64_t bytes) {
    for (int64_t done = 0; done < bytes; done += (int64_t)sizeof(uint64_t)) {
        const uint64_t bits = random_bits(random);
        memcpy((char *)to + done, &bits, (size_t)aw_min(sizeof bits, bytes - done));
    }
}

/* As int8, they are three quarters as large. */
static void draw_fp8(random_state *random, const aw_tensor *row_tiles) {
    uint8_t *numbers = row_tiles->data;
    const int64_t count = row_tiles->bytes;
    draw_bytes(random, numbers, count);
    for (int64_t i = 0; i < count; i++) {
        numbers[i] = (numbers[i] & 0x7F) == 0x7F ? 0 : numbers[i]; /* no NaN */
    }
}

static aw_status draw_int4(random_state *random, const aw_tensor *row_tiles, float deviation) {
    const int64_t rows = row_tiles->shape[0];
    const int64_t groups = aw_ceil_div(row_tiles->shape[1], AW_GROUP_COLUMNS(row_tiles->dtype));
    aw_int4_desc from = {
        .struct_size = sizeof from,
        .layout = AW_GPTQ_V2,
        .qweight = weight_tensor(AW_I32, 0, aw_ceil_div(row_tiles->shape[1], WORD_NUMBERS), rows),
        .qzeros = weight_tensor(AW_I32, 0, groups, rows / WORD_NUMBERS),
        .scales = weight_tensor(AW_F16, 0, groups, rows),
        .packed = *row_tiles};
    char *memory = malloc((size_t)(from.qweight.bytes + from.qzeros.bytes + from.scales.bytes));
    if (!memory) {
        return AW_FAIL(AW_OUT_OF_MEMORY, "too little memory to draw int4 weights");
    }
    from.qweight.data = memory;
    from.qzeros.data = memory + from.qweight.bytes;
    from.scales.data = memory + from.qweight.bytes + from.qzeros.bytes;
    draw_bytes(random, from.qweight.data, from.qweight.bytes);
    for (int64_t i = 0; i < groups * rows / WORD_NUMBERS; i++) { /* from 6 to 9 */
        ((uint32_t *)from.qzeros.data)[i] = (random_bits(random) & 0x33333333U) + 0x66666666U;
    }
    for (int64_t i = 0; i < groups * rows; i++) {
        aw_store_float(from.scales.data, AW_F16, i,
                       deviation / int4_deviation * (1 + random_centered(random, 0.25F)));
    }
    const aw_status status = aw_int4_pack(&from);
    free(memory);
    return status;
}

/* Each block's scale is one of two neighbouring powers of two, times the global scale if any. */
static aw_status draw_fp4(random_state *random, const aw_tensor *row_tiles, float deviation) {
    const int64_t rows = row_tiles->shape[0];
    const int64_t columns = row_tiles->shape[1];
    const bool nv = row_tiles->dtype == AW_NVFP4;
    const float scale = deviation / fp4_deviation;
    aw_fp4_desc from = {
        .struct_size = sizeof from,
        .numbers = weight_tensor(AW_U8, 0, rows, aw_ceil_div(columns, 2)),
        .scales =
            weight_tensor(AW_U8, 0, rows, aw_ceil_div(columns, AW_BLOCK_COLUMNS(row_tiles->dtype))),
        .packed = *row_tiles};
    if (nv) {
        from.global_scales = aw_vector(&scale, sizeof scale, AW_F32, rows / AW_ROW_TILE);
        from.global_scales.stride[0] = 0;
    }
    uint8_t *memory = malloc((size_t)(from.scales.bytes + from.numbers.bytes));
    if (!memory) {
        return AW_FAIL(AW_OUT_OF_MEMORY, "too little memory to draw FP4 weights");
    }
    from.scales.data = memory;
    from.numbers.data = memory + from.scales.bytes;
    draw_bytes(random, from.numbers.data, from.numbers.bytes);
    for (int64_t i = 0; i < from.scales.bytes; i++) {
        const int64_t larger = random_below(random, 2);
        memory[i] = (uint8_t)(nv ? 0x30 + 8 * larger : 126 + ilogbf(scale) + larger);
    }
    const aw_status status = aw_fp4_pack(&from);
    free(memory);
    return status;
}

static aw_status fill_numbers(aw_context *context, const aw_tensor *weights, float deviation,
                              random_state *random, aw_stream stream) {
    const int64_t columns = weights->shape[weights->rank - 1];
    const int64_t row_tile = weight_tensor(weights->dtype, 0, AW_ROW_TILE, columns).bytes;
    const int64_t needed = aw_ceil_div(weights->bytes, row_tile);
    const int64_t stretch = aw_min(needed, aw_ceil_div(STRETCH_BYTES, row_tile));
    const int64_t pooled = aw_min(needed, 2 * stretch);
    const int64_t drawn = aw_min(pooled, DRAWN_ROW_TILES);
    char *pool = malloc((size_t)(pooled * row_tile));
    if (!pool) {
        return AW_FAIL(AW_OUT_OF_MEMORY, "too little memory to draw quantised weights");
    }
    const aw_dtype numbers = aw_format_of(weights->dtype)->numbers;
    const aw_tensor row_tiles =
        aw_matrix(pool, drawn * row_tile, numbers, drawn * AW_ROW_TILE, columns);
    aw_status status = AW_OK;
    if (AW_IS_BYTES(numbers)) {
        draw_fp8(random, &row_tiles);
    } else {
        status = (AW_IS_FP4(numbers) ? draw_fp4 : draw_int4)(random, &row_tiles, deviation);
    }
    for (int64_t i = drawn; i < pooled; i++) {
        memcpy(pool + i * row_tile, pool + random_below(random, drawn) * row_tile,
               (size_t)row_tile);
    }
    for (int64_t done = 0; done < weights->bytes && status == AW_OK; done += stretch * row_tile) {
        status = aw_copy_to_device(context, (char *)weights->data + done,
                                   pool + random_below(random, pooled - stretch + 1) * row_tile,
                                   aw_min(stretch * row_tile, weights->bytes - done), stream);
    }
    free(pool);
    return status;
}

/* A shuffle for each matrix of a dense tensor. */
static aw_status fill_orders(aw_context *context, const aw_tensor *orders, random_state *random,
                             aw_stream stream) {
    const int64_t columns = orders->shape[orders->rank - 1];
    int32_t *drawn = calloc((size_t)orders->bytes, 1);
    if (!drawn) {
        return AW_FAIL(AW_OUT_OF_MEMORY, "too little memory to draw activation orders");
    }
    for (int64_t i = 0; i < orders->bytes / (int64_t)sizeof *drawn; i += columns) {
        random_order(random, drawn + i, columns, 1);
    }
    const aw_status status = aw_copy_to_device(context, orders->data, drawn, orders->bytes, stream);
    free(drawn);
    return status;
}

aw_status fill_random_floats(aw_context *context, const aw_tensor *floats, float deviation,
                             uint64_t seed, aw_stream stream) {
    return aw_fill_random(context, floats->data, floats->dtype,
                          floats->bytes / (floats->dtype == AW_F32 ? 4 : 2), deviation, seed,
                          stream);
}

aw_status fill_random_matrices(aw_context *context, const aw_tensor *weights,
                               const aw_tensor *scales, uint64_t seed, aw_stream stream) {
    if (weights->bytes == 0) {
        return AW_OK;
    }
    const float deviation = 1 / sqrtf((float)weights->shape[weights->rank - 1]);
    if (!aw_is_quantised(weights->dtype)) {
        return fill_random_floats(context, weights, deviation, seed, stream);
    }
    if (aw_format_of(weights->dtype)->ordered) {
        AW_TRY(fill_orders(context, scales, &(random_state){~seed}, stream));
    } else if (aw_needs_scales(weights->dtype)) {
        AW_TRY(fill_random_floats(context, scales, deviation / fp8_deviation, seed, stream));
    }
    return fill_numbers(context, weights, deviation, &(random_state){seed}, stream);
}
