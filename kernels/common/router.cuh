// Top-k of one token, by one warp, and the plain softmax. scoring.cuh has all other routers.
#pragma once

#include "common/access.cuh"

namespace aw {

// Orders candidates by logit, then by lowest id. Both zeros rank alike, NaN ranks first, and no
// candidate has all bits clear or all set.
using Rank = unsigned long long;

__device__ inline Rank rank_of(float logit, int id) {
    const unsigned bits = logit == 0.0F ? 0U : __float_as_uint(logit);
    const unsigned order = logit != logit ? ~1U : (bits >> 31 ? ~bits : bits | 1U << 31);
    return static_cast<Rank>(order) << 32 | ~static_cast<unsigned>(id);
}

__device__ inline int id_of(Rank rank) { return static_cast<int>(~static_cast<unsigned>(rank)); }

__device__ inline unsigned order_of(Rank rank) { return static_cast<unsigned>(rank >> 32); }

__device__ inline float logit_of_order(unsigned order) {
    return __uint_as_float(order >> 31 ? order & ~(1U << 31) : ~order);
}

__device__ inline float logit_of(Rank rank) { return logit_of_order(order_of(rank)); }

template <typename R> __device__ inline R better(R one, R other) {
    return one > other ? one : other;
}

// To a 16-bit type, or not at all.
template <int kCount> __device__ inline void round_all(int dtype, float (&values)[kCount]) {
    if (dtype == AW_DTYPE_NONE) {
        return;
    }
#pragma unroll
    for (float &value : values) {
        const float narrow = to_float(from_float<f16>(value));
        value = dtype == AW_F16 ? narrow : to_float(from_float<bf16>(value));
    }
}

__device__ inline float rounded(int dtype, float value) {
    float values[1] = {value};
    round_all(dtype, values);
    return values[0];
}

// A lane's share of a row: every step-th element from `first` on, and past the end the last.
struct Dealt {
    int first, step, end;

    __device__ static Dealt over_the_warp(int count) { return {lane_index(), kLanes, count}; }
    __device__ static Dealt alone(int id) { return {id, 1, id + 1}; }

    __device__ int at(int i) const { return first + i * step; }

    template <int kCount>
    __device__ void load(const aw_view &view, int row, float (&values)[kCount]) const {
        if (view.dtype == AW_F32) {
            load_as<f32>(view, row, values);
        } else if (view.dtype == AW_F16) {
            load_as<f16>(view, row, values);
        } else {
            load_as<bf16>(view, row, values);
        }
    }

    // No branch between the loads, so that they are all in flight together.
    template <typename T, int kCount>
    __device__ void load_as(const aw_view &view, int row, float (&values)[kCount]) const {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
            values[i] = to_float(*element<T>(view, row, min(at(i), end - 1)));
        }
    }
};

struct ByLogit {
    int dtype = AW_DTYPE_NONE; // to which it is rounded

    template <int kCount> __device__ void operator()(float (&logits)[kCount], Dealt) const {
        round_all(dtype, logits);
    }
};

// A token's candidates, dealt over the lanes. The first few stay in registers. key(logits, ids)
// turns logits into what they are ranked by.
template <typename Key, int kCount = 8> class Ranking {
  public:
    static constexpr int kHeld = kCount;

    __device__ Ranking(const aw_view &logits, int token, Dealt ids, Key key = {})
        : logits_(logits), token_(token), ids_(ids), key_(key) {
        float values[kHeld];
        ids.load(logits, token, values);
        key_(values, ids);
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
            held_[i] = ids.at(i) < ids.end ? rank_of(values[i], ids.at(i)) : 0;
        }
    }

    __device__ Rank held(int i) const { return held_[i]; }

    // Of this lane's, or 0 if it has none.
    __device__ Rank own_best_below(Rank limit) const {
        // A tree, because one warp alone has nothing else to hide a chain's latency.
        Rank below[kHeld];
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
            below[i] = held_[i] < limit ? held_[i] : 0;
        }
#pragma unroll
        for (int i = kHeld - 1; i > 0; --i) {
            below[(i - 1) / 2] = better(below[i], below[(i - 1) / 2]);
        }
        Rank best = below[0];
        for_each_unheld([&](Rank rank) { best = rank < limit && rank > best ? rank : best; });
        return best;
    }

    // Of the warp's. A lane with a limit of 0 offers none.
    __device__ Rank best_below(Rank limit) const {
        const Rank best = own_best_below(limit);
        const unsigned order = warp_max(order_of(best));
        const unsigned tie = warp_max(order_of(best) == order ? static_cast<unsigned>(best) : 0U);
        return static_cast<Rank>(order) << 32 | tie;
    }

    __device__ float sum_of_exponentials(float largest) const {
        float sum = 0.0F;
        const auto add = [&](Rank rank) {
            sum += rank == 0 ? 0.0F : expf(logit_of(rank) - largest);
        };
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
            add(held_[i]);
        }
        for_each_unheld(add);
        return warp_sum(sum);
    }

  private:
    template <typename Visit> __device__ void for_each_unheld(Visit visit) const {
#pragma unroll 1
        for (int id = ids_.at(kHeld); id < ids_.end; id += ids_.step) {
            float key[1] = {load_float(logits_, token_, id)};
            key_(key, Dealt::alone(id));
            visit(rank_of(key[0], id));
        }
    }

    const aw_view &logits_;
    int token_;
    Dealt ids_;
    Key key_;
    Rank held_[kHeld];
};

using Candidates = Ranking<ByLogit>;

// Writes a route to those of the two views that are present.
__device__ inline void store_route(const aw_view &ids, const aw_view &weights, int token, int slot,
                                   int id, float weight) {
    if (ids.data != nullptr) {
        store_integer(ids, token, slot, id);
    }
    if (weights.data != nullptr) {
        store_float(weights, token, slot, weight);
    }
}

// Calls emit(slot, id, weight) once for each of the token's routes, in some lane.
template <typename Emit>
__device__ inline void route_by_softmax(const aw_view &logits, int token, int count, int top_k,
                                        bool renormalize, ByLogit key, Emit emit) {
    const Candidates candidates(logits, token, Dealt::over_the_warp(count), key);
    const Rank first = candidates.best_below(~0ULL);
    const float largest = logit_of(first);
    const auto exponential = [&](Rank rank) {
        return rank == 0 ? 0.0F : expf(logit_of(rank) - largest);
    };
    // Lane j takes slot j, so a warp's worth of slots is chosen at a time.
    Rank latest = first;
    const auto choose = [&](int first_slot) {
        Rank mine = 0;
        for (int slot = first_slot; slot < min(top_k, first_slot + kLanes); ++slot) {
            latest = slot == 0 ? first : candidates.best_below(latest);
            mine = slot - first_slot == lane_index() ? latest : mine;
        }
        return mine;
    };

    Rank mine = choose(0);
    float total;
    if (renormalize) {
        const Rank resume = latest;
        total = exponential(mine);
        for (int slot = kLanes; slot < top_k; slot += kLanes) {
            total += exponential(choose(slot));
        }
        total = warp_sum(total);
        latest = resume;
    } else {
        total = candidates.sum_of_exponentials(largest);
    }
    for (int slot = 0; slot < top_k; slot += kLanes) {
        mine = slot == 0 ? mine : choose(slot);
        if (mine != 0) {
            emit(slot + lane_index(), id_of(mine), exponential(mine) / total);
        }
    }
}

// The same for a router that is `plain`.
template <typename Emit>
__device__ inline void route_plainly(const aw_scoring &scoring, const aw_view &logits, int token,
                                     const aw_routes &routes, Emit emit) {
    route_by_softmax(logits, token, routes.global_experts, routes.top_k, scoring.renormalize,
                     {scoring.logits_dtype}, emit);
}

} // namespace aw
