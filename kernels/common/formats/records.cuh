// The places in packed weights, int4 or FP4.
#pragma once

#include "common/formats/quantised.cuh"

namespace aw {

constexpr int kRecordUnits = AW_RECORD_COLUMNS / AW_UNIT_COLUMNS;

// Units count along a whole row. A layout gives a format's record_bytes, and its word_shift: 2 to
// that power units share a word.
template <typename Layout> struct Records : Layout {
    __device__ static const char *record_of(const Quantised &matrix, unsigned row, uint64_t unit) {
        return matrix.numbers + (row - row % AW_ROW_TILE) * matrix.row_stride +
               unit / kRecordUnits * Layout::record_bytes(matrix.dtype);
    }

    __device__ static const char *unit_of(const Quantised &matrix, unsigned row, uint64_t unit) {
        return record_of(matrix, row, unit) +
               AW_UNIT_OFFSET(row % AW_ROW_TILE, static_cast<unsigned>(unit % kRecordUnits));
    }

    __device__ static const char *word_of(const Quantised &matrix, unsigned row, uint64_t unit) {
        const unsigned group =
            static_cast<unsigned>(unit % kRecordUnits) >> Layout::word_shift(matrix.dtype);
        return record_of(matrix, row, unit) + AW_WORD_OFFSET(row % AW_ROW_TILE, group);
    }
};

// The 16 bits of a unit that hold a column's number.
__device__ inline unsigned value_at(const void *unit, unsigned column) {
    return load_as<uint16_t>(static_cast<const char *>(unit) + column % 8 * 2);
}

} // namespace aw
