// What the streaming kernels share: their shared memory, their start, and the tokens of a pass.
#pragma once

#include "hopper/stream/pipeline.cuh"
#include "hopper/stream/plan.cuh"

namespace aw {

using Plan = StreamPlan;
using Partial = float2[AW_STREAM_TILE_N / 2];
static_assert(sizeof(Partial) == AW_STREAM_PARTIAL_BYTES, "the launcher sizes these");
static_assert(kLanes * sizeof(Rank) == AW_STREAM_SCRATCH_PARTIALS * sizeof(Partial), "and these");

// Dynamic shared memory: each warp's stages, then partial sums.
extern __shared__ __align__(1024) char stage_memory[];

template <typename Pipeline> __device__ inline Partial *partials() {
    return reinterpret_cast<Partial *>(stage_memory + blockDim.x / kLanes * Pipeline::kBytes);
}

// The plan's, before there are any partial sums.
template <typename Pipeline> __device__ inline Rank *scratch() {
    return reinterpret_cast<Rank *>(partials<Pipeline>());
}

// Touching the input and the output spares their first use the translation of its address. L2 is
// coherent, so they need not be final yet.
__device__ inline void prefetch_operands(const aw_stream_args &args, int sources) {
    if (threadIdx.x < sources && args.products[threadIdx.x % 2].n > 0) {
        prefetch_tensor_map(&args.weights[threadIdx.x].map);
    }
    if (threadIdx.x == 2 * kLanes) {
        prefetch_line(args.products[0].input.data);
        prefetch_line(args.products[0].output.data);
    }
}

// Returns once this warp may fetch, which under PDL can be before the previous kernel has ended.
__device__ inline void await_turn(const aw_stream_pacing &pacing, int warp, bool busy) {
    const int late = warp - pacing.early_warps;
    if (late >= 0) {
        pdl_wait();
    }
    const int cycles =
        late >= 0 ? pacing.late_delay + late * pacing.late_gap : warp * pacing.early_gap;
    if (busy && cycles > 0) {
        pause(cycles);
    }
}

// The tokens of one pass over some weights: a group of routes, or a dense product's next 16.
struct Pass {
    int product;
    int expert;
    int first, count;

    // `members` lists the routed product's rows, and is null where there is no such product.
    __device__ int row(const uint8_t *members, int token) const {
        return members != nullptr && product == 0 ? members[first + token] : first + token;
    }

    // `rows_per_input` rows share each row of the input.
    __device__ TokenRows inputs(const uint8_t *members, const aw_rows &input,
                                unsigned rows_per_input) const {
        const auto at = [&](int token) {
            return input.data +
                   row(members, min(token, count - 1)) / rows_per_input * input.stride_bytes;
        };
        return {{at(lane_index() / 4), at(8 + lane_index() / 4)}, count};
    }
};

__device__ inline Pass routed_pass(const Plan &plan, int index) {
    const Group group = {uniform(plan.groups[index].bits)};
    return {0, group.expert(), group.first_member(), group.members()};
}

__device__ inline Pass dense_pass(int product, int index, int tokens) {
    const int first = index * AW_STREAM_TILE_M;
    return {product, 0, first, min(tokens - first, AW_STREAM_TILE_M)};
}

__device__ inline int dense_passes(const aw_stream_args &args) {
    return ceil_div(args.routes.tokens, AW_STREAM_TILE_M);
}

} // namespace aw
