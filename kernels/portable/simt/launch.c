/* The kernel on plain FMA. */
#include "portable/tiled/launch.h"
#include "core/sizes.h"
#include "portable/common/products.h"
#include "portable/simt/args.h"

/* Without a matrix instruction the tiled kernel adds term after term too. Both fill their last step
 * with zeros, and those turn a sum of -0 into +0, so either both have some or neither. */
static bool sums_as_tiled(const aw_device_props *props, const aw_problem *problem) {
    const int64_t k = problem->product.k % AW_TILED_DEPTH_BYTES; /* so that its bytes fit */
    const int64_t bytes = k * aw_dtype_bytes(problem->dtype);
    return !aw_has_matrix_unit(props, problem->dtype) &&
           (k % AW_SIMT_DEPTH == 0) == (bytes % AW_TILED_DEPTH_BYTES == 0);
}

static const char *simt_refusal(const aw_device_props *props, const aw_problem *problem) {
    if (problem->invariant && !sums_as_tiled(props, problem)) {
        return "for this type and K, its sums are not those of the tiled kernels";
    }
    return aw_tiles_refusal(problem, AW_SIMT_SIDE, AW_SIMT_SIDE);
}

static double simt_cost(const aw_device_props *props, const aw_problem *problem) {
    const aw_product p = aw_with_rows_of_y(&problem->product);
    return aw_tiles_cost(props, &p, AW_SIMT_SIDE, AW_SIMT_SIDE, aw_h100.tiled.simt, 1);
}

/* The kernel loads along whichever dimension is contiguous. */
static bool has_simt_vectors(aw_matrices_view view, int64_t rows, int64_t terms) {
    return view.row_stride == 1 ? aw_has_vector_rows(aw_transposed_view(view), terms)
                                : aw_has_vector_rows(view, rows);
}

static aw_status simt_launch(void *gpu, const aw_problem *problem, void *workspace,
                             aw_stream stream) {
    (void)workspace;
    const aw_product p = aw_with_rows_of_y(&problem->product);
    aw_product_args args = aw_product_args_of(&p);
    args.input.first.vectors = has_simt_vectors(p.x, p.m, p.k);
    args.weight.first.vectors = has_simt_vectors(p.w, p.n, p.k);
    const aw_launch launch = {.entry = aw_typed_entry(AW_ENTRY_simt_bf16, problem->dtype),
                              .blocks =
                                  aw_token_tiles(&p, AW_SIMT_SIDE) * aw_ceil_div(p.n, AW_SIMT_SIDE),
                              .threads = AW_BLOCK_THREADS,
                              .pdl = true};
    return aw_gpu_launch(gpu, &launch, &args, stream);
}

const aw_kernel aw_gemm_portable_simt = {
    .name = "gemm_portable_simt",
    .ops = AW_OP_DENSE,
    .device = AW_DEVICE_GPU,
    .tile = {.m = AW_SIMT_SIDE, .n = AW_SIMT_SIDE, .k = AW_SIMT_DEPTH},
    .refusal = simt_refusal,
    .cost = simt_cost,
    .workspace_bytes = aw_needs_no_workspace,
    .launch = simt_launch,
    .caps = {.activations = AW_GPU_ACTIVATIONS, .order = AW_PORTABLE_ORDER}};
