#include "portable/tiled/launch.h"

#include "core/sizes.h"
#include "core/weights.h"
#include "dispatch/cards.h"

static int stage_bytes(int tile_rows, aw_dtype weights) {
    const int input_bytes = tile_rows * AW_TILED_DEPTH_BYTES;
    if (AW_IS_PACKED(weights)) {
        return input_bytes + AW_PACKED_STAGE_BYTES;
    }
    return input_bytes + (AW_IS_BYTES(weights) ? AW_BYTE_STAGE_BYTES : 2 * input_bytes);
}

static int stages_for(const aw_device_props *props, int tile_rows, aw_dtype weights) {
    const int most = AW_IS_PACKED(weights)  ? AW_PACKED_STAGES
                     : AW_IS_BYTES(weights) ? AW_BYTE_STAGES
                                            : AW_TILED_MAX_STAGES;
    /* Without asynchronous copies, a third stage would only keep other blocks out. */
    const bool deep = props->compute_capability >= 80 &&
                      most * stage_bytes(tile_rows, weights) <= props->shared_bytes;
    return deep ? most : 2;
}

static aw_entry tiled_entry(bool matrix_unit, int tile_rows, aw_dtype weights) {
    if (AW_IS_QUANTISED(weights)) {
        return matrix_unit ? AW_ENTRY_tiled_quantised_bf16 : AW_ENTRY_tiled_fma_quantised_bf16;
    }
    if (tile_rows == AW_LARGE_TOKENS) {
        return AW_ENTRY_tiled_large_bf16;
    }
    return matrix_unit ? AW_ENTRY_tiled_bf16 : AW_ENTRY_tiled_fma_bf16;
}

aw_status aw_launch_tiled(aw_gpu *gpu, const aw_product_args *args, int tile_rows,
                          int64_t token_tiles, aw_stream stream) {
    const aw_device_props *props = aw_gpu_props(gpu);
    const aw_dtype dtype = (aw_dtype)args->input.first.dtype;
    const aw_dtype weights = (aw_dtype)args->weight.first.dtype;
    aw_product_args staged = *args;
    staged.stages = stages_for(props, tile_rows, weights);
    const int tile_features = args->up.first.data ? tile_rows : 2 * tile_rows;
    const aw_launch launch = {
        .entry = aw_typed_entry(tiled_entry(aw_has_matrix_unit(props, dtype), tile_rows, weights),
                                dtype),
        .blocks = token_tiles * aw_ceil_div(args->n, tile_features),
        .threads = AW_TILED_WARPS * props->warp_lanes,
        .shared_bytes = staged.stages * stage_bytes(tile_rows, weights),
        .pdl = true};
    return aw_gpu_launch(gpu, &launch, &staged, stream);
}

const char *aw_large_tile_refusal(const aw_device_props *props, aw_dtype dtype) {
    if (!aw_has_matrix_unit(props, dtype)) {
        return "it needs bf16 or fp16, and a matrix instruction";
    }
    return props->shared_bytes < 2 * stage_bytes(AW_LARGE_TOKENS, dtype)
               ? "it needs 96 KiB of shared memory"
               : NULL;
}

double aw_unpacking_slowness(const aw_device_props *props, const aw_problem *problem) {
    const bool unpacks = AW_IS_QUANTISED(aw_weight_dtype(problem));
    /* FMA is taken to hide the difference. */
    return unpacks && aw_has_matrix_unit(props, problem->dtype) ? aw_h100.tiled.unpacking_slowness
                                                                : 1;
}

bool aw_has_matrix_unit(const aw_device_props *props, aw_dtype dtype) {
    return (props->matrix_types >> dtype & 1) != 0;
}
