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

int64_t aw_direct_blocks(const aw_facts *facts, int64_t passes, int64_t features) {
    return passes * aw_ceil_div(features * facts->warp_lanes, AW_BLOCK_THREADS);
}

aw_status aw_launch_direct(aw_gpu *gpu, const aw_product_args *args, int64_t batch,
                           aw_stream stream) {
    const bool several = args->rows > 1 && !args->routes.ids.data && !args->up.first.data;
    const int64_t passes = aw_ceil_div(args->rows, several ? AW_DIRECT_ROWS : 1);
    const aw_launch launch = {
        .entry = aw_typed_entry(several ? AW_ENTRY_direct_several_bf16 : AW_ENTRY_direct_bf16,
                                (aw_dtype)args->weight.first.dtype),
        .blocks = aw_direct_blocks(aw_gpu_facts(gpu), batch * passes, args->features),
        .threads = AW_BLOCK_THREADS,
        .overlap = true};
    return aw_gpu_launch(gpu, &launch, args, stream);
}

int aw_tiled_stage_bytes(int tile_rows) { return 3 * tile_rows * AW_TILED_DEPTH_BYTES; }

aw_status aw_launch_tiled(aw_gpu *gpu, const aw_product_args *args, int tile_rows,
                          int64_t token_tiles, aw_stream stream) {
    aw_product_args staged = *args;
    /* CoreX fetches one step ahead, into registers, so a third stage would only crowd out a block.
     */
    staged.stages =
        (int32_t)aw_min(aw_gpu_facts(gpu)->shared_bytes / aw_tiled_stage_bytes(tile_rows),
                        aw_gpu_facts(gpu)->corex ? 2 : AW_TILED_MAX_STAGES);
    const int tile_features = args->up.first.data ? tile_rows : 2 * tile_rows;
    const aw_dtype dtype = (aw_dtype)args->weight.first.dtype;
    const aw_entry small = aw_has_matrix_unit(aw_gpu_facts(gpu), dtype) ? AW_ENTRY_tiled_bf16
                                                                        : AW_ENTRY_tiled_fma_bf16;
    const aw_launch launch = {
        .entry =
            aw_typed_entry(tile_rows == AW_LARGE_TOKENS ? AW_ENTRY_tiled_large_bf16 : small, dtype),
        .blocks = token_tiles * aw_ceil_div(args->features, tile_features),
        .threads = tile_rows == AW_LARGE_TOKENS ? AW_LARGE_WARPS * aw_gpu_facts(gpu)->warp_lanes
                                                : AW_BLOCK_THREADS,
        .shared_bytes = staged.stages * aw_tiled_stage_bytes(tile_rows),
        .overlap = true};
    return aw_gpu_launch(gpu, &launch, &staged, stream);
}

bool aw_has_matrix_unit(const aw_facts *facts, aw_dtype dtype) {
    return (facts->matrix_types >> dtype & 1) != 0;
}
