// The product of aw_product_args on the 16 x 16 x 16 primitive, for any strides.
//
// A block takes kTokens rows and twice as many weight rows: as many features, or the gate and up
// rows of half as many. It steps through the sum 128 bytes at a time, in a ring of stages in
// shared memory. Four warps lie side by side along the weight rows. Columns past the end read as
// zero, and rows past the end hold whatever is at hand, which reaches only sums that are never
// stored. The sums leave through shared memory, so that a thread ends four adjacent features.
//
// Quantised weights come through a loader instead, and all eight warps lie along their rows.
#include "common/epilogue.cuh"
#include "common/gating.cuh"
#include "common/tiles.cuh"
#include "portable/tiled/args.h"
#include "portable/tiled/loaders.cuh"

namespace aw {

// Wider warps get more threads, not fewer warps, which would hide less latency.
constexpr int kTiledThreads = AW_TILED_WARPS * kLanes;

template <typename T, int kTokens, typename Sums, bool kQuantised = false> struct Tiled {
    static constexpr int kSize = Chunk<T>::kSize;
    static constexpr int kWeightRows = 2 * kTokens;
    static constexpr int kStagedRows = kTokens + (kQuantised ? 0 : kWeightRows);
    static constexpr int kDepth = AW_TILED_DEPTH_BYTES / sizeof(T);
    static constexpr int kRowChunks = kDepth / kSize;
    static constexpr int kPassRows = kTiledThreads / kRowChunks;
    static constexpr int kPasses = kStagedRows / kPassRows;
    static constexpr int kColumnWarps = kQuantised ? AW_TILED_WARPS : 4;
    static constexpr int kRowWarps = AW_TILED_WARPS / kColumnWarps;
    static constexpr int kRowTiles = kTokens / 16 / kRowWarps;
    static constexpr int kColumnTiles = kWeightRows / 16 / kColumnWarps;
    // Only the small tile is meant for few rows, and the tests would stall the large one.
    static constexpr bool kSkipsRows = kTokens == AW_SMALL_TOKENS;
    static constexpr int kUnrolledTurns = Sums::kUnit ? kDepth / 16 : 1;
    // A matrix unit's operands are loaded a turn early, even across the barrier, so that it never
    // waits. Plain FMA reads its stage to the end, and so do scales.
    static constexpr bool kLoadsEarly = Sums::kUnit && !kQuantised;
    // Quantised weights arrive so quickly that a tile of few rows has no time to load the others.
    static constexpr int kLeadingTiles = kQuantised ? 1 : kRowTiles;
    static constexpr int kRowsAtOnce = kTokens / kLanes;
    static_assert(kRowWarps * kColumnWarps == AW_TILED_WARPS, "warps must fill the tile");
    static_assert(kTokens % kPassRows == 0, "a pass must stay inside one operand");

    using Stage = StagedRow[kStagedRows];
    using StagedSums = float[16 * kRowWarps][kWeightRows + 8]; // one row of tiles from each warp
    static_assert(sizeof(StagedSums) <= 2 * sizeof(Stage), "the sums lie over the stages");

    const aw_product_args &args;
    const Tile tile;
    const bool gated;
    const int first_feature;
    char *memory;

    // A thread's share of the staged rows: the inputs, then the weights. Past the end, the last.
    struct Sources {
        const T *rows[kPasses];
        int64_t input_stride, weight_stride, second_stride; // between columns
        bool vectors;
    };

    __device__ Sources find_sources() const {
        const aw_view input = matrix_at(args.input, tile.expert);
        const aw_view weight = matrix_at(args.weight, tile.expert);
        const aw_view second = gated ? matrix_at(args.up, tile.expert) : weight;
        Sources sources = {{},
                           input.column_stride,
                           weight.column_stride,
                           second.column_stride,
                           input.vectors && (kQuantised || (weight.vectors && second.vectors))};
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            const int row = pass * kPassRows % kTokens + threadIdx.x / kRowChunks;
            const int third = pass * kPassRows / kTokens;
            if (third > 0) {
                const int feature =
                    min(first_feature + row + (third == 2 && !gated ? kTokens : 0), args.n - 1);
                sources.rows[pass] = element<T>(third == 1 ? weight : second, feature, 0);
            } else {
                const int own = tile.first_row + min(row, tile.rows - 1);
                sources.rows[pass] = element<T>(
                    input,
                    args.token_routes > 0 ? args.plan.route_of_row[own] / args.token_routes : own,
                    0);
            }
        }
        return sources;
    }

    __device__ static uint4 *own_chunk(Stage &stage) {
        return staged_chunk(stage, threadIdx.x / kRowChunks, threadIdx.x % kRowChunks);
    }

    __device__ bool is_wanted(int pass) const {
        return !kSkipsRows || pass * kPassRows >= kTokens ||
               pass * kPassRows + threadIdx.x / kRowChunks < tile.rows;
    }

    using Fetches = Fetch[kPasses];

    __device__ void start_fetch(const Sources &sources, int step, Stage &stage,
                                Fetches &fetches) const {
        uint4 *to = own_chunk(stage);
        const unsigned chunk = step * kRowChunks + threadIdx.x % kRowChunks;
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            fetches[pass].start(to + pass * kTiledThreads,
                                reinterpret_cast<const uint4 *>(sources.rows[pass]) + chunk,
                                is_wanted(pass));
        }
    }

    __device__ static void end_fetch(Stage &stage, const Fetches &fetches) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            fetches[pass].end(own_chunk(stage) + pass * kTiledThreads);
        }
    }

    __device__ void fetch_elements(const Sources &sources, int step, Stage &stage) const {
        const int column = step * kDepth + threadIdx.x % kRowChunks * kSize;
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            const int third = pass * kPassRows / kTokens;
            const int64_t stride = third == 0   ? sources.input_stride
                                   : third == 1 ? sources.weight_stride
                                                : sources.second_stride;
            if (is_wanted(pass)) {
                own_chunk(stage)[pass * kTiledThreads] = bytes_of(load_chunk(
                    {nullptr, 0, stride}, sources.rows[pass], column, static_cast<int>(args.k)));
            }
        }
    }

    // The inputs in the activation order of a weight.
    __device__ void gather_elements(const Sources &sources, const aw_scales &order, int step,
                                    Stage &stage) const {
        const Quantised matrix = quantised_at(args.weight.first, 0, order, tile.expert);
        const int columns = static_cast<int>(args.k);
        const int first = step * kDepth + threadIdx.x % kRowChunks * kSize;
        Chunk<T> chunks[kPasses] = {};
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
            if (first + i < columns) {
                const int64_t at = input_column(matrix, first + i, columns) * sources.input_stride;
#pragma unroll
                for (int pass = 0; pass < kPasses; ++pass) {
                    chunks[pass].values[i] = sources.rows[pass][at];
                }
            }
        }
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            own_chunk(stage)[pass * kTiledThreads] = bytes_of(chunks[pass]);
        }
    }

    // Returns the stage of this warp's inputs. Up has its own order, and so its own copy.
    template <typename Loader> __device__ int fetch_inputs(const Sources &sources, int step) const {
        if constexpr (Loader::kTakesOrder) {
            if (args.weight_scales.dtype == AW_I32) {
                gather_elements(sources, args.weight_scales, step, stages()[0]);
                if (gated) {
                    gather_elements(sources, args.up_scales, step, stages()[1]);
                }
                return gated && warp_column(0) >= kTokens;
            }
        }
        fetch_elements(sources, step, stages()[0]);
        return 0;
    }

    __device__ static int warp_row(int i) {
        return (i * kRowWarps + (kRowWarps == 1 ? 0 : warp_index() / kColumnWarps)) * 16;
    }
    __device__ static int warp_column(int j) {
        return (warp_index() % kColumnWarps * kColumnTiles + j) * 16;
    }

    __device__ Stage *stages() const { return reinterpret_cast<Stage *>(memory); }

    // Sixteen terms of a warp's rows.
    template <typename Loader> struct Operands {
        typename Sums::Operand inputs[kRowTiles];
        typename Loader::Operand weights[kColumnTiles];
        int stage, k;
    };

    template <int kFirst, int kEnd, typename Loader>
    __device__ void load_inputs(Operands<Loader> &operands) const {
#pragma unroll
        for (int i = kFirst; i < kEnd; ++i) {
            operands.inputs[i] =
                Sums::load_a(stages()[operands.stage] + warp_row(i), operands.k / kSize);
        }
    }

    template <typename Loader>
    __device__ Operands<Loader> load(const Loader &loader, int stage, int k,
                                     int input_stage) const {
        Operands<Loader> operands = {{}, {}, input_stage, k};
#pragma unroll
        for (int j = 0; j < kColumnTiles; ++j) {
            if constexpr (kQuantised) {
                operands.weights[j] = loader.load(stage, k);
            } else {
                operands.weights[j] =
                    Sums::load_b(stages()[stage] + kTokens + warp_column(j), k / kSize);
            }
        }
        load_inputs<0, kLeadingTiles>(operands);
        return operands;
    }

    template <int kFirst, int kEnd, typename Loader>
    __device__ void multiply_rows(const Operands<Loader> &operands,
                                  Sums (&sums)[kRowTiles][kColumnTiles]) const {
#pragma unroll
        for (int i = kFirst; i < kEnd; ++i) {
            if (!kSkipsRows || (kQuantised && i == kFirst) || warp_row(i) < tile.rows) {
#pragma unroll
                for (int j = 0; j < kColumnTiles; ++j) {
                    sums[i][j].add_product(operands.inputs[i], operands.weights[j]);
                }
            }
        }
    }

    template <typename Loader>
    __device__ void multiply(Operands<Loader> operands,
                             Sums (&sums)[kRowTiles][kColumnTiles]) const {
        multiply_rows<0, kLeadingTiles>(operands, sums);
        if (kQuantised && warp_row(kLeadingTiles) < tile.rows) {
            load_inputs<kLeadingTiles, kRowTiles>(operands);
            multiply_rows<kLeadingTiles, kRowTiles>(operands, sums);
        }
    }

    // The whole steps of aligned rows go through the ring, and any others one by one.
    template <typename Loader>
    __device__ void sum(const Sources &sources, Loader &loader,
                        Sums (&sums)[kRowTiles][kColumnTiles]) const {
        const int ahead = args.stages - 1;
        const int whole_steps =
            sources.vectors && loader.vectors ? static_cast<int>(args.k) / kDepth : 0;
        Fetches fetches;
        const auto start_step = [&](int step, int stage) {
            start_fetch(sources, step, stages()[stage], fetches);
            loader.start_fetch(stage);
        };
        const auto end_step = [&](int stage) {
            end_fetch(stages()[stage], fetches);
            loader.end_fetch(stage);
        };
#pragma unroll 1
        for (int step = 0; step < ahead; ++step) {
            if (step < whole_steps) {
                start_step(step, step);
                end_step(step);
            }
            group_copies();
        }
        const auto wait_for_stage = [&] {
            ahead == 1 ? wait_for_copies<0>() : wait_for_copies<Loader::kStages - 2>();
            __syncthreads();
        };
        int current = 0;
        const auto free_stage = [&] { return current == 0 ? ahead : current - 1; };
        wait_for_stage();
        Operands<Loader> next = load(loader, 0, 0, 0);
#pragma unroll 1
        for (int step = 0; step < whole_steps; ++step) {
            loader.begin_step(step);
#pragma unroll kUnrolledTurns
            for (int k = 0; k < kDepth; k += 16) {
                const Operands<Loader> operands = next;
                if (!kLoadsEarly) {
                    multiply(operands, sums);
                    loader.end_turn(step, k, current, sums);
                }
                if (k + 16 == kDepth) {
                    end_step(free_stage());
                    wait_for_stage();
                    current = current == ahead ? 0 : current + 1;
                }
                next = load(loader, current, (k + 16) % kDepth, current);
                if (kLoadsEarly) {
                    multiply(operands, sums);
                }
                if (k == 0) {
                    if (step + ahead < whole_steps) {
                        start_step(step + ahead, free_stage());
                    }
                    group_copies();
                }
            }
        }
#pragma unroll 1
        for (int step = whole_steps; step * kDepth < args.k; ++step) {
            __syncthreads();
            const int input_stage = fetch_inputs<Loader>(sources, step);
            loader.fetch_elements(step);
            loader.begin_step(step);
            __syncthreads();
#pragma unroll 1
            for (int k = 0; k < kDepth; k += 16) {
                multiply(load(loader, 0, k, input_stage), sums);
                loader.end_turn(step, k, 0, sums);
            }
        }
    }

    template <typename Format>
    __device__ void sum_quantised(const Sources &sources,
                                  Sums (&totals)[kRowTiles][kColumnTiles]) const {
        TileLoader<Format, Sums, kRowTiles, kTiledThreads> loader(
            TileWeights::of(args, tile.expert, first_feature, gated),
            memory + args.stages * sizeof(Stage), totals, tile.rows);
        Sums sums[kRowTiles][kColumnTiles];
        sum(sources, loader, sums);
    }

    using Quad = Elements<float, 4>;

    __device__ static Quad staged_quad(const StagedSums &staged, int row, int column) {
        return *reinterpret_cast<const Quad *>(&staged[row][column]);
    }

    // With no gating, or SwiGLU's.
    __device__ Quad plain_quad(const StagedSums &staged, int row, int column) const {
        Quad quad = staged_quad(staged, row, column);
        if (gated) {
            const Quad up = staged_quad(staged, row, kTokens + column);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                quad.values[i] = swiglu(quad.values[i], up.values[i]);
            }
        }
        return quad;
    }

    __device__ Quad any_quad(const StagedSums &staged, int row, int column, int first_row) const {
        const aw_gating &gating = args.gating;
        Quad quad = staged_quad(staged, row, column);
        if (gating.activation == AW_IDENTITY) {
            return quad;
        }
        const Quad up = staged_quad(staged, row, gated ? kTokens + column : column);
        const int route =
            gating.weight_on_input ? args.plan.route_of_row[tile.first_row + first_row + row] : 0;
        const float weight = input_weight(gating, args.route_weights, args.token_routes, route);
        gate_all(
            gating, quad.values, up.values, [=](int) { return weight; },
            [&](int i) {
                return biases_of(gating, tile.expert, min(first_feature + column + i, args.n - 1));
            });
        return quad;
    }

    __device__ int output_row(int row) const {
        const bool scatter = args.plan.route_of_row != nullptr && args.token_routes == 0;
        return scatter ? args.plan.route_of_row[tile.first_row + row] : tile.first_row + row;
    }

    __device__ void epilogue(const StagedSums &staged, int first_row) const {
        const aw_view output = matrix_at(args.output, tile.expert);
        const int quads = (gated ? kTokens : kWeightRows) / 4;
        const int column = threadIdx.x % quads * 4;
        const int feature = first_feature + column;
        const int rows = min(16 * kRowWarps, tile.rows - first_row);
        const int step = kTiledThreads / quads;
        int row = threadIdx.x / quads;
        // A short sum spends much of its time here, so the usual case takes several rows at once.
        if (only_rounds<T>(args.epilogue, output) && feature + 4 <= args.n &&
            (args.gating.activation == AW_IDENTITY || args.gating.swiglu)) {
#pragma unroll 1
            for (; row + (kRowsAtOnce - 1) * step < rows; row += kRowsAtOnce * step) {
                int targets[kRowsAtOnce];
                Quad loaded[kRowsAtOnce];
#pragma unroll
                for (int i = 0; i < kRowsAtOnce; ++i) {
                    targets[i] = output_row(first_row + row + i * step);
                    loaded[i] = plain_quad(staged, row + i * step, column);
                }
#pragma unroll
                for (int i = 0; i < kRowsAtOnce; ++i) {
                    store_elements<T>(output, targets[i], feature, 4, loaded[i].values);
                }
            }
        }
#pragma unroll 1
        for (; row < rows; row += step) {
            Quad quad = any_quad(staged, row, column, first_row);
            finish<T>(args.epilogue, output, output_row(first_row + row), feature, args.n,
                      quad.values, tile.expert);
        }
    }

    // Each turn shifts the next row of tiles to the front, since registers cannot be indexed.
    __device__ void store(Sums (&sums)[kRowTiles][kColumnTiles]) const {
        StagedSums &staged = *reinterpret_cast<StagedSums *>(memory);
#pragma unroll 1
        for (int first_row = 0; first_row < tile.rows; first_row += 16 * kRowWarps) {
            __syncthreads();
#pragma unroll
            for (int n = 0; n < kColumnTiles * kTileSums; ++n) {
                const int j = n / kTileSums;
                const int s = n % kTileSums;
                staged[warp_row(0) + Sums::row(s)][warp_column(j) + Sums::column(s)] =
                    sums[0][j].sums[s];
            }
#pragma unroll
            for (int n = kColumnTiles; n < kRowTiles * kColumnTiles; ++n) {
                sums[n / kColumnTiles - 1][n % kColumnTiles] =
                    sums[n / kColumnTiles][n % kColumnTiles];
            }
            __syncthreads();
            epilogue(staged, first_row);
        }
    }

    __device__ static void run(const aw_product_args &args) {
        extern __shared__ __align__(128) char memory[];
        pdl_wait();
        pdl_launch_dependents();
        const bool gated = args.up.first.data != nullptr;
        const int tile_features = gated ? kTokens : kWeightRows;
        const Tile tile = tile_of_block(args, kTokens, tile_features);
        if (tile.rows == 0) {
            return;
        }
        const Tiled block = {args, tile, gated, tile.feature_tile * tile_features, memory};
        const Sources sources = block.find_sources();
        Sums sums[kRowTiles][kColumnTiles];
        if constexpr (!kQuantised) {
            NoLoader<Sums> loader;
            block.sum(sources, loader, sums);
        } else if (args.weight.first.dtype == AW_F8_E4M3) {
            block.template sum_quantised<Fp8Stage>(sources, sums);
        } else if (args.weight.first.dtype == AW_INT8_CHANNEL) {
            block.template sum_quantised<Int8Stage>(sources, sums);
        } else if (AW_IS_FP4(args.weight.first.dtype)) {
            block.template sum_quantised<Fp4Stage>(sources, sums);
        } else {
            block.template sum_quantised<Int4Stage>(sources, sums);
        }
        block.store(sums);
    }
};

template <typename T> __device__ void tiled_fma(const aw_product_args &args) {
    Tiled<T, AW_SMALL_TOKENS, FmaTile<T>>::run(args);
}

template <typename T> __device__ void tiled(const aw_product_args &args) {
    Tiled<T, AW_SMALL_TOKENS, Tile16<T>>::run(args);
}

template <typename T> __device__ void tiled_large(const aw_product_args &args) {
    Tiled<T, AW_LARGE_TOKENS, Tile16<T>>::run(args);
}

template <typename T> __device__ void tiled_fma_quantised(const aw_product_args &args) {
    Tiled<T, AW_SMALL_TOKENS, FmaTile<T>, true>::run(args);
}

template <typename T> __device__ void tiled_quantised(const aw_product_args &args) {
    Tiled<T, AW_SMALL_TOKENS, Tile16<T>, true>::run(args);
}

} // namespace aw

AW_ENTRY(tiled_fma, bf16, aw_product_args, aw::kTiledThreads, 2)
AW_ENTRY(tiled_fma, f16, aw_product_args, aw::kTiledThreads, 2)
AW_ENTRY(tiled_fma, f32, aw_product_args, aw::kTiledThreads, 2)
AW_ENTRY(tiled, bf16, aw_product_args, aw::kTiledThreads, 3)
AW_ENTRY(tiled, f16, aw_product_args, aw::kTiledThreads, 3)
AW_ENTRY(tiled_large, bf16, aw_product_args, aw::kTiledThreads, 1)
AW_ENTRY(tiled_large, f16, aw_product_args, aw::kTiledThreads, 1)
AW_ENTRY(tiled_fma_quantised, bf16, aw_product_args, aw::kTiledThreads, 1)
AW_ENTRY(tiled_fma_quantised, f16, aw_product_args, aw::kTiledThreads, 1)
AW_ENTRY(tiled_quantised, bf16, aw_product_args, aw::kTiledThreads, 2)
AW_ENTRY(tiled_quantised, f16, aw_product_args, aw::kTiledThreads, 2)
