/* What the Hopper kernels' arguments have in common, shared by the launchers (C) and the kernels.
 */
#ifndef AW_HOPPER_COMMON_ARGS_H
#define AW_HOPPER_COMMON_ARGS_H

#include "common/args.h"
#include "core/layouts.h"

/* An entry point for each loader and type, in the order of aw_hopper_entry. FP4 has none for fp16,
 * whose range is too small for a number times its block's scale. */
#define AW_PER_FORMAT(X, module, name)                                                             \
    AW_PER_HALF_TYPE(X, module, name)                                                              \
    AW_PER_HALF_TYPE(X, module, name##_fp8)                                                        \
    AW_PER_HALF_TYPE(X, module, name##_int8)                                                       \
    AW_PER_HALF_TYPE(X, module, name##_int4) X(module, name##_fp4_bf16)

/* One scale must serve a row of bytes for 128 columns. */
#define AW_HOPPER_FORMATS                                                                          \
    (AW_FP8_FORMATS | 1U << AW_INT8_CHANNEL | 1U << AW_INT8_G128 | AW_INT4_FORMATS | AW_FP4_FORMATS)

/* A chunk is 64 elements along K: the 128 bytes that one swizzle spans. Quantised weights come
 * 128 columns at a time. */
enum { AW_CHUNK_COLUMNS = 64, AW_CHUNK_BYTES = 128 };

#define AW_FETCHED_COLUMNS(format)                                                                 \
    (AW_IS_QUANTISED(format) ? (int)AW_RECORD_COLUMNS : (int)AW_CHUNK_COLUMNS)

/* What eight rows of a box take for a chunk, or for 128 quantised columns. */
#define AW_ROW_TILE_BYTES(dtype)                                                                   \
    (AW_IS_PACKED(dtype) ? AW_RECORD_BYTES(dtype) : AW_ROW_TILE * AW_CHUNK_BYTES)

enum { AW_HOPPER_SHARED_BYTES = 227 * 1024 }; /* the most that a block can have */

typedef struct aw_tma {
    uint64_t opaque[16];
} __attribute__((aligned(64))) aw_tma;

/* Matrices of weights. A map of FP8 or int8 counts pairs of them, and a packed one words and row
 * tiles. */
typedef struct aw_weight_source {
    aw_tma map;
    aw_scales scales;
} aw_weight_source;

/* Contiguous rows of activations. */
typedef struct aw_rows {
    char *data;
    int64_t stride_bytes;
} aw_rows;

typedef struct aw_span {
    const char *data;
    int32_t bytes;
} aw_span;

enum { AW_PREFETCHED_SPANS = 3 }; /* a shared expert's matrices */

#endif
