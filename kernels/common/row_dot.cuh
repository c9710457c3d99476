// One row of weights in any format times fp32 inputs, for the rare results that overflowed fp16.
#pragma once

#include "common/formats/pieces.cuh"

namespace aw {

__device__ inline bool is_finite(float value) {
    constexpr unsigned kExponent = 0x7F800000U;
    return (__float_as_uint(value) & kExponent) != kExponent;
}

// Every lane gets the sum of weight[row, first + i] * input(i), for i below `count`. The row has
// `columns` weights, among all of which activation order spreads those.
template <typename Input>
__device__ inline float row_dot(const aw_weight_stack &stack, int expert, int row, int columns,
                                int first, int count, Input input) {
    const aw_batch &matrices = stack.matrices;
    float sum = 0.0F;
    if (AW_IS_QUANTISED(matrices.first.dtype)) {
        const Quantised matrix =
            quantised_at(matrices.first, matrices.stride, stack.scales, expert);
        const int begin = is_ordered(matrix) ? 0 : first;
        const int end = is_ordered(matrix) ? columns : first + count;
#pragma unroll 1
        for (int column = begin + lane_index(); column < end; column += kLanes) {
            const int i = input_column(matrix, column, columns) - first;
            if (i >= 0 && i < count) {
                const LonePiece weight = LonePiece::load(matrix, row, column);
                sum = weight.add_scaled(weight.value * input(i), sum);
            }
        }
    } else {
        const f16 *weights = element<f16>(matrices.first, row, first) + expert * matrices.stride;
#pragma unroll 4
        for (int i = lane_index(); i < count; i += kLanes) {
            sum = fmaf(to_float(weights[i * matrices.first.column_stride]), input(i), sum);
        }
    }
    return warp_sum(sum);
}

} // namespace aw
