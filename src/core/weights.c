#include "core/weights.h"

aw_matrices_view aw_matrices_of(const aw_tensor *tensor) {
    const int last = tensor->rank - 1;
    return (aw_matrices_view){.data = tensor->data,
                              .dtype = (aw_dtype)tensor->dtype,
                              .batch_stride = last > 1 ? tensor->stride[0] : 0,
                              .row_stride = last > 0 ? tensor->stride[last - 1] : 0,
                              .column_stride = tensor->stride[last]};
}

aw_matrices_view aw_weights_of(const aw_tensor *values, const aw_tensor *scales) {
    aw_matrices_view weights = aw_matrices_of(values);
    if (aw_is_quantised(values->dtype)) {
        weights.format = weights.dtype;
        weights.dtype = aw_format_of(weights.format)->numbers;
    }
    if (aw_needs_scales(values->dtype)) {
        const aw_format *format = aw_format_of(values->dtype);
        const aw_matrices_view own = aw_matrices_of(scales);
        const int group = format->block_columns ? format->block_columns : AW_RECORD_COLUMNS;
        weights.scales = (aw_scales){.data = own.data,
                                     .batch_stride = own.batch_stride,
                                     .row_stride = format->ordered ? 0 : own.row_stride,
                                     .column_stride = format->block_columns ? own.column_stride : 0,
                                     .dtype = own.dtype,
                                     .row_shift = __builtin_ctz((unsigned)format->block_rows),
                                     .column_shift = __builtin_ctz((unsigned)group)};
    }
    return weights;
}

void aw_move_view(aw_matrices_view *view, int64_t matrix, int64_t row, int64_t column) {
    if (!view->data) { /* a factor that is not read */
        return;
    }
    const int64_t elements =
        matrix * view->batch_stride + row * view->row_stride + column * view->column_stride;
    view->data +=
        view->pointers ? matrix * (int64_t)sizeof(void *) : elements * aw_dtype_bytes(view->dtype);
}

aw_matrices_view aw_weights_from(aw_matrices_view weights, int64_t matrix, int64_t row) {
    aw_move_view(&weights, matrix, row, 0);
    if (!aw_needs_scales(weights.format)) {
        return weights;
    }
    aw_scales *scales = &weights.scales;
    const int block_rows = aw_format_of(weights.format)->block_rows;
    const int64_t scaled_row = scales->first_row + row;
    if (scales->data) { /* a size query has none */
        scales->data +=
            (matrix * scales->batch_stride + scaled_row / block_rows * scales->row_stride) *
            aw_dtype_bytes(scales->dtype);
    }
    scales->first_row = (int32_t)(scaled_row % block_rows);
    return weights;
}

aw_weight aw_weight_of(const aw_tensor *values, const aw_tensor *scales) {
    if (values->dtype == AW_DTYPE_NONE) {
        return (aw_weight){0};
    }
    const int64_t *shape = &values->shape[values->rank - 2];
    return (aw_weight){aw_weights_of(values, scales), values->rank == 3 ? values->shape[0] : 1,
                       shape[0], shape[1]};
}

aw_floats aw_floats_of(const aw_tensor *tensor) {
    if (tensor->dtype == AW_DTYPE_NONE) {
        return (aw_floats){0};
    }
    const aw_matrices_view view = aw_matrices_of(tensor);
    return (aw_floats){view.data, view.row_stride, view.column_stride, view.dtype};
}
