/* The MoE block of many tokens on grouped.cu, after a sort. */
#include "core/sizes.h"
#include "core/status.h"
#include "dispatch/cost.h"
#include "dispatch/plan.h"
#include "hopper/dense/launch.h"
#include "hopper/grouped/launch.h"
#include "portable/common/moe_call.h"

enum {
    SUM_ROUNDS = 4, /* the most in a job, so that blocks finish together */
    LAG_JOBS = 3,   /* for each block, between a job and those it needs, so that it seldom waits */
    MOST_PASSES = 4
};

static const aw_grouped_config *config_of(const aw_problem *problem, aw_tile_size size) {
    return aw_grouped_config_for(size, aw_weight_dtype(problem));
}

/* Where the routes' outputs would not fit a workspace, down and the sum take y's columns in several
 * passes. Cutting the tokens instead would read all the weights again for each part. */
static aw_moe_cuts cuts_of(const aw_problem *problem, aw_tile_size size) {
    aw_moe_cuts cuts = {config_of(problem, size)->tile_m, problem->hidden};
    for (int passes = 2;
         passes <= MOST_PASSES && aw_moe_workspace(problem, cuts) > AW_MOST_ALIGNED_WORKSPACE;
         passes++) {
        cuts.pass_columns =
            aw_min(aw_round_up(aw_ceil_div(problem->hidden, passes), AW_STRIP_N), problem->hidden);
    }
    return cuts;
}

static aw_weight some_rows(aw_weight weight, int64_t first, int64_t count) {
    return weight.rows == 0 ? weight
                            : (aw_weight){aw_weights_from(weight.view, 0, first), weight.count,
                                          count, weight.columns};
}

static void skip_columns(aw_view *view, int64_t count) {
    if (view->data) {
        view->data += count * aw_dtype_bytes(view->dtype);
    }
}

/* The call as if y had only these columns, for down and the sum. Its problem is `part`. */
static aw_moe_call pass_of(aw_moe_call call, int64_t first, int64_t count, aw_problem *part) {
    *part = *call.problem;
    part->hidden = count;
    part->routed.down = some_rows(part->routed.down, first, count);
    part->shared.down = some_rows(part->shared.down, first, count);
    aw_floats *bias = &part->routed.down_bias;
    if (bias->data) {
        bias->data += first * bias->column_stride * aw_dtype_bytes(bias->dtype);
    }
    call.problem = part;
    skip_columns(&call.shared_outputs, first);
    skip_columns(&call.result, first);
    return call;
}

static aw_status launch_logits(const aw_moe_call *call) {
    const aw_problem *problem = call->problem;
    if (aw_has_wide_router(problem)) {
        return aw_moe_logits(call);
    }
    const aw_product logits = aw_logits_product(call);
    return aw_launch_hopper_gemm(call->gpu, &logits, problem->constant_weights, call->stream);
}

/* The strips in an N slice, or 0 if the rows cannot stay in L2 however they are cut. Half of L2
 * counts, because both its partitions hold what every block reads. */
static int64_t cached_slice_strips(const aw_device_props *props, const aw_problem *problem) {
    const int64_t rows = problem->tokens * (problem->top_k + (problem->shared_width > 0));
    const int64_t strip_bytes = rows * AW_STRIP_N * 2;
    const int64_t row_strips = aw_ceil_div(problem->hidden, AW_STRIP_N);
    const int64_t room = props->cache_bytes / 2;
    if (row_strips * strip_bytes <= room / 2) {
        return row_strips;
    }
    /* One slice is summed while the next is written, and each reads all the activations. */
    const int64_t strips = aw_max(room / 6 / strip_bytes, aw_ceil_div(row_strips, AW_MAX_N_SLICES));
    return rows * problem->width * 2 + 2 * strips * strip_bytes <= room ? strips : 0;
}

static void cut_n_slices(const aw_moe_call *call, const aw_grouped_config *config,
                         aw_grouped_args *args) {
    const aw_problem *problem = call->problem;
    const int processors = aw_gpu_props(call->gpu)->processors;
    const int64_t row_strips = aw_ceil_div(problem->hidden, AW_STRIP_N);
    const int64_t cached_strips = cached_slice_strips(aw_gpu_props(call->gpu), problem);
    const int64_t slice_strips = cached_strips > 0 ? cached_strips : row_strips;
    args->keep_rows = cached_strips > 0;
    const int64_t strips = problem->tokens * slice_strips;
    const int64_t round_strips = (int64_t)config->consumers * 4 * AW_WARP_STRIPS;
    args->n_slices = (int32_t)aw_ceil_div(row_strips, slice_strips);
    args->slice_n = (int32_t)slice_strips * AW_STRIP_N;
    args->job_strips =
        (int32_t)(round_strips *
                  aw_min(SUM_ROUNDS, aw_ceil_div(strips, round_strips * processors)));
    args->sum_jobs = (int32_t)aw_ceil_div(strips, args->job_strips);
    args->sum_lag = LAG_JOBS * processors;
    args->drop_rows =
        (call->outputs.row_stride | call->shared_outputs.row_stride | problem->hidden) %
                AW_CHUNK_COLUMNS ==
            0 &&
        call->result.data != call->shared_outputs.data;
}

/* The routed experts' first product, or the shared one's. */
static aw_status describe_gate_up(const aw_moe_call *call, const aw_grouped_config *config,
                                  bool shared, aw_grouped_args *args) {
    const aw_problem *problem = call->problem;
    const aw_mlp *mlp = shared ? &problem->shared : &problem->routed;
    const int gate_up = shared ? AW_SHARED_GATE_UP : AW_GATE_UP;
    const bool ungated = mlp->gating.ungated;
    args->gatings[shared] = mlp->gating;
    AW_TRY(aw_describe_grouped(call->gpu, config, args, gate_up,
                               ungated ? AW_STORE_UNGATED : AW_STORE_GATED, aw_view_of(&problem->x),
                               mlp->gate, shared ? call->shared_activations : call->activations));
    if (ungated) {
        return AW_OK;
    }
    args->products[gate_up].second_source = AW_GROUPED_PRODUCTS + shared;
    args->products[gate_up].second_row = 0;
    return aw_encode_grouped(call->gpu, config, mlp->up,
                             &args->weights[AW_GROUPED_PRODUCTS + shared]);
}

static aw_status describe_shared_down(const aw_moe_call *call, const aw_grouped_config *config,
                                      aw_grouped_args *args) {
    return aw_describe_grouped(call->gpu, config, args, AW_SHARED_DOWN, AW_STORE_ROWS,
                               call->shared_activations, call->problem->shared.down,
                               call->shared_outputs);
}

static bool shared_runs_alone(const aw_problem *problem) {
    return problem->shared_width > 0 &&
           (aw_shared_runs_first(problem) ||
            problem->shared.gate.view.dtype != problem->routed.gate.view.dtype);
}

/* Its tile_m is never less than the routed experts', so their counters are enough. */
static aw_status launch_shared_alone(const aw_moe_call *call, aw_tile_size size) {
    const aw_problem *problem = call->problem;
    const aw_grouped_config *config = aw_grouped_config_for(size, problem->shared.gate.view.dtype);
    aw_grouped_args args = {.counters = call->counters,
                            .tokens = (int32_t)problem->tokens,
                            .n_slices = 1,
                            .slice_n = (int32_t)aw_round_up(problem->hidden, AW_STRIP_N)};
    AW_TRY(describe_gate_up(call, config, true, &args));
    AW_TRY(describe_shared_down(call, config, &args));
    return aw_launch_grouped(call->gpu, config, problem->dtype, &args, call->stream);
}

/* Down and the sum for some columns of y, and with the first of them gate-up. */
static aw_status launch_pass(const aw_moe_call *whole, const aw_grouped_config *config,
                             int64_t pass, int64_t pass_columns) {
    const int64_t first = pass * pass_columns;
    aw_problem part;
    const aw_moe_call call =
        pass_of(*whole, first, aw_min(pass_columns, whole->problem->hidden - first), &part);
    const int64_t set = aw_dense_counters(&part, config->tile_m);
    aw_grouped_args args = {.plan = call.plan,
                            .sum = aw_moe_sum_of(&call),
                            .counters =
                                call.counters + (pass == 0 ? set : call.counter_count - pass * set),
                            .tokens = (int32_t)part.tokens,
                            .lag = AW_RUN_TILES,
                            .route_weights = call.routes.weights,
                            .down_bias = part.routed.down_bias};
    cut_n_slices(&call, config, &args);
    const bool with_shared = part.shared_width > 0 && !shared_runs_alone(&part);
    if (pass == 0) {
        AW_TRY(describe_gate_up(whole, config, false, &args));
        AW_TRY(with_shared ? describe_gate_up(whole, config, true, &args) : AW_OK);
        args.lag += LAG_JOBS * aw_gpu_props(call.gpu)->processors / args.products[AW_GATE_UP].jobs;
    }
    AW_TRY(aw_describe_grouped(call.gpu, config, &args, AW_DOWN, AW_STORE_ROWS, call.activations,
                               part.routed.down, call.outputs));
    AW_TRY(with_shared ? describe_shared_down(&call, config, &args) : AW_OK);
    return aw_launch_grouped(call.gpu, config, part.dtype, &args, call.stream);
}

static aw_status launch_block(aw_gpu *gpu, const aw_problem *problem, aw_tile_size size,
                              void *workspace, aw_stream stream) {
    const aw_moe_cuts cuts = cuts_of(problem, size);
    const aw_moe_call call = aw_moe_begin(gpu, problem, cuts, workspace, stream);
    if (problem->op == AW_OP_MOE) {
        AW_TRY(launch_logits(&call));
        AW_TRY(aw_moe_route(&call));
    }
    AW_TRY(aw_moe_sort(&call));
    if (shared_runs_alone(problem)) {
        AW_TRY(launch_shared_alone(&call, size));
    }
    for (int64_t pass = 0; pass * cuts.pass_columns < problem->hidden; pass++) {
        AW_TRY(launch_pass(&call, config_of(problem, size), pass, cuts.pass_columns));
    }
    return aw_moe_end(&call);
}

static const char *grouped_refusal(const aw_device_props *props, const aw_problem *problem) {
    const char *reason = aw_hopper_moe_refusal(props, problem);
    if (reason) {
        return reason;
    }
    if (!aw_view_of(&problem->y).vectors) {
        return "the rows of y are not contiguous and aligned to 16 bytes";
    }
    return aw_sort_refusal(problem);
}

/* Passes count as needing all the room there is, since more tokens must never need less. */
static int64_t block_workspace(const aw_problem *problem, aw_tile_size size) {
    const aw_moe_cuts cuts = cuts_of(problem, size);
    const int64_t least = cuts.pass_columns < problem->hidden ? AW_MOST_ALIGNED_WORKSPACE : 0;
    return aw_max(aw_moe_workspace(problem, cuts), least);
}

AW_GROUPED_KERNELS(moe, AW_OP_EXPERTS | AW_OP_MOE, grouped_refusal, block_workspace, launch_block);
