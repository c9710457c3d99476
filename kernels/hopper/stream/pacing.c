/* Memory stands idle for about 2 us between two kernels, unless the second reads early. But a burst
 * of early reads gains nothing: the first kernel's last loads and stores queue behind it, and its
 * end comes that much later. So a kernel starts to read as the one before runs dry, and its warps
 * start one after another at the pace of memory, which keeps the queues short but not empty.
 *
 * A kernel must still let the next one start before any of its own blocks ends. Otherwise an empty
 * SM takes two of the next one's blocks, which then runs up to a fifth slower. The blocks of a long
 * kernel drift too far apart for that, so it lets the next start at once. Among like kernels the
 * fault feeds itself, since blocks that share an SM are late to let the next start; one launch of
 * another kind, such as cuBLAS's, can set it off. So a linear layer keeps a margin. */
#include "hopper/stream/pacing.h"

#include "core/sizes.h"
#include "dispatch/cost.h"

static const aw_pacing_numbers *const fitted = &aw_h100.pacing;

static int32_t cycles_to_read(const aw_device_props *props, double bytes) {
    return (int32_t)(bytes / aw_bytes_per_cycle(props));
}

static double stages_bytes(const aw_device_props *props, int stages) {
    return (double)stages * props->processors * AW_STREAM_WARPS * AW_STREAM_STAGE_BYTES;
}

static int64_t fetch_bytes(const aw_stream_product *product) {
    return (int64_t)2 * product->stage_chunks * AW_ROW_TILE_BYTES(product->dtype);
}

/* What memory takes over one fetch of one warp in every block. */
static int32_t fetch_cycles(const aw_device_props *props, const aw_stream_product *product,
                            int64_t blocks) {
    return cycles_to_read(props, (double)(blocks * fetch_bytes(product)));
}

static void set_lead(aw_stream_pacing *pacing, const aw_stream_config *config,
                     const aw_stream_product *product, int64_t stages) {
    const int64_t stride = (int64_t)product->stage_chunks * config->split_k;
    const int64_t tile_steps = aw_ceil_div(product->chunks, stride);
    const int64_t steps = aw_ceil_div(stages * AW_STREAM_STAGE_BYTES, fetch_bytes(product));
    pacing->lead_rounds = (int32_t)aw_ceil_div(steps, tile_steps);
    pacing->lead_chunks = (int32_t)((steps - (pacing->lead_rounds - 1) * tile_steps) * stride);
}

aw_stream_pacing aw_linear_pacing(const aw_device_props *props, const aw_stream_config *config,
                                  const aw_stream_args *args, int64_t blocks,
                                  aw_early_reads reads) {
    const bool early = reads != AW_READ_LATE;
    /* A second wave of blocks would pause for nothing. */
    const int32_t gap = blocks > props->processors
                            ? 0
                            : config->stages * fetch_cycles(props, args->products, blocks);
    /* A warp that has only prefetched still has its fetch to make, behind the late warps'. */
    const bool refetch = reads == AW_PREFETCH_EARLY && config->stages == 1;
    const int late_warps = refetch ? fitted->prefetch_late_warps : fitted->linear_late_warps;
    aw_stream_pacing pacing = {.early_warps = early ? AW_STREAM_WARPS - late_warps : 0,
                               .prefetch_only = reads != AW_FETCH_EARLY,
                               .late_delay = refetch ? fitted->inputs_first : 0,
                               .early_gap = gap,
                               .late_gap = gap * fitted->linear_late_gap / 8};
    const aw_stream_product *p = args->products;
    const int64_t bytes = aw_ceil_div(p->n, AW_ROW_TILE) * p->chunks * AW_ROW_TILE_BYTES(p->dtype);
    /* Where these weights are not read early, the next call's are taken to be alike. */
    if (early && (double)bytes <= stages_bytes(props, fitted->longest_linear)) {
        set_lead(&pacing, config, p, fitted->linear_lead);
    } else {
        pacing.lead_at_once = 1;
    }
    return pacing;
}

static double gate_up_bytes(const aw_problem *problem) {
    const double routed = aw_experts_used(problem) * (double)problem->width *
                          aw_bytes_per_weight(problem->routed.gate.view.dtype);
    /* The plan hides a shared expert as wide as the others. */
    const double shared = (double)aw_max(0, problem->shared_width - problem->width) *
                          aw_bytes_per_weight(problem->shared.gate.view.dtype);
    return (aw_matrix_count(&problem->routed) - 1) * (double)problem->hidden * (routed + shared);
}

static int gate_up_lead(const aw_problem *problem) {
    return fitted->gate_up_lead[AW_IS_QUANTISED(problem->routed.gate.view.dtype)];
}

/* Most of a shared expert's reads are late, so that they fall while the plan is being made. */
aw_stream_pacing aw_gate_up_pacing(const aw_device_props *props, const aw_problem *problem,
                                   const aw_stream_config *config, const aw_stream_args *args) {
    const bool scaled = AW_IS_QUANTISED(problem->routed.gate.view.dtype);
    aw_stream_pacing pacing = {
        .early_warps = fitted->gate_up_early_warps[scaled],
        .late_delay = fitted->inputs_first,
        .routed_gap =
            fetch_cycles(props, args->products, props->processors) * fitted->routed_gap[scaled] / 8,
        .lead_at_once = gate_up_bytes(problem) <= stages_bytes(props, gate_up_lead(problem))};
    set_lead(&pacing, config, args->products, gate_up_lead(problem));
    return pacing;
}

aw_stream_pacing aw_down_pacing(const aw_device_props *props, const aw_problem *problem,
                                const aw_stream_args *args, int64_t blocks, int64_t warps) {
    const double bytes = gate_up_bytes(problem);
    const int32_t plan = args->logits.data ? fitted->routed_plan : fitted->given_plan;
    const int32_t gate_up_left =
        bytes <= stages_bytes(props, gate_up_lead(problem))
            ? plan + cycles_to_read(props, bytes)
            : cycles_to_read(props, stages_bytes(props, gate_up_lead(problem)));
    const int32_t unpacking = AW_IS_BYTES(aw_weight_dtype(problem)) ? fitted->byte_unpacking : 0;
    const int32_t gap = fetch_cycles(props, args->products, blocks);
    /* With one piece of work for each warp, all is fetched at the start. */
    const double pieces =
        aw_experts_used(problem) * args->products[0].parts + args->products[1].parts;
    const bool defers = blocks * AW_STREAM_TILE_N == problem->hidden &&
                        pieces >= (double)warps + 0.5 &&
                        pieces <= (double)(fitted->longest_down * warps);
    return (aw_stream_pacing){.early_warps = (int32_t)warps * fitted->down_early_eighths / 8,
                              .early_gap = gap,
                              .late_delay = fitted->inputs_first,
                              .late_gap = gap * fitted->down_late_gap / 8,
                              .hold =
                                  (int32_t)aw_max(0, gate_up_left + unpacking - fitted->down_ahead),
                              .lead_at_once = !defers};
}
