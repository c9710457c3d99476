/* The Hopper row for a few tokens: kernels/hopper/stream.cu. */
#include "base/sizes.h"
#include "base/status.h"
#include "gpu/cost.h"
#include "gpu/moe_steps.h"
#include "gpu/rows.h"
#include "gpu/stream_launch.h"

#include <math.h>

enum {
    SM_SHARED_BYTES = 228 * 1024,
    BLOCK_OVERHEAD_BYTES = AW_STREAM_STATIC_BYTES + 1024, /* the driver keeps 1 KiB a block */
    MOST_PARTS = 2 * AW_STREAM_WARPS,
    /* Beyond this, a routing kernel is quicker than each block routing for itself. */
    SELF_ROUTED_TOKENS = 2 * AW_STREAM_WARPS
};

static int64_t pass_count(const aw_problem *problem) {
    return aw_ceil_div(problem->tokens, AW_STREAM_TOKENS);
}

static aw_status launch_router(const aw_moe_call *call, aw_stream_args *args) {
    const aw_problem *problem = call->problem;
    const aw_view x = aw_view_of(&problem->x);
    const int gates = args->gate_logits.data != NULL;
    args->products[0] = aw_stream_product_of(x, call->logits, problem->global_experts,
                                             problem->hidden, AW_STREAM_WARPS);
    args->products[1] =
        aw_stream_product_of(x, args->gate_logits, gates, problem->hidden, AW_STREAM_WARPS);
    const int step_chunks = args->products[0].step_chunks;
    AW_TRY(
        aw_stream_encode(call->gpu, aw_weight_view(&problem->router), step_chunks, &args->maps[0]));
    AW_TRY(aw_stream_encode(call->gpu, aw_weight_view(&problem->shared_gate), step_chunks,
                            &args->maps[1]));
    const int64_t pass_tiles = aw_ceil_div(problem->global_experts, AW_STREAM_ROWS) + gates;
    return aw_stream_launch(call->gpu, aw_typed_entry(AW_ENTRY_stream_router_bf16, problem->dtype),
                            pass_count(problem) * pass_tiles, AW_STREAM_WARPS, AW_SPLIT_PARTIALS,
                            args, call->stream);
}

static aw_status launch_gate_up(const aw_moe_call *call, aw_stream_args *args) {
    const aw_problem *problem = call->problem;
    const aw_view x = aw_view_of(&problem->x);
    args->products[0] = aw_stream_product_of(x, call->activations, problem->width, problem->hidden,
                                             AW_STREAM_WARPS);
    args->products[1] = aw_stream_product_of(x, call->shared_activations, problem->shared_width,
                                             problem->hidden, AW_STREAM_WARPS);
    const int step_chunks = args->products[0].step_chunks;
    AW_TRY(aw_stream_encode(call->gpu, aw_weight_view(&problem->gate_up), step_chunks,
                            &args->maps[0]));
    AW_TRY(aw_stream_encode(call->gpu, aw_weight_view(&problem->shared_gate_proj), step_chunks,
                            &args->maps[1]));
    AW_TRY(aw_stream_encode(call->gpu, aw_weight_view(&problem->shared_up_proj), step_chunks,
                            &args->maps[2]));
    const int64_t most_features = problem->tokens * problem->top_k * problem->width +
                                  pass_count(problem) * problem->shared_width;
    return aw_stream_launch(call->gpu, aw_typed_entry(AW_ENTRY_stream_gate_up_bf16, problem->dtype),
                            most_features / 8, AW_STREAM_WARPS, AW_SPLIT_PARTIALS, args,
                            call->stream);
}

/* Parts keep all warps busy when there are few experts, but need no more partial sums than gate-up
 * has. Returns their number. */
static int64_t split_down(const aw_problem *problem, aw_stream_product products[2]) {
    for (int32_t part_chunks = AW_STREAM_CHUNKS;; part_chunks *= 2) {
        int32_t most_parts = 0;
        for (int i = 0; i < 2; i++) {
            products[i].part_chunks = part_chunks;
            products[i].parts = (int32_t)aw_ceil_div(products[i].chunks, part_chunks);
            most_parts = (int32_t)aw_max(most_parts, products[i].parts);
        }
        const int64_t partials =
            problem->tokens * (problem->top_k * products[0].parts + products[1].parts);
        if (most_parts == 1 || (most_parts <= MOST_PARTS && partials <= AW_SPLIT_PARTIALS)) {
            return partials;
        }
    }
}

static aw_status launch_down(const aw_moe_call *call, aw_stream_args *args) {
    const aw_problem *problem = call->problem;
    aw_stream_product *products = args->products;
    products[0] =
        aw_stream_product_of(call->activations, args->y, problem->hidden, problem->width, 1);
    products[1] = aw_stream_product_of(call->shared_activations, args->y,
                                       problem->shared_width > 0 ? problem->hidden : 0,
                                       problem->shared_width, 1);
    AW_TRY(aw_stream_encode(call->gpu, aw_weight_view(&problem->down), products[0].step_chunks,
                            &args->maps[0]));
    AW_TRY(aw_stream_encode(call->gpu, aw_weight_view(&problem->shared_down_proj),
                            products[1].step_chunks, &args->maps[1]));
    const int64_t partials = split_down(problem, products);
    /* As many warps as have work and fit beside a block of gate-up. */
    const int room = SM_SHARED_BYTES - 2 * BLOCK_OVERHEAD_BYTES -
                     aw_stream_shared_bytes(AW_STREAM_WARPS, AW_SPLIT_PARTIALS + partials);
    const int64_t warps =
        aw_min(aw_min(room / AW_STREAM_SLOT_BYTES, partials), AW_STREAM_DOWN_WARPS);
    return aw_stream_launch(call->gpu, aw_typed_entry(AW_ENTRY_stream_down_bf16, problem->dtype),
                            problem->hidden / AW_STREAM_ROWS, aw_max(warps, AW_STREAM_WARPS),
                            partials, args, call->stream);
}

static aw_status stream_launch(void *gpu, const aw_problem *problem, void *workspace,
                               aw_stream stream) {
    const aw_moe_call call = aw_decode_begin(gpu, problem, workspace, stream);
    aw_stream_args args = {.routes = aw_routes_of(problem),
                           .y = aw_view_of(&problem->y),
                           .renormalize = problem->renormalize,
                           .constant_weights = problem->constant_weights};
    if (problem->op == AW_OP_MOE) {
        if (call.gate_logits) {
            args.gate_logits = aw_dense_view((char *)call.gate_logits, AW_F32, 1);
        }
        AW_TRY(launch_router(&call, &args));
        if (problem->tokens <= SELF_ROUTED_TOKENS) {
            args.logits = call.logits;
        } else {
            args.routes = call.routes;
            AW_TRY(aw_moe_route(&call));
        }
    }
    AW_TRY(launch_gate_up(&call, &args));
    return launch_down(&call, &args);
}

static const char *stream_refusal(const aw_facts *facts, const aw_problem *problem) {
    const char *reason = aw_hopper_moe_refusal(facts, problem);
    if (reason) {
        return reason;
    }
    if ((problem->hidden | problem->width | problem->shared_width) % AW_CHUNK_COLUMNS != 0) {
        return "the hidden size or an expert's width is not a multiple of 64";
    }
    if (problem->tokens * problem->top_k > AW_STREAM_MAX_ROUTES) {
        return "it takes at most 256 routes";
    }
    return problem->experts > AW_STREAM_MAX_EXPERTS ? "it takes at most 1024 experts" : NULL;
}

static double stream_cost(const aw_facts *facts, const aw_problem *problem) {
    static const aw_rates rates = {.start_us = 5,
                                   .read_tb_s = 3.1,
                                   .reread_tb_s = 3.1,
                                   .tflop_s = 40,
                                   .tile_rows = AW_STREAM_TOKENS};
    /* Down has a block for each 16 columns, and one block reads only so fast. In a round with few
     * of them, memory is partly idle. */
    const double block_bytes =
        2.0 * AW_STREAM_ROWS *
        (aw_experts_used(problem) * (double)problem->width + (double)problem->shared_width);
    const double last_blocks =
        (double)((problem->hidden / AW_STREAM_ROWS - 1) % facts->processors + 1);
    return aw_cost_of_tiles(facts, problem, &rates) +
           fmax(0, block_bytes / 5e4 - last_blocks * block_bytes / 3.1e6);
}

const aw_kernel aw_moe_sm90_stream = {.name = "moe_sm90_stream",
                                      .ops = AW_OP_EXPERTS | AW_OP_MOE,
                                      .device = AW_DEVICE_GPU,
                                      .tile = {.tokens = AW_STREAM_TOKENS,
                                               .features = AW_CHUNK_COLUMNS,
                                               .depth = AW_STREAM_CHUNKS * AW_CHUNK_COLUMNS},
                                      .refusal = stream_refusal,
                                      .cost = stream_cost,
                                      .workspace_bytes = aw_decode_workspace,
                                      .launch = stream_launch};
