// The arithmetic of the residual add and RMSNorm, on sixteen bytes of a row.
#pragma once

#include "common/access.cuh"

namespace aw {

template <typename T>
__device__ inline Chunk<T> add_residual(Chunk<T> x, const Chunk<T> &residual) {
#pragma unroll
    for (int i = 0; i < Chunk<T>::kSize; ++i) {
        x.values[i] = from_float<T>(to_float(x.values[i]) + to_float(residual.values[i]));
    }
    return x;
}

template <typename T> __device__ inline float sum_of_squares(const Chunk<T> &h) {
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < Chunk<T>::kSize; ++i) {
        sum = fmaf(to_float(h.values[i]), to_float(h.values[i]), sum);
    }
    return sum;
}

__device__ inline float norm_scale(const aw_norm_form &norm, float squares) {
    return quick_rsqrt(fmaf(squares, quick_reciprocal(norm.columns), norm.epsilon));
}

// weight(i) gives that of the chunk's element i.
template <typename T, typename Weight>
__device__ inline Chunk<T> normalise(const aw_norm_form &norm, Chunk<T> h, float scale,
                                     Weight weight) {
#pragma unroll
    for (int i = 0; i < Chunk<T>::kSize; ++i) {
        h.values[i] =
            from_float<T>(to_float(h.values[i]) * scale * (norm.weight_offset + weight(i)));
    }
    return h;
}

} // namespace aw
