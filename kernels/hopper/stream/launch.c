#include "hopper/stream/launch.h"

#include "core/sizes.h"

/* The most that a warp fetches at a time. */
static int64_t most_stage_chunks(int stage_bytes, aw_dtype weights) {
    return stage_bytes / 2 / AW_ROW_TILE_BYTES(AW_IS_PACKED(weights) ? AW_INT4_G32 : weights);
}

static aw_stream_config config_of(aw_entry bf16, aw_dtype dtype, aw_dtype format, int scaled_stages,
                                  int scaled_cuts) {
    const bool scaled = AW_IS_QUANTISED(format);
    const int whole = AW_IS_PACKED(format) ? AW_STREAM_PACKED_STAGE_BYTES : AW_STREAM_STAGE_BYTES;
    return (aw_stream_config){aw_hopper_entry(bf16, format, dtype), scaled ? scaled_stages : 1,
                              scaled ? whole / scaled_cuts : whole, 1};
}

aw_stream_config aw_split_k_config(const aw_device_props *props, aw_entry bf16, aw_dtype dtype,
                                   aw_dtype format, int64_t tiles) {
    aw_stream_config config = bf16 == AW_ENTRY_stream_linear_bf16
                                  ? config_of(bf16, dtype, format, AW_SCALED_LINEAR_STAGES)
                                  : config_of(bf16, dtype, format, AW_SCALED_GATE_UP_STAGES);
    config.split_k = AW_STREAM_WARPS;
    /* A tile has a fixed cost for each warp, so split-K is as small as still leaves all busy. */
    while (AW_IS_QUANTISED(format) && config.split_k > 1 &&
           tiles * config.split_k > (int64_t)props->processors * AW_STREAM_WARPS) {
        config.split_k /= 2;
    }
    return config;
}

aw_stream_config aw_down_config(aw_entry bf16, aw_dtype dtype, aw_dtype weights) {
    return config_of(bf16, dtype, weights, AW_SCALED_DOWN_STAGES);
}

int64_t aw_split_k_partials(int64_t tokens) {
    return AW_STREAM_WARPS * aw_min(tokens, AW_STREAM_TILE_M);
}

aw_status aw_stream_describe(aw_gpu *gpu, const aw_stream_config *config, aw_view input,
                             aw_weight weights, aw_view output, int source, aw_stream_args *args) {
    aw_stream_product *product = &args->products[source % 2];
    if (weights.rows == 0) {
        *product = (aw_stream_product){0};
        return AW_OK;
    }
    const aw_dtype format = weights.view.dtype;
    const int64_t chunks = aw_ceil_div(weights.columns, AW_FETCHED_COLUMNS(format));
    const int64_t step = aw_min(aw_ceil_div(chunks, config->split_k),
                                most_stage_chunks(config->stage_bytes, format));
    *product = (aw_stream_product){
        .input = aw_rows_of(input),
        .output = aw_rows_of(output),
        .n = (int32_t)weights.rows,
        .dtype = format,
        .chunks = (int32_t)chunks,
        .absent_columns = (int32_t)(chunks * AW_FETCHED_COLUMNS(format) - weights.columns),
        .stage_chunks = (int32_t)step};
    return aw_encode_chunks(gpu, weights, (int)step, &args->weights[source]);
}

int64_t aw_stream_blocks(const aw_device_props *props, int64_t tiles) {
    return aw_min(tiles, props->processors);
}

int aw_stream_shared_bytes(const aw_stream_config *config, int64_t warps, int64_t partials) {
    return (int)(warps * config->stages * config->stage_bytes + partials * AW_STREAM_PARTIAL_BYTES);
}

aw_status aw_stream_launch(aw_gpu *gpu, const aw_stream_config *config, int64_t blocks,
                           int64_t warps, int64_t partials, aw_stream_args *args,
                           aw_stream stream) {
    args->split_k = config->split_k;
    const aw_launch launch = {.entry = config->entry,
                              .blocks = blocks,
                              .threads = (int)warps * 32,
                              .shared_bytes = aw_stream_shared_bytes(config, warps, partials),
                              .pdl = true};
    return aw_gpu_launch(gpu, &launch, args, stream);
}
