/* The entry points, arguments and tile sizes of dense.cu. */
#ifndef AW_HOPPER_DENSE_ARGS_H
#define AW_HOPPER_DENSE_ARGS_H

#include "hopper/common/args.h"

#define AW_ENTRIES_dense(X) AW_PER_FORMAT(X, dense, dense)

enum {
    AW_DENSE_CONSUMERS = 2, /* at most; each takes 64 of N */
    AW_DENSE_TILE_M = 256,  /* at most */
    AW_BOX_BYTES = 64 * AW_CHUNK_BYTES,
    AW_DENSE_STORE_ROWS = 16, /* in a box of y */
    AW_DENSE_MAX_STAGES = 16,
    AW_SCALED_DENSE_TILE_M = 160, /* with quantised weights */
    /* All but two boxes for each consumer's results, and the barriers. */
    AW_DENSE_PIPELINE_BYTES = AW_HOPPER_SHARED_BYTES - 2 * AW_DENSE_CONSUMERS * AW_BOX_BYTES - 1024
};

typedef struct aw_dense_operand {
    int32_t mn_major; /* nonzero if memory is contiguous along M or N, not along K */
    int32_t batched;  /* 0 if one matrix serves the whole batch */
} aw_dense_operand;

typedef struct aw_dense_args {
    aw_tma input_map, weight_map, output_map;
    aw_scales scales;
    int32_t weight_dtype;
    int32_t weight_bytes; /* in a chunk, or for quantised weights a stage, which is two chunks */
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
    int32_t tma_store;     /* nonzero if TMA can store the output */
    int32_t constant_weights;
} aw_dense_args;

#endif
