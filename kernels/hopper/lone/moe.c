/* The MoE block of one token on lone.cu. */
#include "core/sizes.h"
#include "core/status.h"
#include "dispatch/cost.h"
#include "hopper/lone/launch.h"
#include "portable/common/moe_call.h"

#include <math.h>

enum { KEY_BYTES = AW_LONE_RANKED_EXPERTS * 4 }; /* at the start of the block's workspace */

static int64_t key_bytes(const aw_problem *problem) {
    return problem->op == AW_OP_MOE ? KEY_BYTES : 0;
}

/* With a bias, the routing kernel rounds the weights otherwise. */
static bool is_self_routed(const aw_problem *problem) {
    return problem->op == AW_OP_MOE && aw_blocks_can_route(problem, !problem->invariant) &&
           problem->global_experts <= AW_LONE_RANKED_EXPERTS && !problem->expert_map.data;
}

/* With keys, it also takes over the routing kernel's bias, rounding and gate. */
static aw_status launch_router(const aw_moe_call *call, const uint32_t *keys) {
    const aw_problem *problem = call->problem;
    if (aw_has_wide_router(problem)) {
        return aw_moe_logits(call);
    }
    const aw_router *router = &problem->router;
    aw_lone_args args = {.outputs = {call->logits.data, (char *)call->gate_logits},
                         .keys = keys,
                         .is_bare = !keys || !router->scoring.logit_bias.data,
                         .logits_dtype =
                             (int8_t)(keys ? router->scoring.logits_dtype : AW_DTYPE_NONE),
                         .bias = router->scoring.logit_bias};
    aw_lone_begin_call(problem, problem->constant_weights, &args);
    AW_TRY(aw_lone_describe(call->gpu, router->x.data, router->weight, AW_LONE_TILE_N, 0, &args));
    if (keys) {
        aw_weight gate = problem->shared_gate;
        args.shared_gate = gate.view.data;
        if (problem->invariant) { /* its block sums it otherwise, and needs only the inputs */
            gate.columns = aw_min(gate.columns, (int64_t)2 * AW_LONE_GROUP);
        }
        AW_TRY(aw_lone_describe(call->gpu, router->x.data, gate, AW_LONE_TILE_N, 1, &args));
    }
    return aw_lone_launch(call->gpu, AW_LONE_ROUTER, problem->dtype, 1, &args, call->stream);
}

static aw_lone_args expert_args(const aw_moe_call *call, const uint32_t *keys) {
    const aw_problem *problem = call->problem;
    return (aw_lone_args){.keys = keys,
                          .top_k = (int32_t)problem->top_k,
                          .global_experts = (int32_t)problem->global_experts,
                          .chained = problem->invariant,
                          .routes = call->routes};
}

static aw_status launch_gate_up(const aw_moe_call *call, const uint32_t *keys) {
    const aw_problem *problem = call->problem;
    const aw_mlp *routed = &problem->routed;
    const aw_mlp *shared = &problem->shared;
    aw_lone_args args = expert_args(call, keys);
    args.outputs[0] = call->activations.data;
    args.outputs[1] = call->shared_activations.data;
    args.is_bare = routed->gating.swiglu && (problem->shared_width == 0 || shared->gating.swiglu);
    args.gatings[0] = routed->gating;
    args.gatings[1] = shared->gating;
    aw_choose_prefetch(shared, keys, args.prefetched);
    const aw_weight *sources[] = {&routed->gate, &shared->gate, aw_second_matrix(routed),
                                  aw_second_matrix(shared)};
    for (int i = 0; i < 4; i++) {
        AW_TRY(aw_lone_describe(call->gpu, problem->x.data, *sources[i],
                                AW_LONE_TILE_N / (routed->gating.ungated ? 1 : 2), i, &args));
    }
    return aw_lone_launch(call->gpu, AW_LONE_GATE_UP, problem->dtype, aw_experts_used(problem),
                          &args, call->stream);
}

static aw_status launch_down(const aw_moe_call *call, const uint32_t *keys) {
    const aw_problem *problem = call->problem;
    aw_lone_args args = expert_args(call, keys);
    args.outputs[0] = call->result.data;
    args.y = call->result;
    args.routes = aw_summed_routes(problem, call->routes);
    args.ids_copy = aw_view_of(&problem->ids);
    args.weights_copy = aw_view_of(&problem->weights);
    args.logits = (const float *)call->logits.data;
    args.gate_logit = call->gate_logits;
    args.renormalize = problem->router.scoring.renormalize != 0;
    args.bias = problem->routed.down_bias;
    args.is_bare = !args.bias.data;
    AW_TRY(aw_lone_describe(call->gpu, call->activations.data, problem->routed.down, AW_LONE_TILE_N,
                            0, &args));
    AW_TRY(aw_lone_describe(call->gpu, call->shared_activations.data, problem->shared.down,
                            AW_LONE_TILE_N, 1, &args));
    return aw_lone_launch(call->gpu, AW_LONE_DOWN, problem->dtype, aw_experts_used(problem), &args,
                          call->stream);
}

static aw_status lone_launch(void *gpu, const aw_problem *problem, void *workspace,
                             aw_stream stream) {
    const aw_moe_call call = aw_decode_begin(gpu, problem, AW_MENDS_AT_END,
                                             (char *)workspace + key_bytes(problem), stream);
    const uint32_t *keys = is_self_routed(problem) ? workspace : NULL;
    if (problem->op == AW_OP_MOE) {
        AW_TRY(launch_router(&call, keys));
        AW_TRY(keys ? AW_OK : aw_moe_route(&call));
    }
    AW_TRY(launch_gate_up(&call, keys));
    AW_TRY(launch_down(&call, keys));
    return aw_moe_end(&call);
}

static int64_t lone_workspace(const aw_device_props *props, const aw_problem *problem) {
    (void)props;
    return key_bytes(problem) + aw_decode_workspace(problem, AW_MENDS_AT_END);
}

static bool lone_fuses_norm(const aw_problem *problem, const aw_norm_desc *norm) {
    /* It is the router's prologue. */
    return aw_router_reads_x(problem) && aw_lone_fuses_norm(norm);
}

static const char *scales_refusal(const aw_mlp *mlp) {
    const aw_weight *weights[] = {&mlp->gate, aw_second_matrix(mlp), &mlp->down};
    const char *reason = NULL;
    for (int i = 0; i < 3 && !reason; i++) {
        reason = aw_lone_scales_refusal(*weights[i]);
    }
    return reason;
}

static const char *lone_refusal(const aw_device_props *props, const aw_problem *problem) {
    const char *reason = aw_decode_moe_refusal(props, problem);
    reason = reason ? reason : scales_refusal(&problem->routed);
    reason = reason ? reason : scales_refusal(&problem->shared);
    if (reason) {
        return reason;
    }
    if (problem->top_k > AW_LONE_MAX_ROUTES) {
        return "it takes at most 32 routes";
    }
    const int64_t activations =
        problem->top_k * aw_round_up(problem->width, AW_LONE_GROUP) + problem->shared_width;
    return aw_max(2 * problem->hidden, activations) > AW_LONE_MOST_INPUTS
               ? "it takes a hidden size of at most 20480, and 40960 activations"
               : NULL;
}

static double lone_cost(const aw_device_props *props, const aw_problem *problem) {
    const aw_loader loader = aw_loader_of(aw_weight_dtype(problem));
    /* In 16 bits its ring holds too little to keep a faster memory than an H100's busy. */
    const double slowness =
        loader != AW_LOADER_PLAIN
            ? 1
            : fmax(1, aw_bytes_per_cycle(props) /
                          (aw_h100.lone.processor_bytes_per_cycle * props->processors));
    const aw_rates rates = {.start_us = problem->op == AW_OP_MOE
                                            ? aw_h100.lone.block_start_us
                                            : aw_h100.lone.experts_start_us[loader],
                            .read_tb_s = aw_h100.lone.read_tb_s / slowness,
                            .reread_tb_s = aw_h100.lone.read_tb_s,
                            .tflop_s = aw_h100.stream_moe.tflop_s};
    return aw_decode_moe_cost(props, problem, &rates, AW_LONE_TILE_N);
}

const aw_kernel aw_moe_sm90_lone = {.name = "moe_sm90_lone",
                                    .ops = AW_OP_EXPERTS | AW_OP_MOE,
                                    .device = AW_DEVICE_GPU,
                                    .tile = {.m = 1, .n = AW_CHUNK_COLUMNS, .k = 2 * AW_LONE_GROUP},
                                    .refusal = lone_refusal,
                                    .cost = lone_cost,
                                    .workspace_bytes = lone_workspace,
                                    .launch = lone_launch,
                                    .fuses_norm = lone_fuses_norm,
                                    .caps = {.formats = AW_HOPPER_FORMATS,
                                             .activations = AW_GPU_ACTIVATIONS,
                                             .scores = AW_GPU_SCORES,
                                             .one_token = true,
                                             .order = AW_HOPPER_ORDER}};
