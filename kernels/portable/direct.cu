// A dense product without tiles: a warp takes one feature of up to kRows rows. It takes any shape,
// and suits a few tokens, where the work is to read the weights.
#include "portable/dots.cuh"
#include "portable/ending.cuh"

namespace aw {

template <typename T, int kRows> __device__ void direct_rows(const aw_product_args &args) {
    const unsigned passes = ceil_div(args.rows, kRows);
    const unsigned feature_blocks = ceil_div(args.features, kBlockWarps);
    // Neighbouring blocks share their weights.
    const unsigned own = blockIdx.x % (passes * feature_blocks);
    const int first_row = own % passes * kRows;
    const int feature = own / passes * kBlockWarps + warp_index();
    wait_for_previous_kernel();
    let_next_kernel_start();
    const int index = blockIdx.x / (passes * feature_blocks);
    if (feature >= args.features) {
        return;
    }

    const aw_view input = matrix_at(args.input, index);
    const T *input_rows[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
        input_rows[r] = element<T>(input, min(first_row + r, args.rows - 1), 0);
    }
    const aw_view weight = matrix_at(args.weight, index);
    float sums[kRows];
    warp_dots(weight, element<T>(weight, feature, 0), input, input_rows, args.depth, sums);
    // Lane r ends row r.
    float value[1] = {sums[0]};
#pragma unroll
    for (int r = 1; r < kRows; ++r) {
        value[0] = lane_index() == r ? sums[r] : value[0];
    }
    if (lane_index() < min(kRows, args.rows - first_row)) {
        finish<T>(args.ending, matrix_at(args.output, index), first_row + lane_index(), feature,
                  args.features, value);
    }
}

template <typename T> __device__ void direct(const aw_product_args &args) {
    direct_rows<T, 1>(args);
}

template <typename T> __device__ void direct_several(const aw_product_args &args) {
    direct_rows<T, AW_DIRECT_ROWS>(args);
}

} // namespace aw

AW_ENTRY_PER_TYPE(direct, aw_product_args, 3)
AW_ENTRY_PER_TYPE(direct_several, aw_product_args, 2)
