/* The portable rows: routing, and the sorted MoE block as one launch for each product. */
#include "base/row_defaults.h"
#include "base/sizes.h"
#include "base/status.h"
#include "gpu/cost.h"
#include "gpu/moe_steps.h"
#include "gpu/portable_launch.h"
#include "gpu/rows.h"

static aw_status launch_product(const aw_moe_call *call, const aw_product_args *args) {
    const int tile_rows = call->plan.tile_rows;
    const int64_t token_tiles = args->plan.runs ? aw_most_tiles(call->problem, tile_rows)
                                                : aw_ceil_div(args->rows, tile_rows);
    return aw_launch_tiled(call->gpu, args, tile_rows, token_tiles, call->stream);
}

static aw_product_args dense_product(const aw_moe_call *call, aw_view input,
                                     const aw_tensor *weight, aw_view output) {
    return (aw_product_args){.input.first = input,
                             .weight.first = aw_view_of(weight),
                             .output.first = output,
                             .ending = {.alpha = 1},
                             .rows = (int32_t)call->problem->tokens,
                             .features = (int32_t)weight->shape[weight->rank - 2],
                             .depth = weight->shape[weight->rank - 1]};
}

static aw_product_args routed_product(const aw_moe_call *call, aw_view input,
                                      const aw_tensor *weights, aw_view output) {
    aw_product_args args = dense_product(call, input, weights, output);
    args.weight.stride = weights->stride[0];
    args.plan = call->plan;
    args.rows *= call->routes.top_k;
    return args;
}

static aw_status launch_routed_experts(const aw_moe_call *call) {
    const aw_problem *problem = call->problem;
    aw_product_args gate_up =
        routed_product(call, aw_view_of(&problem->x), &problem->gate_up, call->activations);
    gate_up.features = (int32_t)problem->width;
    gate_up.token_routes = call->routes.top_k;
    gate_up.up = aw_up_rows_of(problem);
    AW_TRY(launch_product(call, &gate_up));
    const aw_product_args down =
        routed_product(call, call->activations, &problem->down, call->outputs);
    return launch_product(call, &down);
}

static aw_status launch_shared_expert(const aw_moe_call *call) {
    const aw_problem *problem = call->problem;
    aw_product_args gate_up = dense_product(call, aw_view_of(&problem->x),
                                            &problem->shared_gate_proj, call->shared_activations);
    gate_up.up.first = aw_view_of(&problem->shared_up_proj);
    AW_TRY(launch_product(call, &gate_up));
    const aw_product_args down = dense_product(call, call->shared_activations,
                                               &problem->shared_down_proj, call->shared_outputs);
    return launch_product(call, &down);
}

static aw_status launch_block(const aw_moe_call *call) {
    const aw_problem *problem = call->problem;
    if (problem->op == AW_OP_MOE) {
        const aw_product_args router =
            dense_product(call, aw_view_of(&problem->x), &problem->router, call->logits);
        AW_TRY(launch_product(call, &router));
        AW_TRY(aw_moe_route(call));
    }
    AW_TRY(aw_moe_sort(call));
    if (problem->shared_width > 0) {
        AW_TRY(launch_shared_expert(call));
    }
    AW_TRY(launch_routed_experts(call));
    return aw_moe_combine(call);
}

/* ---- Routing ---- */

static double route_cost(const aw_facts *facts, const aw_problem *problem) {
    return 2.0 + (double)problem->tokens / facts->processors / 32;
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
                                     .tile = {.tokens = 8, .features = 256, .depth = 32},
                                     .refusal = aw_refuses_nothing,
                                     .cost = route_cost,
                                     .workspace_bytes = aw_needs_no_workspace,
                                     .launch = route_launch};

/* ---- Sorted, in tiles ---- */

static const char *small_refusal(const aw_facts *facts, const aw_problem *problem) {
    (void)facts;
    return aw_sort_refusal(problem);
}

static double small_cost(const aw_facts *facts, const aw_problem *problem) {
    const bool matrix_unit = aw_has_matrix_unit(facts, problem->dtype);
    const aw_rates rates = {.start_us = 22,
                            .read_tb_s = 2.85,
                            .reread_tb_s = 3.6,
                            .tflop_s = matrix_unit ? 200 : 25,
                            .tile_rows = AW_SMALL_TOKENS};
    return aw_cost_of_tiles(facts, problem, &rates);
}

static int64_t small_workspace(const aw_facts *facts, const aw_problem *problem) {
    (void)facts;
    return aw_moe_workspace(problem, AW_SMALL_TOKENS);
}

static aw_status small_launch(void *gpu, const aw_problem *problem, void *workspace,
                              aw_stream stream) {
    const aw_moe_call call = aw_moe_begin(gpu, problem, AW_SMALL_TOKENS, workspace, stream);
    return launch_block(&call);
}

const aw_kernel aw_moe_portable_64x128 = {
    .name = "moe_portable_64x128",
    .ops = AW_OP_EXPERTS | AW_OP_MOE,
    .device = AW_DEVICE_GPU,
    .tile = {.tokens = AW_SMALL_TOKENS, .features = 2 * AW_SMALL_TOKENS, .depth = 64},
    .refusal = small_refusal,
    .cost = small_cost,
    .workspace_bytes = small_workspace,
    .launch = small_launch};

static const char *large_refusal(const aw_facts *facts, const aw_problem *problem) {
    const char *reason = aw_large_tile_refusal(facts, problem->dtype);
    return reason ? reason : aw_sort_refusal(problem);
}

static double large_cost(const aw_facts *facts, const aw_problem *problem) {
    static const aw_rates rates = {.start_us = 60,
                                   .read_tb_s = 2.5,
                                   .reread_tb_s = 2.8,
                                   .tflop_s = 280,
                                   .tile_rows = AW_LARGE_TOKENS};
    return aw_cost_of_tiles(facts, problem, &rates);
}

static int64_t large_workspace(const aw_facts *facts, const aw_problem *problem) {
    (void)facts;
    return aw_moe_workspace(problem, AW_LARGE_TOKENS);
}

static aw_status large_launch(void *gpu, const aw_problem *problem, void *workspace,
                              aw_stream stream) {
    const aw_moe_call call = aw_moe_begin(gpu, problem, AW_LARGE_TOKENS, workspace, stream);
    return launch_block(&call);
}

const aw_kernel aw_moe_portable_128x256 = {
    .name = "moe_portable_128x256",
    .ops = AW_OP_EXPERTS | AW_OP_MOE,
    .device = AW_DEVICE_GPU,
    .tile = {.tokens = AW_LARGE_TOKENS, .features = 2 * AW_LARGE_TOKENS, .depth = 64},
    .refusal = large_refusal,
    .cost = large_cost,
    .workspace_bytes = large_workspace,
    .launch = large_launch};
