// The last step of an MoE call in fp16. An activation or a route's output that passed 65504 has
// left its token's result infinite or NaN, so such a token is computed again, in fp32 throughout.
//
// A warp checks each token, and the whole block then takes each spoiled one, which is slow but
// rare. It works through y in slices of columns, and through each expert in steps of features.
#include "common/gating.cuh"
#include "common/router.cuh"
#include "common/row_dot.cuh"
#include "portable/overflow/args.h"

namespace aw {

constexpr int kSliceColumns = 2048;
constexpr int kStepFeatures = 256;

// Every lane gets the answer. No sum of finite fp16 values leaves fp32's range.
__device__ inline bool is_finite_row(const aw_view &view, int row, int columns) {
    constexpr int kSize = Chunk<f16>::kSize;
    const f16 *values = element<f16>(view, row, 0);
    const int chunks = view.vectors ? columns / kSize : 0;
    float sums[kSize] = {};
#pragma unroll 8
    for (int i = lane_index(); i < chunks; i += kLanes) {
        add_chunk<f16>(sums, 1.0F, reinterpret_cast<const uint4 *>(values)[i]);
    }
    float total = 0.0F;
#pragma unroll 1
    for (int i = chunks * kSize + lane_index(); i < columns; i += kLanes) {
        total += to_float(values[i * view.column_stride]);
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
        total += sums[i];
    }
    return is_finite(warp_sum(total));
}

// Some columns of one token's result. Each warp keeps to its own.
struct NSlice {
    const aw_overflow_args &args;
    int token, first, columns;
    float *sums, *activations;

    __device__ void add(const aw_expert_weights &weights, int expert, float route_weight) const {
        const aw_gating &gating = weights.gating;
        const float before = gating.weight_on_input ? route_weight : 1.0F;
        const float after = gating.weight_on_input ? 1.0F : route_weight;
        const auto x = [&](int i) { return to_float(*element<f16>(args.x, token, i)); };
#pragma unroll 1
        for (int done = 0; done < weights.width; done += kStepFeatures) {
            const int count = min(kStepFeatures, weights.width - done);
#pragma unroll 1
            for (int i = warp_index(); i < count; i += kBlockWarps) {
                const float gate =
                    row_dot(weights.gate, expert, done + i, args.hidden, 0, args.hidden, x);
                const float up = gating.ungated ? 1.0F
                                                : row_dot(weights.up, expert, done + i, args.hidden,
                                                          0, args.hidden, x);
                if (lane_index() == 0) {
                    activations[i] =
                        gate_one(gating, gate, up, before, biases_of(gating, expert, done + i));
                }
            }
            __syncthreads();
#pragma unroll 1
            for (int column = warp_index(); column < columns; column += kBlockWarps) {
                const float sum = row_dot(weights.down, expert, first + column, weights.width, done,
                                          count, [&](int i) { return activations[i]; });
                if (lane_index() == 0) {
                    const float bias =
                        done == 0 ? float_at(weights.down_bias, expert, first + column) : 0.0F;
                    sums[column] = fmaf(after, sum + bias, sums[column]);
                }
            }
            __syncthreads();
        }
    }
};

__device__ inline void redo_token(const aw_overflow_args &args, int token) {
    __shared__ float sums[kSliceColumns];
    __shared__ float activations[kStepFeatures];
    const aw_routes &routes = args.routes;
#pragma unroll 1
    for (int first = 0; first < args.hidden; first += kSliceColumns) {
        const NSlice slice = {args, token,      first, min(kSliceColumns, args.hidden - first),
                              sums, activations};
        for (int column = threadIdx.x; column < slice.columns; column += AW_BLOCK_THREADS) {
            sums[column] = 0.0F;
        }
        __syncthreads();
#pragma unroll 1
        for (int slot = 0; slot < routes.top_k; ++slot) {
            const int expert = local_expert(routes, load_integer(routes.ids, token, slot));
            if (expert >= 0) {
                slice.add(args.routed, expert, load_float(routes.weights, token, slot));
            }
        }
        slice.add(args.shared, 0,
                  args.gate_logits == nullptr ? 1.0F : sigmoid(args.gate_logits[token]));
        for (int column = threadIdx.x; column < slice.columns; column += AW_BLOCK_THREADS) {
            *element<f16>(args.result, token, first + column) = from_float<f16>(sums[column]);
        }
    }
    __syncthreads();
}

template <typename T> __device__ void redo_overflow(const aw_overflow_args &args) {
    __shared__ int spoiled[kBlockWarps];
    const int first = blockIdx.x * kBlockWarps;
    const int token = first + warp_index();
    const bool has_token = token < args.routes.tokens;
    pdl_wait();
    pdl_launch_dependents();
    // Padding tokens often hold NaN, and would come out the same.
    const bool redo = has_token && !is_finite_row(args.result, token, args.hidden) &&
                      is_finite_row(args.x, token, args.hidden);
    if (lane_index() == 0) {
        spoiled[warp_index()] = redo;
    }
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < kBlockWarps; ++i) {
        if (spoiled[i]) {
            redo_token(args, first + i);
        }
    }
    if (has_token && args.y.data != args.result.data) {
#pragma unroll 8
        for (int column = lane_index(); column < args.hidden; column += kLanes) {
            *element<T>(args.y, token, column) = *element<T>(args.result, token, column);
        }
    }
}

} // namespace aw

AW_ENTRY(redo_overflow, f16, aw_overflow_args, AW_BLOCK_THREADS, 3)
