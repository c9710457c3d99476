/* The dense GEMMs on dense.cu, after a copy of any operand that TMA cannot read. */
#include "hopper/dense/launch.h"

#include "core/sizes.h"
#include "core/status.h"
#include "hopper/common/tma.h"
#include "hopper/dense/args.h"
#include "hopper/dense/tile_shape.h"
#include "portable/pack/launch.h"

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

static aw_dense_shape shape_for(const aw_device_props *props, const aw_product *p,
                                aw_dense_mode mode) {
    return aw_choose_dense_shape(props, p, mode, input_access(p).mn_major, can_store_by_tma(p));
}

/* A block fetches 1 / `sharers` of each box. */
static aw_status describe_operand(aw_gpu *gpu, const aw_product *p, aw_matrices_view view,
                                  int64_t rows, bool mn_major, int tile_mn, int sharers,
                                  aw_dense_operand *operand, aw_tma *map) {
    *operand = (aw_dense_operand){.mn_major = mn_major, .batched = view.batch_stride != 0};
    return mn_major
               ? aw_encode_boxes(gpu,
                                 aw_tma_view_of(aw_transposed_view(view), p->batch, p->k, rows),
                                 AW_CHUNK_COLUMNS / sharers, map)
               : aw_encode_boxes(gpu, aw_tma_view_of(view, p->batch, rows, p->k), tile_mn / sharers,
                                 map);
}

static aw_status launch_shape(aw_gpu *gpu, aw_product p, aw_dense_shape shape,
                              bool constant_weights, void *workspace, aw_stream stream) {
    const access x = input_access(&p);
    const access w = weight_access(&p);
    AW_TRY(aw_stage(gpu, &p, (aw_staging){x.copy, w.copy}, workspace, stream));

    const int cluster = shape.paired ? 2 : shape.split_k;
    const bool scaled = AW_IS_QUANTISED(p.w.dtype);
    /* The inputs come next, and their swizzle needs an aligned start. */
    const int weight_bytes = (int)aw_round_up(
        (int64_t)shape.consumers * 64 / AW_ROW_TILE * AW_ROW_TILE_BYTES(p.w.dtype), 1024);
    const int stage_bytes =
        (scaled ? 1 : shape.chunks) * weight_bytes + shape.chunks * shape.tile_m * AW_CHUNK_BYTES;
    aw_dense_args args = {
        .scales = p.w.scales,
        .weight_dtype = p.w.dtype,
        .weight_bytes = weight_bytes,
        .output = aw_batch_of(p.y, p.m),
        .epilogue = aw_epilogue_of(&p),
        .m = (int32_t)p.m,
        .n = (int32_t)p.n,
        .chunks = shape.chunks,
        .k_tiles = (int32_t)aw_ceil_div(p.k, (int64_t)shape.chunks * AW_CHUNK_COLUMNS),
        .consumers = shape.consumers,
        .tile_m = shape.tile_m,
        .stages = (int32_t)aw_min(AW_DENSE_PIPELINE_BYTES / stage_bytes, AW_DENSE_MAX_STAGES),
        .m_tiles = (int32_t)aw_ceil_div(p.m, shape.tile_m),
        .n_tiles = (int32_t)aw_ceil_div(p.n, (int64_t)shape.consumers * 64 << shape.paired),
        .paired = shape.paired,
        .split_k = shape.split_k,
        .tma_store = shape.split_k == 1 && can_store_by_tma(&p),
        .constant_weights = constant_weights && w.copy == AW_NO_COPY};
    args.tiles = (int32_t)p.batch * args.m_tiles * args.n_tiles;
    args.split_k_tiles = (int32_t)aw_ceil_div(args.k_tiles, shape.split_k);
    AW_TRY(describe_operand(gpu, &p, p.x, p.m, x.mn_major, shape.tile_m, 1 + shape.paired,
                            &args.input, &args.input_map));
    AW_TRY(describe_operand(gpu, &p, p.w, p.n, w.mn_major, 64, 1, &args.weight, &args.weight_map));
    if (args.tma_store) {
        AW_TRY(aw_encode_boxes(gpu, aw_tma_view_of(p.y, p.batch, p.m, p.n), AW_DENSE_STORE_ROWS,
                               &args.output_map));
    }
    const int64_t clusters = shape.split_k > 1
                                 ? args.tiles
                                 : aw_min(args.tiles, aw_gpu_props(gpu)->processors / cluster);
    const aw_launch launch = {.entry = aw_hopper_entry(AW_ENTRY_dense_bf16, p.w.dtype, p.x.dtype),
                              .blocks = clusters * cluster,
                              .threads = (AW_DENSE_CONSUMERS + 1) * 128,
                              .shared_bytes = AW_HOPPER_SHARED_BYTES,
                              .cluster = cluster,
                              .pdl = true};
    return aw_gpu_launch(gpu, &launch, &args, stream);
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

aw_status aw_launch_hopper_gemm(aw_gpu *gpu, const aw_product *product, bool constant_weights,
                                aw_stream stream) {
    aw_dense_shape best = shape_for(aw_gpu_props(gpu), product, AW_DENSE_64);
    for (aw_dense_mode mode = AW_DENSE_128; mode < AW_DENSE_MODES; mode++) {
        const aw_dense_shape shape =
            mode_refusal(product, mode) ? best : shape_for(aw_gpu_props(gpu), product, mode);
        best = shape.us < best.us ? shape : best;
    }
    return launch_shape(gpu, *product, best, constant_weights, NULL, stream);
}

/* ---- A kernel for each mode ---- */

static const char *refusal_of(const aw_device_props *props, const aw_problem *problem,
                              aw_dense_mode mode) {
    const char *reason = aw_hopper_refusal(props, problem);
    const aw_product p = aw_with_rows_of_y(&problem->product);
    return reason ? reason : mode_refusal(&p, mode);
}

static double cost_of(const aw_device_props *props, const aw_problem *problem, aw_dense_mode mode) {
    const aw_product p = aw_with_rows_of_y(&problem->product);
    return aw_staging_us(&p, staging_for(&p)) + shape_for(props, &p, mode).us;
}

static int64_t workspace_of(const aw_device_props *props, const aw_problem *problem) {
    (void)props;
    const aw_product p = aw_with_rows_of_y(&problem->product);
    return aw_staging_bytes(&p, staging_for(&p));
}

static aw_status launch_mode(aw_gpu *gpu, const aw_problem *problem, aw_dense_mode mode,
                             void *workspace, aw_stream stream) {
    const aw_product p = aw_with_rows_of_y(&problem->product);
    return launch_shape(gpu, p, shape_for(aw_gpu_props(gpu), &p, mode),
                        aw_has_constant_weights(problem, &p), workspace, stream);
}

#define DEFINE_KERNEL(kernel, mode, tile_n)                                                        \
    static const char *kernel##_refusal(const aw_device_props *props, const aw_problem *problem) { \
        return refusal_of(props, problem, mode);                                                   \
    }                                                                                              \
    static double kernel##_cost(const aw_device_props *props, const aw_problem *problem) {         \
        return cost_of(props, problem, mode);                                                      \
    }                                                                                              \
    static aw_status kernel##_launch(void *gpu, const aw_problem *problem, void *workspace,        \
                                     aw_stream stream) {                                           \
        return launch_mode(gpu, problem, mode, workspace, stream);                                 \
    }                                                                                              \
    const aw_kernel aw_##kernel = {                                                                \
        .name = #kernel,                                                                           \
        .ops = AW_OP_DENSE,                                                                        \
        .device = AW_DEVICE_GPU,                                                                   \
        .tile = {AW_DENSE_TILE_M, tile_n, AW_CHUNK_COLUMNS},                                       \
        .refusal = kernel##_refusal,                                                               \
        .cost = kernel##_cost,                                                                     \
        .workspace_bytes = workspace_of,                                                           \
        .launch = kernel##_launch,                                                                 \
        .caps = {.formats = AW_HOPPER_FORMATS, .activations = AW_GPU_ACTIVATIONS}}

DEFINE_KERNEL(gemm_sm90_64, AW_DENSE_64, 64);
DEFINE_KERNEL(gemm_sm90_128, AW_DENSE_128, 128);
DEFINE_KERNEL(gemm_sm90_pair, AW_DENSE_PAIR, 256);
DEFINE_KERNEL(gemm_sm90_split, AW_DENSE_SPLIT, 128);
