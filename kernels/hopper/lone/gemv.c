/* The dense product of one row on lone.cu. */
#include "core/status.h"
#include "dispatch/cost.h"
#include "hopper/lone/launch.h"

#include <math.h>

static const char *lone_refusal(const aw_device_props *props, const aw_problem *problem) {
    const char *reason = aw_decode_product_refusal(props, problem, 1);
    if (reason) {
        return reason;
    }
    return problem->product.k > AW_LONE_MOST_INPUTS
               ? "it takes a K of at most 40960"
               : aw_lone_scales_refusal(aw_weight_of_product(&problem->product));
}

static double lone_cost(const aw_device_props *props, const aw_problem *problem) {
    const aw_product p = aw_with_fewer_rows(&problem->product);
    /* Few tiles leave most SMs idle, and one block reads only so fast. */
    const double tile_bytes = AW_LONE_TILE_N * (double)p.k * aw_bytes_per_weight(p.w.dtype);
    return aw_h100.lone.linear_start_us +
           fmax(aw_own_memory_us(props, &p), tile_bytes / aw_h100.block_bytes_per_us);
}

static bool lone_fuses_norm(const aw_problem *problem, const aw_norm_desc *norm) {
    /* Not if the operands are swapped, or if a batch of weights has become more rows. */
    return problem->product.m == 1 && norm->y.shape[0] == 1 && aw_lone_fuses_norm(norm);
}

static aw_status lone_launch(void *gpu, const aw_problem *problem, void *workspace,
                             aw_stream stream) {
    (void)workspace;
    const aw_product p = aw_with_fewer_rows(&problem->product);
    aw_lone_args args = {.outputs = {p.y.data},
                         .is_bare = p.alpha == 1 && p.beta == 0 && !p.bias.data &&
                                    p.activation == AW_IDENTITY && p.y.dtype == problem->dtype &&
                                    p.y.column_stride == 1,
                         .y = aw_batch_of(p.y, 1).first,
                         .epilogue = aw_epilogue_of(&p)};
    aw_lone_begin_call(problem, aw_has_constant_weights(problem, &p), &args);
    AW_TRY(aw_lone_describe(gpu, p.x.data, aw_weight_of_product(&p), AW_LONE_TILE_N, 0, &args));
    return aw_lone_launch(gpu, AW_LONE_LINEAR, problem->dtype, 1, &args, stream);
}

const aw_kernel aw_gemv_sm90_lone = {.name = "gemv_sm90_lone",
                                     .ops = AW_OP_DENSE,
                                     .device = AW_DEVICE_GPU,
                                     .tile = {.m = 1, .n = AW_LONE_TILE_N, .k = 2 * AW_LONE_GROUP},
                                     .refusal = lone_refusal,
                                     .cost = lone_cost,
                                     .workspace_bytes = aw_needs_no_workspace,
                                     .launch = lone_launch,
                                     .fuses_norm = lone_fuses_norm,
                                     .caps = {.formats = AW_HOPPER_FORMATS,
                                              .activations = AW_GPU_ACTIVATIONS,
                                              .order = AW_HOPPER_ORDER}};
