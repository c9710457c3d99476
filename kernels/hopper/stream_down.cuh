// The streaming down product. A block owns 16 columns of y. Its warps share out the experts, and it
// ends with each token's weighted sum, so no route's output reaches memory.
#pragma once

#include "hopper/stream_pass.cuh"

namespace aw {

// One part of one pass's sum, which a single warp takes.
struct Item {
    Pass pass;
    int part;
};

// Partial sums are already weighted. They lie in the order route, part, with the shared expert's
// after the others, and those of a route that adds nothing stay zero.
template <typename Slot> struct Down {
    using T = typename Slot::Type;

    const aw_stream_args &args;
    const Plan &plan;
    const float *shared_weights;
    Slot &slot;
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
        slot.fetch(product, {{source, source}, {column, column + 8}, item.pass.expert},
                   item.part * product.part_chunks + done);
    }

    __device__ TokenRows inputs(const Item &item) const {
        return item.pass.inputs(plan.members, args.products[item.pass.product].input, 1);
    }

    __device__ SlotSums multiply(const Item &item, const TokenRows &tokens, int column) const {
        const aw_stream_product &product = args.products[item.pass.product];
        const int first = item.part * product.part_chunks;
        const int chunks = min(product.part_chunks, product.chunks - first);
        SlotSums sums;
#pragma unroll 1
        for (int done = 0; done < chunks; done += product.step_chunks) {
            if (done > 0) {
                fetch(item, column, done);
            }
            slot.multiply(product, tokens, first + done, min(product.step_chunks, chunks - done),
                          sums);
        }
        return sums;
    }

    __device__ void hand_out(const Item &item, const SlotSums &sums) const {
        const int product = item.pass.product;
        const float *weights = product == 0 ? plan.weight_of : shared_weights;
        Partial *own = partials<Slot>() + first_partial(args, product) + item.part;
        sums.hand_out(item.pass.count, [&](int token, int row, float2 value) {
            const int route = item.pass.row(plan.members, token);
            own[route * args.products[product].parts][row] = {value.x * weights[route],
                                                              value.y * weights[route]};
        });
    }

    // A thread sums one element.
    __device__ void store(int first_column) const {
        const int column = threadIdx.x % AW_STREAM_ROWS;
        const auto sum = [&](int first, int count) {
            const float *from = &partials<Slot>()[first][column % 8].x + column / 8;
            float total = 0.0F;
#pragma unroll 1
            for (int done = 0; done < count; done += 16, from += 16 * AW_STREAM_ROWS) {
#pragma unroll
                for (int i = 0; i < 16; ++i) {
                    total += done + i < count ? from[i * AW_STREAM_ROWS] : 0.0F;
                }
            }
            return total;
        };
        const int routed = args.routes.top_k * args.products[0].parts;
        const int shared = args.products[1].parts;
#pragma unroll 1
        for (int token = threadIdx.x / AW_STREAM_ROWS; token < args.routes.tokens;
             token += blockDim.x / AW_STREAM_ROWS) {
            *element<T>(args.y, token, first_column + column) = from_float<T>(
                sum(token * routed, routed) + sum(first_partial(args, 1) + token * shared, shared));
        }
    }
};

template <typename Slot> __device__ void stream_down(const aw_stream_args &args) {
    __shared__ Barrier barriers[AW_STREAM_DOWN_WARPS];
    __shared__ Plan plan;
    __shared__ float shared_weights[AW_STREAM_MAX_ROUTES];
    prefetch_maps(args, 2);
    Slot slot(slots, barriers);
    // Gate-up lets this kernel start only after its own wait, so routes and weights are final.
    plan.prepare(args.routes);
    const Down<Slot> down = {args, plan, shared_weights, slot,
                             plan.build(args) * args.products[0].parts};
    const int warps = blockDim.x / kLanes;
    const bool busy = slot.warp() < down.items();
    // Half the warps fetch only once gate-up has ended, which keeps memory busy while the rest
    // wait for their activations.
    const bool early = slot.warp() < AW_STREAM_WARPS;
    int column = blockIdx.x * AW_STREAM_ROWS;
    Item item = busy ? down.find(slot.warp()) : Item{dense_pass(1, 0, 1)};
    if (busy && early) {
        down.fetch(item, column);
    }

    plan.read_weights(args);
    if (threadIdx.x < args.routes.tokens) {
        shared_weights[threadIdx.x] =
            args.gate_logits.data == nullptr
                ? 1.0F
                : sigmoid(*element<float>(args.gate_logits, threadIdx.x, 0));
    }
#pragma unroll 1
    for (int i = threadIdx.x; i < Down<Slot>::first_partial(args, 1) * 8; i += blockDim.x) {
        partials<Slot>()[i / 8][i % 8] = {};
    }
    TokenRows tokens = down.inputs(item);
    __syncthreads();
    wait_for_previous_kernel();
    if (busy && !early) {
        pause(400); // or the other warps' activations would queue behind these weights
        down.fetch(item, column);
    }
    let_next_kernel_start();

#pragma unroll 1
    for (; column < args.products[0].features; column += gridDim.x * AW_STREAM_ROWS) {
#pragma unroll 1
        for (int index = slot.warp(); index < down.items(); index += warps) {
            const bool last = index + warps >= down.items();
            const int next_column = last ? column + gridDim.x * AW_STREAM_ROWS : column;
            const SlotSums sums = down.multiply(item, tokens, column);
            const Item finished = item;
            if (next_column < args.products[0].features) {
                item = down.find(last ? slot.warp() : index + warps);
                down.fetch(item, next_column);
                tokens = down.inputs(item);
            }
            down.hand_out(finished, sums);
        }
        __syncthreads();
        down.store(column);
        __syncthreads();
    }
}

} // namespace aw
