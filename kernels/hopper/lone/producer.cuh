// The producer warp: it fills the ring of pipeline stages by TMA.
//
// A stage is two boxes, each [chunk][8 rows][128 bytes] under the 128-byte swizzle, or a run of
// records. Only a few stages are in flight at a time: more would not come sooner, and the inputs
// and results of this kernel and of the one before would queue behind them.
#pragma once

#include "hopper/lone/routes.cuh"

namespace aw {

template <Kind kKind, Format kFormat> class Producer {
  public:
    __device__ explicit Producer(const Block &block) : block_(block), args_(block.args) {}

    __device__ __forceinline__ void run() {
        if (lane_index() < (kKind == kGateUp   ? 4
                            : kKind == kLinear ? 1
                                               : 2) &&
            args_.products[lane_index() % 2].tiles > 0) {
            prefetch_tensor_map(&args_.weights[lane_index()].map);
        }
        if (kKind == kDown || (kKind != kGateUp && args_.prefetches < 0)) {
            allow_next();
        }
        sync_roles(kSetUp, AW_LONE_THREADS);
        if constexpr (kKind == kDown) {
            fetch_down();
        } else if constexpr (kKind == kGateUp) {
            fetch_gate_up();
        } else {
            fetch_dense();
        }
        if (kKind == kGateUp) {
            pdl_wait();
        }
        pdl_launch_dependents();
        if (is_bytes(kFormat)) {
            cp_async_wait_all();
        }
    }

  private:
    // Where a tile's two boxes lie.
    struct Boxes {
        int product;
        int second_source;
        int rows[2];
        int expert;

        __device__ static Boxes adjacent(int product, int tile, int expert) {
            return {product, product, {tile * AW_LONE_TILE_N, tile * AW_LONE_TILE_N + 8}, expert};
        }
    };

    // From now on, the next kernel may start once enough is fetched. Only what follows gate-up, or
    // a router whose weights are not marked constant, counts on this kernel's wait.
    __device__ void allow_next() {
        lead_ = args_.lead;
        if (stage_ >= lead_) {
            pdl_launch_dependents();
        }
    }

    __device__ __forceinline__ void fetch_dense() {
        Tile<kKind> tile(args_);
        if (args_.prefetches >= 0) {
            prefetch(Boxes::adjacent(tile.product(), tile.index, 0));
            pdl_wait();
            allow_next();
        }
#pragma unroll 1
        for (; tile.is_among(1); tile.advance(args_)) {
            fetch(Boxes::adjacent(tile.product(), tile.index, 0));
        }
    }

    // A shared expert means that our own router ran before, so its weights are already final. All
    // memory idles from the wait to the first routed fetch, so a rehearsal brings that code into
    // cache.
    __device__ __forceinline__ void fetch_gate_up() {
        LoneRoutes routes;
        LoneRoutes::prefetch(args_);
        const bool ungated = !args_.is_bare && args_.gatings[0].ungated;
        enum { kRehearsing, kWaiting, kRouted };
        int step = kRehearsing;
#pragma unroll 1
        for (Tile<kKind> tile(args_); tile.is_among(args_.top_k);) {
            const int product = tile.product();
            const bool live = product == 1 || step != kRehearsing;
            Boxes boxes = ungated
                              ? Boxes::adjacent(product, tile.index, 0)
                              : Boxes{product, product + 2, {tile.index * 8, tile.index * 8}, 0};
            if (product == 0) {
                if (step != kRouted) {
                    if (live) {
                        pdl_wait();
                        allow_next();
                    }
                    routes.load(args_, live);
                    ++step;
                }
                if (live && !tile.is_among(routes.count())) {
                    break;
                }
                boxes.expert = routes.expert(live ? tile.matrix : 0);
            }
            fetch(boxes, live);
            if (live) {
                tile.advance(args_);
            }
        }
    }

    // Gate-up lets this kernel start only after its own wait, so routes and weights are final.
    __device__ __forceinline__ void fetch_down() {
        LoneRoutes routes;
        routes.load(args_);
#pragma unroll 1
        for (Tile<kKind> tile(args_); tile.is_among(1); tile.advance(args_)) {
#pragma unroll 1
            for (int route = -(args_.products[1].tiles > 0); route < routes.count(); ++route) {
                fetch(Boxes::adjacent(route < 0, tile.index, route < 0 ? 0 : routes.expert(route)));
            }
        }
    }

    __device__ static bool is_scaled(const aw_lone_product &product) {
        return kFormat != kPlain && (kKind == kLinear || AW_IS_QUANTISED(product.dtype));
    }

    // The tensor maps' coordinates.
    __device__ static int row_of_map(const aw_lone_product &product, int row) {
        return is_packed(kFormat) && is_scaled(product) ? unsigned(row) / AW_ROW_TILE : row;
    }
    __device__ static int chunk_of_map(const aw_lone_product &product, int group) {
        return is_scaled(product) ? group : group * (AW_LONE_GROUP / AW_CHUNK_COLUMNS);
    }

    // If the previous kernel can still write the weights, the first come only as far as L2, which
    // any later write keeps coherent.
    __device__ void prefetch(const Boxes &boxes) {
        const aw_lone_product &product = args_.products[boxes.product];
#pragma unroll 1
        for (; unpaced_ < args_.prefetches; ++unpaced_) {
            if (elect_one()) {
#pragma unroll
                for (const int row : boxes.rows) {
                    tma_prefetch_4d(&args_.weights[boxes.product].map, 0, row_of_map(product, row),
                                    chunk_of_map(product, unpaced_ << product.log_stage_groups), 0);
                }
            }
        }
        __syncwarp();
    }

    __device__ void copy_scales(const RowScales &scales, int first_group, int last_group) const {
        SlotScales &to = block_.scales(slot_);
#pragma unroll
        for (int i = lane_index(), group = first_group + lane_index() / AW_LONE_TILE_N, turn = 0;
             turn < 2; ++turn, i += kLanes, group += 2) {
            const char *from = scales.at + min(group, last_group) * scales.step;
            if (__builtin_expect(args_.has_short_scales, 0)) {
                const int skipped = reinterpret_cast<uintptr_t>(from) % 4;
                to.tags[i] = 2 * scales.dtype + skipped / 2;
                cp_async_4(&to.words[i], from - skipped, scales.dtype == AW_F32 ? 4 : 2 + skipped);
            } else {
                cp_async_4(&to.words[i], from);
            }
        }
    }

    __device__ __forceinline__ void fetch(const Boxes &boxes, bool live = true) {
        const aw_lone_product product = args_.products[boxes.product];
        const int step = 1 << product.log_stage_groups;
        const bool has_scales = is_bytes(kFormat) && is_scaled(product);
        const int box_stride =
            is_packed(kFormat) ? AW_LONE_BOX_STRIDE(product.dtype) : AW_LONE_BOX_BYTES;
        RowScales scales = {};
        if (has_scales) {
            const bool second = lane_index() % 2;
            const int row = (second ? boxes.rows[1] : boxes.rows[0]) + lane_index() / 2 % 8;
            scales =
                RowScales::from(args_.weights[second ? boxes.second_source : boxes.product].scales,
                                boxes.expert, min(row, args_.n[boxes.product] - 1), 0);
        }
        const int last_group = (args_.inputs[boxes.product].row_units - 1) / kGroupUnits;
#pragma unroll 1
        for (int group = 0; group < product.groups; group += step) {
            const int landed = stage_ - product.in_flight;
            if (landed >= unpaced_ && live) {
                block_.full(landed).wait(Block::phase(landed));
            }
            if (live) {
                block_.empty(slot_).wait(lap_ ^ 1);
            }
            Barrier &full = block_.full(stage_);
            if (has_scales && live) {
                copy_scales(scales, group, last_group);
                full.include_copies();
                __syncwarp();
            }
            if (live && elect_one()) {
                full.arrive_expecting(product.fetch_bytes);
#pragma unroll
                for (int box = 0; box < 2; ++box) {
                    tma_load_4d(block_.slot(slot_) + box * box_stride,
                                &args_.weights[box == 0 ? boxes.product : boxes.second_source].map,
                                0, row_of_map(product, boxes.rows[box]),
                                chunk_of_map(product, group), boxes.expert, full, kEvictFirst);
                }
            }
            if (!live) {
                break;
            }
            if (++stage_ == lead_) {
                pdl_launch_dependents();
            }
            if (++slot_ == args_.layout.slots) {
                slot_ = 0;
                lap_ ^= 1;
            }
        }
    }

    const Block &block_;
    const aw_lone_args &args_;
    int stage_ = 0, slot_ = 0, lap_ = 0;
    int lead_ = 0;
    int unpaced_ = 0; // stages that are in L2 already, and so hold up no others
};

} // namespace aw
