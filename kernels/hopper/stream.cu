// Products of a few tokens, where the work is to read the weights: a linear layer, and the MoE
// block's router, gate-up and down.
//
// A tile is 16 weight rows, and every warp streams its share through a slot of its own (see Slot).
// Partial sums meet in shared memory and are added in an order that depends on the sizes alone. In
// all but down, teams of warps take tiles in turn, and a team's warps split each tile's sum. A
// gate-up tile is the gate and up rows of 8 features.
//
// Each kernel starts while the one before runs, and may fetch weights that it already knows of
// before it waits. No block waits for another. Sums are whole chunks, and rows past the weights'
// end read as zero.
#include "hopper/stream_down.cuh"
#include "portable/ending.cuh"

namespace aw {

struct SplitTile {
    Pass pass;
    int first_row;
};

// The warps that share a tile: the whole block, or fewer where the weights are quantised.
template <typename Slot> class Team {
  public:
    __device__ Team(const aw_stream_args &args, Slot &slot)
        : args_(args), slot_(slot), warps_(Slot::kScaled ? args.team_warps : AW_STREAM_WARPS),
          own_(Slot::kScaled ? slot.warp() & (warps_ - 1) : slot.warp()) {}

    // Teams of one number come first in all the blocks, so that a few tiles are spread out.
    __device__ int first_tile() const { return blockIdx.x + number() * gridDim.x; }

    template <typename Product>
    __device__ void fetch_first_step(const Product &product, const SplitTile &tile) const {
        const aw_stream_product &shape = shape_of(tile);
        if (own_ * shape.step_chunks < shape.chunks) {
            slot_.fetch(shape, product.weights(tile), own_ * shape.step_chunks);
        }
    }

    // Works through this team's tiles, from `next`, which is being fetched. `Product` offers
    // members(), find(index), weights(tile), and store(tile, row of the output, row of the box,
    // sums).
    template <typename Product>
    __device__ void sum_tiles(const Product &product, int tiles, SplitTile next) const {
        const int teams = gridDim.x * (AW_STREAM_WARPS >> log_warps());
        const uint8_t *members = product.members();
#pragma unroll 1
        for (int index = first_tile(); index < tiles; index += teams) {
            const SplitTile tile = next;
            const aw_stream_product &shape = shape_of(tile);
            const int stride = warps_ * shape.step_chunks;
            const bool more = index + teams < tiles;
            const bool routed = members != nullptr && tile.pass.product == 0;
            const TokenRows tokens =
                tile.pass.inputs(members, shape.input, routed ? args_.routes.top_k : 1);
            // Found while the weights are in flight, if there are registers to keep it in.
            if (more && !Slot::kScaled) {
                next = product.find(index + teams);
            }
            if (!Slot::kScaled && index + args_.lead_rounds * teams >= tiles) {
                let_next_kernel_start();
            }
            SlotSums sums;
#pragma unroll 1
            for (int chunk = own_ * shape.step_chunks; chunk < shape.chunks; chunk += stride) {
                slot_.multiply(shape, tokens, chunk, min(shape.step_chunks, shape.chunks - chunk),
                               sums);
                if (chunk + stride < shape.chunks) {
                    slot_.fetch(shape, product.weights(tile), chunk + stride);
                }
            }
            if (more) {
                next = Slot::kScaled ? product.find(index + teams) : next;
                fetch_first_step(product, next);
            }
            store(product, tile, sums);
        }
    }

  private:
    __device__ int log_warps() const { return __ffs(warps_) - 1; }
    __device__ int number() const { return Slot::kScaled ? slot_.warp() >> log_warps() : 0; }

    // Both products read x, so in one format they have one shape.
    __device__ const aw_stream_product &shape_of(const SplitTile &tile) const {
        return args_.products[Slot::kScaled ? tile.pass.product : 0];
    }

    __device__ void sync() const {
        Slot::kScaled ? sync_threads(1 + number(), warps_ * kLanes) : __syncthreads();
    }

    template <typename Product>
    __device__ void store(const Product &product, const SplitTile &tile,
                          const SlotSums &sums) const {
        Partial *parts = partials<Slot>() + (slot_.warp() - own_) * AW_STREAM_TOKENS;
        sums.hand_out(tile.pass.count, [&](int token, int row, float2 value) {
            parts[own_ * AW_STREAM_TOKENS + token][row] = value;
        });
        sync();
        int first = own_ * 4; // a warp ends four tokens at a time
#pragma unroll 1
        do {
            const int token = first + lane_index() / 8;
            if (token < tile.pass.count) {
                float2 total = {};
#pragma unroll
                for (int warp = 0; warp < AW_STREAM_WARPS; ++warp) {
                    if (warp < warps_) {
                        const float2 partial =
                            parts[warp * AW_STREAM_TOKENS + token][threadIdx.x % 8];
                        total.x += partial.x;
                        total.y += partial.y;
                    }
                }
                product.store(tile, tile.pass.row(product.members(), token), threadIdx.x % 8,
                              total);
            }
            first += warps_ * 4;
        } while (Slot::kScaled && first < tile.pass.count);
        sync();
    }

    const aw_stream_args &args_;
    Slot &slot_;
    int warps_, own_;
};

template <typename V>
__device__ inline V *output_row(const aw_stream_args &args, const SplitTile &tile, int row) {
    const aw_rows &output = args.products[tile.pass.product].output;
    return reinterpret_cast<V *>(output.data + row * output.stride_bytes);
}

// A single pass.
template <typename T> struct Linear {
    const aw_stream_args &args;

    __device__ int tiles() const { return ceil_div(args.products[0].features, AW_STREAM_ROWS); }
    __device__ const uint8_t *members() const { return nullptr; }

    __device__ SplitTile find(int index) const {
        return {dense_pass(0, 0, args.routes.tokens), index * AW_STREAM_ROWS};
    }

    __device__ WeightTile weights(const SplitTile &tile) const {
        return {{args.weights, args.weights}, {tile.first_row, tile.first_row + 8}, 0};
    }

    __device__ void store(const SplitTile &tile, int token, int row, float2 sums) const {
#pragma unroll 1
        for (int box = 0; box < 2; ++box) {
            float value[1] = {box == 0 ? sums.x : sums.y};
            finish<T>(args.ending, args.y, token, tile.first_row + 8 * box + row,
                      args.products[0].features, value);
        }
    }
};

// For each pass, the router's tiles and then one for the shared expert's gate.
struct Router {
    const aw_stream_args &args;

    __device__ unsigned router_tiles() const {
        return ceil_div(args.products[0].features, AW_STREAM_ROWS);
    }
    __device__ int tiles() const { return dense_passes(args) * pass_tiles(); }
    __device__ unsigned pass_tiles() const { return router_tiles() + args.products[1].features; }
    __device__ const uint8_t *members() const { return nullptr; }

    __device__ SplitTile find(unsigned index) const {
        const int tile = index % pass_tiles();
        const int product = tile == router_tiles();
        return {dense_pass(product, index / pass_tiles(), args.routes.tokens),
                product == 0 ? tile * AW_STREAM_ROWS : 0};
    }

    __device__ WeightTile weights(const SplitTile &tile) const {
        const aw_weight_source *source = &args.weights[tile.pass.product];
        return {{source, source}, {tile.first_row, tile.first_row + 8}, 0};
    }

    __device__ void store(const SplitTile &tile, int token, int row, float2 sums) const {
        float *output = output_row<float>(args, tile, token);
        const int feature = tile.first_row + row;
        const int features = args.products[tile.pass.product].features;
        if (feature < features) {
            output[feature] = sums.x;
        }
        if (feature + 8 < features) {
            output[feature + 8] = sums.y;
        }
    }
};

// The shared expert's tiles, which need no plan, and then each group's.
template <typename T> struct GateUp {
    const aw_stream_args &args;
    const Plan &plan;

    __device__ unsigned pass_tiles(int product) const {
        return args.products[product].features / 8U;
    }
    __device__ int shared_tiles() const { return dense_passes(args) * pass_tiles(1); }
    __device__ const uint8_t *members() const { return plan.members; }

    __device__ SplitTile find(int index) const {
        const bool shared = index < shared_tiles();
        const unsigned own = shared ? index : index - shared_tiles();
        const unsigned tiles = shared ? pass_tiles(1) : pass_tiles(0);
        return {shared ? dense_pass(1, own / tiles, args.routes.tokens)
                       : routed_pass(plan, own / tiles),
                static_cast<int>(own % tiles * 8)};
    }

    __device__ WeightTile weights(const SplitTile &tile) const {
        const aw_weight_source *gate = &args.weights[tile.pass.product];
        return {{gate, gate + 2}, {tile.first_row, tile.first_row}, tile.pass.expert};
    }

    __device__ void store(const SplitTile &tile, int route, int row, float2 sums) const {
        output_row<T>(args, tile, route)[tile.first_row + row] =
            from_float<T>(swiglu(sums.x, sums.y));
    }
};

// A product whose tiles are known from the start.
template <typename Slot, typename Product>
__device__ inline void stream_dense(const aw_stream_args &args) {
    __shared__ Barrier barriers[AW_STREAM_WARPS];
    prefetch_maps(args, 2);
    Slot slot(slots, barriers);
    const Team<Slot> team(args, slot);
    const Product product = {args};
    const SplitTile first = product.find(team.first_tile());
    const bool busy = !Slot::kScaled || team.first_tile() < product.tiles();
    if (busy && args.early_weights) {
        team.fetch_first_step(product, first);
    }
    wait_for_previous_kernel();
    if (busy && !args.early_weights) {
        team.fetch_first_step(product, first);
    }
    let_next_kernel_start();
    team.sum_tiles(product, product.tiles(), first);
}

template <typename Slot> __device__ void stream_linear(const aw_stream_args &args) {
    stream_dense<Slot, Linear<typename Slot::Type>>(args);
}

template <typename Slot> __device__ void stream_router(const aw_stream_args &args) {
    stream_dense<Slot, Router>(args);
}

// The first thing that is waited for. L2 is coherent, so it need not be final yet.
__device__ inline void prefetch_routes(const aw_stream_args &args) {
    if (threadIdx.x == 0 && args.logits.data == nullptr) {
        prefetch_line(args.routes.ids.data);
    }
}

template <typename Slot> __device__ void stream_gate_up(const aw_stream_args &args) {
    __shared__ Barrier barriers[AW_STREAM_WARPS];
    __shared__ Plan plan;
    prefetch_maps(args, 4);
    Slot slot(slots, barriers);
    const Team<Slot> team(args, slot);
    prefetch_routes(args);
    plan.prepare(args.routes);
    const GateUp<typename Slot::Type> gate_up = {args, plan};

    // A shared expert means that our own router ran before, so the weights are already final.
    const bool starts_shared = team.first_tile() < gate_up.shared_tiles();
    if (starts_shared) {
        team.fetch_first_step(gate_up, gate_up.find(team.first_tile()));
    }
    wait_for_previous_kernel();
    if (args.lead_rounds == 0) {
        let_next_kernel_start();
    }
    const int tiles = gate_up.shared_tiles() +
                      plan.build_without_weights(args, reinterpret_cast<Rank *>(partials<Slot>())) *
                          gate_up.pass_tiles(0);
    if (team.first_tile() >= tiles) {
        return;
    }
    const SplitTile first = gate_up.find(team.first_tile());
    if (!starts_shared) {
        team.fetch_first_step(gate_up, first);
    }
    team.sum_tiles(gate_up, tiles, first);
}

} // namespace aw

// Before CUDA 12.4, registers can be limited only through the most threads that they must serve.
#ifdef __maxnreg__
#define AW_REGISTERS(count) __maxnreg__(count)
#else
#define AW_REGISTERS(count) __launch_bounds__(65536 / (count) / 128 * 128, 1)
#endif

// An SM holds a block of the running kernel and one of the next, so down's 16 warps and another
// kernel's 8 must fit its registers together.
#define AW_STREAM_ENTRY(name, T, format, kernel, registers, slot_bytes)                            \
    extern "C" __global__ void AW_REGISTERS(registers)                                             \
        name(const __grid_constant__ aw_stream_args args) {                                        \
        aw::kernel<aw::Slot<T, format, slot_bytes>>(args);                                         \
    }
#define AW_STREAM_ENTRIES(name, registers, fp8_slot_bytes, int4_slot_bytes)                        \
    AW_FOR_TYPES(AW_STREAM_ENTRY, name, kPlain, name, registers, AW_STREAM_SLOT_BYTES)             \
    AW_FOR_TYPES(AW_STREAM_ENTRY, name##_fp8, kFp8, name, registers, fp8_slot_bytes)               \
    AW_FOR_TYPES(AW_STREAM_ENTRY, name##_int4, kInt4, name, registers, int4_slot_bytes)

AW_FOR_TYPES(AW_STREAM_ENTRY, stream_router, kPlain, stream_router, 96, AW_STREAM_SLOT_BYTES)
AW_STREAM_ENTRIES(stream_linear, 96, AW_STREAM_SLOT_BYTES, AW_STREAM_INT4_SLOT_BYTES)
AW_STREAM_ENTRIES(stream_gate_up, 96, AW_STREAM_SLOT_BYTES, AW_STREAM_INT4_SLOT_BYTES)
AW_STREAM_ENTRIES(stream_down, 80, AW_STREAM_FP8_DOWN_SLOT_BYTES, AW_STREAM_INT4_DOWN_SLOT_BYTES)
