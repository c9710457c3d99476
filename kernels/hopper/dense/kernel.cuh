// A batch of dense GEMMs in one persistent kernel with warp specialisation, on TMA and wgmma:
// aw_dense_args.
//
// A tile is 16 to 256 of M, by 64 of N for each of one or two consumer warpgroups. The host picks
// that shape to fill the card (tile_shape.c), and the pipeline has as many stages as fit in shared
// memory. A pipeline stage is a box of weights for each consumer and then the inputs, with a full
// and an empty mbarrier. For finer steps of N than 64, the host turns the product round: its
// weights are then the inputs here, and its tokens the weights. W8A8 is always turned.
//
//   warps 0, 1    producers: each fetches a box of weights by TMA
//   warps 2, 3    producers of the inputs; one warp would issue all these too slowly for a small
//                 tile. Beside quantised weights they are K-major. In W8A8, warp 3 fetches the
//                 scales
//   consumers     run the main loop, and then the epilogue while the next tile's stages fill
//
// A cluster has one of two uses. The blocks of a pair take adjacent tiles along N, and each
// multicasts half of the inputs to both. With split-K, its blocks share one tile, add their parts
// (split_k.cuh), and end.
//
// Under PDL (programmatic dependent launch), only constant weights are fetched before the previous
// kernel has ended, and others at most prefetched into L2. Whatever lies past an end reads as zero.
#pragma once

#include "hopper/common/scaled_loop.cuh"
#include "hopper/common/w8a8_loop.cuh"
#include "hopper/dense/split_k.cuh"

namespace aw {

constexpr int kBoxRowTiles = 64 / AW_ROW_TILE;

struct DenseShared {
    char stages[AW_DENSE_PIPELINE_BYTES];
    char results[AW_DENSE_CONSUMERS][2 * AW_BOX_BYTES];
    Barrier full[AW_DENSE_MAX_STAGES], empty[AW_DENSE_MAX_STAGES];
    Barrier landed[AW_DENSE_CONSUMERS]; // split-K's parts
};
static_assert(AW_DENSE_PIPELINE_BYTES % kGroupBytes == 0, "the swizzle needs aligned boxes");
static_assert(sizeof(DenseShared) <= AW_HOPPER_SHARED_BYTES, "the pipeline is too large");

template <typename T, Format kFormat> struct Dense {
    static constexpr bool kRounded = kFormat == kW8A8;
    static constexpr bool kScaled = kFormat != kPlain && !kRounded; // unpacked in registers
    static constexpr int kTileM = kScaled ? AW_SCALED_DENSE_TILE_M : AW_DENSE_TILE_M;
    using Sums = float[1][kTileM / 2];

    const aw_dense_args &args;
    DenseShared &shared;
    int consumer; // -1 in the producers

    __device__ int pair_rank() const { return cluster_rank() & args.paired; }
    __device__ int first_k_tile() const {
        return args.paired ? 0 : cluster_rank() * args.split_k_tiles;
    }
    __device__ int k_tiles() const {
        return min(args.split_k_tiles, args.k_tiles - first_k_tile());
    }
    __device__ int box_bytes() const {
        return kBoxRowTiles * row_tile_bytes<kFormat>(args.weight_dtype);
    }
    __device__ int input_bytes() const { return args.tile_m * AW_CHUNK_BYTES; }
    __device__ int chunk_bytes() const {
        return kScaled ? input_bytes() : args.weight_bytes + input_bytes();
    }
    // What a stage waits for, but for its scales.
    __device__ int fetched_bytes() const {
        return (kScaled ? args.consumers * box_bytes() : 0) + args.chunks * chunk_bytes();
    }

    // The tile scheduler. Within a run of M tiles, neighbouring numbers share their weights.
    __device__ WorkTile find(unsigned index) const {
        const unsigned matrix_tiles = args.m_tiles * args.n_tiles;
        const unsigned run_tiles = AW_RUN_TILES * args.n_tiles;
        const unsigned first_tile = index % matrix_tiles / run_tiles * AW_RUN_TILES;
        const unsigned place = index % matrix_tiles % run_tiles;
        const unsigned tiles = min(args.m_tiles - first_tile, unsigned{AW_RUN_TILES});
        const int first_m = (first_tile + place % tiles) * args.tile_m;
        return {
            static_cast<int>(index / matrix_tiles), first_m, min(args.tile_m, args.m - first_m),
            static_cast<int>(((place / tiles << args.paired) + pair_rank()) * args.consumers * 64)};
    }

    __device__ void set_up() const {
        if (threadIdx.x < args.stages) {
            shared.full[threadIdx.x].init(kRounded ? kLanes + 2 : 1);
            shared.empty[threadIdx.x].init(args.consumers * kWarpgroup / kLanes << args.paired);
            if (threadIdx.x < AW_DENSE_CONSUMERS) {
                shared.landed[threadIdx.x].init(1);
            }
            fence_barrier_init();
            fence_proxy_async();
        }
        const unsigned map = threadIdx.x - kLanes;
        if (map < 2 + (args.store == AW_STORE_BY_TMA)) {
            prefetch_tensor_map(&args.input_map + map);
        }
        __syncthreads();
        if (args.paired) {
            meet_cluster();
        }
    }

    // ---- Producers ----

    // One producer's boxes in each stage. A second lies 128 rows of the tile after the first.
    struct Feed {
        const aw_tma *map;
        int boxes;
        int offset; // in the stage
        int row, k; // past the tile's first
        bool multicast;
    };

    __device__ Feed weight_feed(int box) const {
        return {&args.weight_map, box < args.consumers, box * box_bytes(), 64 * box, 0, false};
    }

    // K-major inputs are one box, and MN-major ones a box for each 64 of M. A pair halves
    // each box by its rows in memory.
    __device__ Feed input_feed(int box) const {
        const bool mn_major = args.input.mn_major;
        const int skipped = pair_rank() * (mn_major ? 32 : args.tile_m / 2);
        return {&args.input_map,
                mn_major ? (args.tile_m / 64 + 1 - box) / 2 : box == 0,
                args.weight_bytes + box * AW_BOX_BYTES + skipped * AW_CHUNK_BYTES,
                mn_major ? 64 * box : skipped,
                mn_major ? skipped : 0,
                args.paired != 0};
    }

    __device__ void produce(int warp) const {
        const Feed feed =
            warp < AW_DENSE_CONSUMERS ? weight_feed(warp) : input_feed(warp - AW_DENSE_CONSUMERS);
        feed.multicast ? produce<true>(warp, feed) : produce<false>(warp, feed);
    }

    // Every instruction counts, since a small tile's stage is over in some 250 cycles.
    template <bool kMulticast> __device__ void produce(int warp, const Feed &feed) const {
        const bool weights = warp < AW_DENSE_CONSUMERS;
        const aw_dense_operand &operand = weights ? args.weight : args.input;
        const bool mn_major = operand.mn_major;
        const uint64_t policy = operand.read_once ? kEvictFirst : kEvictNormal;
        const int bytes = uniform(chunk_bytes());
        const int second_chunks = uniform(feed.boxes > 1 ? args.chunks : 0);
        const int fetched = uniform(fetched_bytes());
        char *const first_box = shared.stages + uniform(feed.offset);
        PipelineState state = {args.stages};
#pragma unroll 1
        for (int index = cluster_index(); index < args.tiles && feed.boxes > 0;
             index += cluster_count()) {
            const WorkTile tile = find(index);
            const int row = uniform((weights ? tile.first_n : tile.first_m) + feed.row);
            const int matrix = uniform(operand.batched ? tile.matrix : 0);
            const int tile_k = args.chunks * AW_CHUNK_COLUMNS;
            const int first_k = uniform(first_k_tile() * tile_k + feed.k);
            const int end_k = uniform(first_k + k_tiles() * tile_k);
            if (index == cluster_index() && !operand.constant) {
#pragma unroll 1
                for (int k = 0; k < operand.prefetch; k += AW_CHUNK_COLUMNS) {
                    if (elect_one()) {
                        tma_prefetch_3d(feed.map, first_k + k, row, matrix);
                    }
                }
                pdl_wait();
            }
#pragma unroll 1
            for (int k = first_k; k < end_k; k += tile_k, state.advance()) {
                Barrier &full = shared.full[state.index];
                char *to = first_box + state.index * args.stage_bytes;
                const auto load = [&](char *box, int box_row, int box_k) {
                    const int x = mn_major ? box_row : box_k;
                    const int y = mn_major ? box_k : box_row;
                    if (kMulticast) {
                        tma_load_3d_multicast(box, feed.map, x, y, matrix, full);
                    } else {
                        tma_load_3d(box, feed.map, x, y, matrix, full, policy);
                    }
                };
                shared.empty[state.index].wait(state.phase ^ 1);
                if (elect_one()) {
                    if (warp == 0) {
                        full.arrive_expecting(fetched);
                    }
                    if (kScaled && weights) {
                        load_box<kFormat>(to, args.weight_map, args.weight_dtype, matrix, row, k,
                                          full, policy);
                        continue;
                    }
                    load(to, row, k);
#pragma unroll 1
                    for (int chunk = 1; chunk < args.chunks; ++chunk) {
                        load(to + chunk * bytes, row, k + chunk * AW_CHUNK_COLUMNS);
                    }
#pragma unroll 1
                    for (int chunk = 0; chunk < second_chunks; ++chunk) {
                        load(to + chunk * bytes + 2 * AW_BOX_BYTES, row + 128,
                             k + chunk * AW_CHUNK_COLUMNS);
                    }
                }
            }
        }
        // The block must outlive the other's last releases of its stages.
#pragma unroll 1
        for (int left = warp == 0 && args.paired ? args.stages : 0; left > 0;
             --left, state.advance()) {
            shared.empty[state.index].wait(state.phase ^ 1);
        }
    }

    __device__ StageScales &stage_scales(int stage) const {
        static_assert(sizeof(StageScales) == AW_DENSE_SCALES_BYTES, "the launcher counts on it");
        return *reinterpret_cast<StageScales *>(shared.stages + (stage + 1) * args.stage_bytes -
                                                sizeof(StageScales));
    }

    __device__ void produce_scales() const {
        PipelineState state = {args.stages};
        pdl_wait();
#pragma unroll 1
        for (int index = cluster_index(); index < args.tiles; index += cluster_count()) {
            const WorkTile tile = find(index);
#pragma unroll 1
            for (int k_tile = 0; k_tile < args.k_tiles; ++k_tile, state.advance()) {
                ScaleFeed feed(goes_by_rows(args.scales), k_tile, args.k_tiles);
                feed.fetch([&](int box, int row, int own) {
                    return RowScales::from(args.scales, 0,
                                           min(tile.first_m + box * AW_FP8_BLOCK + row, args.m - 1),
                                           own);
                });
                shared.empty[state.index].wait(state.phase ^ 1);
                feed.copy_inputs(stage_scales(state.index), args.token_scales, 64 * args.consumers,
                                 [&](int token) { return min(tile.first_n + token, args.n - 1); });
                shared.full[state.index].arrive_after_copies();
                feed.store(stage_scales(state.index), shared.full[state.index]);
            }
        }
        cp_async_wait_all();
    }

    // ---- Consumers ----

    static constexpr bool kOverlap = true;

    __device__ Turns turns() const { return {consumer, kScaled && args.consumers == 2}; }

    __device__ void consumer_wait(const PipelineState &state) const {
        shared.full[state.index].wait(state.phase);
    }

    __device__ void consumer_release(int stage) const {
        if (lane_index() <= args.paired) {
            shared.empty[stage].arrive_in(cluster_rank() ^ lane_index());
        }
    }

    template <bool kMnMajorWeights>
    __device__ __forceinline__ void sum_plain(Sums &sums, const Operands<1> &from, int m,
                                              PipelineState &state) const {
        if (args.input.mn_major) {
            main_loop<T, kMnMajorWeights, true>(sums, from, m, k_tiles(), *this, state);
        } else {
            main_loop<T, kMnMajorWeights, false>(sums, from, m, k_tiles(), *this, state);
        }
    }

    // This lane's, as ScaledOperands wants them.
    __device__ RowScales scales_of(const WorkTile &tile) const {
        const int row = (2 * warp_in_group() + lane_index() % 2) * AW_ROW_TILE + lane_index() / 4;
        return RowScales::from(args.scales, tile.matrix, min(tile.first_n + row, args.n - 1),
                               first_k_tile());
    }

    __device__ __forceinline__ void sum(Sums &sums, const WorkTile &tile,
                                        PipelineState &state) const {
        const int m = tile.m;
        const uint32_t stages = shared_address(shared.stages);
        const uint64_t weights = matrix_descriptor(stages + consumer * AW_BOX_BYTES, kGroupBytes);
        const uint64_t inputs = matrix_descriptor(stages + args.weight_bytes, kGroupBytes);
        if constexpr (kScaled) {
            ScaledOperands from = {
                shared.stages,     inputs,
                input_bytes(),     args.stage_bytes,
                args.weight_dtype, {consumer * kBoxRowTiles + 2 * warp_in_group(), 0, 1}};
            if constexpr (is_bytes(kFormat)) {
                from.scales = scales_of(tile);
            }
            scaled_loop<T, kFormat>(sums, from, m, k_tiles(), *this, state);
        } else if constexpr (kRounded) {
            const W8A8Operands from = {weights,
                                       inputs,
                                       &stage_scales(0),
                                       args.stage_bytes,
                                       args.stage_bytes,
                                       64 * consumer + 16 * warp_in_group(),
                                       goes_by_rows(args.scales)};
            if (m > AW_FP8_BLOCK) {
                w8a8_loop<2, AW_FP8_BLOCK>(sums[0], from, args.k_tiles, *this, state);
            } else if (m > 64) {
                w8a8_loop<1, AW_FP8_BLOCK>(sums[0], from, args.k_tiles, *this, state);
            } else {
                w8a8_loop<1, 64>(sums[0], from, args.k_tiles, *this, state);
            }
        } else {
            const Operands<1> from = {{weights}, inputs, chunk_bytes(), args.chunks};
            args.weight.mn_major ? sum_plain<true>(sums, from, m, state)
                                 : sum_plain<false>(sums, from, m, state);
        }
    }

    __device__ __forceinline__ void consume() const {
        turns().start();
        TmaStoreEpilogue<T, kTileM> epilogue(args, shared.results[consumer], consumer);
        PipelineState state = {args.stages};
        Sums sums = {};
#pragma unroll 1
        for (int index = cluster_index(); index < args.tiles; index += cluster_count()) {
            WorkTile tile = find(index);
            tile.first_n += 64 * consumer;
            if (index == cluster_index()) {
                if (is_bytes(kFormat) && kScaled) {
                    prefetch_line(scales_of(tile).at);
                }
                pdl_wait();
                pdl_launch_dependents();
            }
            sum(sums, tile, state);
            if constexpr (!kScaled) {
                Lines &lines =
                    reinterpret_cast<Lines *>(shared.results[1])[4 * consumer + warp_in_group()];
                if (args.store == AW_STORE_TURNED_LINES) {
                    store_turned_lines<T>(args, sums[0], tile, lines);
                    continue;
                }
                if (kRounded) {
                    store_turned<T>(args, sums[0], tile, lines);
                    continue;
                }
            }
            if (args.split_k > 1) {
                SentRows *inbox = reinterpret_cast<SentRows *>(shared.stages);
                reduce_split_k(sums[0], tile, args.split_k, inbox + consumer * kMostSentRows,
                               shared.landed[consumer]);
                tile = own_rows(tile, args.split_k);
            }
            if (args.store == AW_STORE_BY_TMA) {
                epilogue.store(sums[0], tile);
                continue;
            }
            SumRow *rows = reinterpret_cast<SumRow *>(shared.results[consumer]);
            general_epilogue<T>(args, sums[0], tile, rows, consumer);
        }
        epilogue.drain();
    }

    __device__ __forceinline__ static void run(const aw_dense_args &args) {
        extern __shared__ __align__(kGroupBytes) char memory[];
        const int consumer = uniform(threadIdx.x / kWarpgroup) - 1;
        const Dense block = {args, *reinterpret_cast<DenseShared *>(memory), consumer};
        block.set_up();
        if (consumer < 0) {
            shrink_registers<56>();
            const int warp = uniform(warp_index());
            kRounded &&warp == 3 ? block.produce_scales() : block.produce(warp);
        } else {
            grow_registers<224>();
            if (consumer < args.consumers) {
                block.consume();
            }
        }
    }
};

} // namespace aw

#define AW_DENSE_ENTRY(name, T, format, threads)                                                   \
    extern "C" __global__ void __launch_bounds__(threads, 1)                                       \
        name(const __grid_constant__ aw_dense_args args) {                                         \
        aw::Dense<T, format>::run(args);                                                           \
    }

constexpr int kDenseThreads = (AW_DENSE_CONSUMERS + 1) * aw::kWarpgroup;
