/* Dense and grouped products on tiled.cu. */
#include "core/sizes.h"
#include "core/status.h"
#include "dispatch/cost.h"
#include "portable/common/products.h"
#include "portable/groups/launch.h"
#include "portable/pack/launch.h"
#include "portable/tiled/launch.h"

/* A copy pays if several tiles read it. Behind pointers, a factor is hoped to be aligned.
 * Quantised weights are never copied. */
static aw_staging staging_for(const aw_product *p) {
    const bool w_stays = aw_has_vector_rows(p->w, p->n) || AW_IS_QUANTISED(p->w.dtype);
    const aw_staging wanted = {aw_has_vector_rows(p->x, p->m) ? AW_NO_COPY : AW_COPY_ALONG,
                               w_stays ? AW_NO_COPY : AW_COPY_ALONG};
    const bool pays =
        (wanted.x == AW_NO_COPY || p->n > 128) && (wanted.w == AW_NO_COPY || p->m > 64);
    return pays && p->k >= 128 && p->k < 1 << 20 ? wanted : (aw_staging){0};
}

static double tiled_cost(const aw_device_props *props, const aw_problem *problem, int tile_m,
                         aw_tile_rates rates) {
    const aw_product p = aw_with_rows_of_y(&problem->product);
    const aw_staging staging = staging_for(&p);
    const bool vectors = (staging.x != AW_NO_COPY || aw_has_vector_rows(p.x, p.m)) &&
                         (staging.w != AW_NO_COPY || aw_has_vector_rows(p.w, p.n));
    return aw_staging_us(&p, staging) + aw_tiles_cost(props, &p, tile_m, 2 * tile_m, rates,
                                                      vectors ? 1 : aw_h100.tiled.scalar_slowness);
}

static int64_t tiled_workspace(const aw_device_props *props, const aw_problem *problem) {
    (void)props;
    if (problem->op == AW_OP_GROUPED) {
        return aw_groups_workspace(&problem->product, AW_SMALL_TOKENS);
    }
    const aw_product p = aw_with_rows_of_y(&problem->product);
    return aw_staging_bytes(&p, staging_for(&p));
}

static aw_status launch_dense(aw_gpu *gpu, const aw_problem *problem, int rows, void *workspace,
                              aw_stream stream) {
    aw_product p = aw_with_rows_of_y(&problem->product);
    AW_TRY(aw_stage(gpu, &p, staging_for(&p), workspace, stream));
    const aw_product_args args = aw_product_args_of(&p);
    return aw_launch_tiled(gpu, &args, rows, aw_token_tiles(&p, rows), stream);
}

static const char *small_refusal(const aw_device_props *props, const aw_problem *problem) {
    (void)props;
    return aw_tiles_refusal(problem, AW_SMALL_TOKENS, 2 * AW_SMALL_TOKENS);
}

static double small_cost(const aw_device_props *props, const aw_problem *problem) {
    const bool matrix_unit = aw_has_matrix_unit(props, problem->dtype);
    const double slowness = aw_unpacking_slowness(props, problem);
    aw_tile_rates tile = matrix_unit ? aw_h100.tiled.small : aw_h100.tiled.small_fma;
    tile.k_us *= slowness;
    tile.tflop_s /= slowness;
    if (problem->op == AW_OP_GROUPED) {
        const double read_tb_s = aw_h100.tiled.grouped_read_tb_s;
        const aw_rates rates = {aw_h100.tiled.grouped_start_us, read_tb_s, read_tb_s, tile.tflop_s};
        return aw_cost_of_tiles(props, problem, &rates, AW_SMALL_TOKENS);
    }
    return tiled_cost(props, problem, AW_SMALL_TOKENS, tile);
}

static aw_status small_launch(void *gpu, const aw_problem *problem, void *workspace,
                              aw_stream stream) {
    if (problem->op == AW_OP_DENSE) {
        return launch_dense(gpu, problem, AW_SMALL_TOKENS, workspace, stream);
    }
    const aw_product *p = &problem->product;
    aw_groups_args groups;
    AW_TRY(aw_plan_groups(gpu, p, AW_SMALL_TOKENS, workspace, stream, &groups));
    aw_product_args args = aw_product_args_of(p);
    args.plan = groups.plan;
    return aw_launch_tiled(gpu, &args, AW_SMALL_TOKENS, aw_most_group_tiles(p, AW_SMALL_TOKENS),
                           stream);
}

const aw_kernel aw_gemm_portable_64x128 = {
    .name = "gemm_portable_64x128",
    .ops = AW_OP_DENSE | AW_OP_GROUPED,
    .device = AW_DEVICE_GPU,
    .tile = {.m = AW_SMALL_TOKENS, .n = 2 * AW_SMALL_TOKENS, .k = 64},
    .refusal = small_refusal,
    .cost = small_cost,
    .workspace_bytes = tiled_workspace,
    .launch = small_launch,
    .caps = {.formats = AW_PORTABLE_FORMATS,
             .activations = AW_GPU_ACTIVATIONS,
             .order = AW_PORTABLE_ORDER}};

static const char *large_refusal(const aw_device_props *props, const aw_problem *problem) {
    const char *reason = aw_large_tile_refusal(props, problem->dtype);
    return reason ? reason : aw_tiles_refusal(problem, AW_LARGE_TOKENS, 2 * AW_LARGE_TOKENS);
}

static double large_cost(const aw_device_props *props, const aw_problem *problem) {
    return tiled_cost(props, problem, AW_LARGE_TOKENS, aw_h100.tiled.large);
}

static aw_status large_launch(void *gpu, const aw_problem *problem, void *workspace,
                              aw_stream stream) {
    return launch_dense(gpu, problem, AW_LARGE_TOKENS, workspace, stream);
}

const aw_kernel aw_gemm_portable_128x256 = {
    .name = "gemm_portable_128x256",
    .ops = AW_OP_DENSE,
    .device = AW_DEVICE_GPU,
    .tile = {.m = AW_LARGE_TOKENS, .n = 2 * AW_LARGE_TOKENS, .k = 64},
    .refusal = large_refusal,
    .cost = large_cost,
    .workspace_bytes = tiled_workspace,
    .launch = large_launch,
    .caps = {.activations = AW_GPU_ACTIVATIONS, .order = AW_PORTABLE_ORDER}};
