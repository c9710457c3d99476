/* The entry points, arguments and tile sizes of kernel.cuh. */
#ifndef AW_HOPPER_DENSE_ARGS_H
#define AW_HOPPER_DENSE_ARGS_H

#include "hopper/common/args.h"

#define AW_ENTRIES_dense(X) AW_PER_FORMAT(X, dense, dense)
#define AW_ENTRIES_dense_w8a8(X) AW_PER_HALF_TYPE(X, dense_w8a8, dense_w8a8)

enum {
    AW_DENSE_CONSUMERS = 2, /* at most; each takes 64 of N */
    AW_DENSE_TILE_M = 256,  /* at most */
    AW_BOX_BYTES = 64 * AW_CHUNK_BYTES,
    AW_DENSE_STORE_ROWS = 16, /* in a box of y */
    AW_DENSE_MAX_STAGES = 16,
    AW_DENSE_MAX_SPLIT_K = 8,
    AW_SCALED_DENSE_TILE_M = 160,     /* with quantised weights */
    AW_DENSE_SCALES_BYTES = 3 * 1024, /* W8A8: at the end of a stage */
    /* All but two boxes for each consumer's results, and the barriers. */
    AW_DENSE_PIPELINE_BYTES = AW_HOPPER_SHARED_BYTES - 2 * AW_DENSE_CONSUMERS * AW_BOX_BYTES - 1024
};

/* A product that is turned round needs only one of those boxes. */
#define AW_PIPELINE_BYTES(turned)                                                                  \
    (AW_DENSE_PIPELINE_BYTES + ((turned) ? AW_DENSE_CONSUMERS * AW_BOX_BYTES : 0))

typedef struct aw_dense_operand {
    int32_t mn_major;  /* nonzero if memory is contiguous along M or N, not along K */
    int32_t batched;   /* 0 if one matrix serves the whole batch */
    int32_t constant;  /* nonzero if it may be fetched before the previous kernel has ended */
    int32_t read_once; /* nonzero if L2 need not keep it */
    int32_t prefetch;  /* the columns that are brought into L2 meanwhile, if it is not constant */
} aw_dense_operand;

typedef enum aw_dense_store {
    AW_STORE_ANY,
    AW_STORE_BY_TMA,
    /* Of a product that is turned round: the output and its epilogue are as they were before. */
    AW_STORE_TURNED_ANY,
    AW_STORE_TURNED_LINES /* bare 16-bit sums, into rows that TMA could store */
} aw_dense_store;

typedef struct aw_dense_args {
    aw_tma input_map, weight_map, output_map;
    aw_scales scales;
    const float *token_scales; /* W8A8: as in AW_ROUNDED_ROW_BYTES */
    int32_t weight_dtype;
    int32_t weight_bytes; /* in a chunk, or for quantised weights in a stage */
    int32_t stage_bytes;
    aw_dense_operand input, weight;
    aw_batch output;
    aw_epilogue epilogue;
    int32_t m, n;
    int32_t chunks;  /* in a stage: a small tile takes several, to wait less often */
    int32_t k_tiles; /* each fills a stage */
    int32_t consumers;
    int32_t tile_m; /* a multiple of 16, or of 64 if the input is MN-major */
    int32_t stages;
    int32_t m_tiles;
    int32_t n_tiles; /* of a cluster: a pair's are twice as wide */
    int32_t tiles;   /* in the whole batch */
    /* A cluster is a pair of blocks that multicast their inputs, or one tile's split-K blocks. */
    int32_t paired;
    int32_t split_k;
    int32_t split_k_tiles; /* K tiles for each of those blocks */
    int32_t store;         /* an aw_dense_store */
} aw_dense_args;

#endif
