/* The MoE block of many tokens on the grouped kernel, after a sort. */
#include "core/sizes.h"
#include "core/status.h"
#include "dispatch/cost.h"
#include "dispatch/plan.h"
#include "hopper/dense/launch.h"
#include "hopper/grouped/launch.h"
#include "hopper/round/launch.h"
#include "portable/common/moe_call.h"

enum {
    SUM_ROUNDS = 4, /* the most in a job, so that blocks finish together */
    LAG_JOBS = 3,   /* for each block, between a job and those it needs, so that it seldom waits */
    MOST_PASSES = 4
};

/* Where the routes' outputs would not fit a workspace, down and the sum take y's columns in several
 * passes. Cutting the tokens instead would read all the weights again for each part. */
static aw_moe_cuts cuts_of(const aw_problem *problem, const aw_grouped_config *config) {
    aw_moe_cuts cuts = {config->tile_m, problem->hidden, config->rounds};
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
    return aw_launch_hopper_gemm(call->gpu, problem, &logits, call->stream);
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

/* The rows that a product reads or writes: in W8A8, FP8 in the first part of their room. */
static aw_rounded rows_in(const aw_grouped_config *config, aw_view room, int64_t rows,
                          int64_t columns) {
    return config->rounds ? aw_rounded_at(room.data, rows, columns) : (aw_rounded){.numbers = room};
}

static aw_rounded x_of(const aw_moe_call *call, const aw_grouped_config *config) {
    const aw_problem *p = call->problem;
    return config->rounds ? aw_rounded_at(call->rounded_x, p->tokens, p->hidden)
                          : (aw_rounded){.numbers = aw_view_of(&p->x)};
}

static aw_rounded activations_of(const aw_moe_call *call, const aw_grouped_config *config,
                                 bool shared) {
    const aw_problem *p = call->problem;
    return shared ? rows_in(config, call->shared_activations, p->tokens, p->shared_width)
                  : rows_in(config, call->activations, p->tokens * p->top_k, p->width);
}

/* The routed experts' first product, or the shared one's. */
static aw_status describe_gate_up(const aw_moe_call *call, const aw_grouped_config *config,
                                  bool shared, aw_grouped_args *args) {
    const aw_problem *problem = call->problem;
    const aw_mlp *mlp = shared ? &problem->shared : &problem->routed;
    const int gate_up = shared ? AW_SHARED_GATE_UP : AW_GATE_UP;
    const bool ungated = mlp->gating.ungated;
    const aw_rounded x = x_of(call, config);
    const aw_rounded activations = activations_of(call, config, shared);
    args->gatings[shared] = mlp->gating;
    AW_TRY(aw_describe_grouped(call->gpu, config, args, gate_up,
                               ungated ? AW_STORE_UNGATED : AW_STORE_GATED, x.numbers, mlp->gate,
                               activations.numbers));
    aw_grouped_product *product = &args->products[gate_up];
    product->input_scales = x.scales;
    product->output_scales = activations.scales;
    product->static_scale = shared ? NULL : problem->fp8.down_scale.data;
    if (ungated) {
        return AW_OK;
    }
    product->second_source = AW_GROUPED_PRODUCTS + shared;
    product->second_row = 0;
    return aw_encode_grouped(call->gpu, config, mlp->up,
                             &args->weights[AW_GROUPED_PRODUCTS + shared]);
}

static aw_status describe_down(const aw_moe_call *call, const aw_grouped_config *config,
                               bool shared, aw_grouped_args *args) {
    const aw_mlp *mlp = shared ? &call->problem->shared : &call->problem->routed;
    const int down = shared ? AW_SHARED_DOWN : AW_DOWN;
    const aw_rounded activations = activations_of(call, config, shared);
    AW_TRY(aw_describe_grouped(call->gpu, config, args, down, AW_STORE_ROWS, activations.numbers,
                               mlp->down, shared ? call->shared_outputs : call->outputs));
    args->products[down].input_scales = activations.scales;
    return AW_OK;
}

static bool shared_runs_alone(const aw_problem *problem) {
    return problem->shared_width > 0 &&
           (aw_shared_runs_first(problem) ||
            problem->shared.gate.view.dtype != problem->routed.gate.view.dtype);
}

/* Its tile_m is never less than the routed experts', so their counters are enough. */
static aw_status launch_shared_alone(const aw_moe_call *call, const aw_grouped_config *routed) {
    const aw_problem *problem = call->problem;
    const aw_dtype format = problem->shared.gate.view.dtype;
    const aw_grouped_config *config =
        format == aw_weight_dtype(problem)
            ? routed
            : aw_grouped_config_for(routed->tile_m <= AW_NARROW_TILE_M ? AW_NARROW : AW_WIDE,
                                    format);
    aw_grouped_args args = {.counters = call->counters,
                            .tokens = (int32_t)problem->tokens,
                            .n_slices = 1,
                            .slice_n = (int32_t)aw_round_up(problem->hidden, AW_STRIP_N)};
    AW_TRY(describe_gate_up(call, config, true, &args));
    AW_TRY(describe_down(call, config, true, &args));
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
    AW_TRY(describe_down(&call, config, false, &args));
    AW_TRY(with_shared ? describe_down(&call, config, true, &args) : AW_OK);
    return aw_launch_grouped(call.gpu, config, part.dtype, &args, call.stream);
}

static aw_status launch_block(aw_gpu *gpu, const aw_problem *problem,
                              const aw_grouped_config *config, void *workspace, aw_stream stream) {
    const aw_moe_cuts cuts = cuts_of(problem, config);
    const aw_moe_call call = aw_moe_begin(gpu, problem, cuts, workspace, stream);
    if (problem->op == AW_OP_MOE) {
        AW_TRY(launch_logits(&call));
        AW_TRY(aw_moe_route(&call));
    }
    AW_TRY(aw_moe_sort(&call));
    if (config->rounds) {
        const aw_rounded x = x_of(&call, config);
        AW_TRY(aw_round_to_fp8(gpu, &problem->fp8, aw_view_of(&problem->x), &x, true, stream));
    }
    if (shared_runs_alone(problem)) {
        AW_TRY(launch_shared_alone(&call, config));
    }
    for (int64_t pass = 0; pass * cuts.pass_columns < problem->hidden; pass++) {
        AW_TRY(launch_pass(&call, config, pass, cuts.pass_columns));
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
static int64_t block_workspace(const aw_problem *problem, const aw_grouped_config *config) {
    const aw_moe_cuts cuts = cuts_of(problem, config);
    const int64_t least = cuts.pass_columns < problem->hidden ? AW_MOST_ALIGNED_WORKSPACE : 0;
    return aw_max(aw_moe_workspace(problem, cuts), least);
}

AW_GROUPED_KERNELS(moe, AW_OP_EXPERTS | AW_OP_MOE, grouped_refusal, block_workspace, launch_block);

static const char *w8a8_mlp_refusal(const aw_mlp *mlp) {
    const aw_weight *weights[] = {&mlp->gate, aw_second_matrix(mlp), &mlp->down};
    const char *reason = NULL;
    for (int i = 0; i < 3 && !reason && mlp->gate.view.dtype == AW_F8_E4M3; i++) {
        reason = aw_w8a8_refusal(weights[i]);
    }
    return reason;
}

static const char *w8a8_refusal(const aw_device_props *props, const aw_problem *problem) {
    const char *reason = grouped_refusal(props, problem);
    reason = reason ? reason : w8a8_mlp_refusal(&problem->routed);
    return reason ? reason : w8a8_mlp_refusal(&problem->shared);
}

static double w8a8_cost(const aw_device_props *props, const aw_problem *problem) {
    return aw_grouped_cost(props, problem, &aw_h100.grouped_w8a8, &aw_w8a8_config);
}

static int64_t w8a8_workspace(const aw_device_props *props, const aw_problem *problem) {
    (void)props;
    return block_workspace(problem, &aw_w8a8_config);
}

static aw_status w8a8_launch(void *gpu, const aw_problem *problem, void *workspace,
                             aw_stream stream) {
    return launch_block(gpu, problem, &aw_w8a8_config, workspace, stream);
}

const aw_kernel aw_moe_sm90_w8a8 = {
    .name = "moe_sm90_w8a8",
    .ops = AW_OP_EXPERTS | AW_OP_MOE,
    .device = AW_DEVICE_GPU,
    .tile = {AW_W8A8_TILE_M, AW_SCALED_CONSUMERS *AW_CONSUMER_ROWS, AW_FP8_BLOCK},
    .refusal = w8a8_refusal,
    .cost = w8a8_cost,
    .workspace_bytes = w8a8_workspace,
    .launch = w8a8_launch,
    .caps = {.formats = AW_FP8_FORMATS,
             .activations = AW_GPU_ACTIVATIONS,
             .scores = AW_GPU_SCORES,
             .rounds_to_fp8 = true}};
