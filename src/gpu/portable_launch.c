#include "gpu/portable_launch.h"

#include "base/sizes.h"

aw_product_args aw_product_args_of(const aw_product *product) {
    return (aw_product_args){.input = aw_batch_of(product->x, product->m),
                             .weight = aw_batch_of(product->w, product->n),
                             .output = aw_batch_of(product->y, product->m),
                             .ending = aw_ending_of(product),
                             .depth = product->k,
                             .rows = (int32_t)product->m,
                             .features = (int32_t)product->n};
}

static int stage_bytes(int tile_rows) { return 3 * tile_rows * AW_TILED_DEPTH_BYTES; }

aw_status aw_launch_tiled(aw_gpu *gpu, const aw_product_args *args, int tile_rows,
                          int64_t token_tiles, aw_stream stream) {
    aw_product_args staged = *args;
    /* Without asynchronous copies, a third stage would only keep other blocks out. */
    staged.stages = aw_gpu_facts(gpu)->compute_capability < 80
                        ? 2
                        : (int32_t)aw_min(aw_gpu_facts(gpu)->shared_bytes / stage_bytes(tile_rows),
                                          AW_TILED_MAX_STAGES);
    const int tile_features = args->up.first.data ? tile_rows : 2 * tile_rows;
    const aw_dtype dtype = (aw_dtype)args->weight.first.dtype;
    const aw_entry small = aw_has_matrix_unit(aw_gpu_facts(gpu), dtype) ? AW_ENTRY_tiled_bf16
                                                                        : AW_ENTRY_tiled_fma_bf16;
    const aw_launch launch = {
        .entry =
            aw_typed_entry(tile_rows == AW_LARGE_TOKENS ? AW_ENTRY_tiled_large_bf16 : small, dtype),
        .blocks = token_tiles * aw_ceil_div(args->features, tile_features),
        .threads = AW_TILED_WARPS * aw_gpu_facts(gpu)->warp_lanes,
        .shared_bytes = staged.stages * stage_bytes(tile_rows),
        .overlap = true};
    return aw_gpu_launch(gpu, &launch, &staged, stream);
}

const char *aw_large_tile_refusal(const aw_facts *facts, aw_dtype dtype) {
    if (!aw_has_matrix_unit(facts, dtype)) {
        return "it needs bf16 or fp16, and a matrix instruction";
    }
    return facts->shared_bytes < 2 * stage_bytes(AW_LARGE_TOKENS)
               ? "it needs 96 KiB of shared memory"
               : NULL;
}

bool aw_has_matrix_unit(const aw_facts *facts, aw_dtype dtype) {
    return (facts->matrix_types >> dtype & 1) != 0;
}
