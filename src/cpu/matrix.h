/* Matrices of any strides in host memory. */
#ifndef AW_CPU_MATRIX_H
#define AW_CPU_MATRIX_H

#include "base/kernel.h"
#include "base/sizes.h"

static inline int64_t aw_index_of(const aw_tensor *matrix, int64_t row, int64_t column) {
    return row * matrix->stride[0] + column * matrix->stride[1];
}

typedef struct aw_cpu_matrix {
    char *data;
    aw_dtype dtype;
    int64_t row_bytes, column_bytes;
} aw_cpu_matrix;

static inline aw_cpu_matrix aw_cpu_matrix_at(aw_matrices_view view, int64_t index) {
    const int64_t element = aw_dtype_bytes(view.dtype);
    char *data = view.pointers ? ((char *const *)view.data)[index]
                               : view.data + index * view.batch_stride * element;
    return (aw_cpu_matrix){data, view.dtype, view.row_stride * element,
                           view.column_stride * element};
}

/* The part that begins at this element. */
static inline aw_cpu_matrix aw_cpu_corner(aw_cpu_matrix matrix, int64_t row, int64_t column) {
    matrix.data += row * matrix.row_bytes + column * matrix.column_bytes;
    return matrix;
}

static inline bool aw_has_dense_rows(aw_cpu_matrix matrix) {
    return matrix.column_bytes == aw_dtype_bytes(matrix.dtype);
}

static inline bool aw_has_dense_columns(aw_cpu_matrix matrix) {
    return matrix.row_bytes == aw_dtype_bytes(matrix.dtype);
}

#endif
