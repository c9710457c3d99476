/* The last step of an MoE call in fp16. */
#include "core/sizes.h"
#include "core/weights.h"
#include "portable/common/moe_call.h"
#include "portable/overflow/args.h"

static aw_expert_weights weights_of(const aw_mlp *mlp) {
    return (aw_expert_weights){aw_stack_of(&mlp->gate), aw_stack_of(&mlp->up),
                               aw_stack_of(&mlp->down), mlp->gating,
                               mlp->down_bias,          (int32_t)mlp->gate.rows};
}

aw_status aw_moe_end(const aw_moe_call *call) {
    const aw_problem *p = call->problem;
    if (p->dtype != AW_F16) {
        return AW_OK;
    }
    const aw_overflow_args args = {.routes = call->routes,
                                   .x = aw_view_of(&p->x),
                                   .result = call->result,
                                   .y = aw_view_of(&p->y),
                                   .routed = weights_of(&p->routed),
                                   .shared = weights_of(&p->shared),
                                   .gate_logits = call->gate_logits,
                                   .hidden = (int32_t)p->hidden};
    const int warps = AW_BLOCK_THREADS / aw_gpu_props(call->gpu)->warp_lanes;
    const aw_launch launch = {.entry = AW_ENTRY_redo_overflow_f16,
                              .blocks = aw_ceil_div(p->tokens, warps),
                              .threads = AW_BLOCK_THREADS,
                              .pdl = true};
    return aw_gpu_launch(call->gpu, &launch, &args, call->stream);
}
