// Weights that a decode kernel brings into L2 while memory would otherwise stand idle.
#pragma once

#include "common/access.cuh"
#include "hopper/common/ptx.cuh"

namespace aw {

// This block's share of span `own`, if there is such a span.
__device__ inline void prefetch_shares(const aw_span (&spans)[AW_PREFETCHED_SPANS], int own) {
    constexpr int kPiece = 256;
    if (own < AW_PREFETCHED_SPANS) {
        const aw_span &span = spans[own];
        const int share = ceil_div(span.bytes, gridDim.x * kPiece) * kPiece;
        const int first = blockIdx.x * share;
        if (first < span.bytes) {
            prefetch_bytes(span.data + first, min(share, span.bytes - first));
        }
    }
}

} // namespace aw
