#include "ops/weight_operands.h"

#include "core/elements.h"
#include "core/sizes.h"
#include "core/status.h"

#include <inttypes.h>

static aw_status check_packed_form(const char *name, const aw_tensor *weight) {
    const int last = weight->rank - 1;
    if (weight->shape[last - 1] % AW_ROW_TILE != 0) {
        return AW_FAIL(AW_INVALID_ARGUMENT,
                       "%s.shape[%d] is %" PRId64 ", but packed weights have a multiple of 8 rows",
                       name, last - 1, weight->shape[last - 1]);
    }
    int64_t dense = 1;
    for (int d = last; d >= 0 && dense > 0; d--) {
        if (weight->shape[d] > 1 && weight->stride[d] != dense) {
            return AW_FAIL(AW_INVALID_ARGUMENT,
                           "%s.stride[%d] is %" PRId64 ", but must be %" PRId64
                           ": packed weights are dense and row-major",
                           name, d, weight->stride[d], dense);
        }
        if (__builtin_mul_overflow(dense, weight->shape[d], &dense)) {
            return AW_FAIL(AW_INVALID_ARGUMENT, "%s has a size that overflows", name);
        }
    }
    if ((uintptr_t)weight->data % AW_UNIT_BYTES != 0) {
        return AW_FAIL(AW_INVALID_ARGUMENT,
                       "%s.data is %p, but packed weights are aligned to 16 bytes", name,
                       weight->data);
    }
    return AW_OK;
}

/* It is listed as the bytes that hold it. */
static aw_status add_packed(aw_operands *operands, const char *name, aw_tensor *weight,
                            aw_role role, int rank) {
    AW_TRY(aw_check_form(name, weight, rank, AW_TYPE(weight->dtype)));
    AW_TRY(check_packed_form(name, weight));
    const int64_t rows = weight->shape[rank - 2];
    const int64_t columns = weight->shape[rank - 1];
    const int64_t matrix_bytes = aw_packed_bytes((aw_dtype)weight->dtype, rows, columns);
    int64_t bytes;
    if (matrix_bytes < 0 ||
        __builtin_mul_overflow(matrix_bytes, rank == 3 ? weight->shape[0] : 1, &bytes)) {
        return AW_FAIL(AW_INVALID_ARGUMENT, "%s has a size that overflows", name);
    }
    if (weight->data && weight->bytes < bytes) {
        return AW_FAIL(AW_INVALID_ARGUMENT,
                       "%s.bytes is %" PRId64 ", but its shape in %s needs %" PRId64, name,
                       weight->bytes, aw_dtype_name(weight->dtype), bytes);
    }
    const int64_t row_bytes = matrix_bytes / aw_max(rows, 1);
    weight->stride[0] = matrix_bytes;
    weight->stride[rank - 2] = row_bytes;
    weight->stride[rank - 1] = 1;
    weight->shape[rank - 1] = row_bytes;
    const aw_status status =
        aw_add_operand(operands, name, weight, role, rank, AW_TYPE(weight->dtype));
    weight->shape[rank - 1] = columns;
    return status;
}

aw_status aw_add_weight(aw_operands *operands, const char *name, aw_tensor *weight, aw_role role,
                        int rank, int32_t input_dtype) {
    if (!aw_is_quantised(weight->dtype)) {
        return aw_add_operand(operands, name, weight, role, rank, AW_TYPE(input_dtype));
    }
    if (input_dtype == AW_F32) {
        return AW_FAIL(AW_INVALID_ARGUMENT,
                       "%s.dtype is %s, which needs x in bf16 or fp16, but x.dtype is fp32", name,
                       aw_dtype_name(weight->dtype));
    }
    if (aw_format_of(weight->dtype)->packed) {
        return add_packed(operands, name, weight, role, rank);
    }
    AW_TRY(aw_add_operand(operands, name, weight, role, rank, AW_TYPE(weight->dtype)));
    if (weight->shape[rank - 1] > 1 && weight->stride[rank - 1] != 1) {
        return AW_FAIL(AW_INVALID_ARGUMENT,
                       "%s.stride[%d] is %" PRId64 ", but the rows of %s weights are contiguous",
                       name, rank - 1, weight->stride[rank - 1],
                       aw_is_fp8(weight->dtype) ? "FP8" : "int8");
    }
    return AW_OK;
}

aw_status aw_add_scales(aw_operands *operands, const char *name, aw_tensor *scales, aw_role role,
                        const char *weight_name, const aw_tensor *weight, int64_t rows) {
    const bool needed = aw_needs_scales(weight->dtype);
    if (aw_is_given(scales) != needed) {
        return AW_FAIL(AW_INVALID_ARGUMENT, "%s is %s, but %s.dtype is %s, which %s%s", name,
                       needed ? "absent" : "given", weight_name, aw_dtype_name(weight->dtype),
                       needed ? "needs " : "takes no scales",
                       needed ? aw_format_of(weight->dtype)->scale_rule : "");
    }
    if (!needed) {
        return AW_OK;
    }
    const int last = weight->rank - 1;
    const aw_format *format = aw_format_of(weight->dtype);
    AW_TRY(aw_add_operand(operands, name, scales, role, weight->rank,
                          format->ordered ? AW_TYPE(AW_I32) : AW_FLOATS));
    if (weight->rank == 3) {
        AW_TRY(aw_expect_size(name, scales, 0, weight->shape[0], "one for each matrix"));
    }
    AW_TRY(aw_expect_size(name, scales, last - 1, aw_scale_rows(format, rows), format->scale_rule));
    return aw_expect_size(name, scales, last, aw_scale_columns(format, weight->shape[last]),
                          format->scale_rule);
}
