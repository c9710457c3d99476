// How tiled.cu reads quantised weights. They are staged as they are stored, so the ring is deep in
// little memory, and become an operand of the tile primitive in registers. A warp has 16 weight
// rows to itself, so each weight is unpacked once. Its sums start afresh with each group of
// columns, and are then added to the totals, times their scales.
#pragma once

#include "common/formats/pieces.cuh"
#include "portable/tiled/args.h"
#include "portable/tiled/tile16.cuh"

namespace aw {

constexpr int kLoadedRows = 2 * AW_SMALL_TOKENS;
constexpr int kStepColumns = AW_TILED_DEPTH_BYTES / 2;

// A block's weight rows: as many features, or the gate and then the up rows of half as many.
struct TileWeights {
    Quantised first, second;
    int first_feature, second_feature, features, columns;

    __device__ static TileWeights of(const aw_product_args &args, int expert, int first_feature,
                                     bool gated) {
        const Quantised weight =
            quantised_at(args.weight.first, args.weight.stride, args.weight_scales, expert);
        const Quantised up = quantised_at(args.up.first, args.up.stride, args.up_scales, expert);
        return {weight,        either(gated, up, weight),
                first_feature, first_feature + (gated ? 0 : AW_SMALL_TOKENS),
                args.n,        static_cast<int>(args.k)};
    }

    __device__ Quantised matrix(int row) const {
        return either(row < AW_SMALL_TOKENS, first, second);
    }

    // The first of `count` adjacent rows. Past the end, of the last ones.
    __device__ int feature(int row, int count = 1) const {
        const int offset = row < AW_SMALL_TOKENS ? 0 : second_feature - first_feature;
        return min(first_feature + offset + row % AW_SMALL_TOKENS, features - count);
    }
};

// Sixteen bytes that a thread copies at each step. The steps go through 128 columns in twos.
struct Copy {
    const char *from;
    int advance, two_advances;
    int chunk; // of the stage

    __device__ const char *next() {
        const char *own = from;
        from += advance;
        advance = two_advances - advance;
        return own;
    }
};

// A step's numbers, kRowChunks to a row, padded against bank conflicts.
template <int kRowChunks> struct StagedNumbers {
    static constexpr int kCopies = kLoadedRows * kRowChunks;
    static constexpr int kPitch = kLoadedRows + 8 / kRowChunks;
    static constexpr int kChunks = kRowChunks * kPitch;
    uint4 chunks[kChunks];

    __device__ static int place(int row, int chunk) { return chunk * kPitch + row; }
    __device__ const char *at(int row, int chunk) const {
        return reinterpret_cast<const char *>(chunks + place(row, chunk));
    }
};

// Two fp16 values as two of the first argument's type, which holds them exactly.
__device__ inline unsigned exact_pair(bf16, unsigned halves) {
    return __float_as_uint(float_of_bits<f16>(halves)) >> 16 |
           __float_as_uint(float_of_bits<f16>(halves >> 16));
}
__device__ inline unsigned exact_pair(f16, unsigned halves) { return halves; }

template <typename T> __device__ inline unsigned pair_of(float first, float second) {
    const T both[2] = {from_float<T>(first), from_float<T>(second)};
    unsigned bits;
    memcpy(&bits, both, sizeof bits);
    return bits;
}

template <typename Places> struct PackedStage {
    using Numbers = StagedNumbers<2>;
    static constexpr int kStages = AW_PACKED_STAGES;
    static constexpr float kShortfall = 1.0F;
    static constexpr int kWordCopies = 2 * kLoadedRows / 4;
    static constexpr int kCopies = Numbers::kCopies + kWordCopies;
    Numbers numbers;
    unsigned words[2][kLoadedRows]; // for each unit

    __device__ static Copy copy(const TileWeights &weights, int index) {
        const int word_copy = index - Numbers::kCopies;
        const bool is_words = word_copy >= 0;
        const int row = is_words ? word_copy * 4 % kLoadedRows : index / 2;
        const int unit = is_words ? word_copy * 4 / kLoadedRows : index % 2;
        const Quantised matrix = weights.matrix(row);
        const auto from = [&](int own) {
            return is_words ? Places::word_of(matrix, weights.feature(row, 4), own)
                            : Places::unit_of(matrix, weights.feature(row), own);
        };
        return {from(unit), static_cast<int>(from(unit + 2) - from(unit)),
                static_cast<int>(Places::record_bytes(matrix.dtype)),
                is_words ? Numbers::kChunks + word_copy : Numbers::place(row, unit)};
    }

    // Records are aligned and whole.
    __device__ static uint4 load_edge(const char *from, int, int) { return load_16_bytes(from); }

    __device__ unsigned word(int row, int unit) const {
        return load_as<unsigned>(&words[unit][row]);
    }
};

// A stage's Scales give a view of it, which offers the tile primitive `number`, and to mma.sync
// `pair`: the numbers of an even column and the next, as two T. A column is given as a multiple of
// 8 and the rest.
struct Int4Stage : PackedStage<Int4Records> {
    static constexpr bool kTakesOrder = true;

    __device__ float number(int row, unsigned eights, unsigned rest) const {
        const unsigned unit = eights / AW_UNIT_COLUMNS;
        return int4_number_at(numbers.at(row, unit), eights % AW_UNIT_COLUMNS + rest,
                              word(row, unit));
    }

#ifdef AW_MATRIX_UNIT
    template <typename T> __device__ unsigned pair(int row, unsigned eights, unsigned rest) const {
        const unsigned unit = eights / AW_UNIT_COLUMNS;
        const unsigned bits = load_as<unsigned>(numbers.at(row, unit) + 2 * rest);
        const unsigned powers = unit_powers(T{});
        return subtract_pairs<T>(and_or(bits >> eights % AW_UNIT_COLUMNS / 2, 0x000F000FU, powers),
                                 zero_point(word(row, unit)) * 0x00010001U + powers);
    }

    // In both halves, the power of two whose last bit is worth 1.
    __device__ static unsigned unit_powers(bf16) { return 0x43004300U; }
    __device__ static unsigned unit_powers(f16) { return 0x64006400U; }
#endif

    struct Scales {
        int group_columns, first_row;

        __device__ Scales(const TileWeights &weights, int row)
            : group_columns(AW_GROUP_COLUMNS(weights.first.dtype)), first_row(row) {}
        __device__ static const Int4Stage &view(const Int4Stage &stage) { return stage; }
        __device__ void begin_step(int) {}
        __device__ float of(const Int4Stage &stage, int row, int k) const {
            return int4_scale(stage.word(first_row + row, k / AW_UNIT_COLUMNS));
        }
    };
};

// A group is a unit. Its scale is MXFP4's own, or NVFP4's global one: each of NVFP4's block scales
// goes into its numbers, which 16 bits still hold exactly.
struct Fp4Stage : PackedStage<Fp4Records> {
    static constexpr bool kTakesOrder = false;

    struct View {
        const Fp4Stage &stage;
        bool nv;

        __device__ float number(int row, unsigned eights, unsigned rest) const {
            const float number = fp4_number_at(stage.numbers.at(row, eights / AW_UNIT_COLUMNS),
                                               eights % AW_UNIT_COLUMNS + rest);
            const float scale =
                nv ? block_scale(AW_NVFP4, stage.word(row, 0) >> eights / 16 * 8) : 1.0F;
            return number * (kFp4Shortfall * scale);
        }

        template <typename T>
        __device__ unsigned pair(int row, unsigned eights, unsigned rest) const {
            return pair_of<T>(number(row, eights, rest), number(row, eights, rest + 1));
        }
    };

    struct Scales {
        static constexpr int group_columns = AW_UNIT_COLUMNS;
        bool nv;
        int first_row, first_unit = 0;
        float globals[2]; // of the warp's two row tiles

        __device__ Scales(const TileWeights &weights, int row)
            : nv(weights.first.dtype == AW_NVFP4),
              first_row(row), globals{global_scale(weights.matrix(row), weights.feature(row), 0),
                                      global_scale(weights.matrix(row),
                                                   weights.feature(row + AW_ROW_TILE), 0)} {}
        __device__ View view(const Fp4Stage &stage) const { return {stage, nv}; }
        __device__ void begin_step(int step) { first_unit = step % 2 * 2; }
        __device__ float of(const Fp4Stage &stage, int row, int k) const {
            const float first = globals[0];
            const float second = globals[1];
            const int unit = first_unit + k / AW_UNIT_COLUMNS;
            return nv ? (row < AW_ROW_TILE ? first : second)
                      : block_scale(AW_MXFP4, stage.word(first_row + row, 0) >> 8 * unit);
        }
    };
};

template <int kNumbers> struct ByteStage {
    static constexpr bool kFp8 = kNumbers == AW_F8_E4M3;
    static constexpr bool kTakesOrder = false;
    using Numbers = StagedNumbers<4>;
    static constexpr int kStages = AW_BYTE_STAGES;
    static constexpr float kShortfall = kFp8 ? kFp8Shortfall : 1.0F;
    static constexpr int kCopies = Numbers::kCopies;
    Numbers numbers;

    __device__ static Copy copy(const TileWeights &weights, int index) {
        const int row = index / 4;
        const Quantised matrix = weights.matrix(row);
        return {matrix.numbers + weights.feature(row) * matrix.row_stride + index % 4 * 16,
                kStepColumns, 2 * kStepColumns, Numbers::place(row, index % 4)};
    }

    __device__ static uint4 load_edge(const char *from, int index, int columns_left) {
        const int left = columns_left - index % 4 * 16;
        Chunk<uint8_t> chunk;
#pragma unroll
        for (int i = 0; i < 16; ++i) {
            chunk.values[i] = i < left ? load_as<uint8_t>(from + i) : 0;
        }
        return bytes_of(chunk);
    }

    __device__ float number(int row, unsigned eights, unsigned rest) const {
        const unsigned byte = load_as<uint8_t>(numbers.at(row, eights / 16) + eights % 16 + rest);
        return kFp8 ? fp8_number(byte) : int8_number(byte);
    }

    template <typename T> __device__ unsigned pair(int row, unsigned eights, unsigned rest) const {
        const unsigned bytes = load_as<uint16_t>(numbers.at(row, eights / 16) + eights % 16 + rest);
        return kFp8 ? exact_pair(T{}, fp8_pair((bytes << 8 & 0xFFFFU) | bytes << 16))
                    : pair_of<T>(int8_number(bytes), int8_number(bytes >> 8));
    }

    // A warp's rows lie in at most two blocks, whose scales it reads from where they are. Or else
    // each has scales of its own, which are found in the cache when they are wanted.
    struct Scales {
        const char *from[2];
        int64_t row_stride, column_stride;
        int group_columns, column_shift;
        int rows; // of the first block; or by row, that the matrix has
        int first_column = 0, last_column;
        bool by_row;
        StoredScale loaded[2];

        __device__ Scales(const TileWeights &weights, int row) {
            const Quantised matrix = weights.matrix(row);
            from[0] = StoredScale::row_of(matrix, weights.feature(row));
            from[1] = StoredScale::row_of(matrix, weights.feature(row + 15));
            last_column = weights.columns - 1;
            row_stride = matrix.scale_row_stride;
            column_stride = matrix.scale_column_stride;
            column_shift = matrix.column_shift;
            group_columns = 1 << column_shift;
            by_row = !kFp8 || matrix.row_shift == 0;
            rows = by_row ? weights.feature(row + 15) - weights.feature(row) + 1
                          : AW_FP8_BLOCK - (matrix.first_row + weights.feature(row)) % AW_FP8_BLOCK;
            loaded[0] = loaded[1] = {0, matrix.scale_dtype};
        }

        __device__ static const ByteStage &view(const ByteStage &stage) { return stage; }

        __device__ void begin_step(unsigned step) {
            first_column = step * kStepColumns;
            if (step % 2 == 0 && !by_row) {
                loaded[0] = StoredScale::load(from[0] + step / 2 * column_stride, loaded[0].dtype);
                loaded[1] = StoredScale::load(from[1] + step / 2 * column_stride, loaded[1].dtype);
            }
        }

        __device__ float of(const ByteStage &, int row, int k) const {
            if (by_row) {
                const char *own =
                    from[0] + min(row, rows - 1) * row_stride +
                    (min(first_column + k, last_column) >> column_shift) * column_stride;
                return StoredScale::load(own, loaded[0].dtype).value();
            }
            const float first = loaded[0].value();
            const float second = loaded[1].value();
            return row < rows ? first : second;
        }
    };
};

using Fp8Stage = ByteStage<AW_F8_E4M3>;
using Int8Stage = ByteStage<AW_INT8_CHANNEL>;

static_assert(sizeof(Fp4Stage) == AW_PACKED_STAGE_BYTES &&
                  sizeof(Int4Stage) == AW_PACKED_STAGE_BYTES &&
                  sizeof(Fp8Stage) == AW_BYTE_STAGE_BYTES,
              "the launcher must know the stages' sizes");

// A ring of quantised weights beside the ring of inputs, with the same stage numbers. Each step is
// fetched once, in order.
template <typename Stage, typename Sums, int kRowTiles, int kThreads> struct TileLoader {
    static constexpr int kStages = Stage::kStages;
    static constexpr bool kTakesOrder = Stage::kTakesOrder;
    static constexpr int kPasses = ceil_div(Stage::kCopies, kThreads);
    using Operand = decltype(Sums::unpack_b(Fp8Stage{}, 0, 0));
    using Tiles = Sums[kRowTiles][1];

    Stage *const stages;
    Tiles &totals;
    const int rows, columns;
    const bool vectors;
    typename Stage::Scales scales;
    Copy copies[kPasses];
    Fetch fetches[kPasses];

    __device__ TileLoader(const TileWeights &weights, char *memory, Tiles &totals, int rows)
        : stages(reinterpret_cast<Stage *>(memory)), totals(totals), rows(rows),
          columns(weights.columns), vectors(weights.first.vectors && weights.second.vectors),
          scales(weights, first_row()) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            copies[pass] = Stage::copy(weights, copy_index(pass) % Stage::kCopies);
        }
    }

    __device__ static int first_row() { return warp_index() * 16; }
    __device__ static unsigned copy_index(int pass) { return pass * kThreads + threadIdx.x; }
    __device__ static bool is_wanted(int pass) {
        return (pass + 1) * kThreads <= Stage::kCopies || copy_index(pass) < Stage::kCopies;
    }
    __device__ uint4 *target(int pass, int stage) const {
        return reinterpret_cast<uint4 *>(stages + stage) + copies[pass].chunk;
    }

    __device__ void start_fetch(int stage) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            fetches[pass].start(target(pass, stage),
                                reinterpret_cast<const uint4 *>(copies[pass].next()),
                                is_wanted(pass));
        }
    }

    __device__ void end_fetch(int stage) const {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            if (is_wanted(pass)) {
                fetches[pass].end(target(pass, stage));
            }
        }
    }

    __device__ void fetch_elements(int step) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            if (is_wanted(pass)) {
                *target(pass, 0) = Stage::load_edge(copies[pass].next(), copy_index(pass),
                                                    columns - step * kStepColumns);
            }
        }
    }

    __device__ Operand load(int stage, int k) const {
        return Sums::unpack_b(scales.view(stages[stage]), first_row(), k);
    }

    __device__ void begin_step(int step) { scales.begin_step(step); }

    // After the 16 columns from k on, while their stage is still whole.
    __device__ void end_turn(int step, int k, int stage, Tiles &sums) {
        const int done = step * kStepColumns + k + 16;
        const bool ends_group = k + 16 == kStepColumns
                                    ? (done & (scales.group_columns - 1)) == 0 || done >= columns
                                    : k + 16 == scales.group_columns && k + 16 == AW_UNIT_COLUMNS;
        if (!ends_group) {
            return;
        }
        float factors[kTileSums];
#pragma unroll
        for (int s = 0; s < kTileSums; ++s) {
            factors[s] = scales.of(stages[stage], Sums::column(s), k);
        }
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) {
            if (i == 0 || i * 16 < rows) {
#pragma unroll
                for (int s = 0; s < kTileSums; ++s) {
                    totals[i][0].sums[s] = fmaf(sums[i][0].sums[s] * Stage::kShortfall, factors[s],
                                                totals[i][0].sums[s]);
                }
                sums[i][0] = Sums{};
            }
        }
    }
};

// For weights of the inputs' type, which are staged with them.
template <typename Sums> struct NoLoader {
    static constexpr int kStages = AW_TILED_MAX_STAGES;
    static constexpr bool kTakesOrder = false;
    static constexpr bool vectors = true;
    using Operand = typename Sums::Operand;

    __device__ void start_fetch(int) {}
    __device__ void end_fetch(int) {}
    __device__ void fetch_elements(int) {}
    __device__ void begin_step(int) {}
    template <typename Tiles> __device__ void end_turn(int, int, int, Tiles &) {}
};

} // namespace aw
