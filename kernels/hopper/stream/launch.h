/* Launches of the streaming kernels, which the GEMV and the MoE block share. */
#ifndef AW_HOPPER_STREAM_LAUNCH_H
#define AW_HOPPER_STREAM_LAUNCH_H

#include "hopper/common/decode.h"
#include "hopper/stream/args.h"

/* A kernel for some format. */
typedef struct aw_stream_config {
    aw_entry entry;
    int stages; /* of each warp's pipeline */
    int stage_bytes;
    int split_k; /* warps that share a tile */
} aw_stream_config;

/* Any kernel but down, for this many tiles of weights in a format. */
aw_stream_config aw_split_k_config(const aw_device_props *props, aw_entry bf16, aw_dtype dtype,
                                   aw_dtype format, int64_t tiles);
aw_stream_config aw_down_config(aw_entry bf16, aw_dtype dtype, aw_dtype weights);

/* The partial sums of any kernel but down, where a pass can have this many tokens. */
int64_t aw_split_k_partials(int64_t tokens);

/* Fills args->weights[source], and the product that it belongs to. Absent weights leave zeros. */
aw_status aw_stream_describe(aw_gpu *gpu, const aw_stream_config *config, aw_view input,
                             aw_weight weights, aw_view output, int source, aw_stream_args *args);

/* Of a kernel whose blocks take tiles in turn. */
int64_t aw_stream_blocks(const aw_device_props *props, int64_t tiles);

int aw_stream_shared_bytes(const aw_stream_config *config, int64_t warps, int64_t partials);

aw_status aw_stream_launch(aw_gpu *gpu, const aw_stream_config *config, int64_t blocks,
                           int64_t warps, int64_t partials, aw_stream_args *args, aw_stream stream);

#endif
