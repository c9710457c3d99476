/* The sorted MoE block, with one launch of the tiled kernel for each product. */
#include "core/sizes.h"
#include "core/status.h"
#include "core/weights.h"
#include "dispatch/cost.h"
#include "portable/common/moe_call.h"
#include "portable/tiled/launch.h"

static aw_status launch_product(const aw_moe_call *call, const aw_product_args *args) {
    const int tile_rows = call->plan.tile_rows;
    const int64_t token_tiles =
        args->plan.runs ? aw_most_tiles(call->problem, tile_rows) : aw_ceil_div(args->m, tile_rows);
    return aw_launch_tiled(call->gpu, args, tile_rows, token_tiles, call->stream);
}

static aw_product_args dense_product(const aw_moe_call *call, aw_view input, aw_weight weights,
                                     aw_view output) {
    return (aw_product_args){.input.first = input,
                             .weight = aw_batch_of(weights.view, 0),
                             .output.first = output,
                             .epilogue = {.alpha = 1},
                             .m = (int32_t)call->problem->tokens,
                             .n = (int32_t)weights.rows,
                             .k = weights.columns,
                             .weight_scales = weights.view.scales};
}

/* Gate-up and down, of the routed experts or of the shared one. */
static aw_status launch_experts(const aw_moe_call *call, bool shared) {
    const aw_problem *p = call->problem;
    const aw_mlp *mlp = shared ? &p->shared : &p->routed;
    const aw_view activations = shared ? call->shared_activations : call->activations;
    const aw_matrices_view up = mlp->up.view;
    aw_product_args gate_up = dense_product(call, aw_view_of(&p->x), mlp->gate, activations);
    gate_up.up = aw_batch_of(up, 0);
    gate_up.up_scales = up.scales;
    gate_up.gating = mlp->gating;
    gate_up.route_weights = call->routes.weights;
    aw_product_args down =
        dense_product(call, activations, mlp->down, shared ? call->shared_outputs : call->outputs);
    if (!shared) {
        const aw_floats bias = mlp->down_bias;
        down.epilogue.bias =
            (aw_view){(char *)bias.data, bias.row_stride, bias.column_stride, bias.dtype, 0};
        gate_up.plan = down.plan = call->plan;
        gate_up.m = down.m = call->routes.tokens * call->routes.top_k;
        gate_up.token_routes = call->routes.top_k;
    }
    AW_TRY(launch_product(call, &gate_up));
    return launch_product(call, &down);
}

static aw_status launch_block(const aw_moe_call *call) {
    const aw_problem *problem = call->problem;
    if (problem->op == AW_OP_MOE) {
        const aw_product_args router = dense_product(call, aw_view_of(&problem->router.x),
                                                     problem->router.weight, call->logits);
        AW_TRY(aw_has_wide_router(problem) ? aw_moe_logits(call) : launch_product(call, &router));
        AW_TRY(aw_moe_route(call));
    }
    AW_TRY(aw_moe_sort(call));
    if (problem->shared_width > 0) {
        AW_TRY(launch_experts(call, true));
    }
    AW_TRY(launch_experts(call, false));
    AW_TRY(aw_moe_combine(call));
    return aw_moe_end(call);
}

static const char *sorted_refusal(const aw_device_props *props, const aw_problem *problem,
                                  int tile_rows) {
    const char *reason =
        tile_rows == AW_LARGE_TOKENS ? aw_large_tile_refusal(props, problem->dtype) : NULL;
    return reason ? reason : aw_sort_refusal(problem);
}

static double sorted_cost(const aw_device_props *props, const aw_problem *problem, aw_rates rates,
                          int tile_m) {
    if (!aw_has_matrix_unit(props, problem->dtype)) {
        rates.tflop_s = aw_h100.tiled.moe_fma_tflop_s;
    }
    const double slowness = aw_unpacking_slowness(props, problem);
    rates.tflop_s /= slowness;
    if (slowness > 1) { /* unpacking then sets the pace of reading too */
        rates.read_tb_s = rates.reread_tb_s = aw_h100.tiled.moe_unpacking_tb_s;
    }
    return aw_cost_of_tiles(props, problem, &rates, tile_m);
}

#define SORTED_KERNEL(shape, rows, rates)                                                          \
    static const char *refusal_##shape(const aw_device_props *props, const aw_problem *problem) {  \
        return sorted_refusal(props, problem, rows);                                               \
    }                                                                                              \
    static double cost_##shape(const aw_device_props *props, const aw_problem *problem) {          \
        return sorted_cost(props, problem, rates, rows);                                           \
    }                                                                                              \
    static int64_t workspace_##shape(const aw_device_props *props, const aw_problem *problem) {    \
        (void)props;                                                                               \
        return aw_moe_workspace(problem, (aw_moe_cuts){rows, problem->hidden, false});             \
    }                                                                                              \
    static aw_status launch_##shape(void *gpu, const aw_problem *problem, void *workspace,         \
                                    aw_stream stream) {                                            \
        const aw_moe_call call = aw_moe_begin(                                                     \
            gpu, problem, (aw_moe_cuts){rows, problem->hidden, false}, workspace, stream);         \
        return launch_block(&call);                                                                \
    }                                                                                              \
    const aw_kernel aw_moe_portable_##shape = {                                                    \
        .name = "moe_portable_" #shape,                                                            \
        .ops = AW_OP_EXPERTS | AW_OP_MOE,                                                          \
        .device = AW_DEVICE_GPU,                                                                   \
        .tile = {.m = (rows), .n = 2 * (rows), .k = 64},                                           \
        .refusal = refusal_##shape,                                                                \
        .cost = cost_##shape,                                                                      \
        .workspace_bytes = workspace_##shape,                                                      \
        .launch = launch_##shape,                                                                  \
        .caps = {.formats = (rows) == AW_SMALL_TOKENS ? AW_PORTABLE_FORMATS : 0,                   \
                 .activations = AW_GPU_ACTIVATIONS,                                                \
                 .scores = AW_GPU_SCORES,                                                          \
                 .order = AW_PORTABLE_ORDER}}

SORTED_KERNEL(64x128, AW_SMALL_TOKENS, aw_h100.tiled.moe_small);
SORTED_KERNEL(128x256, AW_LARGE_TOKENS, aw_h100.tiled.moe_large);
