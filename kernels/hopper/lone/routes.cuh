// A lone token's routes, as one warp holds them. Those that add nothing are left out, and the rest
// are numbered in the order of their slots.
#pragma once

#include "common/router.cuh"
#include "hopper/lone/block.cuh"

namespace aw {

class LoneRoutes {
  public:
    // Touching them spares their first use the translation of its address.
    __device__ static void prefetch(const aw_lone_args &args) {
        prefetch_line(args.keys != nullptr ? static_cast<const void *>(args.keys)
                                           : args.routes.ids.data);
    }

    // Enough for count().
    __device__ void load_ids(const aw_lone_args &args) {
        count_ = args.top_k;
        if (args.keys == nullptr) {
            expert_ =
                lane_index() < args.top_k
                    ? local_expert(args.routes, load_integer(args.routes.ids, 0, lane_index()))
                    : -1;
            const unsigned counting = __ballot_sync(~0U, expert_ >= 0);
            number_ = expert_ >= 0 ? __popc(counting & ((1U << lane_index()) - 1)) : -1;
            known_ = count_ = __popc(counting);
        }
    }

    __device__ void load(const aw_lone_args &args, bool live = true) {
        known_ = 0;
        if (live && args.keys != nullptr && lane_index() * kHeld < args.global_experts) {
            const uint4 *own = reinterpret_cast<const uint4 *>(args.keys) + 2 * lane_index();
            const uint4 halves[2] = {__ldcg(own), __ldcg(own + 1)};
#pragma unroll
            for (int i = 0; i < kHeld; ++i) {
                keys_[i] = component(halves[i / 4], i % 4);
            }
        }
        if (live) {
            load_ids(args);
        }
    }

    __device__ int count() const { return count_; }

    // Of this lane's slot: negative if it adds nothing.
    __device__ int own_number() const { return number_; }

    // Top-k goes only as far as this needs, since most blocks' first route is an early one.
    __device__ int expert(int number) {
#pragma unroll 1
        for (; known_ <= number; ++known_) {
            const int id = take_best();
            if (lane_index() == known_) {
                expert_ = id;
                number_ = known_;
            }
        }
        return known_expert(number);
    }

    // In its place, for a warp that has routed the token itself: this lane's slot has this expert.
    __device__ void choose(int id) {
        expert_ = id;
        number_ = lane_index();
    }
    __device__ int known_expert(int number) const { return of_route(number, expert_); }

    // That route's value, where each lane has its own slot's.
    __device__ unsigned of_route(int number, unsigned own) const {
        return warp_max(number_ == number ? own : 0U);
    }

  private:
    static constexpr int kHeld = AW_LONE_RANKED_EXPERTS / kLanes;

    // The lowest id wins a tie. No expert's key is 0.
    __device__ int take_best() {
        unsigned own = 0;
#pragma unroll
        for (const unsigned key : keys_) {
            own = max(own, key);
        }
        const unsigned best = warp_max(own);
        int place = kHeld - 1;
#pragma unroll
        for (int i = kHeld - 2; i >= 0; --i) {
            place = keys_[i] == own ? i : place;
        }
        const unsigned id =
            __reduce_min_sync(~0U, own == best ? lane_index() * kHeld + place : ~0U);
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
            keys_[i] = id - lane_index() * kHeld == i ? 0 : keys_[i];
        }
        return id;
    }

    unsigned keys_[kHeld] = {};
    int expert_ = -1, number_ = -1; // of this lane's slot
    int count_ = 1, known_ = 0;
};

} // namespace aw
