/* Matrices of any strides in host memory. */
#ifndef AW_CPU_MATRIX_H
#define AW_CPU_MATRIX_H

#include "core/elements.h"
#include "core/kernel.h"
#include "core/sizes.h"

static inline int64_t aw_index_of(const aw_tensor *matrix, int64_t row, int64_t column) {
    return row * matrix->stride[0] + column * matrix->stride[1];
}

/* 0 if they are absent. */
static inline float aw_float_at(const aw_floats *values, int64_t row, int64_t column) {
    return values->data ? aw_load_float(values->data, values->dtype,
                                        row * values->row_stride + column * values->column_stride)
                        : 0;
}

/* aw_dtype_bytes of floats and quantised numbers. The loops unroll only if it folds to a constant,
 * which a look into the table of formats does not. */
static inline int64_t aw_cpu_element_bytes(aw_dtype dtype) {
    return dtype == AW_F32 ? 4 : (dtype == AW_F16 || dtype == AW_BF16 ? 2 : 1);
}

typedef struct aw_cpu_matrix {
    char *data;
    aw_dtype dtype;
    int64_t row_bytes, column_bytes;
} aw_cpu_matrix;

static inline aw_cpu_matrix aw_cpu_matrix_at(aw_matrices_view view, int64_t index) {
    const int64_t element = aw_cpu_element_bytes(view.dtype);
    char *data = view.pointers ? ((char *const *)view.data)[index]
                               : view.data + index * view.batch_stride * element;
    return (aw_cpu_matrix){data, view.dtype, view.row_stride * element,
                           view.column_stride * element};
}

/* What the first columns of a row take, or if packed those of a row tile. */
static inline int64_t aw_bytes_along(aw_cpu_matrix matrix, int64_t columns) {
    return AW_IS_PACKED(matrix.dtype)
               ? aw_ceil_div(columns, AW_RECORD_COLUMNS) * AW_RECORD_BYTES(matrix.dtype)
               : columns * matrix.column_bytes;
}

/* The rows whose bytes lie among each other. */
static inline int64_t aw_rows_together(aw_dtype dtype) {
    return AW_IS_PACKED(dtype) ? AW_ROW_TILE : 1;
}

/* The part that begins at this element, which if packed begins a record. */
static inline aw_cpu_matrix aw_cpu_corner(aw_cpu_matrix matrix, int64_t row, int64_t column) {
    matrix.data += row * matrix.row_bytes + aw_bytes_along(matrix, column);
    return matrix;
}

typedef struct aw_cpu_weights {
    aw_cpu_matrix values;
    aw_scales scales;
} aw_cpu_weights;

/* One of the matrices, from this row on. */
static inline aw_cpu_weights aw_cpu_weights_at(aw_matrices_view view, int64_t index, int64_t row) {
    return (aw_cpu_weights){aw_cpu_corner(aw_cpu_matrix_at(view, index), row, 0),
                            aw_weights_from(view, index, row).scales};
}

static inline bool aw_has_dense_rows(aw_cpu_matrix matrix) {
    return matrix.column_bytes == aw_cpu_element_bytes(matrix.dtype);
}

static inline bool aw_has_dense_columns(aw_cpu_matrix matrix) {
    return matrix.row_bytes == aw_cpu_element_bytes(matrix.dtype);
}

#endif
