/* The Hopper rows for a grouped product: kernels/hopper/grouped.cu, after a plan. */
#include "base/sizes.h"
#include "base/status.h"
#include "gpu/grouped_launch.h"
#include "gpu/groups.h"
#include "gpu/rows.h"

static const char *grouped_refusal(const aw_facts *facts, const aw_problem *problem) {
    const aw_product *p = &problem->product;
    const char *reason = aw_hopper_refusal(facts, problem);
    if (reason) {
        return reason;
    }
    if (p->y.dtype == AW_F32) {
        return "it writes only bf16 and fp16";
    }
    if ((p->n | p->k) % 8 != 0 || p->k == 0 || p->k >= 1 << 30) {
        return "N or K is not a multiple of 8, below 2^30";
    }
    if (aw_most_group_tiles(p, AW_SCALED_NARROW_TOKENS) * aw_ceil_div(p->n, AW_CONSUMER_ROWS) >=
        1 << 30) {
        return "it would need too many tiles";
    }
    const bool shared_weights = p->batch > 1 && p->w.batch_stride == 0;
    return aw_suits_tma(p->x, p->m) && aw_suits_tma(p->y, p->m) && !shared_weights
               ? aw_hopper_weights_refusal(aw_stack_of_product(p))
               : "a matrix's rows are not contiguous, aligned to 16 bytes and under 4 GiB apart";
}

static aw_status launch_with(aw_gpu *gpu, const aw_geometry *shape, const aw_problem *problem,
                             void *workspace, aw_stream stream) {
    const aw_product *p = &problem->product;
    aw_groups_args groups;
    AW_TRY(aw_plan_groups(gpu, p, shape->rates.tile_rows, workspace, stream, &groups));
    aw_grouped_args args = {.plan = groups.plan,
                            .sum = {.routes = {.top_k = 1}},
                            .counters = groups.zeroed,
                            .bands = 1,
                            .band_features = (int32_t)p->n,
                            .keep_rows = p->m * (p->n + p->k) * 2 < aw_gpu_facts(gpu)->cache_bytes};
    AW_TRY(aw_describe_grouped(gpu, shape, &args, AW_GATE_UP, AW_STORE_ROWS,
                               aw_batch_of(p->x, p->m).first, aw_stack_of_product(p),
                               aw_batch_of(p->y, p->m).first));
    return aw_launch_grouped(gpu, shape, problem->dtype, &args, stream);
}

#define DEFINE_ROW(row, breadth, tile_tokens, consumers)                                           \
    static double row##_cost(const aw_facts *facts, const aw_problem *problem) {                   \
        (void)facts;                                                                               \
        return aw_cost_of_tiles(facts, problem,                                                    \
                                &aw_geometry_for(breadth, problem->product.w.dtype)->rates);       \
    }                                                                                              \
    static int64_t row##_workspace(const aw_facts *facts, const aw_problem *problem) {             \
        (void)facts;                                                                               \
        return aw_groups_workspace(                                                                \
            &problem->product,                                                                     \
            aw_geometry_for(breadth, problem->product.w.dtype)->rates.tile_rows);                  \
    }                                                                                              \
    static aw_status row##_launch(void *gpu, const aw_problem *problem, void *workspace,           \
                                  aw_stream stream) {                                              \
        return launch_with(gpu, aw_geometry_for(breadth, problem->product.w.dtype), problem,       \
                           workspace, stream);                                                     \
    }                                                                                              \
    const aw_kernel aw_##row = {                                                                   \
        .name = #row,                                                                              \
        .ops = AW_OP_GROUPED,                                                                      \
        .device = AW_DEVICE_GPU,                                                                   \
        .tile = {tile_tokens, (consumers)*AW_CONSUMER_ROWS, AW_CHUNK_COLUMNS},                     \
        .refusal = grouped_refusal,                                                                \
        .cost = row##_cost,                                                                        \
        .workspace_bytes = row##_workspace,                                                        \
        .launch = row##_launch,                                                                    \
        .quantised = true}

DEFINE_ROW(grouped_sm90_64x128, AW_NARROW, AW_NARROW_TOKENS, AW_NARROW_CONSUMERS);
DEFINE_ROW(grouped_sm90_176x256, AW_WIDE, AW_WIDE_TOKENS, AW_WIDE_CONSUMERS);
