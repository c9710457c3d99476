// The consumer warps. They take a tile's groups in turn, multiply each by mma.sync, and leave its
// 16 sums in shared memory. Weights are the instruction's A, and all 8 columns of B are the token.
//
// In a chain, a group instead goes on from the sums of the one before, which is the order of the
// tiled kernels: mma.sync and wgmma give the same bits for the same 16 terms.
#pragma once

#include "hopper/common/fragments.cuh"
#include "hopper/lone/inputs.cuh"
#include "hopper/lone/routes.cuh"

namespace aw {

// One group of a stage. Each way to sum it gives rows lane / 4 and 8 + lane / 4, going on from
// start(), which is called as late as can be.
struct Group {
    static constexpr int kSteps = AW_LONE_GROUP / 16;

    uint32_t stage;
    int place; // in the stage
    uint32_t own_weights; // this lane's first piece of a swizzled stage
    uint32_t own_inputs;  // and of the group's inputs

    // Each lane names a row for ldmatrix: the first box's and the second's, then 16 bytes on.
    __device__ static uint32_t first_weights() {
        const int row = lane_index() % 8;
        return lane_index() / 8 % 2 * AW_LONE_BOX_BYTES + row * AW_CHUNK_BYTES + (lane_index() / 16 ^ row) * 16;
    }
    __device__ static uint32_t first_inputs(bool bytes) {
        return bytes ? lane_index() % 4 * 8 : lane_index() / 8 * 16;
    }

    // B for steps k and k + 1.
    __device__ uint4 input_pair(int k) const { return ldmatrix_x4(shared_at<char>(own_inputs + 32 * k)); }

    __device__ static uint2 half(uint4 pair, int k) {
        return k % 2 == 0 ? uint2{pair.x, pair.y} : uint2{pair.z, pair.w};
    }

    // The i-th 32 bytes of each row, in a group of this many chunks.
    template <int kChunks> __device__ uint4 weight_bytes(int i) const {
        const uint32_t first = stage + place * kChunks * kGroupBytes + own_weights;
        return ldmatrix_x4(shared_at<char>((first ^ i % 4 * 32) + i / 4 * kGroupBytes));
    }

    template <typename T, typename Start> __device__ __forceinline__ float2 plain(Start start) const {
        constexpr int kAhead = 4; // as registers allow
        uint4 a[kSteps], b[kSteps / 2];
        const auto load = [&](int k) {
            a[k] = weight_bytes<2>(k);
            if (k % 2 == 0) {
 b[k / 2] = input_pair(k);
 }
        };
#pragma unroll
        for (int k = 0; k < kAhead; ++k) {
            load(k);
        }
        const float2 before = start();
        float sums[4] = {before.x, before.x, before.y, before.y};
#pragma unroll
        for (int k = 0; k < kSteps; ++k) {
            mma_m16n8k16<T>(sums, a[k], half(b[k / 2], k));
            if (k + kAhead < kSteps) {
                load(k + kAhead);
            }
        }
        return {sums[0], sums[2]};
    }

    // Unscaled. A lane takes four adjacent terms of each step, whose order changes nothing.
    template <typename T, Format kFormat> __device__ __forceinline__ float2 bytes() const {
        float sums[4] = {};
#pragma unroll
        for (int k = 0; k < kSteps; k += 2) {
            const uint4 both = weight_bytes<1>(k / 2);
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const auto pair = [&](int box, int half) {
                    return widen_bytes<T, kFormat>(component(both, 2 * i + box), half);
                };
                mma_m16n8k16<T>(
                    sums, {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)},
                    *shared_at<uint2>(own_inputs + 32 * (k + i)));
            }
        }
        return {sums[0], sums[2]};
    }

    __device__ ScaledOperands records() const {
        ScaledOperands from = {shared_at<char>(stage)};
        from.row_tiles = {place, 0, AW_LONE_STAGE_GROUPS};
        return from;
    }

    template <typename T, int kGroups, typename Start>
    __device__ __forceinline__ float2 int4(Start start) const {
        Rows<T, kInt4, kGroups> rows;
        rows.open(records(), 0, 0, {});
        float products[kGroups][4] = {};
        uint4 b = {};
#pragma unroll
        for (int k = 0; k < kSteps; ++k) {
            const int group = k * kGroups / kSteps;
            b = k % 2 == 0 ? input_pair(k) : b;
            mma_m16n8k16<T>(products[group], rows.fragment(group, k), half(b, k));
        }
        float2 sums = start();
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
            sums = {fmaf(products[group][0], rows.scale(group, 0), sums.x),
                    fmaf(products[group][2], rows.scale(group, 1), sums.y)};
        }
        return sums;
    }

    template <typename Blocks, typename Start>
    __device__ __forceinline__ float2 fp4(Start start, bool last) const {
        Fp4Rows<Blocks> rows;
        rows.open(records(), 0, 0);
        const float2 before = start();
        float sums[4] = {before.x, before.x, before.y, before.y};
        uint4 b = {};
#pragma unroll
        for (int k = 0; k < kSteps; ++k) {
            b = k % 2 == 0 ? input_pair(k) : b;
            mma_m16n8k16<bf16>(sums, rows.fragment(0, k), half(b, k));
        }
        const auto scale = [&](int box) {
            return last ? Blocks::scale(rows.record(records(), 0, 0, box)) : 1.0F;
        };
        return {sums[0] * scale(0), sums[2] * scale(1)};
    }
};

template <typename T, Kind kKind, Format kFormat> class Consumer {
    static constexpr bool kNarrows = kFormat == kFp8 && std::is_same_v<T, bf16>;

  public:
    __device__ Consumer(const Block &block, int warp)
        : block_(block), args_(block.args), next_(warp) {}

    __device__ __forceinline__ void run() {
        block_.init_barriers(next_);
        sync_threads(kSetUp, blockDim.x);
        prefetch_line(args_.inputs[0].data);
        own_weights_ = kept(Group::first_weights());
        own_inputs_ = kept(shared_address(block_.inputs()) + Group::first_inputs(is_bytes(kFormat)));
        own_partials_ = kept(shared_address(block_.partials(0, own_row())));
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
            sum_tiles<true>(tile, routes.count());
        } else {
            sum_tiles<false>(tile, routes.count());
        }
    }

  private:
    // Whose sum this lane stores.
    __device__ static int own_row() { return lane_index() % 2 * 8 + lane_index() / 4; }

    __device__ static bool is_plain(const aw_lone_product &product) {
        return kFormat == kPlain || (kKind != kLinear && !AW_IS_QUANTISED(product.dtype));
    }

    template <bool kChained> __device__ __forceinline__ void sum_tiles(Tile<kKind> tile, int routes) {
        int step = AW_LONE_TILE_N * args_.layout.partial_stride * sizeof(float);
#pragma unroll 1
        for (; tile.is_among(routes); tile.advance(args_), own_partials_ += step, step = -step) {
            int product = kKind == kDown ? args_.products[1].tiles > 0 : tile.product();
#pragma unroll 1
            do {
                sum_groups<kChained>(product, kKind == kDown && product == 0 ? routes : 1);
            } while (kKind == kDown && product-- > 0);
            sync_threads(kSummed, blockDim.x - kLanes);
        }
    }

    template <bool kChained> __device__ __forceinline__ void sum_groups(int index, int matrices) {
        const aw_lone_product product = args_.products[index];
        const int groups = matrices * product.groups;
        const int log = product.log_stage_groups;
        const int first_group = kKind == kLinear ? 0 : product.first_group;
        const uint32_t inputs = own_inputs_ + (is_bytes(kFormat) && is_plain(product)
                                                   ? Group::first_inputs(false) - Group::first_inputs(true) : 0);
#pragma unroll 1
        for (; next_ < groups; next_ += Block::consumers()) {
            const unsigned stage = first_stage_ + (next_ >> log);
            const int slot = stage - __umulhi(stage, args_.layout.slot_reciprocal) * args_.layout.slots;
            const int input_group = first_group + next_;
            const Group group = {shared_address(block_.slot(slot)), next_ & ((1 << log) - 1), own_weights_,
                                 inputs + input_group * kGroupUnits * 16};
            float *partial = shared_at<float>(own_partials_) + (kKind == kDown ? input_group : next_);
            // In its chain.
            const int place =
                next_ - (kKind == kDown && index == 0 ? route_of(args_, next_) * product.groups : 0);
            if (stage >= args_.lead) {
                pdl_launch_dependents();
            }
            block_.full(stage).wait(Block::phase(stage));
            const float2 sums =
                sum(product, group, slot, input_group, !kChained || place == product.groups - 1,
                    [&] { return kChained && place > 0 ? await(partial - 1) : float2{}; });
            store_shared(partial, lane_index() % 2 ? sums.y : sums.x);
            __syncwarp();
            if (elect_one()) {
                block_.empty(slot).arrive(AW_LONE_STAGE_GROUPS >> log);
            }
        }
        next_ -= groups;
        first_stage_ += groups >> log;
    }

    __device__ float2 scales_of(int slot, int place) const {
        const SlotScales &from = block_.scales(slot);
        const int own = place * AW_LONE_TILE_N + lane_index() / 4 * 2;
        const uint2 words = *reinterpret_cast<const uint2 *>(&from.words[own]);
        if (__builtin_expect(!args_.has_short_scales, 1)) {
            return {__uint_as_float(words.x), __uint_as_float(words.y)};
        }
        const auto value = [](uint32_t word, int tag) {
            return StoredScale{word >> tag % 2 * 16, tag / 2}.value();
        };
        return {value(words.x, from.tags[own]), value(words.y, from.tags[own + 1])};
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

    template <typename Start>
    __device__ __forceinline__ float2 sum(const aw_lone_product &product, const Group &group,
                                          int slot, int input_group, bool last, Start start) const {
        float2 sums;
        if (is_plain(product)) {
            sums = group.plain<T>(start);
        } else if constexpr (is_bytes(kFormat)) {
            const float loss = kNarrows ? block_.losses()[input_group] : 0.0F;
            const float2 scales = scales_of(slot, group.place);
            float2 products;
            if (__builtin_expect(loss != 0.0F, 1)) {
                products = group.bytes<f16, kFormat>();
                products = {products.x * loss, products.y * loss};
            } else {
                products = group.bytes<T, kFormat>();
            }
            sums = start();
            sums = {fmaf(products.x, scales.x, sums.x), fmaf(products.y, scales.y, sums.y)};
        } else if constexpr (kFormat == kFp4) {
            with_blocks(product.dtype,
                        [&](auto blocks) { sums = group.fp4<decltype(blocks)>(start, last); });
        } else if constexpr (kFormat == kInt4) {
            with_groups<kFormat>(product.dtype,
                                 [&](auto groups) { sums = group.int4<T, groups.value>(start); });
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
};

} // namespace aw
