/* The dense products of a small M (GEMV) on stream.cu. */
#include "core/sizes.h"
#include "core/status.h"
#include "dispatch/cost.h"
#include "hopper/stream/pacing.h"

#include <math.h>

static const char *stream_refusal(const aw_device_props *props, const aw_problem *problem) {
    return aw_decode_product_refusal(props, problem, AW_STREAM_TILE_M);
}

static double stream_cost(const aw_device_props *props, const aw_problem *problem) {
    const aw_product p = aw_with_fewer_rows(&problem->product);
    const aw_stream_gemv_costs *c = &aw_h100.stream_gemv;
    const double rounds =
        (double)aw_ceil_div(p.n, (int64_t)AW_STREAM_TILE_N * props->processors) *
        (double)aw_ceil_div(p.k, (int64_t)AW_STREAM_WARPS * AW_STREAM_CHUNKS * AW_CHUNK_COLUMNS);
    /* A second eight rows of x are read only after the weights have landed. */
    const bool many = p.m > AW_STREAM_TILE_M / 2;
    if (AW_IS_QUANTISED(p.w.dtype)) {
        /* Unpacking and reading x set the pace, which is for a million weights. */
        const double pace = c->unpack_us + c->unpack_byte_us * aw_bytes_per_weight(p.w.dtype) +
                            (many ? c->unpack_many_us : c->unpack_token_us * (double)p.m);
        const int64_t n = aw_max(p.n, (int64_t)AW_STREAM_TILE_N * props->processors);
        return c->quantised_start_us + c->quantised_token_us * (double)p.m +
               pace * 1e-6 * (double)n * (double)p.k;
    }
    const double read_us =
        c->ramp_us + aw_own_memory_us(props, &p) * (1 + c->token_slowness * (double)p.m);
    /* Every tile reads all of x from L2, which then sets the pace. A small layer wins that back in
     * a decode step, where it overlaps its neighbours better than the dense kernel does. */
    const double millions = 1e-6 * (double)p.n * (double)p.k;
    const double many_us =
        fmax(rounds * c->many_round_us, millions > c->small_millions ? c->many_us * millions : 0);
    return c->start_us + fmax(read_us, many ? many_us : rounds * c->round_us);
}

/* As few as need no more rounds, so that they end together: see pacing.c. Two rounds might then
 * leave too many SMs idle. */
static int64_t even_blocks(const aw_device_props *props, const aw_stream_config *config,
                           int64_t tiles) {
    const int64_t shares = aw_ceil_div(tiles, AW_STREAM_WARPS / config->split_k);
    return shares > (int64_t)props->processors * 2 ? aw_even_blocks(shares, props->processors)
                                                   : aw_stream_blocks(props, tiles);
}

static aw_status stream_launch(void *gpu, const aw_problem *problem, void *workspace,
                               aw_stream stream) {
    (void)workspace;
    const aw_product p = aw_with_fewer_rows(&problem->product);
    aw_stream_args args = {.routes = {.tokens = (int32_t)p.m},
                           .y = aw_batch_of(p.y, p.m).first,
                           .epilogue = aw_epilogue_of(&p)};
    const aw_weight weights = aw_weight_of_product(&p);
    const int64_t tiles = aw_ceil_div(p.n, AW_STREAM_TILE_N);
    const aw_stream_config config = aw_split_k_config(
        aw_gpu_props(gpu), AW_ENTRY_stream_linear_bf16, problem->dtype, p.w.dtype, tiles);
    AW_TRY(
        aw_stream_describe(gpu, &config, aw_batch_of(p.x, p.m).first, weights, args.y, 0, &args));
    const int64_t blocks = even_blocks(aw_gpu_props(gpu), &config, tiles);
    /* A second eight rows of x would queue behind a second round of early reads. */
    const bool early =
        p.m <= AW_STREAM_TILE_M / 2 || (tiles == blocks && !AW_IS_QUANTISED(p.w.dtype));
    /* A prefetch gains nothing where unpacking sets the pace, and loses in a single round. */
    const aw_early_reads unmarked =
        AW_IS_QUANTISED(p.w.dtype) || tiles == blocks ? AW_READ_LATE : AW_PREFETCH_EARLY;
    const aw_early_reads reads = !early                                 ? AW_READ_LATE
                                 : aw_has_constant_weights(problem, &p) ? AW_FETCH_EARLY
                                                                        : unmarked;
    args.pacing = aw_linear_pacing(aw_gpu_props(gpu), &config, &args, blocks, reads);
    return aw_stream_launch(gpu, &config, blocks, AW_STREAM_WARPS, aw_split_k_partials(p.m), &args,
                            stream);
}

const aw_kernel aw_gemv_sm90_stream = {
    .name = "gemv_sm90_stream",
    .ops = AW_OP_DENSE,
    .device = AW_DEVICE_GPU,
    .tile = {.m = AW_STREAM_TILE_M,
             .n = AW_STREAM_TILE_N,
             .k = AW_STREAM_CHUNKS * AW_CHUNK_COLUMNS},
    .refusal = stream_refusal,
    .cost = stream_cost,
    .workspace_bytes = aw_needs_no_workspace,
    .launch = stream_launch,
    .caps = {.formats = AW_HOPPER_FORMATS, .activations = AW_GPU_ACTIVATIONS}};
