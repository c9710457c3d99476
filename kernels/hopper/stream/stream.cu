// GEMV: products of a few tokens, where the work is to read the weights. The kernels are a linear
// layer, and the MoE block's router, gate-up and down.
//
// A tile is 16 of N, or for gate-up the gate and up rows of 8. All but the router are persistent: a
// block takes tiles in turn. There is no warp specialisation: every warp fills pipeline stages of
// its own by TMA, and multiplies them by mma.sync (pipeline.cuh). The warps share a tile by split-K
// (split_k.cuh, down.cuh). Their partial sums meet in shared memory and are added in an order that
// depends on the sizes alone. The epilogue is each product's `store`.
//
// Under PDL (programmatic dependent launch), each kernel starts while the one before runs, and may
// fetch weights that it already knows of before it waits; pacing.c says when. No block waits for
// another. K is whole chunks but in FP4, and rows past the weights' end read as zero.
#include "common/epilogue.cuh"
#include "common/gating.cuh"
#include "hopper/common/prefetch.cuh"
#include "hopper/stream/down.cuh"
#include "hopper/stream/split_k.cuh"

namespace aw {

template <typename V>
__device__ inline V *output_row(const aw_stream_args &args, const SplitTile &tile, int row) {
    const aw_rows &output = args.products[tile.pass.product].output;
    return reinterpret_cast<V *>(output.data + row * output.stride_bytes);
}

// A single pass.
template <typename T> struct Linear {
    const aw_stream_args &args;

    __device__ int tiles() const { return ceil_div(args.products[0].n, AW_STREAM_TILE_N); }
    __device__ const uint8_t *members() const { return nullptr; }

    __device__ SplitTile find(int index) const {
        return {dense_pass(0, 0, args.routes.tokens), index * AW_STREAM_TILE_N};
    }

    __device__ WeightTile weights(const SplitTile &tile) const {
        return {{args.weights, args.weights}, {tile.first_n, tile.first_n + 8}, 0};
    }

    __device__ void store(const SplitTile &tile, int token, int row, float2 sums) const {
#pragma unroll 1
        for (int box = 0; box < 2; ++box) {
            float value[1] = {box == 0 ? sums.x : sums.y};
            finish<T>(args.epilogue, args.y, token, tile.first_n + 8 * box + row,
                      args.products[0].n, value);
        }
    }
};

// For each pass, the router's tiles and then one for the shared expert's gate.
struct Router {
    const aw_stream_args &args;

    __device__ unsigned router_tiles() const {
        return ceil_div(args.products[0].n, AW_STREAM_TILE_N);
    }
    __device__ unsigned pass_tiles() const { return router_tiles() + args.products[1].n; }
    __device__ const uint8_t *members() const { return nullptr; }

    __device__ SplitTile find(unsigned index) const {
        const int tile = index % pass_tiles();
        const int product = tile == router_tiles();
        return {dense_pass(product, index / pass_tiles(), args.routes.tokens),
                product == 0 ? tile * AW_STREAM_TILE_N : 0};
    }

    __device__ WeightTile weights(const SplitTile &tile) const {
        const aw_weight_source *source = &args.weights[tile.pass.product];
        return {{source, source}, {tile.first_n, tile.first_n + 8}, 0};
    }

    __device__ void store(const SplitTile &tile, int token, int row, float2 sums) const {
        float *output = output_row<float>(args, tile, token);
        const int column = tile.first_n + row;
        const int n = args.products[tile.pass.product].n;
        const int dtype = tile.pass.product == 0 ? args.logits_dtype : AW_DTYPE_NONE;
        if (tile.pass.product == 0 && args.logit_bias.data != nullptr) {
            sums.x += float_at(args.logit_bias, 0, min(column, n - 1));
            sums.y += float_at(args.logit_bias, 0, min(column + 8, n - 1));
        }
        if (column < n) {
            output[column] = rounded(dtype, sums.x);
        }
        if (column + 8 < n) {
            output[column + 8] = rounded(dtype, sums.y);
        }
    }
};

// The shared expert's tiles, which need no plan, and then each group's.
template <typename T, bool kAny> struct GateUp {
    const aw_stream_args &args;
    const Plan &plan;

    // Then the second box is the next 8 rows of the same weights.
    __device__ bool ungated() const { return kAny && args.gatings[0].ungated; }
    __device__ unsigned tile_n() const { return ungated() ? AW_STREAM_TILE_N : 8U; }
    __device__ unsigned pass_tiles(int product) const {
        return static_cast<unsigned>(args.products[product].n) >> (ungated() ? 4 : 3);
    }
    __device__ int shared_tiles() const { return dense_passes(args) * pass_tiles(1); }
    __device__ const uint8_t *members() const { return plan.members; }

    __device__ SplitTile find(int index) const {
        const bool shared = index < shared_tiles();
        const unsigned own = shared ? index : index - shared_tiles();
        const unsigned tiles = shared ? pass_tiles(1) : pass_tiles(0);
        return {shared ? dense_pass(1, own / tiles, args.routes.tokens)
                       : routed_pass(plan, own / tiles),
                static_cast<int>(own % tiles * tile_n())};
    }

    __device__ WeightTile weights(const SplitTile &tile) const {
        const aw_weight_source *gate = &args.weights[tile.pass.product];
        return {
            {gate, gate + 2}, {tile.first_n, tile.first_n + (ungated() ? 8 : 0)}, tile.pass.expert};
    }

    __device__ void put(const SplitTile &tile, int route, int n, float activation) const {
        output_row<T>(args, tile, route)[n] = from_float<T>(activation);
        if constexpr (kOverflows<T>) {
            wide_row(args, tile.pass.product, route)[n] = activation;
        }
    }

    __device__ void store(const SplitTile &tile, int route, int row, float2 sums) const {
        if constexpr (!kAny) {
            put(tile, route, tile.first_n + row, swiglu(sums.x, sums.y));
        } else {
            const aw_gating &gating = args.gatings[tile.pass.product];
            const float weight =
                input_weight(gating, args.routes.weights, args.routes.top_k, route);
#pragma unroll 1
            for (unsigned own = row; own < tile_n(); own += 8) {
                const int n = tile.first_n + own;
                put(tile, route, n,
                    gate_one(gating, own < 8 ? sums.x : sums.y, sums.y, weight,
                             biases_of(gating, tile.pass.expert, n)));
            }
        }
    }
};

template <typename Pipeline> __device__ void stream_linear(const aw_stream_args &args) {
    __shared__ Barrier barriers[AW_STREAM_WARPS][Pipeline::kStages];
    prefetch_operands(args, 2);
    Pipeline pipeline(stage_memory, barriers);
    SplitK<Pipeline> split_k(args, pipeline);
    const Linear<typename Pipeline::Type> product = {args};
    split_k.await_weights(product, product.tiles());
    split_k.fill(product, product.tiles());
    split_k.sum_tiles(product, product.tiles());
}

template <typename Pipeline> __device__ void stream_router(const aw_stream_args &args) {
    __shared__ Barrier barriers[AW_STREAM_WARPS][Pipeline::kStages];
    prefetch_operands(args, 2);
    Pipeline pipeline(stage_memory, barriers);
    if (threadIdx.x == 3 * kLanes && args.logit_bias.data != nullptr) {
        prefetch_line(args.logit_bias.data);
    }
    await_turn(args.pacing, pipeline.warp(), true);
    SplitK<Pipeline>(args, pipeline).sum_only_tile(Router{args});
}

template <typename Pipeline, bool kAny = false>
__device__ void stream_gate_up(const aw_stream_args &args) {
    __shared__ Barrier barriers[AW_STREAM_WARPS][Pipeline::kStages];
    __shared__ Plan plan;
    prefetch_operands(args, 4);
    Pipeline pipeline(stage_memory, barriers);
    SplitK<Pipeline> split_k(args, pipeline);
    const void *id = plan.prepare(args);
    const GateUp<typename Pipeline::Type, kAny> gate_up = {args, plan};

    prefetch_shares(args.prefetched, blockDim.x - 1 - threadIdx.x);
    // A shared expert means that our own router ran before, so the weights are already final.
    await_turn(args.pacing, pipeline.warp(), split_k.first_tile() < gate_up.shared_tiles());
    split_k.fill(gate_up, gate_up.shared_tiles());
    pdl_wait();
    if (args.pacing.lead_at_once) {
        pdl_launch_dependents();
    }
    const int tiles =
        gate_up.shared_tiles() + plan.build(args, id, scratch<Pipeline>()) * gate_up.pass_tiles(0);
    pause(pipeline.warp() * args.pacing.routed_gap);
    split_k.fill(gate_up, tiles);
    split_k.sum_tiles(gate_up, tiles);
}

template <typename Pipeline> __device__ void stream_any_gate_up(const aw_stream_args &args) {
    stream_gate_up<Pipeline, true>(args);
}

template <typename Pipeline> __device__ void stream_any_down(const aw_stream_args &args) {
    stream_down<Pipeline, true>(args);
}

} // namespace aw

// Before CUDA 12.4, registers can be limited only through the most threads that they must serve.
// That rounds some limits up, which can cost the overlap of two kernels.
#ifdef __maxnreg__
#define AW_REGISTERS(count) __maxnreg__(count)
#else
#define AW_REGISTERS(count) __launch_bounds__(65536 / (count) / 128 * 128, 1)
#endif

// An SM mostly holds a block of the running kernel and one of the next, so down's warps and another
// kernel's 8 must fit its registers together. The router leaves room for two blocks of gate-up: if
// it did not, the scheduler would pass over its SMs and put two on others, where down then cannot
// start.
#define AW_STREAM_ENTRY(name, T, format, kernel, registers, ...)                                   \
    extern "C" __global__ void AW_REGISTERS(registers)                                             \
        name(const __grid_constant__ aw_stream_args args) {                                        \
        aw::kernel<aw::Pipeline<T, format, __VA_ARGS__>>(args);                                    \
    }

// The numbers are a thread's registers, and then Pipeline's stages and cuts.
AW_FOR_TYPES(AW_STREAM_ENTRY, stream_linear, kPlain, stream_linear, 96, 1, 1)
AW_FOR_TYPES(AW_STREAM_ENTRY, stream_linear_fp8, kFp8, stream_linear, 96, AW_SCALED_LINEAR_STAGES)
AW_FOR_TYPES(AW_STREAM_ENTRY, stream_linear_int8, kInt8, stream_linear, 96, AW_SCALED_LINEAR_STAGES)
AW_FOR_TYPES(AW_STREAM_ENTRY, stream_linear_int4, kInt4, stream_linear, 96, AW_SCALED_LINEAR_STAGES)
AW_FOR_FP4(AW_STREAM_ENTRY, stream_linear, stream_linear, 96, AW_SCALED_LINEAR_STAGES)
AW_FOR_TYPES(AW_STREAM_ENTRY, stream_router, kPlain, stream_router, 64, 1, 1)

#define AW_EXPERT_ENTRIES(gate_up, down)                                                           \
    AW_FOR_TYPES(AW_STREAM_ENTRY, gate_up, kPlain, gate_up, 96, 1, 1)                              \
    AW_FOR_TYPES(AW_STREAM_ENTRY, gate_up##_fp8, kFp8, gate_up, 96, AW_SCALED_GATE_UP_STAGES)      \
    AW_FOR_TYPES(AW_STREAM_ENTRY, gate_up##_int8, kInt8, gate_up, 96, AW_SCALED_GATE_UP_STAGES)    \
    AW_FOR_TYPES(AW_STREAM_ENTRY, gate_up##_int4, kInt4, gate_up, 96, AW_SCALED_GATE_UP_STAGES)    \
    AW_FOR_TYPES(AW_STREAM_ENTRY, down, kPlain, down, 80, 1, 1)                                    \
    AW_FOR_TYPES(AW_STREAM_ENTRY, down##_fp8, kFp8, down, 80, AW_SCALED_DOWN_STAGES)               \
    AW_FOR_TYPES(AW_STREAM_ENTRY, down##_int8, kInt8, down, 80, AW_SCALED_DOWN_STAGES)             \
    AW_FOR_TYPES(AW_STREAM_ENTRY, down##_int4, kInt4, down, 104, AW_SCALED_DOWN_STAGES)            \
    AW_FOR_FP4(AW_STREAM_ENTRY, gate_up, gate_up, 96, AW_SCALED_GATE_UP_STAGES)                    \
    AW_FOR_FP4(AW_STREAM_ENTRY, down, down, 104, AW_SCALED_DOWN_STAGES)

AW_EXPERT_ENTRIES(stream_gate_up, stream_down)
AW_EXPERT_ENTRIES(stream_any_gate_up, stream_any_down)
