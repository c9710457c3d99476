// The MoE block of a few tokens in three launches, for any strides. The work is to read weights.
//
//   decode_dense    all that needs no route: the router, the shared expert's gate and its gate-up
//   decode_gate_up  top-k, which each block repeats for its token, and the routes' gate-up
//   decode_down     every down product of a token and their weighted sum, as one long dot product
//
// A router that the blocks cannot run takes launches of its own, before gate-up.
//
// Nothing is sorted. Neighbouring blocks take the same features of different routes, so that an
// expert which several tokens chose is found in the cache. Each launch has a second entry,
// for when any of its weights are quantised.
#include "common/dots.cuh"
#include "common/gating.cuh"
#include "common/router.cuh"
#include "portable/decode/args.h"

namespace aw {

// An expert at work on a token, for a row of the output.
struct Work {
    int expert, token, row;
    float weight; // on the input
};

// One warp computes one element of the output. Without `gated` it is a plain product.
template <typename T, typename Args>
__device__ inline void write_feature(const Args &args, const aw_decode_product &product,
                                     int64_t stride, const Work &work, int feature, bool gated) {
    const auto dot = [&](const aw_view &weight) {
        float sum[1];
        warp_dots<T, 1>(weight, element<T>(weight, feature, 0) + work.expert * stride, args.x,
                        {element<T>(args.x, work.token, 0)}, args.hidden, sum);
        return sum[0];
    };
    float value = dot(product.weight);
    if (gated) {
        const float up = args.gating.ungated ? 1.0F : dot(product.up);
        value = gate_one(args.gating, value, up, work.weight,
                         biases_of(args.gating, work.expert, feature));
    }
    if (lane_index() == 0) {
        store_float(product.output, work.row, feature, value);
    }
}

constexpr int kGatedFeatures = AW_PIECE_FEATURES / 2;

// That a warp takes at once of quantised weights. If ungated, `up` is the gate again, and gives
// more.
__device__ inline int quantised_features(const aw_gating &gating) {
    return gating.ungated ? AW_PIECE_FEATURES : kGatedFeatures;
}

// The same for so many elements, from an expert's quantised rows. Lane f ends feature f.
template <typename T, typename Args>
__device__ inline void write_features(const Args &args, const aw_decode_product &product,
                                      int64_t stride, const Work &work, int first) {
    const int count = quantised_features(args.gating);
    QuantisedRows rows = {{quantised_at(product.weight, stride, args.gate_scales, work.expert),
                           quantised_at(product.up, stride, args.up_scales, work.expert)},
                          {}};
#pragma unroll
    for (int f = 0; f < AW_PIECE_FEATURES; ++f) {
        rows.rows[f] = min(first + (f & (count - 1)), product.features - 1);
    }
    float sums[1][AW_PIECE_FEATURES];
    warp_dots<T, 1>(rows, args.x, {element<T>(args.x, work.token, 0)}, args.hidden, sums);
    float gate = 0.0F;
    float up = 0.0F;
#pragma unroll
    for (int f = 0; f < AW_PIECE_FEATURES; ++f) {
        gate = lane_index() == f ? sums[0][f] : gate;
        up = lane_index() + kGatedFeatures == f ? sums[0][f] : up;
    }
    const int feature = first + lane_index();
    if (lane_index() < count && feature < product.features) {
        *element<T>(product.output, work.row, feature) = from_float<T>(gate_one(
            args.gating, gate, up, work.weight, biases_of(args.gating, work.expert, feature)));
    }
}

template <typename T, bool kQuantised = false>
__device__ void decode_dense(const aw_unrouted_args &args) {
    const int token = blockIdx.x % args.tokens;
    const int place = blockIdx.x / args.tokens * kBlockWarps + warp_index();
    const int at_once = kQuantised ? quantised_features(args.gating) : 1;
    const int router = ceil_div(args.shared.features, at_once);
    const int gate = router + args.router.features;
    // Field by field, since clang copies one of several structs by choosing an address, which puts
    // the kernel's arguments in memory.
    const auto pick = [&](auto first, auto second, auto third) {
        return place < router ? first : place < gate ? second : third;
    };
    const auto pick_view = [&](const aw_view &a, const aw_view &b, const aw_view &c) -> aw_view {
        return {pick(a.data, b.data, c.data), pick(a.row_stride, b.row_stride, c.row_stride),
                pick(a.column_stride, b.column_stride, c.column_stride),
                pick(a.dtype, b.dtype, c.dtype), pick(a.vectors, b.vectors, c.vectors)};
    };
    const aw_decode_product product = {
        pick_view(args.shared.weight, args.router.weight, args.shared_gate.weight), args.shared.up,
        pick_view(args.shared.output, args.router.output, args.shared_gate.output),
        pick(args.shared.features, args.router.features, args.shared_gate.features)};
    const Work work = {0, token, token, 1.0F};
    const int feature = place - pick(0, router, gate);
    pdl_wait();
    pdl_launch_dependents();
    if constexpr (kQuantised) {
        if (place < router) {
            write_features<T>(args, args.shared, 0, work, place * at_once);
            return;
        }
    }
    if (feature < product.features) {
        write_feature<T>(args, product, 0, work, feature, !kQuantised && place < router);
    }
}

// The id of one of a token's routes. Holds a barrier.
__device__ inline int choose_route(const aw_gate_up_args &args, int token, int slot, bool keep) {
    __shared__ int chosen[1];
    const aw_routes &routes = args.routes;
    if (warp_index() == 0) {
        route_plainly(
            args.scoring, args.logits, token, routes, [&](int own_slot, int id, float weight) {
                if (own_slot != slot) {
                    return;
                }
                chosen[0] = id;
                if (keep) {
                    store_route(routes.ids, routes.weights, token, slot, id, weight);
                    store_route(args.ids_copy, args.weights_copy, token, slot, id, weight);
                }
            });
    }
    __syncthreads();
    return chosen[0];
}

template <typename T, bool kQuantised = false>
__device__ void decode_gate_up(const aw_gate_up_args &args) {
    const int at_once = kQuantised ? quantised_features(args.gating) : 1;
    const aw_routes &routes = args.routes;
    const int route = blockIdx.x % (routes.tokens * routes.top_k);
    const int token = route / routes.top_k;
    const int first = blockIdx.x / (routes.tokens * routes.top_k) * args.block_features;
    const int end = min(first + args.block_features, args.first_expert.features);
    pdl_wait();
    pdl_launch_dependents();
    const int expert =
        local_expert(routes, args.logits.data != nullptr
                                 ? choose_route(args, token, route % routes.top_k, first == 0)
                                 : route_id(routes, route));
    if (expert < 0) {
        return;
    }
    const Work work = {expert, token, route,
                       input_weight(args.gating, routes.weights, routes.top_k, route)};
#pragma unroll 1
    for (int feature = first + warp_index() * at_once; feature < end;
         feature += kBlockWarps * at_once) {
        if constexpr (kQuantised) {
            write_features<T>(args, args.first_expert, args.expert_stride, work, feature);
        } else {
            write_feature<T>(args, args.first_expert, args.expert_stride, work, feature, true);
        }
    }
}

template <typename T> __device__ inline void add_dot(float &sum, T a, T b) {
    sum = fmaf(to_float(a), to_float(b), sum);
}

// What a step loads of AW_DOWN_FEATURES rows of T. A Piece is sixteen bytes or one element.
template <typename T, typename Piece> struct PlainPieces {
    static constexpr int kSize = sizeof(Piece) / sizeof(T);
    Piece pieces[AW_DOWN_FEATURES];

    __device__ static bool takes(int dtype) { return !AW_IS_QUANTISED(dtype); }

    __device__ void load(const aw_down_args &args, bool shared, int expert, int first_feature,
                         int column) {
        const aw_view matrix = shared ? args.shared_down : args.down.first;
#pragma unroll
        for (int i = 0; i < AW_DOWN_FEATURES; ++i) {
            pieces[i] = *reinterpret_cast<const Piece *>(
                element<T>(matrix, min(first_feature + i, args.hidden - 1), column) +
                expert * args.down.stride);
        }
    }

    __device__ void multiply(const T *activations, float (&dots)[1][AW_DOWN_FEATURES]) const {
        const Piece inputs = *reinterpret_cast<const Piece *>(activations);
#pragma unroll
        for (int i = 0; i < AW_DOWN_FEATURES; ++i) {
            add_dot<T>(dots[0][i], pieces[i], inputs);
        }
    }
};

template <typename T, typename Piece> struct QuantisedPieces {
    static constexpr int kSize = Piece::kColumns;
    Piece pieces[AW_DOWN_FEATURES];
    int offset = 0; // of a lone weight's input from its own column

    __device__ static bool takes(int dtype) { return Piece::takes(dtype); }

    __device__ void load(const aw_down_args &args, bool shared, int expert, int first_feature,
                         unsigned column) {
        const Quantised matrix =
            either(shared, quantised_at(args.shared_down, 0, args.shared_scales, 0),
                   quantised_at(args.down.first, args.down.stride, args.scales, expert));
#pragma unroll
        for (int i = 0; i < AW_DOWN_FEATURES; ++i) {
            pieces[i] =
                Piece::load(matrix, min(first_feature + i, args.hidden - 1), column / kSize);
        }
        if (kSize == 1) {
            offset =
                input_column<int>(matrix, column, shared ? args.shared_width : args.width) - column;
        }
    }

    __device__ void multiply(const T *activations, float (&dots)[1][AW_DOWN_FEATURES]) const {
        add_dots<T, Piece, 1>(dots, pieces, {activations}, offset);
    }
};

// One step of a token's long dot product. The steps go through the routes in order, and then
// through the shared expert. With kMixed, they leave out either if Pieces is not for its format.
template <typename T, typename Pieces, bool kMixed> struct DownStep {
    static constexpr int kSize = Pieces::kSize;
    Pieces weights;
    const T *activations = nullptr; // where the step adds nothing
    int slot;

    __device__ static int first_slot(const aw_down_args &args) {
        return !kMixed || Pieces::takes(args.down.first.dtype) ? 0 : args.routes.top_k;
    }

    __device__ static int count(const aw_down_args &args) {
        const bool shared = !kMixed || Pieces::takes(args.shared_down.dtype);
        return ((args.routes.top_k - first_slot(args)) * args.width +
                (shared ? args.shared_width : 0)) /
               kSize;
    }

    __device__ void fetch(const aw_down_args &args, int token, int first_feature, int step) {
        const aw_routes &routes = args.routes;
        if (step >= count(args)) {
            return;
        }
        const int term = first_slot(args) * args.width + step * kSize;
        slot = min(term / args.width, routes.top_k);
        const int column = term - slot * args.width;
        const bool shared = slot == routes.top_k;
        const int expert = shared ? 0 : local_expert(routes, load_integer(routes.ids, token, slot));
        if (expert < 0) {
            return;
        }
        weights.load(args, shared, expert, first_feature, column);
        activations = shared ? element<T>(args.shared_activations, token, column)
                             : element<T>(args.activations, token * routes.top_k + slot, column);
    }

    __device__ void add_to(float *sums, const aw_down_args &args, int token) const {
        if (activations == nullptr) {
            return;
        }
        float dots[1][AW_DOWN_FEATURES] = {};
        weights.multiply(activations, dots);
        const float scale = slot < args.routes.top_k      ? output_weight(args.routes, token, slot)
                            : args.gate_logits == nullptr ? 1.0F
                                                          : sigmoid(args.gate_logits[token]);
#pragma unroll
        for (int i = 0; i < AW_DOWN_FEATURES; ++i) {
            sums[i] = fmaf(scale, dots[0][i], sums[i]);
        }
    }
};

template <typename T, typename Pieces, bool kMixed>
__device__ inline void add_steps(float *sums, const aw_down_args &args, int token,
                                 int first_feature) {
    using Step = DownStep<T, Pieces, kMixed>;
    constexpr int kInFlight = kMixed && Pieces::kSize == 1 ? 1 : 2;
    const int threads = args.row_warps * kLanes;
#pragma unroll 1
    for (int first = threadIdx.x % threads; first < Step::count(args);
         first += kInFlight * threads) {
        Step steps[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
            steps[i].fetch(args, token, first_feature, first + i * threads);
        }
        pdl_wait();
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
            steps[i].add_to(sums, args, token);
        }
    }
}

// `row_warps` warps share the steps of AW_DOWN_FEATURES features, and meet in shared memory.
template <typename T, bool kQuantised = false>
__device__ void decode_down(const aw_down_args &args) {
    __shared__ float partials[kBlockWarps][AW_DOWN_FEATURES];
    const int token = blockIdx.x % args.routes.tokens;
    const int features = kBlockWarps / args.row_warps * AW_DOWN_FEATURES;
    const int first_feature = blockIdx.x / args.routes.tokens * features;
    const int own_feature = first_feature + warp_index() / args.row_warps * AW_DOWN_FEATURES;
    // The caller's ids and the weights are older than gate-up, so they need no wait.
    if (args.own_routes) {
        pdl_wait();
    }
    float sums[AW_DOWN_FEATURES] = {};
    if constexpr (kQuantised) {
        if (args.vectors) {
            add_steps<T, QuantisedPieces<T, Int4Piece>, true>(sums, args, token, own_feature);
            add_steps<T, QuantisedPieces<T, Fp8Piece>, true>(sums, args, token, own_feature);
            add_steps<T, QuantisedPieces<T, Int8Piece>, true>(sums, args, token, own_feature);
            add_steps<T, QuantisedPieces<T, Fp4Piece>, true>(sums, args, token, own_feature);
        } else {
            add_steps<T, QuantisedPieces<T, LonePiece>, true>(sums, args, token, own_feature);
        }
    }
    if (args.vectors) {
        add_steps<T, PlainPieces<T, uint4>, kQuantised>(sums, args, token, own_feature);
    } else {
        add_steps<T, PlainPieces<T, T>, kQuantised>(sums, args, token, own_feature);
    }
    pdl_wait();
    pdl_launch_dependents();
#pragma unroll
    for (int i = 0; i < AW_DOWN_FEATURES; ++i) {
        const float sum = warp_sum(sums[i]);
        if (lane_index() == 0) {
            partials[warp_index()][i] = sum;
        }
    }
    __syncthreads();
    const int place = threadIdx.x;
    if (place < min(features, args.hidden - first_feature)) {
        float sum = 0.0F;
        for (int warp = 0; warp < args.row_warps; ++warp) {
            sum += partials[place / AW_DOWN_FEATURES * args.row_warps + warp]
                           [place % AW_DOWN_FEATURES];
        }
#pragma unroll 1
        for (int slot = 0; args.bias.data != nullptr && slot < args.routes.top_k; ++slot) {
            const int expert =
                local_expert(args.routes, load_integer(args.routes.ids, token, slot));
            if (expert >= 0) {
                sum = fmaf(output_weight(args.routes, token, slot),
                           float_at(args.bias, expert, first_feature + place), sum);
            }
        }
        *element<T>(args.y, token, first_feature + place) = from_float<T>(sum);
    }
}

template <typename T> __device__ void decode_dense_quantised(const aw_unrouted_args &args) {
    decode_dense<T, true>(args);
}

template <typename T> __device__ void decode_gate_up_quantised(const aw_gate_up_args &args) {
    decode_gate_up<T, true>(args);
}

template <typename T> __device__ void decode_down_quantised(const aw_down_args &args) {
    decode_down<T, true>(args);
}

} // namespace aw

AW_ENTRY_PER_TYPE(decode_dense, aw_unrouted_args, 3)
AW_ENTRY_PER_TYPE(decode_gate_up, aw_gate_up_args, 4)
AW_ENTRY_PER_TYPE(decode_down, aw_down_args, 4)
AW_ENTRY_PER_HALF_TYPE(decode_dense_quantised, aw_unrouted_args, 2)
AW_ENTRY_PER_HALF_TYPE(decode_gate_up_quantised, aw_gate_up_args, 2)
AW_ENTRY_PER_HALF_TYPE(decode_down_quantised, aw_down_args, 2)
