// The consumer warps. They take a tile's runs in turn, and leave each one's 16 sums in shared
// memory, in the place of its last group.
#pragma once

#include "hopper/lone/inputs.cuh"
#include "hopper/lone/routes.cuh"
#include "hopper/lone/run.cuh"

namespace aw {

template <typename T, Kind kKind, Format kFormat> class Consumer {
    static constexpr bool kNarrows = kFormat == kFp8 && std::is_same_v<T, bf16>;

  public:
    __device__ Consumer(const Block &block, int warp)
        : block_(block), args_(block.args), next_(warp * block.args.run_groups) {}

    __device__ __forceinline__ void run() {
        sync_roles(kSetUp, AW_LONE_THREADS);
        prefetch_line(args_.inputs[0].data);
        own_weights_ = kept(own_weight_offset());
        own_inputs_ = kept(shared_address(block_.inputs()) + own_input_offset(is_bytes(kFormat)));
        own_partials_ = kept(shared_address(block_.partials(0, own_row())));
        zero_ = kept(threadIdx.x) >> 16;
        LoneRoutes routes;
        if (kKind == kDown) {
            routes.load_ids(args_);
        }
        const Tile<kKind> tile(args_);
        const Inputs<T, kKind> inputs(block_);
        if ((kKind == kLinear || kKind == kRouter) && args_.has_norm) {
            inputs.normalise_all();
        } else {
            inputs.copy(routes.count());
        }
        if (kKind == kGateUp) {
            routes.load_ids(args_);
        }
        if (kNarrows) {
            inputs.narrow();
        }
        inputs.meet(kStaged);
        if (__builtin_expect(args_.chained, 0)) {
            args_.run_groups == 2 ? sum_tiles<2, true>(tile, routes.count())
                                  : sum_tiles<1, true>(tile, routes.count());
        } else {
            args_.run_groups == 2 ? sum_tiles<2, false>(tile, routes.count())
                                  : sum_tiles<1, false>(tile, routes.count());
        }
    }

  private:
    // Whose sum this lane stores.
    __device__ static int own_row() { return lane_index() % 2 * 8 + lane_index() / 4; }

    __device__ static bool is_plain(const aw_lone_product &product) {
        return kFormat == kPlain || (kKind != kLinear && !AW_IS_QUANTISED(product.dtype));
    }

    template <int kLength, bool kChained>
    __device__ __forceinline__ void sum_tiles(Tile<kKind> tile, int routes) {
        int step = AW_LONE_TILE_N * args_.layout.partial_stride * sizeof(float);
#pragma unroll 1
        for (unsigned turn = 0; tile.is_among(routes); tile.advance(args_), ++turn) {
            if (kChained && turn >= 2) {
                block_.added(turn).wait((turn - 2) / 2 % 2);
            }
            int product = kKind == kDown ? args_.products[1].tiles > 0 : tile.product();
#pragma unroll 1
            do {
                sum_runs<kLength, kChained>(product, kKind == kDown && product == 0 ? routes : 1);
            } while (kKind == kDown && product-- > 0);
            if (!kChained) {
                sync_roles(kSummed, AW_LONE_THREADS - kLanes);
            } else if (lane_index() == 0) {
                block_.summed(turn).arrive();
            }
            own_partials_ += step;
            step = -step;
        }
    }

    template <int kLength, bool kChained>
    __device__ __forceinline__ void sum_runs(int index, int matrices) {
        const aw_lone_product product = args_.products[index];
        const int groups = matrices * product.groups;
        const int log = product.log_stage_groups;
        const int first_group = kKind == kLinear ? 0 : product.first_group;
        const uint32_t inputs =
            own_inputs_ + (is_bytes(kFormat) && is_plain(product)
                               ? own_input_offset(false) - own_input_offset(true)
                               : 0);
#pragma unroll 1
        for (; next_ < groups; next_ += AW_LONE_CONSUMERS * kLength) {
            const int group = next_ + zero_; // uniform registers would take twice as long
            const unsigned stage = first_stage_ + (group >> log);
            const int slot =
                stage - __umulhi(stage, args_.layout.slot_reciprocal) * args_.layout.slots;
            const int input_group = first_group + group;
            const Run<kLength, kChained> run = {shared_address(block_.slot(slot)),
                                                group & ((1 << log) - 1), own_weights_,
                                                inputs + input_group * kGroupUnits * 16};
            float *partial = shared_at<float>(own_partials_) +
                             (kKind == kDown ? input_group : group) + kLength - 1;
            const int place = // in its chain
                next_ -
                (kKind == kDown && index == 0 ? route_of(args_, next_) * product.groups : 0);
            block_.full(stage).wait(Block::phase(stage));
            const float2 sums =
                sum(product, run, slot, input_group, !kChained || place == product.groups - kLength,
                    [&] { return kChained && place > 0 ? await(partial - kLength) : float2{}; });
            store_shared(partial, lane_index() % 2 ? sums.y : sums.x);
            __syncwarp();
            if (lane_index() == 0) {
                block_.empty(slot).arrive(kLength * AW_LONE_STAGE_GROUPS >> log);
            }
        }
        next_ -= groups;
        first_stage_ += groups >> log;
    }

    template <int kLength>
    __device__ void load_scales(int slot, int place, float2 (&scales)[kLength]) const {
        const SlotScales &from = block_.scales(slot);
        const int first = place * AW_LONE_TILE_N + lane_index() / 4 * 2;
#pragma unroll
        for (int i = 0; i < kLength; ++i) {
            scales[i] = *reinterpret_cast<const float2 *>(&from.words[first + i * AW_LONE_TILE_N]);
        }
        if (__builtin_expect(args_.has_short_scales, 0)) {
            const auto widen = [](float word, int tag) {
                return StoredScale{__float_as_uint(word) >> tag % 2 * 16, tag / 2}.value();
            };
#pragma unroll
            for (int i = 0; i < kLength; ++i) {
                const uint8_t *tags = &from.tags[first + i * AW_LONE_TILE_N];
                scales[i] = {widen(scales[i].x, tags[0]), widen(scales[i].y, tags[1])};
            }
        }
    }

    // `own` is the place of own_row().
    __device__ float2 await(const float *own) const {
        const int apart = 8 * args_.layout.partial_stride;
        const float *first = own - lane_index() % 2 * apart;
        float2 sums;
        spin_until([&] {
            sums = {load_shared(first), load_shared(first + apart)};
            return __all_sync(~0U, __float_as_uint(sums.x) != kPending &&
                                       __float_as_uint(sums.y) != kPending);
        });
        return sums;
    }

    template <typename R, typename Start>
    __device__ __forceinline__ float2 sum_bytes(const R &run, int slot, int input_group,
                                                Start start) const {
        float loss = kNarrows ? block_.losses()[input_group] : 0.0F; // a run's groups share it
        float2 scales[R::kGroups];
        load_scales(slot, run.place, scales);
        float products[R::kGroups][4] = {};
        if (kNarrows && __builtin_expect(__all_sync(~0U, loss != 0.0F), 1)) {
            run.template bytes<f16, kFormat>(products);
        } else {
            run.template bytes<T, kFormat>(products);
            loss = 1.0F;
        }
        float2 sums = start();
#pragma unroll
        for (int i = 0; i < R::kGroups; ++i) {
            sums = {fmaf(products[i][0] * loss, scales[i].x, sums.x),
                    fmaf(products[i][2] * loss, scales[i].y, sums.y)};
        }
        return sums;
    }

    template <typename R, typename Start>
    __device__ __forceinline__ float2 sum(const aw_lone_product &product, const R &run, int slot,
                                          int input_group, bool last, Start start) const {
        float2 sums;
        if (is_plain(product)) {
            sums = run.template plain<T>(start);
        } else if constexpr (is_bytes(kFormat)) {
            sums = sum_bytes(run, slot, input_group, start);
        } else if constexpr (kFormat == kFp4) {
            with_blocks(product.dtype, [&](auto blocks) {
                sums = run.template fp4<decltype(blocks)>(start, last);
            });
        } else if constexpr (kFormat == kInt4) {
            with_groups<kFormat>(product.dtype, [&](auto scales) {
                sums = run.template int4<T, scales.value>(start);
            });
            const float gain = last ? Int4Group<T>::kShortfall : 1.0F;
            sums = {sums.x * gain, sums.y * gain};
        }
        return sums;
    }

    const Block &block_;
    const aw_lone_args &args_;
    int next_; // this warp's group, from the first of the next product that it meets
    unsigned first_stage_ = 0;
    uint32_t own_weights_, own_inputs_, own_partials_;
    uint32_t zero_; // which the compiler takes to differ between lanes
};

} // namespace aw
