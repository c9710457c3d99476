/* The entry points and arguments of tiled.cu. */
#ifndef AW_PORTABLE_TILED_ARGS_H
#define AW_PORTABLE_TILED_ARGS_H

#include "common/args.h"

#define AW_ENTRIES_tiled(X)                                                                        \
    AW_PER_TYPE(X, tiled, tiled_fma)                                                               \
    AW_PER_HALF_TYPE(X, tiled, tiled)                                                              \
    AW_PER_HALF_TYPE(X, tiled, tiled_large)                                                        \
    AW_PER_HALF_TYPE(X, tiled, tiled_fma_quantised) AW_PER_HALF_TYPE(X, tiled, tiled_quantised)

/* They take aw_product_args. There are two tiles, each with twice as many weight rows as tokens. */
enum {
    AW_SMALL_TOKENS = 64,
    AW_LARGE_TOKENS = 128,
    AW_TILED_WARPS = 8,
    AW_TILED_DEPTH_BYTES = 128,
    AW_TILED_MAX_STAGES = 3,
    /* Quantised weights have a ring of their own: loaders.cuh. */
    AW_BYTE_STAGES = 4,
    AW_BYTE_STAGE_BYTES = 8320,
    AW_PACKED_STAGES = 5,
    AW_PACKED_STAGE_BYTES = 5248
};

#endif
