// The streaming kernels' loop over tiles, in all but down: split-K within a block. Groups of warps
// take tiles in turn, each warp of a group takes a part of K, and the parts are reduced in shared
// memory before the epilogue.
#pragma once

#include "hopper/stream/pass.cuh"

namespace aw {

struct SplitTile {
    Pass pass;
    int first_n;
};

// The warps that share a tile: the whole block, or fewer where the weights are quantised.
template <typename Pipeline> class SplitK {
  public:
    __device__ SplitK(const aw_stream_args &args, Pipeline &pipeline)
        : args_(args), pipeline_(pipeline),
          warps_(Pipeline::kScaled ? args.split_k : AW_STREAM_WARPS),
          own_(Pipeline::kScaled ? pipeline.warp() & (warps_ - 1) : pipeline.warp()),
          next_index_(first_tile() - tiles_at_once()) {}

    // Groups of one number come first in all the blocks, so that a few tiles are spread out.
    __device__ int first_tile() const { return blockIdx.x + group() * gridDim.x; }

    // Returns once this warp may fill its pipeline from the first `tiles` tiles.
    template <typename Product> __device__ void await_weights(const Product &product, int tiles) {
        await_turn(args_.pacing, pipeline_.warp(), first_tile() < tiles);
        if (!prefetches()) {
            return;
        }
        if (first_tile() < tiles) {
            prefetch(product, product.find(first_tile()), Pipeline::kStages);
        }
        // All that can be done before the wait should be, so the loop makes the first fetch.
        deferred_ = Pipeline::kStages == 1;
        if (!deferred_) {
            pdl_wait();
        } else if (find_next_stage(product, tiles)) {
            pass_stage();
        }
    }

    // Fills the pipeline as far as the first `tiles` tiles can.
    template <typename Product> __device__ void fill(const Product &product, int tiles) {
#pragma unroll 1
        while (!deferred_ && pipeline_.has_room() && find_next_stage(product, tiles)) {
            fetch_next_stage(product);
        }
    }

    // Works through this group's tiles, with the pipeline filled. `Product` offers members(),
    // find(index), weights(tile), and store(tile, row of the output, row of the box, sums).
    template <typename Product> __device__ void sum_tiles(const Product &product, int tiles) {
        const uint8_t *members = product.members();
        if (Pipeline::kStages > 1 && pipeline_.has_room()) {
            pipeline_.fetch_nothing();
        }
#pragma unroll 1
        for (int index = first_tile(); index < tiles; index += tiles_at_once()) {
            const SplitTile tile = product.find(index);
            const aw_stream_product &shape = shape_of(tile);
            const bool routed = members != nullptr && tile.pass.product == 0;
            const TokenRows tokens =
                tile.pass.inputs(members, shape.input, routed ? args_.routes.top_k : 1);
            const bool leads = index + args_.pacing.lead_rounds * tiles_at_once() >= tiles;
            Accumulators sums;
#pragma unroll 1
            for (int chunk = own_ * shape.stage_chunks;; chunk += warps_ * shape.stage_chunks) {
                if (args_.pacing.lead_at_once ||
                    (leads && chunk + args_.pacing.lead_chunks >= shape.chunks)) {
                    pdl_wait();
                    pdl_launch_dependents();
                }
                if (chunk >= shape.chunks) {
                    break;
                }
                const bool more = find_next_stage(product, tiles); // while weights are in flight
                if (deferred_) {
                    pdl_wait();
                    pipeline_.fetch(shape, product.weights(tile), chunk);
                    deferred_ = false;
                }
                pipeline_.multiply(shape, tokens, chunk,
                                   min(shape.stage_chunks, shape.chunks - chunk), sums);
                more ? fetch_next_stage(product) : pipeline_.fetch_nothing();
            }
            store(product, tile, sums);
        }
    }

    // The same where a block has just one tile, in fewer registers.
    template <typename Product> __device__ void sum_only_tile(const Product &product) {
        static_assert(Pipeline::kStages == 1,
                      "each stage is multiplied before the next is fetched");
        const SplitTile tile = product.find(blockIdx.x);
        const aw_stream_product &shape = shape_of(tile);
        const TokenRows tokens = tile.pass.inputs(nullptr, shape.input, 1);
        const int first = own_ * shape.stage_chunks;
        if (prefetches()) {
            prefetch(product, tile, INT32_MAX);
            pdl_wait();
        }
        if (first < shape.chunks) {
            pipeline_.fetch(shape, product.weights(tile), first);
        }
        pdl_wait();
        pdl_launch_dependents();
        Accumulators sums;
#pragma unroll 1
        for (int chunk = first; chunk < shape.chunks; chunk += warps_ * shape.stage_chunks) {
            if (chunk != first) {
                pipeline_.fetch(shape, product.weights(tile), chunk);
            }
            pipeline_.multiply(shape, tokens, chunk, min(shape.stage_chunks, shape.chunks - chunk),
                               sums);
        }
        store(product, tile, sums);
    }

  private:
    // If the previous kernel can still write the weights, an early warp brings its first ones only
    // as far as L2, which any later write keeps coherent.
    __device__ bool prefetches() const {
        return args_.pacing.prefetch_only && pipeline_.warp() < args_.pacing.early_warps;
    }

    template <typename Product>
    __device__ void prefetch(const Product &product, const SplitTile &tile, int stages) const {
        const aw_stream_product &shape = shape_of(tile);
#pragma unroll 1
        for (int chunk = own_ * shape.stage_chunks; chunk < shape.chunks && stages-- > 0;
             chunk += warps_ * shape.stage_chunks) {
            Pipeline::prefetch(shape, product.weights(tile), chunk);
        }
    }

    __device__ int tiles_at_once() const { return gridDim.x * (AW_STREAM_WARPS >> log_warps()); }

    template <typename Product> __device__ bool find_next_stage(const Product &product, int tiles) {
#pragma unroll 1
        while (next_chunk_ >= shape_of(next_tile_).chunks) {
            if (next_index_ + tiles_at_once() >= tiles) {
                return false;
            }
            next_index_ += tiles_at_once();
            next_tile_ = product.find(next_index_);
            next_chunk_ = own_ * shape_of(next_tile_).stage_chunks;
        }
        return true;
    }

    template <typename Product> __device__ void fetch_next_stage(const Product &product) {
        pipeline_.fetch(shape_of(next_tile_), product.weights(next_tile_), next_chunk_);
        pass_stage();
    }

    __device__ void pass_stage() { next_chunk_ += warps_ * shape_of(next_tile_).stage_chunks; }

    __device__ int log_warps() const { return __ffs(warps_) - 1; }
    __device__ int group() const { return Pipeline::kScaled ? pipeline_.warp() >> log_warps() : 0; }

    // Both products read x, so in one format they have one shape.
    __device__ const aw_stream_product &shape_of(const SplitTile &tile) const {
        return args_.products[Pipeline::kScaled ? tile.pass.product : 0];
    }

    __device__ void sync() const {
        Pipeline::kScaled ? sync_threads(1 + group(), warps_ * kLanes) : __syncthreads();
    }

    template <typename Product>
    __device__ void store(const Product &product, const SplitTile &tile,
                          const Accumulators &sums) const {
        Partial *parts = partials<Pipeline>() + (pipeline_.warp() - own_);
        sums.hand_out(tile.pass.count, [&](int token, int row, float2 value) {
            parts[token * AW_STREAM_WARPS + own_][row] = value;
        });
        pdl_wait();
        sync();
        int first = own_ * 4; // a warp reduces four tokens at a time
#pragma unroll 1
        do {
            const int token = first + lane_index() / 8;
            if (token < tile.pass.count) {
                float2 total = {};
#pragma unroll
                for (int warp = 0; warp < AW_STREAM_WARPS; ++warp) {
                    if (warp < warps_) {
                        const float2 partial =
                            parts[token * AW_STREAM_WARPS + warp][threadIdx.x % 8];
                        total.x += partial.x;
                        total.y += partial.y;
                    }
                }
                product.store(tile, tile.pass.row(product.members(), token), threadIdx.x % 8,
                              total);
            }
            first += warps_ * 4;
        } while (Pipeline::kScaled && first < tile.pass.count);
        sync();
    }

    const aw_stream_args &args_;
    Pipeline &pipeline_;
    int warps_, own_;
    bool deferred_ = false; // the first stage is yet to be fetched
    // The next stage to fetch, or the end of the last tile that was.
    int next_index_, next_chunk_ = INT32_MAX;
    SplitTile next_tile_ = {};
};

} // namespace aw
