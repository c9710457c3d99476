/* An SM holds a block of the running kernel and one of the next, so each has about half of its
 * shared memory. The next should begin to read as this one runs dry, and must start before any
 * block of this one ends: an empty SM would take two of its blocks, and have no room for the kernel
 * after. The blocks of a long kernel drift too far apart for that, so it lets the next start at
 * once. A short one does too, since a launch takes as long as it does. */
#include "hopper/lone/launch.h"

#include "core/sizes.h"
#include "dispatch/cost.h"
#include "portable/norm/launch.h"

#include <math.h>

enum {
    /* Most SMs are empty when gate-up starts, so it takes too much for two of its blocks to fit. */
    GATE_UP_BYTES = 114 * 1024,
    /* The system takes 1 KiB a block. */
    OTHER_BYTES = AW_HOPPER_SHARED_BYTES - 1024 - GATE_UP_BYTES,
    LEAST_SLOTS = 6,
    GROUP_UNITS = AW_LONE_GROUP / 8
};

static const aw_lone_pacing *const fitted = &aw_h100.lone_pacing;

/* Stages of 8 to 10 KiB, or shorter ones where K would be padded by more than an eighth. A chain of
 * NVFP4 reads its last scale from its last group, which so cannot be padding. */
static int log_stage_groups(aw_dtype format, int64_t groups, bool chained) {
    const int64_t most = chained && format == AW_NVFP4 ? groups : groups + groups / 8;
    int log = AW_IS_PACKED(format) ? 3 : AW_IS_BYTES(format) ? 2 : 1;
    while (log > 0 && aw_round_up(groups, 1 << log) > most) {
        log--;
    }
    return log;
}

/* cp.async moves aligned words, and none may reach outside the caller's buffer. */
const char *aw_lone_scales_refusal(aw_weight weights) {
    const aw_scales s = weights.view.scales;
    if (!AW_IS_BYTES(weights.view.dtype) || s.dtype == AW_F32 || weights.rows == 0) {
        return NULL;
    }
    const int64_t last = (weights.count - 1) * s.batch_stride +
                         ((s.first_row + weights.rows - 1) >> s.row_shift) * s.row_stride +
                         (weights.columns - 1) / AW_LONE_GROUP * s.column_stride;
    return (uintptr_t)s.data % 4 == 0 && last % 2 == 1
               ? NULL
               : "its 16-bit scales must begin and end on a multiple of 4 bytes";
}

aw_status aw_lone_describe(aw_gpu *gpu, const char *input, aw_weight weights, int tile_n,
                           int source, aw_lone_args *args) {
    if (weights.rows == 0) {
        return AW_OK;
    }
    const aw_dtype format = weights.view.dtype;
    const int64_t groups = aw_ceil_div(weights.columns, AW_LONE_GROUP);
    const int log = log_stage_groups(format, groups, args->chained);
    const int chunks = (AW_LONE_GROUP << log) / AW_FETCHED_COLUMNS(format);
    args->products[source % 2] =
        (aw_lone_product){.tiles = (int32_t)aw_ceil_div(weights.rows, tile_n),
                          .groups = (int32_t)aw_round_up(groups, 1 << log),
                          .log_stage_groups = log,
                          .dtype = format,
                          .fetch_bytes = 2 * chunks * AW_ROW_TILE_BYTES(format)};
    args->inputs[source % 2] = (aw_lone_inputs){input, (int32_t)(weights.columns / 8), 0};
    if (AW_IS_BYTES(format) && weights.view.scales.dtype != AW_F32) {
        args->has_short_scales = true;
    }
    args->n[source % 2] = (int32_t)weights.rows;
    return aw_encode_chunks(gpu, weights, chunks, &args->weights[source]);
}

bool aw_lone_fuses_norm(const aw_norm_desc *norm) {
    if (norm->weight.dtype != norm->x.dtype) {
        return false;
    }
    /* In place, block 0 would overwrite what other blocks have yet to read. */
    const aw_norm_args n = aw_norm_args_of(norm);
    return n.x.vectors && n.weight.vectors && n.y.vectors && n.y.data != n.x.data &&
           (!n.residual.data ||
            (n.residual.vectors && n.sum.vectors && n.sum.data != n.residual.data));
}

void aw_lone_begin_call(const aw_problem *problem, bool constant_weights, aw_lone_args *args) {
    args->chained = problem->invariant;
    args->prefetches = constant_weights ? -1 : 0;
    if (problem->norm) {
        args->has_norm = true;
        const aw_norm_args n = aw_norm_args_of(problem->norm);
        args->norm =
            (aw_lone_norm){n.x.data, n.residual.data, n.weight.data, n.sum.data, n.y.data, n.form};
    }
}

/* Returns the groups in shared memory. Both products of the router and of gate-up read x, but FP8
 * may need it as fp16. */
static int32_t place_inputs(aw_lone_kind kind, aw_lone_args *args) {
    aw_lone_product *p = args->products;
    if (kind != AW_LONE_DOWN && (p[0].dtype != AW_F8_E4M3 || p[1].dtype != AW_BF16)) {
        const int32_t groups = (int32_t)aw_max(p[0].groups, p[1].groups);
        args->inputs[0].units = groups * GROUP_UNITS;
        return groups;
    }
    p[1].first_group = (kind == AW_LONE_DOWN ? args->top_k : 1) * p[0].groups;
    args->inputs[0].units = p[1].first_group * GROUP_UNITS;
    args->inputs[1].units = p[1].groups * GROUP_UNITS;
    return p[1].first_group + p[1].groups;
}

static uint32_t reciprocal(int64_t of, int bits) {
    return (uint32_t)aw_ceil_div(INT64_C(1) << bits, of);
}

/* Returns the bytes. */
static int lay_out(aw_lone_kind kind, aw_lone_args *args) {
    const aw_lone_product *p = args->products;
    const int32_t groups = place_inputs(kind, args);
    const int32_t summed = (int32_t)aw_round_up(
        kind == AW_LONE_DOWN ? groups : aw_max(p[0].groups, p[1].groups), AW_LONE_SUM_GROUPS);
    aw_lone_layout *at = &args->layout;
    at->partial_stride = summed + 4; /* against bank conflicts */
    at->partials = groups * GROUP_UNITS * 16;
    at->weights = at->partials + 2 * AW_LONE_TILE_N * at->partial_stride * 4;
    at->losses = at->weights + (kind == AW_LONE_DOWN ? summed * 4 : 0);
    at->scales = at->losses + (int32_t)aw_round_up(groups, 4) * 4;
    at->slot_bytes = (int32_t)aw_round_up((int64_t)2 * AW_LONE_BOX_STRIDE(p[0].dtype), 1024);
    const int slot_scales = AW_IS_BYTES(p[0].dtype) ? AW_LONE_SLOT_SCALES_BYTES : 0;
    const int room = (kind == AW_LONE_GATE_UP ? GATE_UP_BYTES : OTHER_BYTES) - AW_LONE_HEADER_BYTES;
    at->slots = (int32_t)aw_min(
        aw_max((room - at->scales) / (at->slot_bytes + slot_scales), LEAST_SLOTS), AW_LONE_SLOTS);
    at->slot_reciprocal = reciprocal(at->slots, 32);
    args->group_reciprocal = reciprocal(p[0].groups, 31);
    at->inputs = AW_LONE_HEADER_BYTES + at->slots * at->slot_bytes;
    at->partials += at->inputs;
    at->weights += at->inputs;
    at->losses += at->inputs;
    at->scales += at->inputs;
    return (int)aw_max(at->scales + at->slots * slot_scales, room + AW_LONE_HEADER_BYTES);
}

static int64_t tile_stages(const aw_lone_product *product) {
    return product->groups >> product->log_stage_groups;
}

static int64_t block_count(const aw_device_props *props, aw_lone_kind kind,
                           const aw_lone_args *args) {
    const aw_lone_product *p = args->products;
    const int64_t tiles = kind == AW_LONE_DOWN      ? p[0].tiles
                          : kind == AW_LONE_GATE_UP ? (int64_t)args->top_k * p[0].tiles + p[1].tiles
                                                    : p[0].tiles + p[1].tiles;
    /* Two even rounds might leave too many SMs idle for unpacking. */
    const int64_t uneven = AW_IS_QUANTISED(p[0].dtype) ? 2 * props->processors : 0;
    return kind == AW_LONE_DOWN || (kind == AW_LONE_LINEAR && tiles > uneven)
               ? aw_even_blocks(tiles, props->processors)
               : aw_min(tiles, props->processors);
}

static const aw_lone_pace *pace_of(aw_lone_kind kind, const aw_lone_args *args) {
    const int32_t format = args->products[0].dtype;
    return &fitted->paces[kind][AW_IS_PACKED(format) ? 2 : AW_IS_BYTES(format)];
}

/* A run stays within a stage. Chains are handed on half as often in runs of two. */
static int8_t run_groups(aw_lone_kind kind, const aw_lone_args *args) {
    const aw_lone_product *p = args->products;
    if (p[0].log_stage_groups == 0 || (p[1].tiles > 0 && p[1].log_stage_groups == 0)) {
        return 1;
    }
    return (int8_t)(args->chained ? 2 : pace_of(kind, args)->run_groups);
}

static void set_pace(const aw_device_props *props, aw_lone_kind kind, int64_t blocks, double routes,
                     aw_lone_args *args) {
    aw_lone_product *p = args->products;
    const double block_bytes_per_cycle = (double)aw_bytes_per_cycle(props) / (double)blocks;
    const aw_lone_pace *pace = pace_of(kind, args);
    double stages = 0;
    for (int i = 0; i < 2 && p[i].tiles > 0; i++) {
        p[i].in_flight = (int32_t)fmin(
            ceil(pace->in_flight_cycles * block_bytes_per_cycle / p[i].fetch_bytes), AW_LONE_SLOTS);
        stages +=
            (i == 0 ? routes : 1) * (double)(p[i].tiles * tile_stages(&p[i])) / (double)blocks;
    }
    const double stage_cycles = p[0].fetch_bytes / block_bytes_per_cycle;
    const double lead = stages - pace->lead_cycles / stage_cycles;
    const double cycles = stages * stage_cycles;
    const bool defers = cycles > pace->short_cycles && cycles <= fitted->longest_cycles;
    args->lead = (int16_t)(defers ? fmax(lead, 0) : 0);
    if (args->prefetches == 0) {
        args->prefetches = (int16_t)aw_min(pace->prefetches, tile_stages(p));
    }
}

aw_status aw_lone_launch(aw_gpu *gpu, aw_lone_kind kind, aw_dtype dtype, double routes,
                         aw_lone_args *args, aw_stream stream) {
    static const aw_entry entries[AW_LONE_KINDS] = {
        AW_ENTRY_lone_linear_bf16, AW_ENTRY_lone_router_bf16, AW_ENTRY_lone_gate_up_bf16,
        AW_ENTRY_lone_down_bf16};
    const aw_dtype format = (aw_dtype)args->products[0].dtype;
    const int64_t blocks = block_count(aw_gpu_props(gpu), kind, args);
    const aw_launch launch = {.entry = aw_hopper_entry(entries[kind], format, dtype),
                              .blocks = blocks,
                              .threads = AW_LONE_THREADS,
                              .shared_bytes = lay_out(kind, args),
                              .pdl = true};
    args->run_groups = run_groups(kind, args);
    set_pace(aw_gpu_props(gpu), kind, blocks, routes, args);
    return aw_gpu_launch(gpu, &launch, args, stream);
}
