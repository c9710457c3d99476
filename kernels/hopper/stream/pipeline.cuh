// A warp's own pipeline of weights: stages of shared memory that TMA fills and mma.sync empties.
//
// A stage holds two boxes, each [chunk][8 rows][128 bytes] under the 128-byte swizzle. The first
// gives rows 0-7 of the instruction's A and the second rows 8-15; tokens are its B, read from
// global memory while the weights are in flight. The order of a sum is free, so a lane takes 32
// adjacent bytes of each chunk from both operands instead of the instruction's scattered pairs.
// A box of packed weights is a run of records instead.
#pragma once

#include "hopper/stream/chunks.cuh"

namespace aw {

struct WeightTile {
    const aw_weight_source *sources[2];
    int rows[2];
    int expert;
};

// The input rows of tokens lane / 4 and 8 + lane / 4. Past the group's end they repeat its last.
struct TokenRows {
    const char *rows[2];
    int count;
};

// Results for 16 tokens: x from a row of the first box and y from the same row of the second.
struct Accumulators {
    float values[8] = {};

    // Calls put(token, row, sums) for this lane's share.
    template <typename Put> __device__ void hand_out(int tokens, Put put) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (i == 2 && tokens <= 8) {
                break;
            }
            const int token = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
            const int at = i / 2 * 4 + i % 2;
            if (token < tokens) {
                put(token, lane_index() / 4, make_float2(values[at], values[at + 2]));
            }
        }
    }
};

// A product's weights are in the pipeline's format, or else they are T. Quantised ones take longer
// to multiply, so a kernel may cut a whole stage into kCuts shorter ones, and use kStageCount of
// them in turn.
template <typename T, Format kFormat, int kStageCount, int kCuts> class Pipeline {
  public:
    using Type = T;
    static constexpr bool kScaled = kFormat != kPlain;
    static constexpr int kStages = kStageCount;
    static constexpr int kStageBytes =
        (is_packed(kFormat) ? AW_STREAM_PACKED_STAGE_BYTES : AW_STREAM_STAGE_BYTES) / kCuts;
    static constexpr int kBytes = kStages * kStageBytes;

    __device__ Pipeline(char *memory, Barrier (*barriers)[kStages])
        : warp_(uniform(warp_index())), data_(memory + warp_ * kBytes), full_(barriers[warp_]) {
        if (lane_index() < kStages) {
            full_[lane_index()].init(1);
            fence_proxy_async();
        }
        __syncwarp();
    }

    __device__ bool has_room() const { return fetched_ - multiplied_ < kStages; }

    __device__ int warp() const { return warp_; }

    // Starts to fill a stage. There must be room.
    __device__ void fetch(const aw_stream_product &product, const WeightTile &tile, int chunk) {
        const unsigned stage = fetched_++ % kStages;
        pass_scale_on();
        // Before the weights, behind which it would queue.
        if (is_bytes(kFormat) && is_scaled(product)) {
            const bool second = lane_index() % 2;
            const int own = min(chunk + lane_index() / 2 % 2 * kLaneScales, product.chunks - 1);
            RowScales scales = RowScales::from(
                (second ? tile.sources[1] : tile.sources[0])->scales, tile.expert,
                min((second ? tile.rows[1] : tile.rows[0]) + lane_index() / 4, product.n - 1), own);
            scales.step = own + 1 < product.chunks ? scales.step : 0;
#pragma unroll
            for (int i = 0; i < kLaneScales; ++i) {
                newest_scales_[i] = scales.next();
            }
        }
        const bool records = is_packed(kFormat) && is_scaled(product);
        __syncwarp();
        if (elect_one()) {
            full_[stage].arrive_expecting(2 * product.stage_chunks *
                                          (records ? row_tile_bytes<kFormat>(product.dtype)
                                                   : row_tile_bytes<kPlain>(product.dtype)));
#pragma unroll
            for (int box = 0; box < 2; ++box) {
                tma_load_4d(data_ + stage * kStageBytes + box * box_bytes(records),
                            &tile.sources[box]->map, 0, row_of_map(tile, box, records), chunk,
                            tile.expert, full_[stage], kEvictFirst);
            }
        }
    }

    // Brings into L2 what that fetch will want.
    __device__ static void prefetch(const aw_stream_product &product, const WeightTile &tile,
                                    int chunk) {
        const bool records = is_packed(kFormat) && is_scaled(product);
        if (elect_one()) {
#pragma unroll
            for (int box = 0; box < 2; ++box) {
                tma_prefetch_4d(&tile.sources[box]->map, 0, row_of_map(tile, box, records), chunk,
                                tile.expert);
            }
        }
        __syncwarp();
    }

    // Takes the place of a fetch once there is nothing left to fetch.
    __device__ void fetch_nothing() {
        ++fetched_;
        pass_scale_on();
    }

    // Adds the oldest stage, which covers `chunks` chunks from `chunk` on. There must be no room.
    // It waits for the previous kernel itself, so that all the work before the inputs' loads is
    // done.
    __device__ __forceinline__ void multiply(const aw_stream_product &product,
                                             const TokenRows &tokens, int chunk, int chunks,
                                             Accumulators &sums) {
        if constexpr (kScaled) {
            multiply_by_chunks(product, tokens, chunk, chunks, sums);
        } else {
            multiply_plain(tokens, chunk, chunks, sums);
        }
        ++multiplied_;
    }

  private:
    static constexpr int kLaneScales = AW_STREAM_CHUNKS / kCuts / 2; // see ByteChunk
    static_assert(kStages <= 2, "two stages' scales are kept");

    __device__ const char *oldest() const { return data_ + multiplied_ % kStages * kStageBytes; }
    __device__ static constexpr int box_bytes(bool records) {
        return records ? kStageBytes / 2 : kStageBytes / 2 & -1024;
    }
    __device__ static int row_of_map(const WeightTile &tile, int box, bool records) {
        return records ? unsigned(tile.rows[box]) / AW_ROW_TILE : tile.rows[box];
    }
    __device__ void wait() const { full_[multiplied_ % kStages].wait(multiplied_ / kStages % 2); }

    // The scales move up instead of being chosen by stage, which would wait for the newest load.
    __device__ void pass_scale_on() { older_scales_ = newest_scales(); }
    __device__ float2 newest_scales() const {
        return {newest_scales_[0].value(), newest_scales_[1].value()};
    }
    __device__ float2 oldest_scales() const {
        return kStages == 1 ? newest_scales() : older_scales_;
    }

    __device__ static bool is_scaled(const aw_stream_product &product) {
        return AW_IS_QUANTISED(product.dtype);
    }

    // Each length has code of its own, because these few hundred instructions are much of a small
    // call's time.
    template <int kChunks = AW_STREAM_CHUNKS>
    __device__ __forceinline__ void multiply_plain(const TokenRows &tokens, int chunk, int chunks,
                                                   Accumulators &sums) {
        if constexpr (kChunks > 1) {
            if (chunks < kChunks) {
                multiply_plain<kChunks - 1>(tokens, chunk, chunks, sums);
                return;
            }
        }
        add_products<kChunks>(tokens.rows[0], chunk, sums.values);
        if (tokens.count > 8) {
            add_products<kChunks>(tokens.rows[1], chunk, sums.values + 4);
        }
    }

    template <int kChunks> __device__ void add_products(const char *input, int chunk, float *sums) {
        const uint4 *own = reinterpret_cast<const uint4 *>(
            input + (chunk * AW_CHUNK_BYTES + lane_index() % 4 * 32));
        uint4 inputs[kChunks][2];
        pdl_wait();
#pragma unroll
        for (int c = 0; c < kChunks; ++c) {
            inputs[c][0] = __ldca(own + c * 8);
            inputs[c][1] = __ldca(own + c * 8 + 1);
        }
        wait();
        float other[4] = {}; // a second chain, since each mma waits for the one before
#pragma unroll
        for (int c = 0; c < kChunks; ++c) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const char *from = own_bytes(oldest(), c, half);
                const uint4 low = load_16_bytes(from);
                const uint4 high = load_16_bytes(from + box_bytes(false));
                const uint4 in = inputs[c][half];
                mma_m16n8k16<T>(sums, {low.x, high.x, low.y, high.y}, {in.x, in.y});
                mma_m16n8k16<T>(other, {low.z, high.z, low.w, high.w}, {in.z, in.w});
            }
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            sums[i] += other[i];
        }
    }

    // A stage has too many inputs to wait in registers, so they wait in L1. The lanes cover all of
    // one token's, which is an expert's usual case, and share their reach among several.
    __device__ static void warm(const char *input, int bytes) {
        constexpr int kSectorBytes = 32;
        // Down, which has twice the warps, has half the bytes for each.
        constexpr int kRounds = kBytes > AW_STREAM_STAGE_BYTES ? 2 : 1;
        __shared__ uint32_t unused[AW_STREAM_DOWN_WARPS * kLanes];
#pragma unroll
        for (int round = 0; round < kRounds; ++round) {
            const int at = (round * kLanes + lane_index()) * kSectorBytes;
            if (at < bytes) {
                cp_async_4(unused + threadIdx.x * kRounds + round, input + at);
            }
        }
    }

    __device__ __forceinline__ void multiply_by_chunks(const aw_stream_product &product,
                                                       const TokenRows &tokens, int chunk,
                                                       int chunks, Accumulators &sums) {
        const bool scaled = is_scaled(product);
        const int input_bytes = (scaled ? AW_RECORD_COLUMNS : AW_CHUNK_COLUMNS) * sizeof(T);
        pdl_wait();
        const int absent_bytes = kFormat == kFp4 ? product.absent_columns * sizeof(T) : 0;
        warm(tokens.rows[0] + chunk * input_bytes,
             min((product.chunks - chunk) * input_bytes - absent_bytes,
                 kStages * chunks * input_bytes));
#pragma unroll 1
        for (int first = 0; first < tokens.count; first += 8) {
            const char *input =
                (first == 0 ? tokens.rows[0] : tokens.rows[1]) + chunk * input_bytes;
            float own[4] = {};
            const auto add = [&](auto weights, int apart) {
                add_chunks<T>(weights, oldest(), apart, input, chunks, own, [&] { wait(); });
            };
            if (!scaled) {
                add(PlainChunk(), box_bytes(false));
            } else if constexpr (is_bytes(kFormat)) {
                add(ByteChunk<T, kFormat, kLaneScales>{{}, oldest_scales()}, box_bytes(false));
            } else if constexpr (kFormat == kFp4) {
                with_blocks(product.dtype, [&](auto blocks) {
                    add(Fp4Chunk<decltype(blocks)>(product, product.chunks - 1 - chunk),
                        box_bytes(true));
                });
            } else {
                with_groups<kFormat>(product.dtype, [&](auto groups) {
                    add(Int4Chunk<T, groups.value>(), box_bytes(true));
                });
            }
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                sums.values[i] += i / 4 == first / 8 ? own[i % 4] : 0.0F;
            }
        }
        cp_async_wait_all();
    }

    StoredScale newest_scales_[2] = {}; // as ByteChunk has them
    float2 older_scales_ = {};
    int warp_;
    char *data_;
    Barrier *full_;
    unsigned fetched_ = 0, multiplied_ = 0;
};

} // namespace aw
