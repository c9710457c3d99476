#include "portable/norm/launch.h"

#include "core/sizes.h"

static aw_view rows_of(const aw_tensor *tensor, int64_t rows) {
    return tensor->dtype == AW_DTYPE_NONE ? (aw_view){0}
                                          : aw_batch_of(aw_matrices_of(tensor), rows).first;
}

aw_norm_args aw_norm_args_of(const aw_norm_desc *norm) {
    const int64_t rows = norm->x.shape[0];
    return (aw_norm_args){.x = rows_of(&norm->x, rows),
                          .residual = rows_of(&norm->residual, rows),
                          .weight = rows_of(&norm->weight, 1),
                          .sum = rows_of(&norm->sum, rows),
                          .y = rows_of(&norm->y, rows),
                          .rows = (int32_t)rows,
                          .form = {.columns = (int32_t)norm->x.shape[1],
                                   .epsilon = norm->epsilon,
                                   .weight_offset = norm->zero_centered ? 1 : 0}};
}

aw_status aw_gpu_norm(void *gpu, const aw_norm_desc *norm, aw_stream stream) {
    const aw_norm_args args = aw_norm_args_of(norm);
    const int64_t chunks = aw_ceil_div(args.form.columns * aw_dtype_bytes(norm->x.dtype), 16);
    const int64_t threads = aw_round_up(chunks, aw_gpu_props(gpu)->warp_lanes);
    const aw_launch launch = {.entry = aw_typed_entry(AW_ENTRY_norm_bf16, norm->x.dtype),
                              .blocks = args.rows,
                              .threads = (int)aw_min(threads, AW_BLOCK_THREADS),
                              .pdl = true};
    return aw_gpu_launch(gpu, &launch, &args, stream);
}
