// The main loop of the dense and the grouped kernels: the consumers' side of their pipeline.
//
// In y = x w^T, M counts tokens and N weight rows. The operands are swapped (swap-AB): weights take
// wgmma's 64-row side and tokens its other side, kMmaN, which is sized to each tile. A pipeline
// stage holds one K tile: one or more chunks of both operands, under the 128-byte swizzle. For
// kBlocks blocks of 64 weight rows, the accumulator sums[b][4 j + 2 h + i] belongs to token
// 8 j + 2 (lane % 4) + i and to row 8 h + lane / 4 of the warp's 16 in block b.
#pragma once

#include "common/access.cuh"
#include "hopper/common/args.h"
#include "hopper/common/wgmma.cuh"

namespace aw {

constexpr int kWarpgroup = 128;

// A stage of a circular pipeline, and the phase of its mbarriers.
struct PipelineState {
    int size;
    int index = 0;
    int phase = 0;

    __device__ void advance() {
        if (++index == size) {
            index = 0;
            phase ^= 1;
        }
    }
};

// Descriptors of a warpgroup's operands in stage 0.
template <int kBlocks> struct Operands {
    uint64_t weights[kBlocks], inputs;
    int chunk_bytes; // of both operands
    int chunks = 1;  // in a stage
};

template <typename T, int kMmaN, bool kMnMajorWeights, bool kMnMajorInputs, int kBlocks, int kSums,
          typename Pipeline>
__device__ __forceinline__ void main_loop_exactly(float (&sums)[kBlocks][kSums],
                                                  const Operands<kBlocks> &from, int k_tiles,
                                                  const Pipeline &pipeline, PipelineState &state) {
    constexpr int kKMajorStep = 16 * sizeof(T) / 16; // 16 of K, in a descriptor's units
    constexpr int kMnMajorStep = 16 * AW_CHUNK_BYTES / 16;
    int previous = 0;
    int k_tile = 0;
    // A path round the loop would make ptxas serialise the instructions.
#pragma unroll 1
    do {
        pipeline.consumer_wait(state);
        uint32_t stage = state.index * from.chunks * (from.chunk_bytes >> 4);
        int chunk = 0;
#pragma unroll 1
        do {
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < AW_CHUNK_COLUMNS / 16; ++k) {
#pragma unroll
                for (int b = 0; b < kBlocks; ++b) {
                    Wgmma<T, kMmaN>::template add<kMnMajorWeights, kMnMajorInputs>(
                        sums[b],
                        advanced(from.weights[b],
                                 stage + k * (kMnMajorWeights ? kMnMajorStep : kKMajorStep)),
                        advanced(from.inputs,
                                 stage + k * (kMnMajorInputs ? kMnMajorStep : kKMajorStep)),
                        k_tile + chunk + k > 0);
                }
            }
            stage += from.chunk_bytes >> 4;
            wgmma_commit();
        } while (++chunk < from.chunks);
        wgmma_wait<Pipeline::kOverlap>();
        __syncwarp();
        if (!Pipeline::kOverlap || k_tile > 0) {
            pipeline.consumer_release(Pipeline::kOverlap ? previous : state.index);
        }
        previous = state.index;
        state.advance();
    } while (++k_tile < k_tiles);
    if (Pipeline::kOverlap) {
        wgmma_wait<0>();
        __syncwarp();
        pipeline.consumer_release(previous);
    }
#pragma unroll
    for (int i = 0; i < kBlocks * kMmaN / 2; ++i) {
        pin(sums[i / (kMmaN / 2)][i % (kMmaN / 2)]);
    }
}

// Sums a tile with the narrowest instruction that covers its m tokens. Every lane calls the
// pipeline's consumer_wait before a stage, and its consumer_release after. If its kOverlap is set,
// a stage is started before the last has ended: that hides wgmma's latency, but holds a stage for
// longer.
template <typename T, bool kMnMajorWeights = false, bool kMnMajorInputs = false,
          int kMmaN = kMnMajorInputs ? 64 : 16, int kBlocks, int kSums, typename Pipeline>
__device__ __forceinline__ void main_loop(float (&sums)[kBlocks][kSums],
                                          const Operands<kBlocks> &from, int m, int k_tiles,
                                          const Pipeline &pipeline, PipelineState &state) {
    if constexpr (kMmaN < 2 * kSums) {
        if (m > kMmaN) {
            main_loop<T, kMnMajorWeights, kMnMajorInputs, kMmaN + (kMnMajorInputs ? 64 : 16)>(
                sums, from, m, k_tiles, pipeline, state);
            return;
        }
    }
    main_loop_exactly<T, kMmaN, kMnMajorWeights, kMnMajorInputs>(sums, from, k_tiles, pipeline,
                                                                 state);
}

} // namespace aw
