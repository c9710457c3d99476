// The streaming down product. A block owns 16 columns of y. Its warps share out the experts, and it
// ends with each token's weighted sum, so no route's output reaches memory.
#pragma once

#include "hopper/stream/overflow.cuh"

namespace aw {

// One split-K part of one pass, which a single warp takes.
struct Item {
    Pass pass;
    int part;
};

// What each route's and each token's shared output counts for.
struct Weighting {
    float routed[AW_STREAM_MAX_ROUTES];
    float shared[AW_STREAM_MAX_ROUTES];

    // The last warps do it, since they fetch last. Block 0 writes the routes that it chose.
    template <bool kAny> __device__ void fill(const aw_stream_args &args) {
        const aw_routes &routes = args.routes;
        const int thread = blockDim.x - 1 - threadIdx.x;
        if (thread < routes.tokens) {
            shared[thread] = args.gate_logits.data == nullptr
                                 ? 1.0F
                                 : sigmoid(*element<float>(args.gate_logits, thread, 0));
        }
        if (args.logits.data == nullptr) {
            if (thread < routes.tokens * routes.top_k) {
                const int token = thread / routes.top_k;
                const int slot = thread % routes.top_k;
                routed[thread] = kAny ? output_weight(routes, token, slot)
                                      : load_float(routes.weights, token, slot);
            }
            return;
        }
#pragma unroll 1
        for (int token = uniform(thread / kLanes); token < routes.tokens;
             token += blockDim.x / kLanes) {
            route_by_softmax(logits_of(args), token, routes.global_experts, routes.top_k,
                             args.renormalize, ByLogit(), [&](int slot, int id, float weight) {
                                 routed[token * routes.top_k + slot] = weight;
                                 if (blockIdx.x == 0) {
                                     store_route(routes.ids, routes.weights, token, slot, id,
                                                 weight);
                                 }
                             });
        }
    }
};

// Partial sums are already weighted. They lie in the order route, part, with the shared expert's
// after the others, and those of a route that adds nothing stay zero.
template <typename Pipeline, bool kAny> struct Down {
    using T = typename Pipeline::Type;

    const aw_stream_args &args;
    const Plan &plan;
    const Weighting &weighting;
    Pipeline &pipeline;
    int routed_items;

    __device__ static int first_partial(const aw_stream_args &args, int product) {
        return product * args.routes.tokens * args.routes.top_k * args.products[0].parts;
    }

    __device__ int items() const {
        return routed_items + dense_passes(args) * args.products[1].parts;
    }

    __device__ Item find(int index) const {
        const bool shared = index >= routed_items;
        const unsigned own = shared ? index - routed_items : index;
        const unsigned parts = args.products[shared].parts;
        return {shared ? dense_pass(1, own / parts, args.routes.tokens)
                       : routed_pass(plan, own / parts),
                static_cast<int>(own % parts)};
    }

    __device__ void fetch(const Item &item, int column, int done = 0) const {
        const aw_stream_product &product = args.products[item.pass.product];
        const aw_weight_source *source = &args.weights[item.pass.product];
        pipeline.fetch(product, {{source, source}, {column, column + 8}, item.pass.expert},
                       item.part * product.part_chunks + done);
    }

    __device__ TokenRows inputs(const Item &item) const {
        return item.pass.inputs(plan.members, args.products[item.pass.product].input, 1);
    }

    __device__ Accumulators multiply(const Item &item, const TokenRows &tokens, int column) const {
        const aw_stream_product &product = args.products[item.pass.product];
        const int first = item.part * product.part_chunks;
        const int chunks = min(product.part_chunks, product.chunks - first);
        Accumulators sums;
#pragma unroll 1
        for (int done = 0; done < chunks; done += product.stage_chunks) {
            if (done > 0) {
                fetch(item, column, done);
            }
            pipeline.multiply(product, tokens, first + done,
                              min(product.stage_chunks, chunks - done), sums);
        }
        return sums;
    }

    // Of this lane's two columns. A route's first part carries it.
    __device__ float2 bias_of(const Item &item, int column) const {
        if (!kAny || item.pass.product != 0 || item.part != 0) {
            return {};
        }
        const int own = column + lane_index() / 4;
        return {float_at(args.down_bias, item.pass.expert, own),
                float_at(args.down_bias, item.pass.expert, own + 8)};
    }

    __device__ void hand_out(const Item &item, const Accumulators &sums, float2 bias) const {
        const int product = item.pass.product;
        const float *weights = product == 0 ? weighting.routed : weighting.shared;
        Partial *own = partials<Pipeline>() + first_partial(args, product) + item.part;
        sums.hand_out(item.pass.count, [&](int token, int row, float2 value) {
            const int route = item.pass.row(plan.members, token);
            if (kAny) {
                value = {value.x + bias.x, value.y + bias.y};
            }
            own[route * args.products[product].parts][row] = {value.x * weights[route],
                                                              value.y * weights[route]};
        });
    }

    // Half a warp sums a token's routes, and the other half its shared expert's parts. Returns
    // whether this lane's sums were finite.
    __device__ bool store(int first_column) const {
        bool finite = true;
        const int column = lane_index() % AW_STREAM_TILE_N;
        const int product = lane_index() / AW_STREAM_TILE_N;
        const int count =
            product == 0 ? args.routes.top_k * args.products[0].parts : args.products[1].parts;
#pragma unroll 1
        for (int token = pipeline.warp(); token < args.routes.tokens;
             token += blockDim.x / kLanes) {
            const float *from =
                &partials<Pipeline>()[first_partial(args, product) + token * count][column % 8].x +
                column / 8;
            float total = 0.0F;
#pragma unroll 1
            for (int done = 0; done < count; done += 16, from += 16 * AW_STREAM_TILE_N) {
#pragma unroll
                for (int i = 0; i < 16; ++i) {
                    total += done + i < count ? from[i * AW_STREAM_TILE_N] : 0.0F;
                }
            }
            total += shuffle_xor(total, AW_STREAM_TILE_N);
            if (product == 0) {
                *element<T>(args.y, token, first_column + column) = from_float<T>(total);
            }
            finite = finite && is_finite(total);
        }
        return finite;
    }
};

// Keeps the early warps from fetching until a time, or until gate-up has ended if that is sooner.
__device__ inline void hold_back(const aw_stream_pacing &pacing, int warp, uint32_t start,
                                 Barrier &released) {
    if (warp == blockDim.x / kLanes - 1) {
        pdl_wait();
        if (elect_one()) {
            released.arrive();
        }
    } else if (warp < pacing.early_warps) {
        // Asleep, since spinning would take issue slots from gate-up. A sleep can take twice as
        // long as it should, and a nanosecond is about two cycles.
        int left;
        do {
            left = start + pacing.hold - static_cast<uint32_t>(clock());
        } while (left > 0 && !released.try_wait(0, left / 4));
    }
    __syncwarp();
}

template <typename Pipeline, bool kAny = false>
__device__ void stream_down(const aw_stream_args &args) {
    __shared__ Barrier barriers[AW_STREAM_DOWN_WARPS][Pipeline::kStages];
    __shared__ Barrier released;
    __shared__ Barrier prepared; // not __syncthreads, which would hold up the first warps' fetches
    __shared__ Plan plan;
    __shared__ Weighting weighting;
    static_assert(Pipeline::kBytes <= AW_STREAM_STAGE_BYTES, "see Pipeline::warm");
    static_assert(Pipeline::kStages == 1, "each stage is multiplied before the next is fetched");
    static_assert(sizeof barriers + 2 * sizeof(Barrier) + sizeof plan + sizeof weighting <=
                      AW_STREAM_STATIC_BYTES,
                  "the launcher counts on it");
    const uint32_t start = clock();
    prefetch_operands(args, 2);
    Pipeline pipeline(stage_memory, barriers);
    if (threadIdx.x == 0) {
        released.init(1);
        prepared.init(blockDim.x);
    }
    // Gate-up lets this kernel start only after its own wait, so routes and weights are final.
    const void *id = plan.prepare(args);
    const int groups = plan.build(args, id, scratch<Pipeline>());
#pragma unroll 1
    for (int i = threadIdx.x; i < Down<Pipeline, kAny>::first_partial(args, 1) * 8;
         i += blockDim.x) {
        partials<Pipeline>()[i / 8][i % 8] = {};
    }
    weighting.fill<kAny>(args);
    prepared.arrive();
    __syncwarp();

    const Down<Pipeline, kAny> down = {args, plan, weighting, pipeline,
                                       uniform(groups) * args.products[0].parts};
    const int warps = blockDim.x / kLanes;
    const bool busy = pipeline.warp() < down.items();
    int column = blockIdx.x * AW_STREAM_TILE_N;
    Item item = busy ? down.find(pipeline.warp()) : Item{dense_pass(1, 0, 1)};
    TokenRows tokens = down.inputs(item);
    hold_back(args.pacing, pipeline.warp(), start, released);
    await_turn(args.pacing, pipeline.warp(), busy);
    if (busy) {
        down.fetch(item, column);
    }
    prepared.wait(0);
    __syncwarp();
    if (args.pacing.lead_at_once) {
        pdl_wait();
        pdl_launch_dependents();
    }

    bool finite = true;
#pragma unroll 1
    for (; column < args.products[0].n; column += gridDim.x * AW_STREAM_TILE_N) {
#pragma unroll 1
        for (int index = pipeline.warp(); index < down.items(); index += warps) {
            const bool last = index + warps >= down.items();
            const int next_column = last ? column + gridDim.x * AW_STREAM_TILE_N : column;
            const float2 bias = down.bias_of(item, column); // while the weights are in flight
            const Accumulators sums = down.multiply(item, tokens, column);
            const Item finished = item;
            if (next_column < args.products[0].n) {
                item = down.find(last ? pipeline.warp() : index + warps);
                down.fetch(item, next_column);
                tokens = down.inputs(item);
            }
            down.hand_out(finished, sums, bias);
        }
        pdl_wait();
        pdl_launch_dependents();
        __syncthreads();
        finite &= down.store(column);
        __syncthreads();
    }
    if constexpr (kOverflows<typename Pipeline::Type>) {
        if (!__all_sync(~0U, finite)) {
#pragma unroll 1
            for (int token = pipeline.warp(); token < args.routes.tokens; token += warps) {
                WideToken{args, plan, weighting.routed, weighting.shared[token], token}.mend();
            }
        }
    }
}

} // namespace aw
