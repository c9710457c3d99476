// The loader of FP8 and int8 weights, with a scale for each block, row or group.
#pragma once

#include "common/formats/quantised.cuh"

namespace aw {

// Moved into an fp16's fields, an FP8 value comes out this many times too small.
constexpr float kFp8Shortfall = 256.0F;

// Bytes 1 and 3 as two such fp16 values. Only a NaN carries into the exponent's top bit.
__device__ inline unsigned fp8_pair(unsigned bytes) {
    const unsigned sizes = bytes >> 1 & 0x3F803F80U;
    return and_or(bytes, 0x80008000U, and_or(sizes + 0x00800080U, 0x40004000U, sizes));
}

__device__ inline float fp8_number(unsigned byte) {
    return float_of_bits<f16>(fp8_pair(byte << 8));
}

// From the lowest byte. It stays in place, as the units of a power of two, which is quicker than a
// conversion.
__device__ inline float int8_number(unsigned bits) {
    constexpr unsigned kPower = (127U + 23U) << 23;
    return __uint_as_float((bits & 0xFFU) ^ (kPower | 0x80U)) - __uint_as_float(kPower | 0x80U);
}

// Converted when it is used, so that nothing waits for the load.
struct StoredScale {
    unsigned bits;
    int dtype;

    __device__ static StoredScale load(const char *from, int dtype) {
        return {dtype == AW_F32 ? load_as<unsigned>(from) : load_as<uint16_t>(from), dtype};
    }

    __device__ static const char *row_of(const Quantised &matrix, unsigned row) {
        return matrix.scales +
               ((matrix.first_row + row) >> matrix.row_shift) * matrix.scale_row_stride;
    }

    __device__ static StoredScale load(const Quantised &matrix, unsigned row, uint64_t column) {
        return load(row_of(matrix, row) +
                        (column >> matrix.column_shift) * matrix.scale_column_stride,
                    matrix.scale_dtype);
    }

    __device__ float value() const {
        return dtype == AW_F16 ? float_of_bits<f16>(bits)
                               : __uint_as_float(bits << (dtype == AW_F32 ? 0 : 16));
    }
};

template <int kNumbers> struct BytePiece {
    static constexpr int kColumns = 16;
    uint4 numbers;
    StoredScale scale;

    __device__ static bool takes(int dtype) { return dtype == kNumbers; }

    __device__ static BytePiece load(const Quantised &matrix, int row, uint64_t piece) {
        return {reinterpret_cast<const uint4 *>(matrix.numbers + row * matrix.row_stride)[piece],
                StoredScale::load(matrix, row, piece * kColumns)};
    }

    __device__ float number(int column) const {
        const unsigned words[] = {numbers.x, numbers.y, numbers.z, numbers.w};
        if (kNumbers != AW_F8_E4M3) {
            return int8_number(words[column / 4] >> column % 4 * 8);
        }
        const unsigned pair = fp8_pair(words[column / 4] << (column % 2 == 0 ? 8 : 0));
        return float_of_bits<f16>(pair >> column % 4 / 2 * 16);
    }

    __device__ float add_scaled(float dot, float sum) const {
        return fmaf(kNumbers == AW_F8_E4M3 ? dot * kFp8Shortfall : dot, scale.value(), sum);
    }
};
using Fp8Piece = BytePiece<AW_F8_E4M3>;
using Int8Piece = BytePiece<AW_INT8_CHANNEL>;

} // namespace aw
