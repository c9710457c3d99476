// Dot products of rows, by one warp, for any strides and alignment.
#pragma once

#include "common/formats/pieces.cuh"

namespace aw {

// Sixteen bytes from an even address, out of the two aligned chunks that hold them. Both are read.
__device__ inline uint4 load_shifted(const void *from) {
    const unsigned shift = reinterpret_cast<uintptr_t>(from) % 16;
    const uint4 *aligned = reinterpret_cast<const uint4 *>(static_cast<const char *>(from) - shift);
    const uint4 low = aligned[0];
    const uint4 high = aligned[1];
    unsigned words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 6; ++i) {
        words[i] = shift & 8 ? words[i + 2] : words[i];
    }
#pragma unroll
    for (int i = 0; i < 5; ++i) {
        words[i] = shift & 4 ? words[i + 1] : words[i];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        words[i] = shift & 2 ? words[i] >> 16 | words[i + 1] << 16 : words[i];
    }
    return make_uint4(words[0], words[1], words[2], words[3]);
}

template <typename T> __device__ inline void add_dot(float &sum, uint4 a, uint4 b) {
    const Chunk<T> left = chunk_of<T>(a);
    const Chunk<T> right = chunk_of<T>(b);
#pragma unroll
    for (int i = 0; i < Chunk<T>::kSize; ++i) {
        sum = fmaf(to_float(left.values[i]), to_float(right.values[i]), sum);
    }
}

// Every lane gets the dot product of one row of weights with each of kRows rows of inputs.
template <typename T, int kRows>
__device__ inline void warp_dots(const aw_view &weights, const T *weight_row, const aw_view &inputs,
                                 const T *const (&input_rows)[kRows], int64_t columns,
                                 float (&sums)[kRows]) {
    constexpr int kSize = Chunk<T>::kSize;
    constexpr int kInFlight = kRows == 1 ? 8 : 4;
    const auto chunk_at = [](const T *row, int64_t c) {
        return reinterpret_cast<const uint4 *>(row)[c];
    };
    const int64_t chunks = weights.vectors && inputs.vectors ? columns / kSize : 0;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
        sums[r] = 0.0F;
    }
#pragma unroll 1
    for (int64_t first = lane_index(); first < chunks; first += kInFlight * kLanes) {
        const int left = static_cast<int>(min(chunks - first, int64_t{kInFlight * kLanes}));
        uint4 loaded[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
            loaded[i] = i * kLanes < left ? chunk_at(weight_row, first + i * kLanes) : uint4{};
        }
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
#pragma unroll
            for (int i = 0; i < kInFlight; ++i) {
                add_dot<T>(sums[r], loaded[i],
                           i * kLanes < left ? chunk_at(input_rows[r], first + i * kLanes)
                                             : uint4{});
            }
        }
    }
    // Unaligned rows are shifted into chunks, except at both ends, where that would read outside.
    const bool contiguous = weights.column_stride == 1 && inputs.column_stride == 1;
    const int64_t shifted = chunks == 0 && contiguous ? max(columns / kSize - 2, int64_t{0}) : 0;
#pragma unroll kInFlight / 2
    for (int64_t c = 1 + lane_index(); c <= shifted; c += kLanes) {
        const uint4 weight = load_shifted(weight_row + c * kSize);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
            add_dot<T>(sums[r], weight, load_shifted(input_rows[r] + c * kSize));
        }
    }
#pragma unroll 4
    for (int64_t i = chunks * kSize + lane_index(); i < columns - shifted * kSize; i += kLanes) {
        const int64_t c = i < kSize ? i : i + shifted * kSize;
        const float weight = to_float(weight_row[c * weights.column_stride]);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
            sums[r] = fmaf(weight, to_float(input_rows[r][c * inputs.column_stride]), sums[r]);
        }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
        sums[r] = warp_sum(sums[r]);
    }
}

// Adds the dot product of each piece with each row's inputs. Several pieces share the work of
// loading and converting those, which would otherwise take longer than reading the weights.
template <typename T, typename Piece, int kRows>
__device__ inline void add_dots(float (&sums)[kRows][AW_PIECE_FEATURES],
                                const Piece (&pieces)[AW_PIECE_FEATURES],
                                const T *const (&input_rows)[kRows], int64_t offset) {
    constexpr int kSize = Piece::kColumns == 1 ? 1 : Chunk<T>::kSize;
    float dots[kRows][AW_PIECE_FEATURES] = {};
#pragma unroll
    for (int first = 0; first < Piece::kColumns; first += kSize) {
        Chunk<T> inputs[kRows];
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
            const T *from = input_rows[r] + offset + first;
            if (kSize == 1) {
                inputs[r].values[0] = *from;
            } else {
                inputs[r] = chunk_of<T>(*reinterpret_cast<const uint4 *>(from));
            }
        }
#pragma unroll
        for (int n = 0; n < kSize * AW_PIECE_FEATURES; ++n) {
            const int i = n / AW_PIECE_FEATURES;
            const int f = n % AW_PIECE_FEATURES;
            const float number = pieces[f].number(first + i);
#pragma unroll
            for (int r = 0; r < kRows; ++r) {
                dots[r][f] = fmaf(number, to_float(inputs[r].values[i]), dots[r][f]);
            }
        }
    }
#pragma unroll
    for (int n = 0; n < kRows * AW_PIECE_FEATURES; ++n) {
        const int r = n / AW_PIECE_FEATURES;
        const int f = n % AW_PIECE_FEATURES;
        sums[r][f] = pieces[f].add_scaled(dots[r][f], sums[r][f]);
    }
}

// The rows that a warp takes at once: half from each of two matrices of one format.
struct QuantisedRows {
    Quantised matrices[2];
    int rows[AW_PIECE_FEATURES];

    __device__ const Quantised &matrix(int f) const { return matrices[2 * f / AW_PIECE_FEATURES]; }

    template <typename Piece>
    __device__ void load(int64_t piece, Piece (&pieces)[AW_PIECE_FEATURES]) const {
#pragma unroll
        for (int f = 0; f < AW_PIECE_FEATURES; ++f) {
            pieces[f] = Piece::load(matrix(f), rows[f], piece);
        }
    }
};

// Goes through all the whole pieces, and returns where they end.
template <typename Piece, typename T, int kRows>
__device__ inline int64_t add_pieces(const QuantisedRows &weights,
                                     const T *const (&input_rows)[kRows], int64_t columns,
                                     float (&sums)[kRows][AW_PIECE_FEATURES]) {
    constexpr int kInFlight = kRows == 1 ? 64 / kLanes : 1;
    const int64_t end = columns / Piece::kColumns;
#pragma unroll 1
    for (int64_t first = lane_index(); first < end; first += kInFlight * kLanes) {
        Piece pieces[kInFlight][AW_PIECE_FEATURES] = {};
        // Unconditional loads would be moved down to their use.
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
            if (i == 0 || first + i * kLanes < end) {
                weights.load(first + i * kLanes, pieces[i]);
            }
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
            if (i == 0 || first + i * kLanes < end) {
                add_dots(sums, pieces[i], input_rows, (first + i * kLanes) * Piece::kColumns);
            }
        }
    }
    return end * Piece::kColumns;
}

// Every lane gets the dot product of each row of weights with each of kRows rows of inputs.
template <typename T, int kRows>
__device__ inline void warp_dots(const QuantisedRows &weights, const aw_view &inputs,
                                 const T *const (&input_rows)[kRows], int64_t columns,
                                 float (&sums)[kRows][AW_PIECE_FEATURES]) {
    float own[kRows][AW_PIECE_FEATURES] = {};
    int64_t done = 0;
    if (weights.matrices[0].vectors && weights.matrices[1].vectors && inputs.vectors) {
        const int dtype = weights.matrices[0].dtype;
        done = Fp8Piece::takes(dtype)    ? add_pieces<Fp8Piece>(weights, input_rows, columns, own)
               : Int8Piece::takes(dtype) ? add_pieces<Int8Piece>(weights, input_rows, columns, own)
               : Fp4Piece::takes(dtype)  ? add_pieces<Fp4Piece>(weights, input_rows, columns, own)
                                         : add_pieces<Int4Piece>(weights, input_rows, columns, own);
    }
#pragma unroll 1
    for (int64_t column = done + lane_index(); column < columns; column += kLanes) {
        LonePiece pieces[AW_PIECE_FEATURES];
        weights.load(column, pieces);
#pragma unroll
        for (int n = 0; n < kRows * AW_PIECE_FEATURES; ++n) {
            const int r = n / AW_PIECE_FEATURES;
            const int f = n % AW_PIECE_FEATURES;
            const int64_t at =
                input_column(weights.matrix(f), column, columns) * inputs.column_stride;
            own[r][f] =
                pieces[f].add_scaled(pieces[f].value * to_float(input_rows[r][at]), own[r][f]);
        }
    }
#pragma unroll
    for (int n = 0; n < kRows * AW_PIECE_FEATURES; ++n) {
        const int r = n / AW_PIECE_FEATURES;
        sums[r][n % AW_PIECE_FEATURES] = warp_sum(own[r][n % AW_PIECE_FEATURES]);
    }
}

} // namespace aw
