// What the loaders of quantised weights share. A number, such as q - z or the stored FP8 value, is
// exact in any type, and its scale multiplies an fp32 sum. src/core/layouts.h has the layouts.
#pragma once

#include "common/access.cuh"

namespace aw {

// One quantised matrix, with strides in bytes.
struct Quantised {
    const char *numbers, *scales;
    int64_t row_stride, scale_row_stride, scale_column_stride;
    int dtype, scale_dtype, first_row, row_shift, column_shift, vectors;
};

__device__ inline Quantised quantised_at(const aw_view &first, int64_t stride,
                                         const aw_scales &scales, int index) {
    const int size = scales.dtype == AW_F16 || scales.dtype == AW_BF16 ? 2 : 4;
    return {first.data + index * stride,
            scales.data + index * scales.batch_stride * size,
            first.row_stride,
            scales.row_stride * size,
            scales.column_stride * size,
            first.dtype,
            scales.dtype,
            scales.first_row,
            scales.row_shift,
            scales.column_shift,
            first.vectors};
}

// Field by field, which keeps both in registers.
__device__ inline Quantised either(bool first, const Quantised &a, const Quantised &b) {
    const auto pick = [=](auto one, auto other) { return first ? one : other; };
    return {pick(a.numbers, b.numbers),
            pick(a.scales, b.scales),
            pick(a.row_stride, b.row_stride),
            pick(a.scale_row_stride, b.scale_row_stride),
            pick(a.scale_column_stride, b.scale_column_stride),
            pick(a.dtype, b.dtype),
            pick(a.scale_dtype, b.scale_dtype),
            pick(a.first_row, b.first_row),
            pick(a.row_shift, b.row_shift),
            pick(a.column_shift, b.column_shift),
            pick(a.vectors, b.vectors)};
}

template <typename V> __device__ inline V load_as(const void *from) {
    typedef V __attribute__((may_alias)) Aliasing;
    return *static_cast<const Aliasing *>(from);
}

__device__ inline bool is_ordered(const Quantised &matrix) { return matrix.scale_dtype == AW_I32; }

// Of the inputs, the one that a column of weights multiplies.
template <typename Index>
__device__ inline Index input_column(const Quantised &matrix, Index column, Index columns) {
    return is_ordered(matrix)
               ? min(load_as<unsigned>(matrix.scales + column * matrix.scale_column_stride),
                     static_cast<unsigned>(columns - 1))
               : column;
}

__device__ inline uint4 load_16_bytes(const char *from) {
    return *reinterpret_cast<const uint4 *>(from);
}

template <typename T> __device__ inline float float_of_bits(unsigned bits) {
    const uint16_t low = static_cast<uint16_t>(bits);
    T value;
    memcpy(static_cast<void *>(&value), &low, sizeof low);
    return to_float(value);
}

} // namespace aw
