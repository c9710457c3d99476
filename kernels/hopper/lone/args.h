/* The entry points, arguments and sizes of lone.cu. */
#ifndef AW_HOPPER_LONE_ARGS_H
#define AW_HOPPER_LONE_ARGS_H

#include "hopper/common/args.h"

#define AW_ENTRIES_lone(X)                                                                         \
    AW_PER_FORMAT(X, lone, lone_linear)                                                            \
    AW_PER_HALF_TYPE(X, lone, lone_router)                                                         \
    AW_PER_FORMAT(X, lone, lone_gate_up) AW_PER_FORMAT(X, lone, lone_down)

enum {
    AW_LONE_TILE_N = 16,               /* weight rows in a tile, fetched as two boxes of 8 */
    AW_LONE_GROUP = AW_RECORD_COLUMNS, /* of K: what has one partial sum */
    AW_LONE_STAGE_GROUPS = 8,          /* at most */
    AW_LONE_BYTE_STAGE_GROUPS = 4,     /* the same in FP8 and int8 */
    AW_LONE_BOX_BYTES = 4096,          /* from a stage's first box to its second, unless packed */
    AW_LONE_SLOTS = 16,                /* of the ring of stages, at most */
    AW_LONE_HELPERS = 2,               /* warps beside the consumers */
    AW_LONE_CONSUMERS = 8,
    AW_LONE_THREADS = (AW_LONE_HELPERS + AW_LONE_CONSUMERS) * 32,
    AW_LONE_SUM_GROUPS = 16,     /* whose partial sums are added in one step */
    AW_LONE_HEADER_BYTES = 1024, /* of shared memory, before the ring */
    AW_LONE_SLOT_SCALES_BYTES = 320,
    AW_LONE_MAX_ROUTES = 32,
    AW_LONE_RANKED_EXPERTS = 256 /* the most among which a block chooses by itself */
};

#define AW_LONE_BOX_STRIDE(dtype)                                                                  \
    (AW_IS_PACKED(dtype) ? AW_LONE_STAGE_GROUPS * AW_RECORD_BYTES(dtype) : AW_LONE_BOX_BYTES)

/* One of a launch's two products: [0] is a layer's, the router's or the routed experts', and [1]
 * the shared expert's or its gate's. */
typedef struct aw_lone_product {
    int32_t tiles;  /* of one matrix; 0 if the product is absent */
    int32_t groups; /* likewise, padded to whole stages */
    int32_t log_stage_groups;
    int32_t first_group; /* of its inputs, among those in shared memory */
    int32_t dtype;       /* of the weights */
    int32_t fetch_bytes;
    int32_t in_flight; /* stages that may be on their way at once */
} aw_lone_product;

/* A product's inputs, in units of 16 bytes: one row, or in down a row for each route. */
typedef struct aw_lone_inputs {
    const char *data;
    int32_t row_units; /* without the padding */
    int32_t units;     /* of all rows, with it; 0 if the product reads the other's */
} aw_lone_inputs;

/* Offsets into shared memory. */
typedef struct aw_lone_layout {
    int32_t slots, slot_bytes;
    uint32_t slot_reciprocal; /* 2^32 / slots, rounded up */
    int32_t inputs;
    int32_t partials, partial_stride; /* two tiles' rows, each with a float for every group */
    int32_t weights;                  /* down: a float for every group, which its sum counts for */
    int32_t losses;                   /* FP8 beside bf16: likewise, see inputs.cuh */
    int32_t scales;                   /* FP8 and int8: of each slot's groups and rows */
} aw_lone_layout;

/* One contiguous row of each, since whole views would cost misses of the constant cache. */
typedef struct aw_lone_norm {
    char *x, *residual, *weight, *sum, *y;
    aw_norm_form form;
} aw_lone_norm;

/* What every launch reads comes first: each further 64 bytes cost a miss of the constant cache. */
typedef struct aw_lone_args {
    aw_lone_product products[2];
    aw_lone_layout layout;
    aw_lone_inputs inputs[2];
    char *outputs[2];     /* contiguous, with a row for each route */
    const uint32_t *keys; /* the logits' order_of. With them, each block routes by itself */
    int32_t n[2];
    int32_t top_k;
    int32_t global_experts;
    uint32_t group_reciprocal; /* down: 2^31 / products[0].groups, rounded up */
    int16_t lead; /* PDL: the stages that are fetched before the next kernel may start */
    /* PDL: stages that come into L2 before the wait; or -1 if all may be fetched by then. */
    int16_t prefetches;
    int8_t run_groups; /* 1 or 2 */
    uint8_t has_norm;
    uint8_t is_bare; /* the sums need no bias, no activation but SwiGLU, and no other type */
    uint8_t chained; /* batch invariance: each matrix's groups are summed as the tiled kernels do */
    uint8_t renormalize;
    int8_t logits_dtype; /* that the router rounds to */
    uint8_t has_short_scales;
    aw_lone_norm norm;
    aw_routes routes;
    aw_view ids_copy, weights_copy; /* optional outputs of blocks that route */
    const float *logits, *gate_logit;
    aw_span prefetched[AW_PREFETCHED_SPANS]; /* by gate-up, while it has no routes to read */
    const void *shared_gate;                 /* its weights, for the router in a chain */
    aw_view y;
    aw_epilogue epilogue;
    aw_floats bias; /* of the logits, or of down */
    aw_gating gatings[2];
    aw_weight_source weights[4]; /* each product's, then each one's up rows */
} aw_lone_args;

#endif
