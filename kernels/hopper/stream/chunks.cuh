// How a warp multiplies one chunk of a pipeline stage, where a stage is too long for straight-line
// code: quantised weights, and the 16-bit shared expert beside them.
//
// A lane has kRuns runs of 8 adjacent elements of K in a chunk, for its row of each box. A chunk
// type says where each run's inputs lie, holds the lane's weights, and gives them pair by pair.
#pragma once

#include "hopper/common/quantised.cuh"
#include "hopper/stream/args.h"

namespace aw {

// Half h of this lane's 32 bytes in a swizzled chunk.
__device__ inline const char *own_bytes(const char *box, int chunk, int half) {
    const int row = lane_index() / 4;
    return box + (chunk * 8 + row) * AW_CHUNK_BYTES + ((lane_index() % 4 * 2 + half) ^ row) * 16;
}

// By how many runs a lane's inputs in a chunk lie before their place.
struct WholeChunks {
    static constexpr bool kOneScale = false;  // for all of a row
    static constexpr float kShortfall = 1.0F; // by which the sums come out too small
    __device__ static int setback(int) { return 0; }
};

template <int kRunCount> struct SwizzledChunk : WholeChunks {
    static constexpr int kRuns = kRunCount;
    static constexpr int kGroups = 1;
    uint4 halves[2][2];

    __device__ static int input_run(int run) { return lane_index() % 4 * kRuns + run; }

    __device__ void load(const char *first_box, int box_bytes, int chunk, int) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            halves[i / 2][i % 2] =
                load_16_bytes(own_bytes(first_box, chunk, i % 2) + i / 2 * box_bytes);
        }
    }
};

struct PlainChunk : SwizzledChunk<2> {
    __device__ uint32_t pair(int box, int run, int i) const {
        return component(halves[box][run], i);
    }
    __device__ float scale(int, int) const { return 1.0F; }
};

// A stage has 2 kScales chunks, whose scales the four lanes of a row share out.
template <typename T, Format kFormat, int kScales> struct ByteChunk : SwizzledChunk<4> {
    float2 scales; // of box lane % 2, from chunk lane / 2 % 2 * kScales on

    __device__ uint32_t pair(int box, int run, int i) const {
        return widen_bytes<T, kFormat>(component(halves[box][run / 2], run % 2 * 2 + i / 2), i % 2);
    }
    __device__ float scale(int box, int chunk) const {
        return __shfl_sync(~0U, chunk % kScales == 0 ? scales.x : scales.y,
                           unsigned(chunk) / kScales * 2 + box, 4);
    }
};

// A lane takes a quarter of each group.
template <typename T, int kGroupCount> struct Int4Chunk : WholeChunks {
    static constexpr int kRuns = 4;
    static constexpr int kGroups = kGroupCount;
    static constexpr int kGroupRuns = kRuns / kGroups;
    static constexpr float kShortfall = Int4Group<T>::kShortfall;
    uint4 units[2];
    uint32_t words[2];

    __device__ static int input_run(int run) {
        return (run / kGroupRuns * 4 + lane_index() % 4) * kGroupRuns + run % kGroupRuns;
    }

    __device__ void load(const char *first_box, int box_bytes, int chunk, int group) {
        const int row = lane_index() / 4;
#pragma unroll
        for (int box = 0; box < 2; ++box) {
            const char *record = first_box + box * box_bytes + chunk * record_bytes(kGroups);
            units[box] =
                load_16_bytes(record + AW_UNIT_OFFSET(row, input_run(group * kGroupRuns) / 4));
            words[box] = load_as<uint32_t>(record + AW_WORD_OFFSET(row, group));
        }
    }

    __device__ uint32_t pair(int box, int run, int i) const {
        const int place = kGroups == 1 ? run : input_run(run) % 4;
        // In groups of 32, each lane has a place of its own.
        const bool high = kGroups < 4 && run % 2 == 1;
        const int shift = kGroups < 4 ? place / 2 * 8 : place * 4;
        return Int4Group<T>(words[box]).pair(component(units[box], i) >> shift, high);
    }
    __device__ float scale(int box, int) const { return Int4Group<T>(words[box]).scale(); }
};

// A lane takes a unit. K may end in the middle of a chunk, as gpt-oss's does: the weights are 0
// from there on, and their lanes read the inputs before again.
template <typename Blocks> struct Fp4Chunk {
    static constexpr int kRuns = 4;
    static constexpr int kGroups = 1;
    static constexpr bool kOneScale = true;
    static constexpr float kShortfall = 1.0F;
    static constexpr int kScales = AW_UNIT_COLUMNS / Blocks::kColumns;
    int short_chunk;
    uint4 units[2];
    uint32_t factors[2];
    const char *records[2]; // the stage's first

    __device__ Fp4Chunk(const aw_stream_product &product, int last_chunk)
        : short_chunk(product.absent_columns > 0 && unit() >= 2 ? last_chunk : -1) {}

    __device__ static int unit() { return lane_index() % 4; }
    __device__ static int input_run(int run) { return unit() * kRuns + run; }
    __device__ int setback(int chunk) const { return chunk == short_chunk ? 2 * kRuns : 0; }

    __device__ void load(const char *first_box, int box_bytes, int chunk, int) {
        const int row = lane_index() / 4;
#pragma unroll
        for (int box = 0; box < 2; ++box) {
            records[box] = first_box + box * box_bytes;
            const char *record = records[box] + chunk * Blocks::kRecordBytes;
            const char *scales = record + AW_SCALE_OFFSET(row, unit() * kScales);
            units[box] = load_16_bytes(record + AW_UNIT_OFFSET(row, unit()));
            factors[box] =
                Blocks::factors(kScales == 1 ? load_as<uint8_t>(scales)
                                             : __byte_perm(load_as<uint16_t>(scales), 0, 0x4140));
        }
    }

    __device__ uint32_t pair(int box, int run, int i) const {
        return Blocks::pair(component(units[box], i), run, factors[box], run * kScales / kRuns);
    }
    __device__ float scale(int box, int) const { return Blocks::scale(records[box]); }
};

// Sums `chunks` chunks for 8 tokens, from zeros, once wait() has returned. A run's inputs are
// loaded a chunk ahead, into the registers that it has just used.
template <typename T, typename Chunk, typename Wait>
__device__ __forceinline__ void add_chunks(Chunk weights, const char *first_box, int box_bytes,
                                           const char *input, int chunks, float (&sums)[4],
                                           Wait wait) {
    constexpr int kGroupRuns = Chunk::kRuns / Chunk::kGroups;
    constexpr int kUnroll = Chunk::kRuns == kGroupRuns ? 2 : 1; // as registers allow
    const uint4 *own =
        reinterpret_cast<const uint4 *>(input) + (Chunk::input_run(0) - weights.setback(0));
    const auto read = [&](int run) {
        return __ldca(own + (Chunk::input_run(run) - Chunk::input_run(0)));
    };
    uint4 inputs[Chunk::kRuns];
#pragma unroll
    for (int run = 0; run < Chunk::kRuns; ++run) {
        inputs[run] = read(run);
    }
    float chains[2][4] = {}; // two, since each mma waits for the one before
    const auto end_group = [&](int chunk) {
        const float scales[2] = {weights.scale(0, chunk), weights.scale(1, chunk)};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            sums[i] = fmaf(chains[0][i] + chains[1][i], scales[i / 2], sums[i]);
            chains[0][i] = chains[1][i] = 0.0F;
        }
    };
    wait();
#pragma unroll kUnroll
    for (int chunk = 0; chunk < chunks; ++chunk) {
        own += chunk + 1 < chunks ? 4 * Chunk::kRuns - weights.setback(chunk + 1) : 0;
#pragma unroll
        for (int group = 0; group < Chunk::kGroups; ++group) {
            weights.load(first_box, box_bytes, chunk, group);
#pragma unroll
            for (int run = group * kGroupRuns; run < (group + 1) * kGroupRuns; ++run) {
                const auto pair = [&](int box, int i) { return weights.pair(box, run, i); };
                const uint4 in = inputs[run];
                mma_m16n8k16<T>(chains[0], {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)},
                                {in.x, in.y});
                mma_m16n8k16<T>(chains[1], {pair(0, 2), pair(1, 2), pair(0, 3), pair(1, 3)},
                                {in.z, in.w});
                inputs[run] = read(run);
            }
            if (!Chunk::kOneScale) {
                end_group(chunk);
            }
        }
    }
    if (Chunk::kOneScale) {
        end_group(0);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        sums[i] *= Chunk::kShortfall;
    }
}

} // namespace aw
