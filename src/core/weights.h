/* Matrices of any format, and the experts that are made of them. */
#ifndef AW_CORE_WEIGHTS_H
#define AW_CORE_WEIGHTS_H

#include "core/formats.h"
#include "core/gating.h"

/* A batch of matrices, with strides in elements. Only a vector's can be negative. A dimension of
 * size 1 has the stride of a dense row-major layout, except that a batch of 1 has stride 0.
 * The strides of packed weights count bytes, and a row's is an eighth of its row tile's. */
typedef struct aw_matrices_view {
    char *data;      /* element [0, 0, 0]; or with `pointers`, an array of each matrix's [0, 0] */
    aw_dtype dtype;  /* of quantised weights, that of their numbers */
    aw_dtype format; /* of quantised weights; otherwise none */
    bool pointers;
    int64_t batch_stride, row_stride, column_stride;
    aw_scales scales;
} aw_matrices_view;

/* Of a checked tensor: a stack of matrices, one matrix, or a vector as one row. */
aw_matrices_view aw_matrices_of(const aw_tensor *tensor);

/* The same for weights and their scales, which are absent unless the format needs them. */
aw_matrices_view aw_weights_of(const aw_tensor *values, const aw_tensor *scales);

static inline bool aw_is_ordered(const aw_scales *scales) { return scales->dtype == AW_I32; }

/* Makes an element the first. Weights are moved by aw_weights_from, which minds their scales. */
void aw_move_view(aw_matrices_view *view, int64_t matrix, int64_t row, int64_t column);

/* The view that begins at a matrix and a row of it, which is a multiple of the format's. */
aw_matrices_view aw_weights_from(aw_matrices_view weights, int64_t matrix, int64_t row);

/* `count` matrices of weights. All zeros where they are absent. */
typedef struct aw_weight {
    aw_matrices_view view;
    int64_t count, rows, columns;
} aw_weight;

/* Of a checked tensor, which may be absent. scales may be NULL if it is not quantised. */
aw_weight aw_weight_of(const aw_tensor *values, const aw_tensor *scales);

/* Of a checked vector or matrix, which may be absent. */
aw_floats aw_floats_of(const aw_tensor *tensor);

/* Experts, routed or shared: down gating(gate x, up x) + down_bias. If ungated, their one first
 * matrix stands as the gate, and up is absent. */
typedef struct aw_mlp {
    aw_weight gate, up, down;
    aw_gating gating;
    aw_floats down_bias;
} aw_mlp;

/* For kernels that read two matrices side by side: up, or else the gate again. */
static inline const aw_weight *aw_second_matrix(const aw_mlp *mlp) {
    return mlp->gating.ungated ? &mlp->gate : &mlp->up;
}

/* That an expert has, for the estimates of its work. */
static inline int aw_matrix_count(const aw_mlp *mlp) { return mlp->gating.ungated ? 2 : 3; }

#endif
