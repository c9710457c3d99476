/* The MoE block of a few tokens on stream.cu. */
#include "core/sizes.h"
#include "core/status.h"
#include "dispatch/cost.h"
#include "hopper/stream/pacing.h"
#include "portable/common/moe_call.h"

enum {
    SM_SHARED_BYTES = 228 * 1024,
    DRIVER_BYTES = 1024, /* that it keeps for each block */
    MOST_PARTS = 2 * AW_STREAM_WARPS,
    /* Beyond this, a routing kernel is quicker than each block routing for itself. */
    SELF_ROUTED_TOKENS = 2 * AW_STREAM_WARPS
};

static int64_t pass_count(const aw_problem *problem) {
    return aw_ceil_div(problem->tokens, AW_STREAM_TILE_M);
}

/* The shared expert's gate is the routing kernel's work, where that runs. */
static aw_status launch_router(const aw_moe_call *call, bool self_routed, aw_stream_args *args) {
    const aw_problem *problem = call->problem;
    if (aw_has_wide_router(problem)) {
        return aw_moe_logits(call);
    }
    const aw_view x = aw_view_of(&problem->router.x);
    const aw_weight router = problem->router.weight;
    const aw_weight gate = self_routed ? problem->shared_gate : (aw_weight){0};
    if (self_routed) {
        args->logit_bias = problem->router.scoring.logit_bias;
        args->logits_dtype = problem->router.scoring.logits_dtype;
    }
    const int64_t tiles =
        pass_count(problem) * (aw_ceil_div(router.rows, AW_STREAM_TILE_N) + gate.rows);
    const aw_stream_config config =
        aw_split_k_config(aw_gpu_props(call->gpu), AW_ENTRY_stream_router_bf16, problem->dtype,
                          problem->dtype, tiles);
    AW_TRY(aw_stream_describe(call->gpu, &config, x, router, call->logits, 0, args));
    AW_TRY(aw_stream_describe(call->gpu, &config, x, gate, args->gate_logits, 1, args));
    args->pacing = aw_linear_pacing(aw_gpu_props(call->gpu), &config, args, tiles,
                                    problem->constant_weights ? AW_FETCH_EARLY : AW_PREFETCH_EARLY);
    return aw_stream_launch(call->gpu, &config, tiles, AW_STREAM_WARPS,
                            aw_split_k_partials(problem->tokens), args, call->stream);
}

static int gate_up_tile_n(const aw_problem *problem) {
    return AW_STREAM_TILE_N / (problem->routed.gating.ungated ? 1 : 2);
}

static int64_t most_gate_up_tiles(const aw_problem *problem) {
    return (problem->tokens * problem->top_k * problem->width +
            pass_count(problem) * problem->shared_width) /
           gate_up_tile_n(problem);
}

/* Where a long K leaves some warps without a last stage, one block keeps too few bytes in flight. A
 * second on each SM gains more than down loses, which then cannot start beside them. The pacing
 * stays that of one. */
static int64_t gate_up_blocks(const aw_device_props *props, const aw_problem *problem) {
    const int step = AW_STREAM_WARPS * AW_STREAM_CHUNKS * AW_CHUNK_COLUMNS;
    const int64_t tiles = most_gate_up_tiles(problem);
    const bool doubles = !AW_IS_QUANTISED(aw_weight_dtype(problem)) && problem->hidden > step &&
                         problem->hidden % step != 0;
    return doubles ? aw_even_blocks(tiles, (int64_t)2 * props->processors)
                   : aw_stream_blocks(props, tiles);
}

static int64_t down_blocks(const aw_device_props *props, const aw_problem *problem) {
    return aw_even_blocks(problem->hidden / AW_STREAM_TILE_N, props->processors);
}

static aw_stream_config gate_up_config(const aw_device_props *props, const aw_problem *problem) {
    const int64_t routed_tiles =
        problem->tokens * problem->top_k * problem->width / gate_up_tile_n(problem);
    const bool swiglu = problem->routed.gating.swiglu &&
                        (problem->shared_width == 0 || problem->shared.gating.swiglu);
    aw_stream_config config = aw_split_k_config(
        props, swiglu ? AW_ENTRY_stream_gate_up_bf16 : AW_ENTRY_stream_any_gate_up_bf16,
        problem->dtype, aw_weight_dtype(problem), routed_tiles);
    /* One warp alone would still be reading a 16-bit shared expert's tile when the rest had ended.
     */
    if (problem->shared.gate.view.dtype == problem->dtype) {
        config.split_k = (int)aw_max(config.split_k, 2);
    } else if (AW_IS_BYTES(problem->shared.gate.view.dtype)) {
        /* Its tiles make a further round, which shorter ones spread over more warps. */
        config.split_k = (int)aw_min((int64_t)2 * config.split_k, AW_STREAM_WARPS);
    }
    return config;
}

/* A route that repeats an expert takes a token's place in the pass. The plan's scratch needs less.
 */
static int64_t gate_up_partials(const aw_problem *problem) {
    return aw_split_k_partials(problem->tokens * problem->top_k);
}

static aw_status launch_gate_up(const aw_moe_call *call, const aw_stream_config *config,
                                aw_stream_args *args) {
    const aw_problem *problem = call->problem;
    const aw_weight *sources[] = {&problem->routed.gate, &problem->shared.gate,
                                  aw_second_matrix(&problem->routed),
                                  aw_second_matrix(&problem->shared)};
    const aw_device_props *props = aw_gpu_props(call->gpu);
    for (int i = 0; i < 4; i++) {
        AW_TRY(aw_stream_describe(call->gpu, config, aw_view_of(&problem->x), *sources[i],
                                  i % 2 ? call->shared_activations : call->activations, i, args));
    }
    args->gatings[0] = problem->routed.gating;
    args->gatings[1] = problem->shared.gating;
    args->wide_activations[0] = aw_rows_of(call->wide_activations);
    args->wide_activations[1] = aw_rows_of(call->wide_shared_activations);
    aw_choose_prefetch(&problem->shared, args->logits.data, args->prefetched);
    args->pacing = aw_gate_up_pacing(props, problem, config, args);
    return aw_stream_launch(call->gpu, config, gate_up_blocks(props, problem), AW_STREAM_WARPS,
                            gate_up_partials(problem), args, call->stream);
}

/* Split-K keeps all warps busy when there are few experts, within the partial sums of a whole pass.
 * Returns the number of those. */
static int64_t split_down(const aw_problem *problem, aw_stream_product products[2]) {
    for (int32_t part_steps = 1;; part_steps *= 2) {
        int32_t most_parts = 0;
        for (int i = 0; i < 2 && products[i].n > 0; i++) {
            products[i].part_chunks =
                (int32_t)aw_min((int64_t)part_steps * products[i].stage_chunks, products[i].chunks);
            products[i].parts = (int32_t)aw_ceil_div(products[i].chunks, products[i].part_chunks);
            most_parts = (int32_t)aw_max(most_parts, products[i].parts);
        }
        const int64_t partials =
            problem->tokens * (problem->top_k * products[0].parts + products[1].parts);
        if (most_parts == 1 ||
            (most_parts <= MOST_PARTS && partials <= aw_split_k_partials(AW_STREAM_TILE_M))) {
            return partials;
        }
    }
}

static aw_status launch_down(const aw_moe_call *call, const aw_stream_config *gate_up,
                             aw_stream_args *args) {
    const aw_problem *problem = call->problem;
    args->down_bias = problem->routed.down_bias;
    args->downs[0] = aw_stack_of(&problem->routed.down);
    args->downs[1] = aw_stack_of(&problem->shared.down);
    args->routes = aw_summed_routes(problem, args->routes);
    const bool plain = !args->down_bias.data && !problem->routed.gating.weight_on_input;
    const aw_stream_config config =
        aw_down_config(plain ? AW_ENTRY_stream_down_bf16 : AW_ENTRY_stream_any_down_bf16,
                       problem->dtype, aw_weight_dtype(problem));
    AW_TRY(aw_stream_describe(call->gpu, &config, call->activations, problem->routed.down, args->y,
                              0, args));
    AW_TRY(aw_stream_describe(call->gpu, &config, call->shared_activations, problem->shared.down,
                              args->y, 1, args));
    const int64_t partials = split_down(problem, args->products);
    /* As many warps as have work and fit beside a block of gate-up. */
    const int static_bytes = AW_IS_QUANTISED(problem->routed.down.view.dtype)
                                 ? AW_STREAM_SCALED_STATIC_BYTES
                                 : AW_STREAM_STATIC_BYTES;
    const int room =
        SM_SHARED_BYTES - 2 * (static_bytes + DRIVER_BYTES) -
        aw_stream_shared_bytes(gate_up, AW_STREAM_WARPS, gate_up_partials(problem) + partials);
    const int most_warps = AW_IS_PACKED(problem->routed.down.view.dtype)
                               ? AW_STREAM_PACKED_DOWN_WARPS
                               : AW_STREAM_DOWN_WARPS;
    const int64_t warps =
        aw_max(aw_min(aw_min(room / config.stage_bytes, partials), most_warps), AW_STREAM_WARPS);
    const aw_device_props *props = aw_gpu_props(call->gpu);
    const int64_t blocks = down_blocks(props, problem);
    args->pacing = aw_down_pacing(props, problem, args, blocks, warps);
    const int64_t scratch = args->logits.data ? AW_STREAM_SCRATCH_PARTIALS * problem->tokens : 0;
    return aw_stream_launch(call->gpu, &config, blocks, warps, aw_max(partials, scratch), args,
                            call->stream);
}

static aw_status stream_launch(void *gpu, const aw_problem *problem, void *workspace,
                               aw_stream stream) {
    const aw_moe_call call = aw_decode_begin(gpu, problem, AW_MENDS_IN_DOWN, workspace, stream);
    aw_stream_args args = {.routes = aw_routes_of(problem),
                           .y = call.result,
                           .renormalize = problem->router.scoring.renormalize};
    if (problem->op == AW_OP_MOE) {
        if (call.gate_logits) {
            args.gate_logits = aw_dense_view((char *)call.gate_logits, AW_F32, 1);
        }
        const bool self_routed =
            problem->tokens <= SELF_ROUTED_TOKENS && aw_blocks_can_route(problem, true);
        AW_TRY(launch_router(&call, self_routed, &args));
        if (self_routed) {
            args.logits = call.logits;
        } else {
            args.routes = call.routes;
            AW_TRY(aw_moe_route(&call));
        }
    }
    const aw_stream_config gate_up = gate_up_config(aw_gpu_props(gpu), problem);
    AW_TRY(launch_gate_up(&call, &gate_up, &args));
    return launch_down(&call, &gate_up, &args);
}

static int64_t stream_workspace(const aw_device_props *props, const aw_problem *problem) {
    (void)props;
    return aw_decode_workspace(problem, AW_MENDS_IN_DOWN);
}

static const char *stream_refusal(const aw_device_props *props, const aw_problem *problem) {
    const char *reason = aw_decode_moe_refusal(props, problem);
    if (reason) {
        return reason;
    }
    if (problem->tokens * problem->top_k > AW_STREAM_MAX_ROUTES) {
        return "it takes at most 256 routes";
    }
    return problem->experts > AW_STREAM_MAX_EXPERTS ? "it takes at most 1024 experts" : NULL;
}

static double stream_cost(const aw_device_props *props, const aw_problem *problem) {
    const aw_loader loader = aw_loader_of(aw_weight_dtype(problem));
    const aw_rates rates = {.start_us = aw_h100.stream_moe.start_us[loader],
                            .read_tb_s = aw_h100.stream_moe.read_tb_s[loader],
                            .reread_tb_s = aw_h100.stream_moe.read_tb_s[loader],
                            .tflop_s = aw_h100.stream_moe.tflop_s};
    return aw_decode_moe_cost(props, problem, &rates, AW_STREAM_TILE_M);
}

const aw_kernel aw_moe_sm90_stream = {.name = "moe_sm90_stream",
                                      .ops = AW_OP_EXPERTS | AW_OP_MOE,
                                      .device = AW_DEVICE_GPU,
                                      .tile = {.m = AW_STREAM_TILE_M,
                                               .n = AW_CHUNK_COLUMNS,
                                               .k = AW_STREAM_CHUNKS * AW_CHUNK_COLUMNS},
                                      .refusal = stream_refusal,
                                      .cost = stream_cost,
                                      .workspace_bytes = stream_workspace,
                                      .launch = stream_launch,
                                      .caps = {.formats = AW_HOPPER_FORMATS,
                                               .activations = AW_GPU_ACTIVATIONS,
                                               .scores = AW_GPU_SCORES}};
