// The loader of packed int4 weights.
#pragma once

#include "common/formats/records.cuh"

namespace aw {

struct Int4Layout {
    __device__ static unsigned record_bytes(int dtype) { return AW_INT4_RECORD_BYTES(dtype); }
    __device__ static int word_shift(int dtype) { return dtype - AW_INT4_G32; }
};
using Int4Records = Records<Int4Layout>;

__device__ inline unsigned zero_point(unsigned word) { return word & AW_ZERO_POINT_MASK; }

__device__ inline float int4_scale(unsigned word) {
    return __uint_as_float(word & ~unsigned{AW_ZERO_POINT_MASK});
}

// q - z, from the low four bits of `bits >> shift`, with a shift of up to 16. They stay in place,
// as the units of a power of two, which is quicker than a conversion.
__device__ inline float int4_number(unsigned bits, int shift, unsigned word) {
    const unsigned power = (127U + 23U - shift) << 23;
    return __uint_as_float(and_or(bits, 15U << shift, power)) -
           __uint_as_float(power + (zero_point(word) << shift));
}

// Of a column within its unit.
__device__ inline float int4_number_at(const void *unit, unsigned column, unsigned word) {
    return int4_number(value_at(unit, column) >> column / 8 * 4, 0, word);
}

struct Int4Piece {
    static constexpr int kColumns = AW_UNIT_COLUMNS;
    uint4 numbers;
    unsigned word;

    __device__ static bool takes(int dtype) { return AW_IS_INT4(dtype); }

    __device__ static Int4Piece load(const Quantised &matrix, int row, uint64_t piece) {
        return {load_16_bytes(Int4Records::unit_of(matrix, row, piece)),
                load_as<unsigned>(Int4Records::word_of(matrix, row, piece))};
    }

    __device__ float number(int column) const {
        const unsigned words[] = {numbers.x, numbers.y, numbers.z, numbers.w};
        return int4_number(words[column % 8 / 2] >> column % 2 * 16, column / 8 * 4, word);
    }

    __device__ float add_scaled(float dot, float sum) const {
        return fmaf(dot, int4_scale(word), sum);
    }
};

} // namespace aw
