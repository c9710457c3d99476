/* The dense GEMMs on the dense kernel, after a copy of any operand that TMA cannot read, or the
 * rounding of x to FP8. */
#include "hopper/dense/launch.h"

#include "core/sizes.h"
#include "core/status.h"
#include "dispatch/cards.h"
#include "hopper/common/tma.h"
#include "hopper/dense/args.h"
#include "hopper/dense/tile_shape.h"
#include "hopper/round/launch.h"
#include "portable/pack/launch.h"

enum { PREFETCHED_CHUNKS = 6 };

/* How TMA reads an operand. A copy keeps whichever dimension is contiguous. */
typedef struct access {
    bool mn_major;
    aw_copy copy;
} access;

static access access_to(aw_matrices_view view, int64_t rows, int64_t k) {
    if (aw_suits_tma(view, rows)) {
        return (access){false, AW_NO_COPY};
    }
    if (aw_suits_tma(aw_transposed_view(view), k)) {
        return (access){true, AW_NO_COPY};
    }
    const bool mn_major = view.row_stride == 1 && rows >= 64;
    return (access){mn_major, mn_major ? AW_COPY_ACROSS : AW_COPY_ALONG};
}

/* Beside quantised weights, which are read as they lie, the inputs are K-major. */
static access input_access(const aw_product *p) {
    const access any = access_to(p->x, p->m, p->k);
    return any.mn_major && AW_IS_QUANTISED(p->w.dtype) ? (access){false, AW_COPY_ALONG} : any;
}

static access weight_access(const aw_product *p) {
    return AW_IS_QUANTISED(p->w.dtype) ? (access){false, AW_NO_COPY} : access_to(p->w, p->n, p->k);
}

static aw_staging staging_for(const aw_product *p) {
    return (aw_staging){input_access(p).copy, weight_access(p).copy};
}

/* TMA stores whole pieces of 16 bytes. */
static bool can_store_by_tma(const aw_product *p) {
    return p->y.dtype != AW_F32 && p->beta == 0 && p->n % 8 == 0 && aw_suits_tma(p->y, p->m);
}

static bool stores_bare_lines(const aw_product *p) {
    return can_store_by_tma(p) && p->alpha == 1 && p->bias.dtype == AW_DTYPE_NONE &&
           p->activation == AW_IDENTITY;
}

static bool can_turn(const aw_product *p) {
    return stores_bare_lines(p) && !AW_IS_QUANTISED(p->w.dtype) && !weight_access(p).mn_major;
}

static aw_dense_shape shape_for(const aw_device_props *props, const aw_product *p,
                                aw_dense_mode mode, bool rounds) {
    const aw_dense_form form = {input_access(p).mn_major,
                                rounds ? stores_bare_lines(p) : can_store_by_tma(p), can_turn(p),
                                rounds};
    return aw_choose_dense_shape(props, p, mode, form);
}

/* A block fetches 1 / `sharers` of each box. */
static aw_status encode_operand(aw_gpu *gpu, const aw_product *p, aw_matrices_view view,
                                int64_t rows, bool mn_major, int tile_mn, int sharers,
                                aw_tma *map) {
    return mn_major
               ? aw_encode_boxes(gpu,
                                 aw_tma_view_of(aw_transposed_view(view), p->batch, p->k, rows),
                                 AW_CHUNK_COLUMNS / sharers, map)
               : aw_encode_boxes(gpu, aw_tma_view_of(view, p->batch, rows, p->k), tile_mn / sharers,
                                 map);
}

/* For a product that is turned round already, if its shape is. */
static void cut_into_tiles(const aw_product *p, aw_dense_shape shape, aw_dense_args *args) {
    const int chunk_columns = shape.rounds ? AW_FP8_BLOCK : AW_CHUNK_COLUMNS;
    /* The inputs come next, and their swizzle needs an aligned start. */
    args->weight_bytes = (int32_t)aw_round_up(
        (int64_t)shape.consumers * 64 / AW_ROW_TILE * AW_ROW_TILE_BYTES(p->w.dtype), 1024);
    args->stage_bytes = (AW_IS_QUANTISED(p->w.dtype) ? 1 : shape.chunks) * args->weight_bytes +
                        shape.chunks * shape.tile_m * AW_CHUNK_BYTES +
                        (shape.rounds ? AW_DENSE_SCALES_BYTES : 0);
    args->stages =
        (int32_t)aw_min(AW_PIPELINE_BYTES(shape.turned) / args->stage_bytes, AW_DENSE_MAX_STAGES);
    args->m = (int32_t)p->m;
    args->n = (int32_t)p->n;
    args->chunks = shape.chunks;
    args->k_tiles = (int32_t)aw_ceil_div(p->k, (int64_t)shape.chunks * chunk_columns);
    args->consumers = shape.consumers;
    args->tile_m = shape.tile_m;
    args->m_tiles = (int32_t)aw_ceil_div(p->m, shape.tile_m);
    args->n_tiles = (int32_t)aw_ceil_div(p->n, (int64_t)shape.consumers * 64 << shape.paired);
    args->tiles = (int32_t)p->batch * args->m_tiles * args->n_tiles;
    args->paired = shape.paired;
    args->split_k = shape.split_k;
    args->split_k_tiles = (int32_t)aw_ceil_div(args->k_tiles, shape.split_k);
}

/* Memory stands idle while the previous kernel ends. Where blocks share weights, or their pipelines
 * hold them all, a prefetch only delays the fetches. */
static int32_t prefetched_columns(const aw_device_props *props, const aw_product *p,
                                  const aw_dense_operand *weight) {
    const double bytes = 2 * (double)p->n * (double)p->k;
    const bool gains = weight->read_once && !weight->mn_major && !AW_IS_QUANTISED(p->w.dtype) &&
                       bytes > (double)props->processors * AW_DENSE_PIPELINE_BYTES;
    return gains ? (int32_t)aw_min(p->k, (int64_t)PREFETCHED_CHUNKS * AW_CHUNK_COLUMNS) : 0;
}

/* TMA can read both factors. `args` has what is known of them, as the product stands. */
static aw_status launch_tiles(aw_gpu *gpu, aw_product p, aw_dense_shape shape, aw_entry entry,
                              aw_dense_args *args, aw_stream stream) {
    args->input.batched = p.x.batch_stride != 0;
    args->weight.batched = p.w.batch_stride != 0;
    const bool is_own =
        args->weight.batched || p.batch == 1; /* each matrix of weights, to one of y */
    args->weight.read_once =
        is_own && p.m <= (shape.turned ? shape.consumers * 64 << shape.paired : shape.tile_m);
    args->weight.prefetch = prefetched_columns(aw_gpu_props(gpu), &p, &args->weight);
    args->scales = p.w.scales;
    args->weight_dtype = p.w.dtype;
    args->output = aw_batch_of(p.y, p.m);
    args->epilogue = aw_epilogue_of(&p);
    args->store = can_store_by_tma(&p) ? AW_STORE_BY_TMA : AW_STORE_ANY;
    if (shape.turned) {
        const aw_dense_operand weight = args->weight;
        args->weight = args->input;
        args->input = weight;
        args->store = stores_bare_lines(&p) ? AW_STORE_TURNED_LINES : AW_STORE_TURNED_ANY;
        p = aw_transposed_product(&p);
    }
    cut_into_tiles(&p, shape, args);
    AW_TRY(encode_operand(gpu, &p, p.x, p.m, args->input.mn_major, shape.tile_m, 1 + shape.paired,
                          &args->input_map));
    AW_TRY(encode_operand(gpu, &p, p.w, p.n, args->weight.mn_major, 64, 1, &args->weight_map));
    if (args->store == AW_STORE_BY_TMA) {
        AW_TRY(aw_encode_boxes(gpu, aw_tma_view_of(p.y, p.batch, p.m, p.n), AW_DENSE_STORE_ROWS,
                               &args->output_map));
    }
    const int cluster = shape.paired ? 2 : shape.split_k;
    const int64_t clusters = shape.split_k > 1
                                 ? args->tiles
                                 : aw_min(args->tiles, aw_gpu_props(gpu)->processors / cluster);
    const aw_launch launch = {.entry = entry,
                              .blocks = clusters * cluster,
                              .threads = (AW_DENSE_CONSUMERS + 1) * 128,
                              .shared_bytes = AW_HOPPER_SHARED_BYTES,
                              .cluster = cluster,
                              .pdl = true};
    return aw_gpu_launch(gpu, &launch, args, stream);
}

static aw_status launch_shape(aw_gpu *gpu, aw_product p, aw_dense_shape shape,
                              bool constant_weights, void *workspace, aw_stream stream) {
    const access x = input_access(&p);
    const access w = weight_access(&p);
    AW_TRY(aw_stage(gpu, &p, (aw_staging){x.copy, w.copy}, workspace, stream));
    aw_dense_args args = {
        .input = {.mn_major = x.mn_major},
        .weight = {.mn_major = w.mn_major, .constant = constant_weights && w.copy == AW_NO_COPY}};
    return launch_tiles(gpu, p, shape, aw_hopper_entry(AW_ENTRY_dense_bf16, p.w.dtype, p.x.dtype),
                        &args, stream);
}

static const char *mode_refusal(const aw_product *p, aw_dense_mode mode) {
    if (p->k == 0 || p->k >= 1 << 30) {
        return "it takes a K of 1 to 2^30 - 1";
    }
    if (p->batch * aw_ceil_div(p->m, 16) * aw_ceil_div(p->n, 64) >= 1 << 28) {
        return "it would need too many tiles";
    }
    const bool scaled = AW_IS_QUANTISED(p->w.dtype);
    if (mode == AW_DENSE_SPLIT && p->k <= (scaled ? AW_RECORD_COLUMNS : AW_CHUNK_COLUMNS)) {
        return "K is too small to split";
    }
    return scaled ? aw_hopper_weights_refusal(aw_weight_of_product(p)) : NULL;
}

aw_status aw_launch_hopper_gemm(aw_gpu *gpu, const aw_problem *problem, const aw_product *product,
                                aw_stream stream) {
    aw_dense_shape best = shape_for(aw_gpu_props(gpu), product, AW_DENSE_64, false);
    for (aw_dense_mode mode = AW_DENSE_128; mode < AW_DENSE_MODES; mode++) {
        if (mode_refusal(product, mode) || (problem->invariant && mode == AW_DENSE_SPLIT)) {
            continue;
        }
        const aw_dense_shape shape = shape_for(aw_gpu_props(gpu), product, mode, false);
        best = shape.us < best.us ? shape : best;
    }
    return launch_shape(gpu, *product, best, problem->constant_weights, NULL, stream);
}

/* ---- A kernel for each mode ---- */

static const char *plain_refusal(const aw_device_props *props, const aw_problem *problem,
                                 aw_dense_mode mode) {
    const char *reason = aw_hopper_refusal(props, problem);
    const aw_product p = aw_with_rows_of_y(&problem->product);
    return reason ? reason : mode_refusal(&p, mode);
}

static double plain_cost(const aw_device_props *props, const aw_problem *problem,
                         aw_dense_mode mode) {
    const aw_product p = aw_with_rows_of_y(&problem->product);
    return aw_staging_us(&p, staging_for(&p)) + shape_for(props, &p, mode, false).us;
}

static int64_t plain_workspace(const aw_device_props *props, const aw_problem *problem) {
    (void)props;
    const aw_product p = aw_with_rows_of_y(&problem->product);
    return aw_staging_bytes(&p, staging_for(&p));
}

static aw_status plain_launch(aw_gpu *gpu, const aw_problem *problem, aw_dense_mode mode,
                              void *workspace, aw_stream stream) {
    const aw_product p = aw_with_rows_of_y(&problem->product);
    return launch_shape(gpu, p, shape_for(aw_gpu_props(gpu), &p, mode, false),
                        aw_has_constant_weights(problem, &p), workspace, stream);
}

static const char *w8a8_refusal(const aw_device_props *props, const aw_problem *problem,
                                aw_dense_mode mode) {
    const aw_product *p = &problem->product;
    const aw_weight weights = aw_weight_of_product(p);
    const char *reason = plain_refusal(props, problem, mode);
    if (reason) {
        return reason;
    }
    return p->batch > 1 || !aw_suits_tma(p->x, p->m)
               ? "it takes one x, whose rows are contiguous and aligned to 16 bytes"
               : aw_w8a8_refusal(&weights);
}

static double w8a8_cost(const aw_device_props *props, const aw_problem *problem,
                        aw_dense_mode mode) {
    const aw_product *p = &problem->product;
    return aw_h100.rounding.start_us + (double)(p->m * p->k) / aw_h100.rounding.elements_per_us +
           shape_for(props, p, mode, true).us;
}

static int64_t w8a8_workspace(const aw_device_props *props, const aw_problem *problem) {
    (void)props;
    return problem->product.m * AW_ROUNDED_ROW_BYTES(problem->product.k);
}

static aw_status w8a8_launch(aw_gpu *gpu, const aw_problem *problem, aw_dense_mode mode,
                             void *workspace, aw_stream stream) {
    aw_product p = problem->product;
    const aw_dense_shape shape = shape_for(aw_gpu_props(gpu), &p, mode, true);
    const aw_rounded x = aw_rounded_at(workspace, p.m, p.k);
    AW_TRY(aw_round_to_fp8(gpu, &problem->fp8, aw_batch_of(p.x, p.m).first, &x, false, stream));
    p.x = (aw_matrices_view){
        .data = x.numbers.data, .dtype = AW_F8_E4M3, .row_stride = p.k, .column_stride = 1};
    /* The rounding lets this launch start only once all earlier writes are done. */
    aw_dense_args args = {.token_scales = x.scales, .weight = {.constant = true}};
    return launch_tiles(gpu, p, shape, aw_typed_entry(AW_ENTRY_dense_w8a8_bf16, problem->dtype),
                        &args, stream);
}

#define DEFINE_KERNEL(kernel, family, mode, tile_n, tile_k, own_formats, rounds)                   \
    static const char *kernel##_refusal(const aw_device_props *props, const aw_problem *problem) { \
        return family##_refusal(props, problem, mode);                                             \
    }                                                                                              \
    static double kernel##_cost(const aw_device_props *props, const aw_problem *problem) {         \
        return family##_cost(props, problem, mode);                                                \
    }                                                                                              \
    static aw_status kernel##_launch(void *gpu, const aw_problem *problem, void *workspace,        \
                                     aw_stream stream) {                                           \
        return family##_launch(gpu, problem, mode, workspace, stream);                             \
    }                                                                                              \
    const aw_kernel aw_##kernel = {                                                                \
        .name = #kernel,                                                                           \
        .ops = AW_OP_DENSE,                                                                        \
        .device = AW_DEVICE_GPU,                                                                   \
        .tile = {AW_DENSE_TILE_M, tile_n, tile_k},                                                 \
        .refusal = kernel##_refusal,                                                               \
        .cost = kernel##_cost,                                                                     \
        .workspace_bytes = family##_workspace,                                                     \
        .launch = kernel##_launch,                                                                 \
        .caps = {.formats = (own_formats),                                                         \
                 .activations = AW_GPU_ACTIVATIONS,                                                \
                 .rounds_to_fp8 = (rounds),                                                        \
                 .order = (rounds) || (mode) == AW_DENSE_SPLIT ? AW_NO_ORDER : AW_HOPPER_ORDER}}
#define PLAIN_KERNEL(kernel, mode, tile_n)                                                         \
    DEFINE_KERNEL(kernel, plain, mode, tile_n, AW_CHUNK_COLUMNS, AW_HOPPER_FORMATS, false)
#define W8A8_KERNEL(kernel, mode, tile_n)                                                          \
    DEFINE_KERNEL(kernel, w8a8, mode, tile_n, AW_FP8_BLOCK, AW_FP8_FORMATS, true)

PLAIN_KERNEL(gemm_sm90_64, AW_DENSE_64, 64);
PLAIN_KERNEL(gemm_sm90_128, AW_DENSE_128, 128);
PLAIN_KERNEL(gemm_sm90_pair, AW_DENSE_PAIR, 256);
PLAIN_KERNEL(gemm_sm90_split, AW_DENSE_SPLIT, 128);
W8A8_KERNEL(gemm_sm90_w8a8_64, AW_DENSE_64, 64);
W8A8_KERNEL(gemm_sm90_w8a8_128, AW_DENSE_128, 128);
