// The loader of packed MXFP4 and NVFP4 weights.
#pragma once

#include "common/formats/records.cuh"

namespace aw {

struct Fp4Layout {
    __device__ static unsigned record_bytes(int dtype) { return AW_FP4_RECORD_BYTES(dtype); }
    __device__ static int word_shift(int dtype) { return dtype == AW_NVFP4 ? 1 : 2; }
};
using Fp4Records = Records<Fp4Layout>;

// Moved into an fp16's fields, an E2M1 number comes out this many times too small.
constexpr float kFp4Shortfall = 16384.0F;

// From the lowest four bits.
__device__ inline float fp4_number(unsigned bits) {
    return float_of_bits<f16>(and_or(bits << 12, 0x8000U, bits << 9 & 0x0E00U));
}

__device__ inline unsigned fp4_nibbles(unsigned values) {
    return AW_FP4_NIBBLES(values, 0x00010001U);
}

// Of a column within its unit.
__device__ inline float fp4_number_at(const void *unit, unsigned column) {
    return fp4_number(fp4_nibbles(value_at(unit, column)) >> column / 8 * 4);
}

// From the lowest byte.
__device__ inline float block_scale(int dtype, unsigned bits) {
    return __uint_as_float(((bits & 0xFFU) << AW_SCALE_SHIFT(dtype)) + AW_SCALE_BASE(dtype));
}

__device__ inline float global_scale(const Quantised &matrix, unsigned row, uint64_t unit) {
    return matrix.dtype == AW_NVFP4
               ? load_as<float>(Fp4Records::record_of(matrix, row, unit) + AW_GLOBAL_SCALE_OFFSET)
               : 1.0F;
}

// Half a unit, since NVFP4 has a scale for each.
struct Fp4Piece {
    static constexpr int kColumns = AW_UNIT_COLUMNS / 2;
    uint4 numbers; // in the low byte of each 16 bits
    float scale;

    __device__ static bool takes(int dtype) { return AW_IS_FP4(dtype); }

    __device__ static float scale_of(const Quantised &matrix, int row, uint64_t piece) {
        const unsigned block = piece % (2 * kRecordUnits) >> (matrix.dtype == AW_MXFP4);
        const char *from = Fp4Records::record_of(matrix, row, piece / 2) +
                           AW_SCALE_OFFSET(row % AW_ROW_TILE, block);
        return kFp4Shortfall * block_scale(matrix.dtype, load_as<uint8_t>(from)) *
               global_scale(matrix, row, piece / 2);
    }

    __device__ static Fp4Piece load(const Quantised &matrix, int row, uint64_t piece) {
        const uint4 unit = load_16_bytes(Fp4Records::unit_of(matrix, row, piece / 2));
        const auto own = [=](unsigned values) { return fp4_nibbles(values) >> piece % 2 * 8; };
        return {make_uint4(own(unit.x), own(unit.y), own(unit.z), own(unit.w)),
                scale_of(matrix, row, piece)};
    }

    __device__ float number(int column) const {
        const unsigned words[] = {numbers.x, numbers.y, numbers.z, numbers.w};
        return fp4_number(words[column % 8 / 2] >> (column % 2 * 16 + column / 8 * 4));
    }

    __device__ float add_scaled(float dot, float sum) const { return fmaf(dot, scale, sum); }
};

} // namespace aw
