// A token's ids alone, by one warp, for where memory stands idle until they are known.
//
// The k-th largest of the lanes' best logits is a bound that few candidates reach. Those are put
// side by side, and each counts the ones above it.
#pragma once

#include "common/router.cuh"

namespace aw {

// Puts the first kLanes of the held candidates that reach the bound in `list`, and counts them all.
__device__ inline int shortlist(const Candidates &candidates, int top_k, Rank *list) {
    const auto order = [&](int i) { return order_of(candidates.held(i)); };
    unsigned best = 0;
#pragma unroll
    for (int i = 0; i < Candidates::kHeld; ++i) {
        best = max(best, order(i));
    }
    unsigned bound = 0;
#pragma unroll 1
    for (int slot = 0; slot < top_k; ++slot) {
        bound = warp_max(best);
        best = best == bound ? 0 : best;
    }
    int listed = 0;
#pragma unroll
    for (int i = 0; i < Candidates::kHeld; ++i) {
        const bool reaches = order(i) >= max(bound, 1U);
        const unsigned lanes = __ballot_sync(~0U, reaches);
        const int place = listed + __popc(lanes & ((1U << lane_index()) - 1));
        if (reaches && place < kLanes) {
            list[place] = candidates.held(i);
        }
        listed += __popc(lanes);
    }
    __syncwarp();
    return listed;
}

// Calls emit(slot, id) as route_by_softmax would. `list` is the warp's own, with kLanes places.
template <typename Emit>
__device__ inline void choose_ids(const aw_view &logits, int token, int count, int top_k,
                                  Rank *list, Emit emit) {
    const Candidates candidates(logits, token, Dealt::over_the_warp(count));
    const int listed =
        count <= Candidates::kHeld * kLanes ? shortlist(candidates, top_k, list) : count;
    if (listed <= kLanes) {
        const Rank mine = lane_index() < listed ? list[lane_index()] : 0;
        __syncwarp();
        int slot = 0;
#pragma unroll 1
        for (int first = 0; first < listed; first += 16) {
#pragma unroll
            for (int other = first; other < first + 16; ++other) {
                slot += __shfl_sync(~0U, mine, other) > mine;
            }
        }
        if (mine != 0 && slot < top_k) {
            emit(slot, id_of(mine));
        }
        return;
    }
    Rank latest = ~0ULL;
#pragma unroll 1
    for (int slot = 0; slot < top_k; ++slot) {
        latest = candidates.best_below(latest);
        if (lane_index() == 0) {
            emit(slot, id_of(latest));
        }
    }
}

} // namespace aw
