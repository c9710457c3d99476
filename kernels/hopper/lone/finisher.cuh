// The finisher warp: it adds up a tile's partial sums, in an order that depends on the sizes alone,
// and runs the epilogue. Lanes r and 16 + r have row r.
#pragma once

#include "common/dots.cuh"
#include "common/epilogue.cuh"
#include "common/gating.cuh"
#include "hopper/common/prefetch.cuh"
#include "hopper/lone/routes.cuh"

namespace aw {

template <typename T, Kind kKind> class Finisher {
  public:
    __device__ explicit Finisher(const Block &block) : block_(block), args_(block.args) {}

    __device__ __forceinline__ void run() {
        // Groups that no consumer has count as zeros. So do down's weights of them.
        clear(args_.layout.partials, args_.layout.weights, args_.chained ? kPending : 0);
        clear(args_.layout.weights, args_.layout.losses, 0);
        __syncwarp();
        args_.chained ? sync_roles(kSetUp, AW_LONE_THREADS)
                      : arrive_threads(kSetUp, AW_LONE_THREADS);
        prefetch_line(args_.outputs[0]);
        if constexpr (kKind == kGateUp) {
            prefetch_shares(args_.prefetched, lane_index());
        } else if constexpr (kKind == kDown) {
            weigh_routes();
        }
        Tile<kKind> tile(args_);
        pdl_wait();
        if constexpr (kKind == kGateUp) {
            args_.is_bare ? routes_.load_ids(args_) : routes_.load(args_);
        }
#pragma unroll 1
        for (; tile.is_among(routes_.count()); tile.advance(args_), ++turn_) {
            if constexpr (kKind == kLinear) {
                finish_linear(tile);
            } else if constexpr (kKind == kRouter) {
                finish_logits(tile);
            } else if constexpr (kKind == kGateUp) {
                finish_gate_up(tile);
            } else {
                finish_down(tile);
            }
            if (args_.chained) {
                reset_chains();
            }
        }
    }

  private:
    __device__ static int row() { return lane_index() % AW_LONE_TILE_N; }
    __device__ static bool stores() { return lane_index() < AW_LONE_TILE_N; }
    __device__ void await_chains() const { block_.summed(turn_).wait(turn_ / 2 % 2); }

    __device__ void clear(int begin, int end, uint32_t bits) const {
#pragma unroll 1
        for (int at = begin + 16 * lane_index(); at < end; at += 16 * kLanes) {
            *block_.at<uint4>(at) = {bits, bits, bits, bits};
        }
    }

    // Waits for the tile, and adds all of a row's partial sums.
    __device__ __forceinline__ float add_partials() const {
        const int own = lane_index() / AW_LONE_TILE_N * (AW_LONE_SUM_GROUPS / 2);
        const float *partials = block_.partials(turn_, row()) + own;
        const float *weights = block_.weights() + own;
        const float *end = partials + args_.layout.partial_stride - AW_LONE_SUM_GROUPS;
        float4 sums = {};
        sync_roles(kSummed, AW_LONE_THREADS - kLanes);
#pragma unroll 1
        do {
#pragma unroll
            for (int i = 0; i < AW_LONE_SUM_GROUPS / 2; i += 4) {
                const float4 p = *reinterpret_cast<const float4 *>(partials + i);
                const float4 w = kKind == kDown ? *reinterpret_cast<const float4 *>(weights + i)
                                                : float4{1, 1, 1, 1};
                sums = {fmaf(w.x, p.x, sums.x), fmaf(w.y, p.y, sums.y), fmaf(w.z, p.z, sums.z),
                        fmaf(w.w, p.w, sums.w)};
            }
            weights += AW_LONE_SUM_GROUPS;
        } while ((partials += AW_LONE_SUM_GROUPS) < end);
        const float sum = (sums.x + sums.y) + (sums.z + sums.w);
        return sum + shuffle_xor(sum, AW_LONE_TILE_N);
    }

    // For the tile after the next.
    __device__ void reset_chains() const {
        const int bytes = (args_.layout.weights - args_.layout.partials) / 2;
        const int begin = args_.layout.partials + turn_ % 2 * bytes;
        __syncwarp();
        clear(begin, begin + bytes, kPending);
        __syncwarp();
        if (lane_index() == 0) {
            block_.added(turn_).arrive();
        }
    }

    // Waits for a tile of one matrix, and gives its row's sum.
    __device__ __forceinline__ float sum_of(const Tile<kKind> &tile) const {
        if (!args_.chained) {
            return add_partials();
        }
        const float *end = block_.partials(turn_, row()) + args_.products[tile.product()].groups;
        await_chains();
        return end[-1];
    }

    __device__ __forceinline__ void finish_linear(const Tile<kKind> &tile) const {
        const int n = tile.index * AW_LONE_TILE_N + row();
        const bool wanted = stores() && n < args_.n[0];
        T *to = reinterpret_cast<T *>(args_.outputs[0]) + n;
        const float sum = sum_of(tile);
        if (wanted && __builtin_expect(args_.is_bare, 1)) {
            *to = from_float<T>(sum);
        } else if (wanted) {
            float values[1] = {sum};
            finish<T>(args_.epilogue, args_.y, 0, n, args_.n[0], values);
        }
    }

    // In the order of the routing kernel, to which the tiled kernels leave it.
    __device__ float gate_logit() const {
        aw_view row = {};
        row.column_stride = row.vectors = 1;
        float logit[1];
        warp_dots<T, 1>(row, static_cast<const T *>(args_.shared_gate), row,
                        {reinterpret_cast<const T *>(block_.inputs())},
                        args_.inputs[0].row_units * 8, logit);
        return logit[0];
    }

    // Keys come in whole tiles, with zeros past the last expert.
    __device__ __forceinline__ void finish_logits(const Tile<kKind> &tile) const {
        const int product = tile.product();
        const int n = tile.index * AW_LONE_TILE_N + row();
        const bool inside = n < args_.n[product];
        const bool biased = product == 0 && !args_.is_bare && inside;
        const float bias = biased ? float_at(args_.bias, 0, n) : -0.0F;
        const int dtype = product == 0 ? args_.logits_dtype : AW_DTYPE_NONE;
        float *to = reinterpret_cast<float *>(args_.outputs[product]) + n;
        uint32_t *keys = product == 0 ? const_cast<uint32_t *>(args_.keys) : nullptr;
        const float sum = sum_of(tile);
        const float logit =
            args_.chained && product == 1 ? gate_logit() : rounded(dtype, sum + bias);
        if (stores() && inside) {
            *to = logit;
        } else if (!stores() && keys != nullptr) {
            keys[n] = inside ? order_of(rank_of(logit, 0)) : 0;
        }
    }

    __device__ __forceinline__ void finish_gate_up(const Tile<kKind> &tile) {
        const int product = tile.product();
        const aw_gating &gating = args_.gatings[product];
        const bool bare = args_.is_bare || gating.swiglu;
        const int tile_n = !bare && gating.ungated ? AW_LONE_TILE_N : AW_LONE_TILE_N / 2;
        const int n = tile.index * tile_n + row() % tile_n;
        T *to = reinterpret_cast<T *>(args_.outputs[product]) +
                (product == 0 ? tile.matrix * args_.n[0] : 0) + n;
        float weight = 1.0F;
        Biases biases = {};
        if (__builtin_expect(!bare, 0)) {
            biases = biases_of(gating, product == 0 ? routes_.expert(tile.matrix) : 0, n);
            if (gating.weight_on_input) {
                const int slot = routes_.of_route(tile.matrix, lane_index());
                weight = load_float(args_.routes.weights, 0, slot);
            }
        }
        const float sum = sum_of(tile);
        const float up = shuffle_xor(sum, AW_LONE_TILE_N / 2);
        const float activation =
            __builtin_expect(bare, 1) ? swiglu(sum, up) : gate_one(gating, sum, up, weight, biases);
        if (lane_index() < tile_n) {
            *to = from_float<T>(activation);
        }
    }

    // Before the wait. Block 0 writes the routes that it chose.
    __device__ __forceinline__ void weigh_routes() {
        routes_.load_ids(args_);
        float own = 0.0F;
        if (args_.keys != nullptr) {
            const aw_view logits = {(char *)args_.logits, 0, 1, AW_F32};
            route_by_softmax(
                logits, 0, args_.global_experts, args_.top_k, args_.renormalize, ByLogit(),
                [&](int slot, int id, float weight) {
                    routes_.choose(id);
                    own = weight;
                    if (blockIdx.x == 0) {
                        store_route(args_.routes.ids, args_.routes.weights, 0, slot, id, weight);
                        store_route(args_.ids_copy, args_.weights_copy, 0, slot, id, weight);
                    }
                });
        } else if (routes_.own_number() >= 0) {
            own = output_weight(args_.routes, 0, lane_index());
        }
        const int number = routes_.own_number();
#pragma unroll 1
        for (int group = 0; group < args_.products[0].groups && number >= 0; ++group) {
            block_.weights()[number * args_.products[0].groups + group] = own;
        }
        shared_weight_ = args_.gate_logit != nullptr ? sigmoid(*args_.gate_logit) : 1.0F;
#pragma unroll 1
        for (int group = lane_index(); group < args_.products[1].groups; group += kLanes) {
            block_.weights()[args_.products[1].first_group + group] = shared_weight_;
        }
        __syncwarp();
    }

    __device__ float weight_of(int route) const {
        return block_.weights()[route * args_.products[0].groups];
    }
    __device__ float bias_of(int route, int n) const {
        return float_at(args_.bias, routes_.known_expert(route), n);
    }

    __device__ __forceinline__ void finish_down(const Tile<kKind> &tile) {
        const int n = tile.index * AW_LONE_TILE_N + row();
        T *to = element<T>(args_.y, 0, n);
        float total = 0.0F;
        if (__builtin_expect(args_.chained, 0)) {
            total = add_chains(n);
        } else {
#pragma unroll 4
            for (int route = 0; route < routes_.count() && !args_.is_bare; ++route) {
                total = fmaf(weight_of(route), bias_of(route, n), total);
            }
            total += add_partials();
        }
        if (stores()) {
            *to = from_float<T>(total);
        }
    }

    // The tiled kernels round each expert's output.
    __device__ __forceinline__ float add_chains(int n) const {
        const float *partials = block_.partials(turn_, row());
        const auto output = [](float sum) { return to_float(from_float<T>(sum)); };
        float total = 0.0F;
        await_chains();
#pragma unroll 4
        for (int route = 0; route < routes_.count(); ++route) {
            const float sum = partials[(route + 1) * args_.products[0].groups - 1];
            total = fmaf(weight_of(route), output(args_.is_bare ? sum : sum + bias_of(route, n)),
                         total);
        }
        const aw_lone_product &shared = args_.products[1];
        return shared.tiles > 0
                   ? fmaf(shared_weight_, output(partials[shared.first_group + shared.groups - 1]),
                          total)
                   : total;
    }

    const Block &block_;
    const aw_lone_args &args_;
    LoneRoutes routes_;
    float shared_weight_;
    unsigned turn_ = 0; // tiles so far
};

} // namespace aw
