/* The router's product as a step of an MoE call, where its kernel cannot do it. */
#include "core/sizes.h"
#include "core/status.h"
#include "portable/common/moe_call.h"
#include "portable/logits/args.h"

extern const aw_kernel aw_gemv_portable_direct, aw_gemm_portable_simt;

static aw_matrices_view dense_floats(char *data, int64_t columns) {
    return (aw_matrices_view){
        .data = data, .dtype = AW_F32, .row_stride = columns, .column_stride = 1};
}

aw_product aw_logits_product(const aw_moe_call *call) {
    const aw_problem *problem = call->problem;
    return (aw_product){.batch = 1,
                        .m = problem->tokens,
                        .n = problem->global_experts,
                        .k = problem->hidden,
                        .x = aw_matrices_of(&problem->router.x),
                        .w = problem->router.weight.view,
                        .y = dense_floats(call->logits.data, call->logits.row_stride),
                        .alpha = 1};
}

static aw_status widen(const aw_moe_call *call) {
    const aw_problem *problem = call->problem;
    const aw_widen_args args = {.x = aw_view_of(&problem->router.x),
                                .widened = (float *)call->widened,
                                .rows = (int32_t)problem->tokens,
                                .columns = (int32_t)problem->hidden};
    const aw_launch launch = {.entry = aw_typed_entry(AW_ENTRY_widen_bf16, problem->dtype),
                              .blocks =
                                  aw_ceil_div(problem->tokens * problem->hidden, AW_BLOCK_THREADS),
                              .threads = AW_BLOCK_THREADS,
                              .pdl = true};
    return aw_gpu_launch(call->gpu, &launch, &args, call->stream);
}

/* The logits fit a workspace, so neither has too many blocks. */
static const aw_kernel *kernel_for(const aw_device_props *props, const aw_problem *logits) {
    const aw_kernel *few = &aw_gemv_portable_direct;
    const aw_kernel *many = &aw_gemm_portable_simt;
    if (logits->invariant) {
        /* With so few features, tiles would cost decode far more than warps cost prefill. But a
         * warp's order holds only while every row of x is aligned. */
        return logits->product.k * aw_dtype_bytes(logits->dtype) % 16 == 0 ? few : many;
    }
    return few->cost(props, logits) < many->cost(props, logits) ? few : many;
}

aw_status aw_moe_logits(const aw_moe_call *call) {
    aw_problem logits = {.op = AW_OP_DENSE,
                         .invariant = call->problem->invariant,
                         .dtype = call->problem->router.weight.view.dtype,
                         .product = aw_logits_product(call)};
    if (aw_has_wide_router(call->problem)) {
        AW_TRY(widen(call));
        logits.product.x = dense_floats(call->widened, logits.product.k);
    }
    return kernel_for(aw_gpu_props(call->gpu), &logits)
        ->launch(call->gpu, &logits, NULL, call->stream);
}
