// The main loop for quantised weights (a mixed-input GEMM). A pipeline stage is 128 of K: row tiles
// of 8 weight rows, and two chunks of inputs. The weights are dequantised in registers on their way
// to wgmma, each group's products go to accumulators of their own, and those are then scaled and
// added to the tile's.
#pragma once

#include "hopper/common/main_loop.cuh"
#include "hopper/common/quantised.cuh"

namespace aw {

// Where a warp's operands lie in stage 0.
struct ScaledOperands {
    const char *weights;
    const float *scales; // FP8: one for each row tile
    uint64_t inputs;
    int input_chunk_bytes;
    int stage_bytes, stage_scales;
    int dtype;
    // Half h of the warp's 16 rows in block b is this row tile: first + b block_step + h half_step.
    int first_row_tile, block_step, half_step;

    __device__ int row_tile(int block, int half) const {
        return first_row_tile + block * block_step + half * half_step;
    }
};

// A warp's 16 rows of a stage. Group g of them gives fragment(k), for each step k of 16 in it.
template <typename T, Format kFormat, int kGroups> class Rows;

template <typename T> class Rows<T, kFp8, 1> {
  public:
    __device__ void open(const ScaledOperands &from, int stage, int block) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int row_tile = from.row_tile(block, half);
            const int row = lane_index() / 4;
            const uint32_t own = shared_address(from.weights) + stage * from.stage_bytes +
                                 row_tile * kGroupBytes + row * (AW_CHUNK_BYTES + 16) +
                                 lane_index() % 4 * 2;
#pragma unroll
            for (int i = 0; i < kPairs; ++i) {
                pairs_[half][i] = load_shared_16((own ^ i / 2 * 16) + i % 2 * 8);
            }
            // Read by the lane that frees the stage, since race checkers follow only that one.
            const float *scale = from.scales + stage * from.stage_scales + row_tile;
            scales_[half] = lane_index() == 0 ? *scale : 0.0F;
        }
    }

    __device__ float scale(int, int half) const { return __shfl_sync(~0U, scales_[half], 0); }

    __device__ uint4 fragment(int, int k) const {
        const auto pair = [&](int half, int i) { return widen_fp8<T>(pairs_[half][2 * k + i]); };
        return {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
    }

  private:
    static constexpr int kPairs = AW_RECORD_COLUMNS / 8;
    uint32_t pairs_[2][kPairs]; // all read at once, into the registers that their fragments take
    float scales_[2];
};

template <typename T, int kGroups> class Rows<T, kInt4, kGroups> {
  public:
    __device__ void open(const ScaledOperands &from, int stage, int block) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const char *record = from.weights + stage * from.stage_bytes +
                                 from.row_tile(block, half) * record_bytes(kGroups);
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
        const auto pair = [&](int half, int shift) {
            return Int4Group<T>(words_[group][half])
                .pair(component(units_[half], k / 2) >> (k % 2 * 8 + shift));
        };
        return {pair(0, 0), pair(1, 0), pair(0, 4), pair(1, 4)};
    }

  private:
    uint4 units_[2];
    uint32_t words_[kGroups][2];
};

template <> class Rows<bf16, kFp4, 1> {
  public:
    __device__ void open(const ScaledOperands &from, int stage, int block) {
        blocks_ = Fp4Blocks(from.dtype);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const char *record = from.weights + stage * from.stage_bytes +
                                 from.row_tile(block, half) * AW_FP4_RECORD_BYTES(from.dtype);
            units_[half] = ldmatrix_x4(record + AW_UNIT_OFFSET(lane_index() % 8, lane_index() / 8));
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                words_[i][half] = load_as<uint32_t>(
                    record + AW_WORD_OFFSET(lane_index() / 4, i * blocks_.second_word()));
            }
            scales_[half] = blocks_.scale(record);
        }
    }

    __device__ float scale(int, int half) const { return scales_[half]; }

    __device__ uint4 fragment(int, int k) const {
        const auto pair = [&](int half, int i) {
            return Fp4Blocks::pair(component(units_[half], k / 2), k % 2 * 2 + i,
                                   blocks_.factors(words_[k / 4][half], k));
        };
        return {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
    }

  private:
    Fp4Blocks blocks_{AW_MXFP4};
    uint4 units_[2];
    uint32_t words_[2][2];
    float scales_[2];
};

// Adds one group of kBlocks blocks, which wait for their products together. kBatch fragments are
// unpacked at a time.
template <typename T, int kMmaN, int kGroups, int kBlocks, int kBatch, int kSums,
          typename BlockRows>
__device__ __forceinline__ void add_group(float (*sums)[kSums], const BlockRows *rows, int group,
                                          uint64_t inputs, int input_chunk_bytes) {
    constexpr int kSteps = AW_RECORD_COLUMNS / 16 / kGroups;
    float products[kBlocks][kMmaN / 2];
#pragma unroll
    for (int first = group * kSteps; first < (group + 1) * kSteps; first += kBatch) {
#pragma unroll
        for (int b = 0; b < kBlocks; ++b) {
            uint4 fragments[kBatch];
#pragma unroll
            for (int k = 0; k < kBatch; ++k) {
                fragments[k] = rows[b].fragment(group, first + k);
                pin(fragments[k]);
            }
            wgmma_fence();
#pragma unroll
            for (int k = first; k < first + kBatch; ++k) {
                Wgmma<T, kMmaN>::add(products[b], fragments[k - first],
                                     advanced(inputs, k / 4 * (input_chunk_bytes >> 4) + k % 4 * 2),
                                     k > group * kSteps);
            }
            wgmma_commit();
        }
    }
    wgmma_wait<0>();
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
        const float scales[2] = {rows[b].scale(group, 0), rows[b].scale(group, 1)};
#pragma unroll
        for (int i = 0; i < kMmaN / 2; ++i) {
            pin(products[b][i]);
            sums[b][i] = fmaf(products[b][i], scales[i / 2 % 2], sums[b][i]);
        }
    }
}

template <typename T, Format kFormat, int kGroups, int kMmaN, int kBlocks, int kSums,
          typename Pipeline>
__device__ __forceinline__ void
scaled_loop_exactly(float (&sums)[kBlocks][kSums], const ScaledOperands &from, int k_tiles,
                    const Pipeline &pipeline, PipelineState &state) {
    constexpr int kTogether = kSums <= 16 ? kBlocks : 1; // as registers allow
    // FP8 is slow to unpack, and at a middling kMmaN does best all at once while the other
    // warpgroup multiplies.
    constexpr int kBatch = kFormat == kFp8 && kMmaN >= 64 && kMmaN <= 128 ? 8 : 2;
#pragma unroll 1
    do {
        pipeline.consumer_wait(state);
        const uint64_t inputs = advanced(from.inputs, state.index * (from.stage_bytes >> 4));
#pragma unroll
        for (int first = 0; first < kBlocks; first += kTogether) {
            Rows<T, kFormat, kGroups> rows[kTogether];
#pragma unroll
            for (int b = 0; b < kTogether; ++b) {
                rows[b].open(from, state.index, first + b);
            }
#pragma unroll
            for (int group = 0; group < kGroups; ++group) {
                add_group<T, kMmaN, kGroups, kTogether, kBatch>(sums + first, rows, group, inputs,
                                                                from.input_chunk_bytes);
            }
        }
        __syncwarp();
        pipeline.consumer_release(state.index);
        state.advance();
    } while (--k_tiles > 0);
}

// As main_loop. To keep the code short, most of the instructions take a multiple of 32 tokens.
template <typename T, Format kFormat, int kMmaN = 16, int kBlocks, int kSums, typename Pipeline>
__device__ __forceinline__ void scaled_loop(float (&sums)[kBlocks][kSums],
                                            const ScaledOperands &from, int m, int k_tiles,
                                            const Pipeline &pipeline, PipelineState &state) {
    if constexpr (kMmaN < 2 * kSums) {
        constexpr int kNext = kFormat == kFp8 && kBlocks == 2 ? kMmaN + 16 : kMmaN / 32 * 32 + 32;
        constexpr int kWider = kNext < 2 * kSums ? kNext : 2 * kSums;
        if (m > kMmaN) {
            scaled_loop<T, kFormat, kWider>(sums, from, m, k_tiles, pipeline, state);
            return;
        }
    }
#pragma unroll
    for (int i = 0; i < kBlocks * kSums; ++i) {
        sums[i / kSums][i % kSums] = 0.0F;
    }
    with_groups<kFormat>(
        from.dtype, [&](auto groups) __attribute__((always_inline)) {
            scaled_loop_exactly<T, kFormat, groups.value, kMmaN>(sums, from, k_tiles, pipeline,
                                                                 state);
        });
}

} // namespace aw
