/* Routing, as a step of an MoE call and as the kernel of aw_route. */
#include "core/sizes.h"
#include "dispatch/cards.h"
#include "portable/common/moe_call.h"
#include "portable/route/args.h"

aw_status aw_moe_route(const aw_moe_call *call) {
    const aw_problem *problem = call->problem;
    aw_route_args args = {
        .logits = call->logits, .routes = call->routes, .scoring = problem->router.scoring};
    if (problem->op == AW_OP_MOE) {
        args.ids_copy = aw_view_of(&problem->ids);
        args.weights_copy = aw_view_of(&problem->weights);
    }
    if (call->gate_logits) {
        args.x = aw_view_of(&problem->x);
        args.shared_gate = aw_first_of(&problem->shared_gate);
        args.gate_logits = call->gate_logits;
        args.hidden = (int32_t)problem->hidden;
    }
    const int warps = AW_BLOCK_THREADS / aw_gpu_props(call->gpu)->warp_lanes;
    const aw_entry entry = args.scoring.plain ? AW_ENTRY_route_bf16 : AW_ENTRY_any_route_bf16;
    const aw_launch launch = {.entry = aw_typed_entry(entry, problem->dtype),
                              .blocks = aw_ceil_div(problem->tokens, warps),
                              .threads = AW_BLOCK_THREADS,
                              .pdl = true};
    return aw_gpu_launch(call->gpu, &launch, &args, call->stream);
}

static double route_cost(const aw_device_props *props, const aw_problem *problem) {
    return aw_h100.route.start_us +
           (double)problem->tokens / props->processors / aw_h100.route.tokens_per_us;
}

static aw_status route_launch(void *gpu, const aw_problem *problem, void *workspace,
                              aw_stream stream) {
    (void)workspace;
    const aw_moe_call call = {.gpu = gpu,
                              .problem = problem,
                              .stream = stream,
                              .routes = aw_routes_of(problem),
                              .logits = aw_view_of(&problem->logits)};
    return aw_moe_route(&call);
}

const aw_kernel aw_route_portable = {.name = "route_portable",
                                     .ops = AW_OP_ROUTE,
                                     .device = AW_DEVICE_GPU,
                                     .tile = {.m = 8, .n = 256, .k = 32},
                                     .caps = {.scores = AW_GPU_SCORES, .order = AW_PORTABLE_ORDER},
                                     .refusal = aw_refuses_nothing,
                                     .cost = route_cost,
                                     .workspace_bytes = aw_needs_no_workspace,
                                     .launch = route_launch};
