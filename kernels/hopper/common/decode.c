#include "hopper/common/decode.h"

#include "core/sizes.h"
#include "dispatch/cost.h"

#include <math.h>

enum { MOST_PREFETCHED_BYTES = 4 << 20 }; /* about what memory has time for */

static int k_multiple(aw_dtype weights) {
    return AW_IS_FP4(weights) ? AW_CHUNK_COLUMNS : AW_FETCHED_COLUMNS(weights);
}

const char *aw_decode_product_refusal(const aw_device_props *props, const aw_problem *problem,
                                      int64_t most_rows) {
    const char *reason = aw_hopper_refusal(props, problem);
    if (reason) {
        return reason;
    }
    const aw_product p = aw_with_fewer_rows(&problem->product);
    if (p.batch > 1 || p.y.pointers || p.m > most_rows) {
        return most_rows == 1 ? "it takes one product of one row"
                              : "it takes one product of at most 16 rows";
    }
    if (p.k % k_multiple(p.w.dtype) != 0 || p.k == 0 || p.k >= 1 << 30) {
        return "K is not a multiple of 64, or of 128 in FP8, int8 and int4, below 2^30";
    }
    return aw_suits_tma(p.x, p.m) ? aw_hopper_weights_refusal(aw_weight_of_product(&p))
                                  : "x is not contiguous along K and aligned to 16 bytes";
}

const char *aw_decode_moe_refusal(const aw_device_props *props, const aw_problem *problem) {
    const char *reason = aw_hopper_moe_refusal(props, problem);
    if (reason) {
        return reason;
    }
    if ((problem->hidden | problem->width) % k_multiple(aw_weight_dtype(problem)) != 0 ||
        problem->shared_width % k_multiple(problem->shared.down.view.dtype) != 0) {
        return "the hidden size or an expert's width is not a multiple of 64, or of 128 in FP8, "
               "int8 and int4";
    }
    return NULL;
}

aw_status aw_encode_chunks(aw_gpu *gpu, aw_weight weights, int box_chunks,
                           aw_weight_source *source) {
    const int64_t chunks = aw_ceil_div(weights.columns, AW_FETCHED_COLUMNS(weights.view.dtype));
    const aw_tma_view whole =
        aw_tma_view_of(weights.view, weights.count, weights.rows, weights.columns);
    const int width = whole.box[0];
    const aw_tma_view cut = {.data = whole.data,
                             .rank = 4,
                             .size = {width, whole.size[1], chunks, whole.size[2]},
                             .stride_bytes = {0, whole.stride_bytes[1],
                                              (int64_t)width * (whole.words ? 4 : 2),
                                              whole.stride_bytes[2]},
                             .box = {width, whole.words ? 1 : AW_ROW_TILE, box_chunks, 1},
                             .l2_fetch_bytes = whole.l2_fetch_bytes,
                             .words = whole.words};
    source->scales = weights.view.scales;
    return aw_gpu_encode_tma(gpu, &cut, &source->map);
}

int64_t aw_even_blocks(int64_t tiles, int64_t most) {
    return aw_ceil_div(tiles, aw_ceil_div(tiles, most));
}

/* One block reads only so fast. The fewer tiles are left over from whole rounds, the more SMs are
 * idle, and memory with them. */
static double idle_down_us(const aw_device_props *props, const aw_problem *problem) {
    enum { TILE_N = 16 };
    const double block_bytes =
        aw_bytes_per_weight(problem->routed.down.view.dtype) * TILE_N *
        (aw_experts_used(problem) * (double)problem->width + (double)problem->shared_width);
    const double last_tiles = (double)((problem->hidden / TILE_N - 1) % props->processors + 1);
    return fmax(0, block_bytes / aw_h100.block_bytes_per_us -
                       last_tiles * block_bytes / aw_h100.bytes_per_us);
}

double aw_decode_moe_cost(const aw_device_props *props, const aw_problem *problem,
                          const aw_rates *rates, int tile_m) {
    return aw_cost_of_tiles(props, problem, rates, tile_m) + idle_down_us(props, problem);
}

static aw_span first_bytes(const aw_weight *weight) {
    if (weight->rows == 0 ||
        !(AW_IS_PACKED(weight->view.dtype) || weight->view.row_stride == weight->columns)) {
        return (aw_span){0};
    }
    const double bytes =
        (double)(weight->rows * weight->columns) * aw_bytes_per_weight(weight->view.dtype);
    return (aw_span){weight->view.data, (int32_t)fmin(bytes, MOST_PREFETCHED_BYTES)};
}

/* A routing kernel leaves time for gate and up too. That pays if they are few and long tiles, on
 * which a few blocks would fall behind the others. */
void aw_choose_prefetch(const aw_mlp *shared, bool self_routed,
                        aw_span spans[AW_PREFETCHED_SPANS]) {
    spans[0] = first_bytes(&shared->down);
    if (!self_routed) {
        spans[1] = first_bytes(&shared->gate);
        spans[2] = first_bytes(&shared->up);
    }
}
