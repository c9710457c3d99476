// The dense kernel's split-K reduction. Each block of a cluster ends a share of the tile's rows.
// Every thread sends its sums to the same thread of that block, which adds them in the order of the
// ranks. So they keep the accumulators' layout, and any epilogue can follow.
#pragma once

#include "hopper/dense/epilogue.cuh"

namespace aw {

// One block's sums of 16 rows, from one consumer.
struct SentRows {
    float4 sums[2][kWarpgroup];
};
constexpr int kMostSentRows = AW_DENSE_TILE_M / 16 + AW_DENSE_MAX_SPLIT_K - 1;
static_assert(AW_DENSE_CONSUMERS * kMostSentRows * sizeof(SentRows) <= AW_DENSE_PIPELINE_BYTES,
              "they lie over the stages");

// The groups of 16 rows that a block ends, at most.
__device__ inline int split_k_share(const WorkTile &tile, int split_k) {
    return (tile.m + 16 * split_k - 1) / (16 * split_k);
}

// This block's share. Its m is 0 or less if none is left for it.
__device__ inline WorkTile own_rows(const WorkTile &tile, int split_k) {
    const int rows = 16 * split_k_share(tile, split_k);
    const int first = cluster_rank() * rows;
    return {tile.matrix, tile.first_m + first, min(rows, tile.m - first), tile.first_n};
}

// Leaves the totals of own_rows in `sums`.
template <int kSums>
__device__ __forceinline__ void reduce_split_k(float (&sums)[kSums], const WorkTile &tile,
                                               int split_k, SentRows *inbox, Barrier &landed) {
    const int share = split_k_share(tile, split_k);
    const int own = (own_rows(tile, split_k).m + 15) / 16;
    const int thread = threadIdx.x % kWarpgroup;
    if (thread == 0 && own > 0) {
        landed.arrive_expecting(split_k * own * sizeof(SentRows));
    }
    meet_cluster(); // every block's pipeline is now idle
    int owner = 0;
    int place = 0;
#pragma unroll
    for (int s = 0; s < kSums; s += 8) {
        if (2 * s < tile.m) {
            SentRows &to = inbox[cluster_rank() * share + place];
            send_to_block(owner, &to.sums[0][thread], sums + s, landed);
            send_to_block(owner, &to.sums[1][thread], sums + s + 4, landed);
            if (++place == share) {
                place = 0;
                ++owner;
            }
        }
    }
    if (own <= 0) {
        return;
    }
#pragma unroll
    for (float &sum : sums) {
        sum = 0;
    }
    landed.wait(0);
#pragma unroll 1
    for (const SentRows *from = inbox; from < inbox + split_k * share; from += share) {
#pragma unroll
        for (int group = 0; group < (kSums / 8 + 1) / 2; ++group) {
            if (group < own) {
#pragma unroll
                for (int half = 0; half < 2; ++half) {
                    const float4 part = from[group].sums[half][thread];
                    float *total = sums + 8 * group + 4 * half;
                    total[0] += part.x;
                    total[1] += part.y;
                    total[2] += part.z;
                    total[3] += part.w;
                }
            }
        }
    }
}

} // namespace aw
