// What the streaming kernels share: their shared memory, and the tokens of a pass.
#pragma once

#include "hopper/stream_plan.cuh"
#include "hopper/stream_slot.cuh"

namespace aw {

using Plan = StreamPlan;
using Partial = float2[AW_STREAM_ROWS / 2];
static_assert(sizeof(Partial) == AW_STREAM_PARTIAL_BYTES, "the launcher sizes these");

// Dynamic shared memory: the slots, then partial sums.
extern __shared__ __align__(1024) char slots[];

template <typename Slot> __device__ inline Partial *partials() {
    return reinterpret_cast<Partial *>(slots + blockDim.x / kLanes * Slot::kBytes);
}

__device__ inline void prefetch_maps(const aw_stream_args &args, int sources) {
    if (threadIdx.x < sources && args.products[threadIdx.x % 2].features > 0) {
        prefetch_tensor_map(&args.weights[threadIdx.x].map);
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
    const int first = index * AW_STREAM_TOKENS;
    return {product, 0, first, min(tokens - first, AW_STREAM_TOKENS)};
}

__device__ inline int dense_passes(const aw_stream_args &args) {
    return ceil_div(args.routes.tokens, AW_STREAM_TOKENS);
}

} // namespace aw
