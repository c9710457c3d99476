#include "ops/arrays.h"

#include <inttypes.h>

_Static_assert(sizeof(void *) == sizeof(int64_t), "an array of pointers is checked as int64");

aw_status aw_check_order(int32_t order) {
    if (order != AW_ROW_MAJOR && order != AW_COLUMN_MAJOR) {
        return AW_FAIL(AW_INVALID_ARGUMENT,
                       "order is %d, but must be AW_ROW_MAJOR or AW_COLUMN_MAJOR", order);
    }
    return AW_OK;
}

aw_status aw_check_size(const char *name, int64_t size) {
    if (size < 0) {
        return AW_FAIL(AW_INVALID_ARGUMENT, "%s is %" PRId64 ", below 0", name, size);
    }
    return AW_OK;
}

aw_status aw_expect_no_pointers(const char *name, const aw_array *array) {
    if (array->pointers) {
        return AW_FAIL(AW_INVALID_ARGUMENT, "%s.pointers is %d, but this call has no batch", name,
                       array->pointers);
    }
    return AW_OK;
}

/* The matrices are out of the host's sight: only their stated size and the list can be checked. */
static aw_status add_pointers(aw_call *call, const aw_array_use *use, const aw_tensor *matrices) {
    aw_tensor unplaced = *matrices;
    unplaced.data = NULL;
    AW_TRY(aw_add_operand(&call->operands, use->name, &unplaced, AW_UNREAD, 3, use->types));
    const int64_t count = matrices->shape[0];
    if (count == 0 || matrices->shape[1] == 0 || matrices->shape[2] == 0) {
        return AW_OK;
    }
    if (matrices->data) {
        AW_TRY(aw_check_extent(use->name, matrices));
    }
    *use->tensor = aw_vector(matrices->data, INT64_MAX, AW_I64, count);
    return aw_add_operand(&call->operands, use->name, use->tensor,
                          use->role == AW_UNREAD ? AW_UNREAD : AW_INPUT, 1, AW_TYPE(AW_I64));
}

aw_status aw_add_matrices(aw_call *call, const aw_array_use *use, int64_t count, int64_t rows,
                          int64_t columns, bool by_rows, aw_matrices_view *view) {
    const aw_array *a = use->array;
    const int64_t length = by_rows ? columns : rows;
    if (a->step < length) {
        return AW_FAIL(AW_INVALID_ARGUMENT,
                       "%s.step is %" PRId64 ", but a leading dimension must be at least %" PRId64,
                       use->name, a->step, length);
    }
    const int64_t batch_stride = count > 1 && !a->pointers ? a->batch_stride : 0;
    if (batch_stride < 0) {
        return AW_FAIL(AW_INVALID_ARGUMENT, "%s.batch_stride is %" PRId64 ", below 0", use->name,
                       batch_stride);
    }
    const aw_tensor matrices = {
        .data = a->data,
        .bytes = a->bytes,
        .dtype = a->dtype,
        .rank = 3,
        .shape = {count, rows, columns},
        .stride = {batch_stride, by_rows ? a->step : 1, by_rows ? 1 : a->step},
    };
    if (a->pointers) {
        AW_TRY(add_pointers(call, use, &matrices));
    } else {
        *use->tensor = matrices;
        AW_TRY(aw_add_operand(&call->operands, use->name, use->tensor, use->role, 3, use->types));
    }
    *view = aw_matrices_of(&matrices);
    view->pointers = a->pointers != 0;
    return AW_OK;
}

aw_status aw_add_vector(aw_call *call, const aw_array_use *use, int64_t length,
                        aw_matrices_view *view) {
    const aw_array *a = use->array;
    AW_TRY(aw_expect_no_pointers(use->name, a));
    if (a->step == 0 || a->step == INT64_MIN) {
        return AW_FAIL(AW_INVALID_ARGUMENT, "%s.step is %" PRId64 ", which is no increment",
                       use->name, a->step);
    }
    const int64_t distance = a->step < 0 ? -a->step : a->step;
    *use->tensor = (aw_tensor){a->data, a->bytes, a->dtype, 1, {length}, {distance}};
    AW_TRY(aw_add_operand(&call->operands, use->name, use->tensor, use->role, 1, use->types));
    *view = (aw_matrices_view){
        .data = a->data,
        .dtype = (aw_dtype)a->dtype,
        .column_stride = a->step,
    };
    if (a->step < 0 && a->data && length > 0) {
        view->data += (length - 1) * distance * aw_dtype_bytes(a->dtype);
    }
    return AW_OK;
}
