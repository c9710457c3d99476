#include "ops/pack/order.h"

#include "core/elements.h"
#include "core/sizes.h"
#include "core/status.h"
#include "ops/weight_operands.h"

#include <inttypes.h>
#include <stdlib.h>

aw_status aw_add_order(aw_operands *operands, aw_int4_desc *desc, aw_role role) {
    const aw_tensor *packed = &desc->packed;
    const bool ordered = aw_format_of(packed->dtype)->ordered;
    if (aw_is_given(&desc->g_idx)) {
        AW_TRY(aw_add_operand(operands, "g_idx", &desc->g_idx, ordered ? role : AW_INPUT, 1,
                              AW_INTEGERS));
        AW_TRY(aw_expect_size("g_idx", &desc->g_idx, 0, packed->shape[1], "K"));
    }
    if (ordered && (desc->layout == AW_AWQ || packed->shape[1] > INT32_MAX)) {
        return AW_FAIL(AW_UNSUPPORTED,
                       "packed.dtype is %s, which takes only GPTQ's layouts and K below 2^31",
                       aw_dtype_name(packed->dtype));
    }
    return aw_add_scales(operands, "order", &desc->order, role == AW_INPUT ? AW_OUTPUT : AW_INPUT,
                         "packed", packed, packed->shape[0]);
}

static int64_t group_columns(const aw_int4_desc *desc) {
    return aw_formats[desc->packed.dtype].block_columns;
}

static int64_t group_of(const aw_int4_desc *desc, int64_t column) {
    const aw_tensor *g_idx = &desc->g_idx;
    return g_idx->dtype ? aw_load_integer(g_idx->data, g_idx->dtype, column * g_idx->stride[0])
                        : column / group_columns(desc);
}

static aw_status check_plain_order(const aw_int4_desc *desc) {
    for (int64_t column = 0; desc->g_idx.dtype && column < desc->packed.shape[1]; column++) {
        if (group_of(desc, column) != column / group_columns(desc)) {
            return AW_FAIL(AW_UNSUPPORTED,
                           "g_idx[%" PRId64 "] is %" PRId64 ", not %" PRId64
                           ": activation order (desc_act) needs an _ORDERED type of packed",
                           column, group_of(desc, column), column / group_columns(desc));
        }
    }
    return AW_OK;
}

/* A counting sort. `counts` has room for a number for each group. */
static aw_status sort_columns(const aw_int4_desc *desc, uint8_t *counts, bool writes) {
    const int64_t columns = desc->packed.shape[1];
    const int64_t size = group_columns(desc);
    const int64_t groups = aw_ceil_div(columns, size);
    memset(counts, 0, (size_t)groups);
    for (int64_t column = 0; column < columns; column++) {
        const int64_t group = group_of(desc, column);
        if (group < 0 || group >= groups) {
            return AW_FAIL(AW_INVALID_ARGUMENT,
                           "g_idx[%" PRId64 "] is %" PRId64 ", but there are %" PRId64 " groups",
                           column, group, groups);
        }
        const int64_t room = aw_min(size, columns - group * size);
        if (counts[group] == room) {
            return AW_FAIL(AW_UNSUPPORTED,
                           "g_idx[%" PRId64 "] is %" PRId64
                           ", but that group already has its %" PRId64 " columns",
                           column, group, room);
        }
        if (writes) {
            *aw_order_at(desc, group * size + counts[group]) = (int32_t)column;
        }
        counts[group]++;
    }
    return AW_OK;
}

static aw_status write_order(const aw_int4_desc *desc, uint8_t *counts) {
    AW_TRY(sort_columns(desc, counts, false));
    return sort_columns(desc, counts, true);
}

static aw_status check_permutation(const aw_int4_desc *desc, uint8_t *seen) {
    const int64_t columns = desc->packed.shape[1];
    for (int64_t place = 0; place < columns; place++) {
        const int32_t column = *aw_order_at(desc, place);
        if (column < 0 || column >= columns || seen[column]++) {
            return AW_FAIL(AW_INVALID_ARGUMENT,
                           "order[0, %" PRId64 "] is %" PRId32 ", but it must name each of %" PRId64
                           " columns once",
                           place, column, columns);
        }
    }
    return AW_OK;
}

/* Gives it a zero byte for each column. */
static aw_status with_scratch(const aw_int4_desc *desc,
                              aw_status (*work)(const aw_int4_desc *, uint8_t *)) {
    uint8_t *scratch = calloc((size_t)desc->packed.shape[1] + 1, 1);
    if (!scratch) {
        return AW_FAIL(AW_OUT_OF_MEMORY, "too little memory for the order of the columns");
    }
    const aw_status status = work(desc, scratch);
    free(scratch);
    return status;
}

aw_status aw_order_from_groups(const aw_int4_desc *desc) {
    return desc->order.dtype ? with_scratch(desc, write_order) : check_plain_order(desc);
}

aw_status aw_groups_from_order(const aw_int4_desc *desc) {
    const aw_tensor *g_idx = &desc->g_idx;
    if (!desc->order.dtype) {
        return check_plain_order(desc);
    }
    AW_TRY(with_scratch(desc, check_permutation));
    for (int64_t place = 0; g_idx->dtype && place < desc->packed.shape[1]; place++) {
        const int64_t column = *aw_order_at(desc, place);
        aw_store_integer(g_idx->data, g_idx->dtype, column * g_idx->stride[0],
                         place / group_columns(desc));
    }
    return AW_OK;
}
