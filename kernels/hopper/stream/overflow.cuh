// fp16 in the streaming MoE kernels. An activation past 65504 leaves its token's sums infinite or
// NaN. So gate-up also stores each in fp32, and down computes such a token's columns again from
// those, which is slow but rare. The other kernels need a launch for this: portable/overflow.
#pragma once

#include "common/row_dot.cuh"
#include "hopper/stream/pass.cuh"

#include <type_traits>

namespace aw {

template <typename T> constexpr bool kOverflows = std::is_same_v<T, f16>;

__device__ inline float *wide_row(const aw_stream_args &args, int product, int row) {
    const aw_rows &rows = args.wide_activations[product];
    return reinterpret_cast<float *>(rows.data + row * rows.stride_bytes);
}

// One token, by one warp. Its slots are its routes, and then the shared expert.
struct WideToken {
    const aw_stream_args &args;
    const Plan &plan;
    const float *route_weights;
    float shared_weight;
    int token;

    __device__ int slots() const { return args.routes.top_k + (args.products[1].n > 0); }
    __device__ int product(int slot) const { return slot == args.routes.top_k; }
    __device__ int row(int slot) const {
        return product(slot) ? token : token * args.routes.top_k + slot;
    }

    // Negative if the route adds nothing.
    __device__ int expert(int slot) const {
        if (product(slot)) {
            return 0;
        }
        return args.logits.data != nullptr
                   ? plan.expert_of[row(slot)]
                   : local_expert(args.routes, load_integer(args.routes.ids, token, slot));
    }

    // Padding tokens often hold NaN, and would come out the same.
    __device__ bool is_hopeless() const {
        bool hopeless = false;
#pragma unroll 1
        for (int slot = lane_index(); slot < slots(); slot += kLanes) {
            hopeless |=
                expert(slot) >= 0 && !is_finite(__ldcg(wide_row(args, product(slot), row(slot))));
        }
        return __any_sync(~0U, hopeless);
    }

    __device__ float sum(int column) const {
        float total = 0.0F;
#pragma unroll 1
        for (int slot = 0; slot < slots(); ++slot) {
            const int own = product(slot);
            const int id = expert(slot);
            if (id >= 0) {
                const aw_stream_product &shape = args.products[own];
                const int width =
                    shape.chunks * AW_FETCHED_COLUMNS(shape.dtype) - shape.absent_columns;
                const float *inputs = wide_row(args, own, row(slot));
                const float dot = row_dot(args.downs[own], id, column, width, 0, width,
                                          [=](int i) { return __ldcg(inputs + i); });
                total +=
                    own ? shared_weight * dot
                        : route_weights[row(slot)] * (dot + float_at(args.down_bias, id, column));
            }
        }
        return total;
    }

    // Those of this block's columns that are not finite. The same warp stored them.
    __device__ void mend() const {
        if (is_hopeless()) {
            return;
        }
#pragma unroll 1
        for (int first = blockIdx.x * AW_STREAM_TILE_N; first < args.products[0].n;
             first += gridDim.x * AW_STREAM_TILE_N) {
#pragma unroll 1
            for (int column = first; column < first + AW_STREAM_TILE_N; ++column) {
                f16 &y = *element<f16>(args.y, token, column);
                if (__any_sync(~0U, !is_finite(to_float(y)))) {
                    const float total = sum(column);
                    if (lane_index() == 0) {
                        y = from_float<f16>(total);
                    }
                }
            }
        }
    }
};

} // namespace aw
