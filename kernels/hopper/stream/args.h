/* The entry points, arguments and tile sizes of stream.cu. */
#ifndef AW_HOPPER_STREAM_ARGS_H
#define AW_HOPPER_STREAM_ARGS_H

#include "hopper/common/args.h"

#define AW_ENTRIES_stream(X)                                                                       \
    AW_PER_FORMAT(X, stream, stream_linear)                                                        \
    AW_PER_HALF_TYPE(X, stream, stream_router)                                                     \
    AW_PER_FORMAT(X, stream, stream_gate_up)                                                       \
    AW_PER_FORMAT(X, stream, stream_any_gate_up)                                                   \
    AW_PER_FORMAT(X, stream, stream_down) AW_PER_FORMAT(X, stream, stream_any_down)

enum {
    AW_STREAM_TILE_N = 16, /* weight rows in a tile, fetched as two boxes of 8 */
    AW_STREAM_TILE_M = 16, /* tokens that one pass over the weights serves */
    AW_STREAM_CHUNKS = 4,  /* of 16 or 8 bits in a whole pipeline stage */
    AW_STREAM_STAGE_BYTES = AW_STREAM_TILE_N * AW_STREAM_CHUNKS * AW_CHUNK_BYTES,
    AW_STREAM_PACKED_STAGE_BYTES = 10 * 1024, /* eight records in a box */
    AW_STREAM_WARPS = 8,
    AW_STREAM_DOWN_WARPS = 16,                 /* at most */
    AW_STREAM_PACKED_DOWN_WARPS = 12,          /* which need more registers */
    AW_STREAM_STATIC_BYTES = 9 * 1024,         /* of shared memory, at most */
    AW_STREAM_SCALED_STATIC_BYTES = 11 * 1024, /* the most static memory with quantised weights */
    AW_STREAM_PARTIAL_BYTES = AW_STREAM_TILE_N * 4, /* one token's sums for a tile */
    AW_STREAM_SCRATCH_PARTIALS = 4, /* whose room a warp borrows to choose a token's experts */
    AW_STREAM_MAX_ROUTES = 256,
    AW_STREAM_MAX_EXPERTS = 1024
};

/* Quantised weights take longer to multiply, so some kernels cut a stage into shorter ones. These
 * are how many each warp has, and into how many a whole stage is cut. */
#define AW_SCALED_LINEAR_STAGES 2, 2
#define AW_SCALED_GATE_UP_STAGES 1, 1
#define AW_SCALED_DOWN_STAGES 1, 2

/* One of a launch's two products: [0] is the routed experts' or the router's, [1] the shared
 * expert's or its gate's. */
typedef struct aw_stream_product {
    aw_rows input, output;
    int32_t n;              /* 0 if the product is absent */
    int32_t dtype;          /* of the weights */
    int32_t chunks;         /* K, in chunks of 64, or of 128 if they are quantised */
    int32_t absent_columns; /* of the last one: 0, or in FP4 half of it */
    int32_t stage_chunks;   /* that one fetch brings: the K of the tensor maps' boxes */
    int32_t parts;          /* down: split-K, among warps, in this many parts... */
    int32_t part_chunks;    /* ...of this length */
} aw_stream_product;

/* PDL: when a kernel's first reads start, and when it lets the next kernel's. Times are in cycles,
 * and pacing.c has the reasons. Only prefetch_only can change a result. */
typedef struct aw_stream_pacing {
    int32_t early_warps; /* these may fetch before the previous kernel has ended, the rest after */
    int32_t prefetch_only; /* linear, router: the early ones only bring weights into L2 */
    int32_t early_gap;     /* between one warp and the next */
    int32_t late_delay, late_gap;
    int32_t routed_gap; /* gate-up: the same, once it has its plan */
    int32_t hold;       /* down: from its start until the first early warp's turn, at most */
    /* The next kernel may start so many rounds of tiles before the end, and within that round so
     * many chunks. */
    int32_t lead_rounds, lead_chunks;
    int32_t lead_at_once; /* or right after the wait. Otherwise down lets it after its first sums */
} aw_stream_pacing;

typedef struct aw_stream_args {
    aw_weight_source weights[4]; /* each product's, then each one's up rows */
    aw_stream_product products[2];
    /* With logits, each block routes the tokens by itself, and ids and weights are optional
     * outputs. */
    aw_routes routes;
    aw_view logits, gate_logits, y;
    aw_epilogue epilogue; /* of the linear kernel */
    int32_t split_k;      /* 1, 2, 4 or 8 warps share a tile of quantised weights; not in down */
    int32_t renormalize;
    aw_stream_pacing pacing;
    /* Of the shared expert: what gate-up brings into L2 while it has no routes to read. */
    aw_span prefetched[AW_PREFETCHED_SPANS];
    /* For blocks that route: what the router adds to the logits, and what it then rounds them to.
     */
    aw_floats logit_bias;
    int32_t logits_dtype;
    /* Only the `any` kernels read these. The others are SwiGLU's, whose every instruction counts.
     */
    aw_gating gatings[2]; /* by product */
    aw_floats down_bias;
    /* fp16 only, by product: the activations again in fp32, and down's weights. */
    aw_rows wide_activations[2];
    aw_weight_stack downs[2];
} aw_stream_args;

#endif
