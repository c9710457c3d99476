/* What the kernels' arguments are made of, shared by the launchers (C) and the kernels (CUDA). */
#ifndef AW_COMMON_ARGS_H
#define AW_COMMON_ARGS_H

#include "core/gating.h"
#include "core/scoring.h"

/* Each kernel's args.h lists the entry points of its modules, as AW_ENTRIES_<module>(X). For each
 * X(module, name), <module>.cu defines `extern "C" __global__ void aw_<name>`. These give a name
 * for each type, in the order that aw_typed_entry counts on. */
#define AW_PER_HALF_TYPE(X, module, name) X(module, name##_bf16) X(module, name##_f16)
#define AW_PER_TYPE(X, module, name) AW_PER_HALF_TYPE(X, module, name) X(module, name##_f32)

/* The formats of quantised weights that common/formats has loaders for. */
#define AW_PORTABLE_FORMATS                                                                        \
    (AW_FP8_FORMATS | AW_INT8_FORMATS | AW_INT4_FORMATS | AW_ORDERED_FORMATS | AW_FP4_FORMATS)

enum {
    AW_BLOCK_THREADS = 256, /* of every portable kernel but sort and tiled */
    AW_RUN_TILES = 8,       /* see aw_run */
    AW_GEMV_ROWS = 4,       /* that share one pass over the weights, in direct and columns */
    AW_PIECE_FEATURES = 4,  /* that share one pass over the inputs, if they are quantised */
    AW_ROW_ALIGNMENT = 8    /* elements; rows in a workspace are padded to this */
};

/* A matrix with strides in elements. data is NULL where an optional one is absent. */
typedef struct aw_view {
    char *data;
    int64_t row_stride;
    int64_t column_stride;
    int32_t dtype;
    int32_t vectors; /* nonzero if rows are contiguous and start at multiples of 16 bytes */
} aw_view;

/* Matrices of one shape. Behind pointers, each one's alignment is yet to be tested. */
typedef struct aw_batch {
    aw_view first; /* with pointers, data is their array */
    int64_t stride;
    int32_t pointers;
} aw_batch;

/* A matrix for each expert, in any format. */
typedef struct aw_weight_stack {
    aw_batch matrices;
    aw_scales scales;
} aw_weight_stack;

/* y = activation(alpha sum + beta y + bias) */
typedef struct aw_epilogue {
    aw_view bias;
    float alpha, beta;
    int32_t activation;
} aw_epilogue;

/* Route r is slot r % top_k of token r / top_k. A sum without weights counts each route once. */
typedef struct aw_routes {
    aw_view ids, weights; /* [tokens, top_k] */
    aw_view expert_map;   /* [1, global_experts] */
    int32_t tokens, top_k, experts, global_experts;
} aw_routes;

/* Sorted rows are cut into token tiles, and a run is up to AW_RUN_TILES tiles of one expert. Blocks
 * work through a run side by side, so that its weights come from memory once. There is one record
 * for each tile. */
typedef struct aw_run {
    int32_t expert;
    int32_t first_row;
    int32_t rows;
    int32_t tile; /* this record's place in the run */
} aw_run;

/* The routes in expert order. A route's place among its expert's rows may differ between calls,
 * which changes no result. */
typedef struct aw_tile_plan {
    int32_t *route_of_row; /* NULL for a grouped product, whose rows are in order already */
    aw_run *runs;
    int32_t *tile_count;
    int32_t tile_rows; /* a multiple of 16 */
} aw_tile_plan;

/* output[i] = input[i] weight[i]^T with its epilogue; or in tiled.cu, the gating of that and of
 * input[i] up[i]^T. i is a place in the batch, or else a row's expert, and the row of the bias.
 * The output has the type of its view. */
typedef struct aw_product_args {
    aw_batch input, weight, up, output;
    aw_epilogue epilogue;
    aw_tile_plan plan; /* the tiled kernel's rows are this plan's, if runs are present */
    int64_t k;
    int32_t m, n;
    int32_t token_routes; /* top_k, if the plan's routes gather a row for each token; or 0 */
    int32_t stages;       /* tiled.cu: 2, or the most for the format */
    int32_t row_lanes;    /* columns.cu: threads side by side along the features; a power of two */
    aw_scales weight_scales, up_scales;
    aw_gating gating;      /* absent if it has no activation */
    aw_view route_weights; /* that it may put on the input */
} aw_product_args;

typedef struct aw_norm_form {
    int32_t columns;
    float epsilon;
    float weight_offset; /* 1 for a zero-centred weight, or else 0 */
} aw_norm_form;

/* As aw_norm_desc. */
typedef struct aw_norm_args {
    aw_view x, residual, weight, sum, y;
    int32_t rows;
    aw_norm_form form;
} aw_norm_args;

/* y[t] = the weighted sum of token t's rows, plus the shared expert's row times its gate. */
typedef struct aw_combine_args {
    aw_routes routes;
    aw_view rows, shared_rows, y; /* a row for each route, and for each token */
    const float *gate_logits;     /* NULL if the shared expert has no gate */
    int32_t hidden;
} aw_combine_args;

#endif
