// Every loader. A Piece is what a lane loads of one row at a time: kColumns weights with one scale.
#pragma once

#include "common/formats/bytes.cuh"
#include "common/formats/fp4.cuh"
#include "common/formats/int4.cuh"

namespace aw {

// One weight of any format, for rows that are unaligned or in activation order, and for the ends of
// the others.
struct LonePiece {
    static constexpr int kColumns = 1;
    float value, scale;

    __device__ static bool takes(int dtype) { return AW_IS_QUANTISED(dtype); }

    __device__ static LonePiece load(const Quantised &matrix, int row, uint64_t column) {
        if (AW_IS_BYTES(matrix.dtype)) {
            const unsigned byte =
                load_as<uint8_t>(matrix.numbers + row * matrix.row_stride + column);
            return {matrix.dtype == AW_F8_E4M3 ? fp8_number(byte) * kFp8Shortfall
                                               : int8_number(byte),
                    StoredScale::load(matrix, row, column).value()};
        }
        const uint64_t unit = column / AW_UNIT_COLUMNS;
        if (AW_IS_FP4(matrix.dtype)) {
            return {fp4_number_at(Fp4Records::unit_of(matrix, row, unit), column % AW_UNIT_COLUMNS),
                    Fp4Piece::scale_of(matrix, row, column / Fp4Piece::kColumns)};
        }
        const unsigned word = load_as<unsigned>(Int4Records::word_of(matrix, row, unit));
        return {
            int4_number_at(Int4Records::unit_of(matrix, row, unit), column % AW_UNIT_COLUMNS, word),
            int4_scale(word)};
    }

    __device__ float number(int) const { return value; }
    __device__ float add_scaled(float dot, float sum) const { return fmaf(dot, scale, sum); }
};

} // namespace aw
