// A run: the one or two adjacent groups of a stage that a warp multiplies at a time, by mma.sync.
// Weights are the instruction's A, and all 8 columns of B are the token.
//
// In a chain, a run goes on from the sums of the one before, which is the order of the tiled
// kernels: mma.sync and wgmma give the same bits for the same 16 terms.
#pragma once

#include "hopper/common/fragments.cuh"
#include "hopper/lone/block.cuh"

namespace aw {

// Each lane names a row for ldmatrix: the first box's and the second's, then 16 bytes on.
__device__ inline uint32_t own_weight_offset() {
    const int row = lane_index() % 8;
    return lane_index() / 8 % 2 * AW_LONE_BOX_BYTES + row * AW_CHUNK_BYTES +
           (lane_index() / 16 ^ row) * 16;
}

__device__ inline uint32_t own_input_offset(bool bytes) {
    return bytes ? lane_index() % 4 * 8 : lane_index() / 8 * 16;
}

// Each way to sum it gives rows lane / 4 and 8 + lane / 4, going on from start(), which is called
// as late as can be.
template <int kLength, bool kChained> struct Run {
    static constexpr int kGroups = kLength;
    static constexpr int kGroupSteps = AW_LONE_GROUP / 16, kSteps = kLength * kGroupSteps;

    uint32_t stage;
    int place; // of its first group, in the stage
    uint32_t own_weights, own_inputs;

    template <typename T, typename Start>
    __device__ __forceinline__ float2 plain(Start start) const {
        constexpr int kAhead = 8; // steps whose operands are loaded
        uint4 a[kSteps], b[kSteps / 2];
        const auto load = [&](int k) {
            a[k] = weight_bytes<2>(k);
            if (k % 2 == 0) {
                b[k / 2] = input_pair(k);
            }
        };
#pragma unroll
        for (int k = 0; k < kAhead; ++k) {
            load(k);
        }
        Sums sums(start());
#pragma unroll
        for (int k = 0; k < kSteps; ++k) {
            mma_m16n8k16<T>(sums.of_step(k), a[k], half(b[k / 2], k));
            if (k + kAhead < kSteps) {
                load(k + kAhead);
            }
        }
        return sums.total();
    }

    // Each group's, unscaled. A lane takes four adjacent terms of a step, whose order changes
    // nothing.
    template <typename T, Format kFormat>
    __device__ __forceinline__ void bytes(float (&products)[kLength][4]) const {
#pragma unroll
        for (int k = 0; k < kGroupSteps; k += 2) {
#pragma unroll
            for (int group = 0; group < kLength; ++group) {
                const int step = group * kGroupSteps + k;
                const uint4 both = weight_bytes<1>(step / 2);
#pragma unroll
                for (int i = 0; i < 2; ++i) {
                    const auto pair = [&](int box, int half) {
                        return widen_bytes<T, kFormat>(component(both, 2 * i + box), half);
                    };
                    mma_m16n8k16<T>(products[group],
                                    {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)},
                                    *shared_at<uint2>(own_inputs + 32 * (step + i)));
                }
            }
        }
    }

    // kScales are each record's.
    template <typename T, int kScales, typename Start>
    __device__ __forceinline__ float2 int4(Start start) const {
        Rows<T, kInt4, kScales> rows[kLength];
        float products[kLength][kScales][4] = {};
#pragma unroll
        for (int group = 0; group < kLength; ++group) {
            rows[group].open(records(), 0, group, {});
        }
#pragma unroll
        for (int k = 0; k < kGroupSteps; k += 2) {
#pragma unroll
            for (int group = 0; group < kLength; ++group) {
                const int scale = k * kScales / kGroupSteps;
                const uint4 b = input_pair(group * kGroupSteps + k);
#pragma unroll
                for (int i = k; i < k + 2; ++i) {
                    mma_m16n8k16<T>(products[group][scale], rows[group].fragment(scale, i),
                                    half(b, i));
                }
            }
        }
        float2 sums = start();
#pragma unroll
        for (int i = 0; i < kLength * kScales; ++i) {
            const int group = i / kScales, scale = i % kScales;
            sums = {fmaf(products[group][scale][0], rows[group].scale(scale, 0), sums.x),
                    fmaf(products[group][scale][2], rows[group].scale(scale, 1), sums.y)};
        }
        return sums;
    }

    template <typename Blocks, typename Start>
    __device__ __forceinline__ float2 fp4(Start start, bool last) const {
        Fp4Rows<Blocks> rows[kLength];
#pragma unroll
        for (int group = 0; group < kLength; ++group) {
            rows[group].open(records(), 0, group);
        }
        Sums sums(start());
        uint4 b = {};
#pragma unroll
        for (int k = 0; k < kSteps; ++k) {
            b = k % 2 == 0 ? input_pair(k) : b;
            mma_m16n8k16<bf16>(sums.of_step(k), rows[k / kGroupSteps].fragment(0, k % kGroupSteps),
                               half(b, k));
        }
        const auto scale = [&](int box) {
            return last ? Blocks::scale(Fp4Rows<Blocks>::record(records(), 0, 0, box)) : 1.0F;
        };
        return {sums.total().x * scale(0), sums.total().y * scale(1)};
    }

  private:
    // Outside a chain, steps alternate between two, since each waits 24 cycles for the one before.
    struct Sums {
        float own[2][4];

        __device__ explicit Sums(float2 first) : own{{first.x, first.x, first.y, first.y}, {}} {}
        __device__ float *of_step(int k) { return own[kChained ? 0 : k % 2]; }
        __device__ float2 total() const {
            return kChained ? float2{own[0][0], own[0][2]}
                            : float2{own[0][0] + own[1][0], own[0][2] + own[1][2]};
        }
    };

    // B for steps k and k + 1.
    __device__ uint4 input_pair(int k) const {
        return ldmatrix_x4(shared_at<char>(own_inputs + 32 * k));
    }

    __device__ static uint2 half(uint4 pair, int k) {
        return k % 2 == 0 ? uint2{pair.x, pair.y} : uint2{pair.z, pair.w};
    }

    // The i-th 32 bytes of each row, where a group has this many chunks.
    template <int kChunks> __device__ uint4 weight_bytes(int i) const {
        const uint32_t first = stage + place * kChunks * kGroupBytes + own_weights;
        return ldmatrix_x4(shared_at<char>((first ^ i % 4 * 32) + i / 4 * kGroupBytes));
    }

    // A block of them is a group.
    __device__ ScaledOperands records() const {
        ScaledOperands from = {shared_at<char>(stage)};
        from.row_tiles = {place, 1, AW_LONE_STAGE_GROUPS};
        return from;
    }
};

} // namespace aw
