// A warp's 16 rows of quantised weights in a pipeline stage, for 128 of K, as the A fragments that
// wgmma and mma.sync both take.
#pragma once

#include "hopper/common/quantised.cuh"

namespace aw {

// The row tiles that hold a warp's weights: each half of its 16 rows in each block is one.
struct RowTiles {
    int first, block_step, half_step;

    __device__ int at(int block, int half) const {
        return first + block * block_step + half * half_step;
    }
};

// Where a warp's operands lie in stage 0.
struct ScaledOperands {
    const char *weights;
    uint64_t inputs;
    int input_chunk_bytes;
    int stage_bytes;
    int dtype;
    RowTiles row_tiles;
    RowScales scales; // of bytes

    // Each lane fetches the scales of row lane / 4 of this row tile.
    __device__ int scaled_row_tile() const {
        return row_tiles.at(lane_index() / 2 % 2, lane_index() % 2);
    }
};

// A warp's 16 rows of a stage. Group g of them gives fragment(k), for each step k of 16 in it.
template <typename T, Format kFormat, int kGroups> class Rows {
    static_assert(is_bytes(kFormat), "the others follow");

  public:
    __device__ void open(const ScaledOperands &from, int stage, int block, StoredScale scale) {
        scale_ = scale;
        block_ = block;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int row_tile = from.row_tiles.at(block, half);
            const int row = lane_index() / 4;
            const uint32_t own = shared_address(from.weights) + stage * from.stage_bytes +
                                 row_tile * kGroupBytes + row * (AW_CHUNK_BYTES + 16) +
                                 lane_index() % 4 * 2;
#pragma unroll
            for (int i = 0; i < kPairs; ++i) {
                pairs_[half][i] = load_shared_16((own ^ i / 2 * 16) + i % 2 * 8);
            }
        }
    }

    __device__ float scale(int, int half) const {
        return __shfl_sync(~0U, scale_.value(), 2 * block_ + half, 4);
    }

    __device__ uint4 fragment(int, int k) const {
        const auto pair = [&](int half, int i) {
            return widen_bytes<T, kFormat>(pairs_[half][2 * k + i]);
        };
        return {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
    }

  private:
    static constexpr int kPairs = AW_RECORD_COLUMNS / 8;
    uint32_t pairs_[2][kPairs]; // all read at once, into the registers that their fragments take
    StoredScale scale_;
    int block_;
};

template <typename T, int kGroups> class Rows<T, kInt4, kGroups> {
  public:
    __device__ void open(const ScaledOperands &from, int stage, int block, StoredScale) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const char *record = from.weights + stage * from.stage_bytes +
                                 from.row_tiles.at(block, half) * record_bytes(kGroups);
            units_[half] = ldmatrix_x4(record + AW_UNIT_OFFSET(lane_index() % 8, lane_index() / 8));
#pragma unroll
            for (int group = 0; group < kGroups; ++group) {
                words_[group][half] = *reinterpret_cast<const uint32_t *>(
                    record + AW_WORD_OFFSET(lane_index() / 4, group));
            }
        }
    }

    __device__ float scale(int group, int half) const {
        return Int4Group<T>(words_[group][half]).scale();
    }

    __device__ uint4 fragment(int group, int k) const {
        const auto pair = [&](int half, bool high) {
            return Int4Group<T>(words_[group][half])
                .pair(component(units_[half], k / 2) >> k % 2 * 8, high);
        };
        return {pair(0, false), pair(1, false), pair(0, true), pair(1, true)};
    }

  private:
    uint4 units_[2];
    uint32_t words_[kGroups][2];
};

// FP4's fragments hold their blocks' scales, so its only other scale is the whole sum's.
template <typename Blocks> class Fp4Rows {
  public:
    __device__ static const char *record(const ScaledOperands &from, int stage, int block,
                                         int half) {
        return from.weights + stage * from.stage_bytes +
               from.row_tiles.at(block, half) * Blocks::kRecordBytes;
    }

    __device__ void open(const ScaledOperands &from, int stage, int block) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const char *own = record(from, stage, block, half);
            units_[half] = ldmatrix_x4(own + AW_UNIT_OFFSET(lane_index() % 8, lane_index() / 8));
#pragma unroll
            for (int i = 0; i < kWords; ++i) {
                const uint32_t word = load_as<uint32_t>(own + AW_WORD_OFFSET(lane_index() / 4, i));
                factors_[half][2 * i] = Blocks::factors(__byte_perm(word, 0, 0x4140));
                factors_[half][2 * i + 1] = Blocks::factors(__byte_perm(word, 0, 0x4342));
            }
        }
    }

    __device__ uint4 fragment(int, int k) const {
        const int block = 16 * k / Blocks::kColumns;
        const auto pair = [&](int half, int i) {
            return Blocks::pair(component(units_[half], k / 2), k % 2 * 2 + i,
                                factors_[half][block / 2], block % 2);
        };
        return {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
    }

  private:
    static constexpr int kWords = AW_RECORD_COLUMNS / Blocks::kColumns / 4;
    uint4 units_[2];
    uint32_t factors_[2][2 * kWords];
};

} // namespace aw
