// Any router, for one token by one warp: aw_scoring, written once for all GPU kernels.
#pragma once

#include "common/router.cuh"

namespace aw {

static_assert(AW_MAX_GROUPS <= kLanes, "a group has a lane");

class Scores {
  public:
    __device__ Scores(const aw_scoring &scoring, const aw_view &logits, int token, int count)
        : s_(scoring), logits_(logits), token_(token), count_(count) {
        if (s_.score != AW_SOFTMAX && s_.score != AW_SPARSE_MIXER) {
            return;
        }
        unsigned best = 0;
#pragma unroll 1
        for (int id = lane_index(); id < count; id += kLanes) {
            best = better(best, order_of(rank_of(logit(id), id)));
        }
        largest_ = logit_of_order(warp_max(best));
        float sum = 0.0F;
#pragma unroll 1
        for (int id = lane_index(); id < count; id += kLanes) {
            sum += expf(logit(id) - largest_);
        }
        total_ = warp_sum(sum);
    }

    // Turns logits into the keys by which experts are ranked.
    template <int kCount> __device__ void operator()(float (&values)[kCount], Dealt ids) const {
        adjust(values, ids);
        if (s_.selection_bias.data == nullptr) {
            return;
        }
        if (!s_.bias_on_logits) {
            score_all(values);
        }
        add(s_.selection_bias, ids, values);
        round_all(s_.sums_dtype, values);
    }

    // What an expert adds to its group's rank.
    __device__ float term(float key) const {
        return s_.selection_bias.data == nullptr ? score(key) : key;
    }

    __device__ float share(int id) const {
        const float own = logit(id);
        return s_.score == AW_SPARSE_MIXER ? sparse_mixer(own, id) : score(own);
    }

  private:
    // Each step takes all the values, so that its options are tested once and its loads overlap.
    template <int kCount>
    __device__ static void add(const aw_floats &bias, Dealt ids, float (&values)[kCount]) {
        float terms[kCount];
        ids.load(view_of(bias), 0, terms);
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
            values[i] += terms[i];
        }
    }

    template <int kCount> __device__ void adjust(float (&values)[kCount], Dealt ids) const {
        if (s_.logit_bias.data != nullptr) {
            add(s_.logit_bias, ids, values);
        }
        round_all(s_.logits_dtype, values);
        if (s_.softcap > 0.0F) {
#pragma unroll
            for (float &value : values) {
                value = s_.softcap * tanhf(value / s_.softcap);
            }
        }
    }

    template <int kCount> __device__ void score_all(float (&values)[kCount]) const {
        if (s_.score == AW_SQRT_SOFTPLUS) {
#pragma unroll
            for (float &value : values) {
                const float softplus = value > AW_SOFTPLUS_KNEE ? value : log1pf(expf(value));
                value = sqrtf(rounded(s_.scores_dtype, softplus));
            }
        } else {
            const bool softmax = s_.score == AW_SOFTMAX;
#pragma unroll
            for (float &value : values) {
                const float power = expf(softmax ? value - largest_ : -value);
                value =
                    (softmax ? power : 1.0F) * quick_reciprocal(softmax ? total_ : 1.0F + power);
            }
        }
        round_all(s_.scores_dtype, values);
    }

    __device__ float logit(int id) const {
        float value[1] = {load_float(logits_, token_, id)};
        adjust(value, Dealt::alone(id));
        return value[0];
    }

    __device__ float score(float logit) const {
        float value[1] = {logit};
        score_all(value);
        return value[0];
    }

    // By one lane, since such models have few experts.
    __device__ float sparse_mixer(float own, int id) const {
        const int dtype = s_.scores_dtype;
        const float threshold = rounded(dtype, 2.0F * s_.jitter);
        float total = 0.0F;
#pragma unroll 1
        for (int other = 0; other < count_; ++other) {
            const float theirs = logit(other);
            const float size = theirs < 0.0F ? -theirs : theirs;
            const float gap =
                rounded(dtype, rounded(dtype, own - theirs) / (size > own ? size : own));
            if (rank_of(theirs, other) <= rank_of(own, id) && !(gap > threshold)) {
                total += expf(theirs - own);
            }
        }
        // As in any softmax, an infinite largest logit spoils all, and another of -Inf gives 0.
        return 0.0F * largest_ + (0.0F * own == 0.0F ? rounded(dtype, 1.0F / total) : 0.0F);
    }

    const aw_scoring &s_;
    const aw_view &logits_;
    int token_, count_;
    float largest_ = 0.0F, total_ = 1.0F; // of a softmax: its largest logit, and its divisor
};

// Each group of experts has lanes of its own, a power of two of them, so that all are ranked at
// once. Without groups, that is the whole warp.
struct GroupLanes {
    int lanes = kLanes;
    int group = 0; // this lane's, which can be past the last
    int size;

    __device__ GroupLanes(int groups, int count) : size(count / groups) {
        while (lanes * groups > kLanes) {
            lanes /= 2;
        }
        group = lane_index() / lanes;
    }

    __device__ Dealt ids(int count) const {
        return {group * size + (lane_index() & (lanes - 1)), lanes, min((group + 1) * size, count)};
    }

    // Whether this lane's group is among the best, given the orders of the lane's own best two.
    __device__ bool is_kept(const aw_scoring &scoring, const Scores &scores, unsigned best,
                            unsigned second) const {
#pragma unroll 1
        for (int mask = 1; mask < lanes; mask *= 2) {
            const unsigned theirs = shuffle_xor(best, mask);
            second =
                better(better(second, shuffle_xor(second, mask)), best > theirs ? theirs : best);
            best = better(best, theirs);
        }
        float key = logit_of_order(best);
        if (scoring.group_top == 2) {
            key =
                rounded(scoring.sums_dtype, scores.term(key) + scores.term(logit_of_order(second)));
        }
        const unsigned order = group < scoring.groups ? order_of(rank_of(key, 0)) : 0U;
        int above = 0;
#pragma unroll 1
        for (int mask = lanes; mask < kLanes; mask += lanes) {
            const unsigned theirs = shuffle_xor(order, mask);
            above += theirs > order || (theirs == order && (lane_index() ^ mask) < lane_index());
        }
        return above < scoring.top_groups;
    }
};

template <int kHeld, typename Emit>
__device__ inline void route_by_scores(const aw_scoring &scoring, const aw_view &logits, int token,
                                       const aw_routes &routes, const GroupLanes &groups,
                                       Emit emit) {
    const int count = routes.global_experts;
    const Scores scores(scoring, logits, token, count);
    const Ranking<Scores, kHeld> candidates(logits, token, groups.ids(count), scores);
    const Rank best = candidates.own_best_below(~0ULL);
    // A NaN ranks first, and spoils every weight, even from a group that is left out.
    const float largest = logit_of_order(warp_max(order_of(best)));
    const bool kept =
        scoring.groups == 1 ||
        groups.is_kept(scoring, scores, order_of(best), order_of(candidates.own_best_below(best)));

    // Lane j takes slot j. With more slots than lanes, a first turn finds their total.
    const bool one_round = routes.top_k <= kLanes;
    float total = scoring.epsilon;
#pragma unroll 1
    for (int turn = one_round || !scoring.renormalize ? 1 : 0; turn < 2; ++turn) {
        Rank latest = ~0ULL;
#pragma unroll 1
        for (int first = 0; first < routes.top_k; first += kLanes) {
            Rank mine = 0;
#pragma unroll 1
            for (int lane = 0; lane < min(routes.top_k - first, kLanes); ++lane) {
                latest = candidates.best_below(kept ? latest : 0);
                mine = lane == lane_index() ? latest : mine;
            }
            const int id = mine == 0 ? 0 : id_of(mine);
            const aw_floats &scales = scoring.expert_scales;
            const float scale = scales.data == nullptr ? 1.0F : float_at(scales, 0, id);
            const float share = largest != largest ? largest : scores.share(id);
            if (turn == 0 || one_round) {
                total += warp_sum(mine == 0 ? 0.0F : share);
            }
            if (turn == 1 && mine != 0) {
                emit(first + lane_index(), id,
                     share / (scoring.renormalize ? total : 1.0F) * scoring.scale * scale);
            }
        }
    }
}

// Calls emit(slot, id, weight) once for each of the token's routes, in some lane.
template <typename Emit>
__device__ inline void choose_routes(const aw_scoring &scoring, const aw_view &logits, int token,
                                     const aw_routes &routes, Emit emit) {
    const GroupLanes groups(scoring.groups, routes.global_experts);
    if (groups.size <= groups.lanes) {
        route_by_scores<1>(scoring, logits, token, routes, groups, emit);
    } else if (groups.size <= 8 * groups.lanes) {
        route_by_scores<8>(scoring, logits, token, routes, groups, emit);
    } else {
        route_by_scores<16>(scoring, logits, token, routes, groups, emit);
    }
}

} // namespace aw
