// The main loop for quantised weights (a mixed-input GEMM). A pipeline stage is 128 of K: row tiles
// of 8 weight rows, and two chunks of inputs. The weights are dequantised in registers on their way
// to wgmma. But for FP4, each group's products go to accumulators of their own, and those are then
// scaled and added to the tile's.
#pragma once

#include "hopper/common/fragments.cuh"
#include "hopper/common/main_loop.cuh"

namespace aw {

// Two consumers start their products in turn (ping-pong), so that one scales its sums while the
// other multiplies. Left to themselves they can fall into step, and the tensor cores then idle.
struct Turns {
    static constexpr int kFirstBarrier = 4; // those below are the epilogues'
    int consumer;
    bool wanted; // there are two

    __device__ void start() const {
        if (consumer == 1) {
            pass();
        }
    }
    __device__ void take() const {
        if (wanted) {
            sync_threads(kFirstBarrier + consumer, 2 * kWarpgroup);
        }
    }
    __device__ void pass() const {
        if (wanted) {
            arrive_threads(kFirstBarrier + 1 - consumer, 2 * kWarpgroup);
        }
    }
};

// Step k of 16 in a stage.
__device__ inline uint64_t inputs_at(uint64_t inputs, int k, int chunk_bytes) {
    return advanced(inputs, k / 4 * (chunk_bytes >> 4) + k % 4 * 2);
}

// Starts the products of one group of kBlocks blocks. kBatch fragments are unpacked at a time.
template <typename T, int kMmaN, int kGroups, int kBlocks, int kBatch, int kSums,
          typename BlockRows>
__device__ __forceinline__ void start_group(float (*products)[kSums], const BlockRows *rows,
                                            int group, uint64_t inputs, int input_chunk_bytes,
                                            bool accumulate, Turns turns = {}) {
    constexpr int kSteps = AW_RECORD_COLUMNS / 16 / kGroups;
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
            if (first == group * kSteps && b == 0) {
                turns.take();
            }
            wgmma_fence();
#pragma unroll
            for (int k = first; k < first + kBatch; ++k) {
                Wgmma<T, kMmaN>::add(products[b], fragments[k - first],
                                     inputs_at(inputs, k, input_chunk_bytes),
                                     accumulate || k > group * kSteps);
            }
            wgmma_commit();
        }
    }
    turns.pass();
}

// Adds one group of kBlocks blocks, which wait for their products together.
template <typename T, int kMmaN, int kGroups, int kBlocks, int kBatch, int kSums,
          typename BlockRows>
__device__ __forceinline__ void add_group(float (*sums)[kSums], const BlockRows *rows, int group,
                                          uint64_t inputs, int input_chunk_bytes, Turns turns) {
    float products[kBlocks][kMmaN / 2];
    start_group<T, kMmaN, kGroups, kBlocks, kBatch>(products, rows, group, inputs,
                                                    input_chunk_bytes, false, turns);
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

// Short groups of many tokens would leave the tensor cores idle while their sums are scaled. So the
// tokens are halved, and each half is scaled while the other is multiplied.
template <typename T, int kMmaN, int kGroups, int kBlocks, int kSums>
__device__ __forceinline__ void add_in_halves(float (&sums)[kBlocks][kSums],
                                              const ScaledOperands &from, int stage,
                                              uint64_t inputs) {
    constexpr int kSteps = AW_RECORD_COLUMNS / 16 / kGroups;
    constexpr int kHalfSums = kMmaN / 4;
    Rows<T, kInt4, kGroups> rows[kBlocks];
    float products[2][kHalfSums];
    const auto scale = [&](int turn, int half) {
        const int b = turn / kGroups;
#pragma unroll
        for (int i = 0; i < kHalfSums; ++i) {
            float &sum = sums[b][half * kHalfSums + i];
            pin(products[half][i]);
            sum = fmaf(products[half][i], rows[b].scale(turn % kGroups, i / 2 % 2), sum);
        }
    };
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
        rows[b].open(from, stage, b, {});
    }
#pragma unroll
    for (int turn = 0; turn < kBlocks * kGroups; ++turn) {
        const int first = turn % kGroups * kSteps;
        uint4 fragments[kSteps];
#pragma unroll
        for (int k = 0; k < kSteps; ++k) {
            fragments[k] = rows[turn / kGroups].fragment(turn % kGroups, first + k);
            pin(fragments[k]);
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            if (turn > 0) {
                wgmma_wait<1>();
                scale(turn - 1, half);
            }
            const uint64_t own = advanced(inputs, half * kMmaN / 2 * AW_CHUNK_BYTES >> 4);
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < kSteps; ++k) {
                Wgmma<T, kMmaN / 2>::add(products[half], fragments[k],
                                         inputs_at(own, first + k, from.input_chunk_bytes), k > 0);
            }
            wgmma_commit();
        }
    }
    wgmma_wait<1>();
    scale(kBlocks * kGroups - 1, 0);
    wgmma_wait<0>();
    scale(kBlocks * kGroups - 1, 1);
}

template <typename Blocks, int kMmaN, int kBlocks, int kSums, typename Pipeline>
__device__ __forceinline__ void fp4_loop_exactly(float (&sums)[kBlocks][kSums],
                                                 const ScaledOperands &from, int k_tiles,
                                                 const Pipeline &pipeline, PipelineState &state) {
    constexpr int kTogether = kSums > 16 ? kBlocks : 1; // a narrow tile has few registers
    float scales[kBlocks][2];
#pragma unroll 1
    do {
        pipeline.consumer_wait(state);
        const uint64_t inputs = advanced(from.inputs, state.index * (from.stage_bytes >> 4));
#pragma unroll
        for (int first = 0; first < kBlocks; first += kTogether) {
            Fp4Rows<Blocks> rows[kTogether];
#pragma unroll
            for (int b = first; b < first + kTogether; ++b) {
                rows[b - first].open(from, state.index, b);
                scales[b][0] = Blocks::scale(rows->record(from, state.index, b, 0));
                scales[b][1] = Blocks::scale(rows->record(from, state.index, b, 1));
            }
            start_group<bf16, kMmaN, 1, kTogether, 2>(sums + first, rows, 0, inputs,
                                                      from.input_chunk_bytes, true);
            wgmma_wait<0>();
        }
        __syncwarp();
        pipeline.consumer_release(state.index);
        state.advance();
    } while (--k_tiles > 0);
#pragma unroll
    for (int i = 0; i < kBlocks * kMmaN / 2; ++i) {
        float &sum = sums[i / (kMmaN / 2)][i % (kMmaN / 2)];
        pin(sum);
        sum *= scales[i / (kMmaN / 2)][i / 2 % 2];
    }
}

template <typename T, Format kFormat, int kGroups, int kMmaN, int kBlocks, int kSums,
          typename Pipeline>
__device__ __forceinline__ void
scaled_loop_exactly(float (&sums)[kBlocks][kSums], const ScaledOperands &from, int k_tiles,
                    const Pipeline &pipeline, PipelineState &state) {
    constexpr int kTogether = kSums <= 16 && is_bytes(kFormat) ? kBlocks : 1; // as registers allow
    // Bytes are slow to unpack, and at a middling kMmaN do best all at once while the other
    // warpgroup multiplies.
    constexpr int kBatch = is_bytes(kFormat) && kMmaN >= 64 && kMmaN <= 128 ? 8 : 2;
    RowScales scales = from.scales;
#pragma unroll 1
    do {
        const StoredScale scale = is_bytes(kFormat) ? scales.next() : StoredScale();
        pipeline.consumer_wait(state);
        const uint64_t inputs = advanced(from.inputs, state.index * (from.stage_bytes >> 4));
        if constexpr (kGroups > 1 && kMmaN >= 64) {
            add_in_halves<T, kMmaN, kGroups>(sums, from, state.index, inputs);
        } else {
#pragma unroll
            for (int first = 0; first < kBlocks; first += kTogether) {
                Rows<T, kFormat, kGroups> rows[kTogether];
#pragma unroll
                for (int b = 0; b < kTogether; ++b) {
                    rows[b].open(from, state.index, first + b, scale);
                }
#pragma unroll
                for (int group = 0; group < kGroups; ++group) {
                    add_group<T, kMmaN, kGroups, kTogether, kBatch>(
                        sums + first, rows, group, inputs, from.input_chunk_bytes,
                        kMmaN >= 64 ? pipeline.turns() : Turns{});
                }
            }
        }
        __syncwarp();
        pipeline.consumer_release(state.index);
        state.advance();
    } while (--k_tiles > 0);
#pragma unroll
    for (int i = 0; kFormat == kInt4 && i < kBlocks * kMmaN / 2; ++i) {
        sums[i / (kMmaN / 2)][i % (kMmaN / 2)] *= Int4Group<T>::kShortfall;
    }
}

// As main_loop, whose pipeline here also has turns(). To keep the code short, most of the
// instructions take a multiple of 32 tokens.
template <typename T, Format kFormat, int kMmaN = 16, int kBlocks, int kSums, typename Pipeline>
__device__ __forceinline__ void scaled_loop(float (&sums)[kBlocks][kSums],
                                            const ScaledOperands &from, int m, int k_tiles,
                                            const Pipeline &pipeline, PipelineState &state) {
    if constexpr (kMmaN < 2 * kSums) {
        constexpr int kNext = kMmaN == 8                          ? 16
                              : is_bytes(kFormat) && kBlocks == 2 ? kMmaN + 16
                                                                  : kMmaN / 32 * 32 + 32;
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
    if constexpr (kFormat == kFp4) {
        with_blocks(
            from.dtype, [&](auto blocks) __attribute__((always_inline)) {
                fp4_loop_exactly<decltype(blocks), kMmaN>(sums, from, k_tiles, pipeline, state);
            });
    } else {
        with_groups<kFormat>(
            from.dtype, [&](auto groups) __attribute__((always_inline)) {
                scaled_loop_exactly<T, kFormat, groups.value, kMmaN>(sums, from, k_tiles, pipeline,
                                                                     state);
            });
    }
}

} // namespace aw
