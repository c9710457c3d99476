// The epilogues of the dense kernel. Each is run by a consumer warpgroup, on its 64 of N.
#pragma once

#include "common/epilogue.cuh"
#include "hopper/common/lines.cuh"
#include "hopper/common/main_loop.cuh"
#include "hopper/dense/args.h"

namespace aw {

// A warpgroup's part of a tile.
struct WorkTile {
    int matrix;
    int first_m, m;
    int first_n;
};

__device__ inline int warp_in_group() { return warp_index() % (kWarpgroup / kLanes); }

// The usual case: 16-bit rows that TMA can store, and no beta. The epilogue is applied in
// registers, and the results leave 64 rows at a time, through two swizzled boxes in turn.
template <typename T, int kTileM> class TmaStoreEpilogue {
    static constexpr int kSums = kTileM / 2;

  public:
    __device__ TmaStoreEpilogue(const aw_dense_args &args, char *boxes, int consumer)
        : args_(args), boxes_(boxes), barrier_(1 + consumer) {}

    __device__ __forceinline__ void store(float (&sums)[kSums], const WorkTile &tile) {
        apply_epilogue(sums, tile);
        const int token = lane_index() / 16 * 8 + lane_index() % 8;
        const int own = token * AW_CHUNK_BYTES +
                        ((2 * warp_in_group() + lane_index() / 8 % 2) ^ token % 8) * 16;
#pragma unroll
        for (int first = 0; first < kTileM; first += 64) {
            if (first < tile.m) {
                char *box = boxes_ + turn_ * AW_BOX_BYTES;
#pragma unroll
                for (int row = 0; row < 64 && first + row < kTileM; row += 16) {
                    const float *from = sums + (first + row) / 2;
                    const auto pair = [&](int i) { return pack<T>(from[i], from[i + 1]); };
                    stmatrix_x4_trans(box + row * AW_CHUNK_BYTES + own,
                                      make_uint4(pair(0), pair(2), pair(4), pair(6)));
                }
                send(box, tile, first);
                turn_ ^= 1;
            }
        }
    }

    // Shared memory must outlive the last store's read of it.
    __device__ void drain() const {
        if (sends()) {
            tma_wait_for_stores();
        }
    }

  private:
    __device__ static bool sends() { return threadIdx.x % kWarpgroup == 0; }

    __device__ __forceinline__ void apply_epilogue(float (&sums)[kSums],
                                                   const WorkTile &tile) const {
        const aw_epilogue &epilogue = args_.epilogue;
        // Two roundings, as in `finish`, so that the bits do not depend on how y is stored.
        if (epilogue.alpha != 1.0F) {
#pragma unroll
            for (float &sum : sums) {
                sum *= epilogue.alpha;
            }
        }
        if (epilogue.bias.data != nullptr) {
            float bias[2] = {};
#pragma unroll
            for (int h = 0; h < 2; ++h) {
                const int n = tile.first_n + 16 * warp_in_group() + 8 * h + lane_index() / 4;
                if (n < args_.n) {
                    bias[h] = load_either<T>(epilogue.bias, 0, n);
                }
            }
#pragma unroll
            for (int s = 0; s < kSums; ++s) {
                sums[s] += bias[s / 2 % 2];
            }
        }
        if (epilogue.activation == AW_RELU) {
            activate_each<AW_RELU>(sums, kSums);
        } else if (epilogue.activation != AW_IDENTITY) {
            // A loop keeps the code short. Each turn moves the next quarter to the front.
#pragma unroll 1
            for (int token = 0; token < kTileM; token += kTileM / 4) {
                float quarter[kSums / 4];
#pragma unroll
                for (int s = 0; s < kSums; ++s) {
                    (s < kSums / 4 ? quarter[s] : sums[s - kSums / 4]) = sums[s];
                }
                if (token < tile.m) {
                    activate_all<kSums / 4>(epilogue.activation, quarter);
                }
#pragma unroll
                for (int s = 0; s < kSums / 4; ++s) {
                    sums[kSums - kSums / 4 + s] = quarter[s];
                }
            }
        }
    }

    __device__ void send(const char *box, const WorkTile &tile, int first) const {
        fence_proxy_async();
        drain(); // so that the other box is free after the barrier
        sync_threads(barrier_, kWarpgroup);
        if (sends()) {
#pragma unroll 1
            for (int row = 0; row < min(64, tile.m - first); row += AW_DENSE_STORE_ROWS) {
                tma_store_3d(box + row * AW_CHUNK_BYTES, &args_.output_map, tile.first_n,
                             tile.first_m + first + row, tile.matrix);
            }
            tma_commit_stores();
        }
    }

    const aw_dense_args &args_;
    char *boxes_;
    int barrier_;
    int turn_ = 0;
};

// Of a product that is turned round, whose N counts the output's rows. A warp has 16 of them.
template <typename T, int kSums>
__device__ __forceinline__ void store_turned_lines(const aw_dense_args &args,
                                                   const float (&sums)[kSums], const WorkTile &tile,
                                                   Lines &lines) {
    const int row = tile.first_n + 16 * warp_in_group() + Lines::own_row();
    const aw_view output = matrix_at(args.output, tile.matrix);
    T *to = element<T>(output, row, 0);
    const int end = tile.first_m + tile.m;
#pragma unroll
    for (int s = 0; s < kSums && 2 * s < tile.m; s += 8) {
        // The lines are the output's own, wherever the tile begins.
        const unsigned first = tile.first_m + 2 * s;
        lines.put_sums<T>(first % 64 / 8, sums + s);
        if (first % 64 == 48 || first + 16 >= end) {
            const int column = first / 64 * 64 + 8 * Lines::own_piece();
            uint4 pieces[4];
            lines.take(pieces);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                store_16(column >= tile.first_m && column < end && row + 4 * i < args.n,
                         to + column, 4 * i, output.row_stride * sizeof(T), pieces[i]);
            }
        }
    }
}

// The same with any epilogue. The fp32 sums pass through the lines, 32 columns at a time.
template <typename T, int kSums>
__device__ __forceinline__ void store_turned(const aw_dense_args &args, const float (&sums)[kSums],
                                             const WorkTile &tile, Lines &lines) {
    const int first_row = tile.first_n + 16 * warp_in_group();
    const aw_view output = matrix_at(args.output, tile.matrix);
#pragma unroll 1
    for (int first = 0; first < tile.m; first += 32) {
#pragma unroll
        for (int s = 0; s < kSums; s += 16) {
            if (2 * s == first) {
#pragma unroll
                for (int i = 0; i < 16; i += 2) {
                    uint4 *piece = lines.at(i / 2 % 2 * 8 + lane_index() / 4,
                                            i / 4 * 2 + lane_index() % 4 / 2);
                    reinterpret_cast<float2 *>(piece)[lane_index() % 2] = {sums[s + i],
                                                                           sums[s + i + 1]};
                }
            }
        }
        __syncwarp();
#pragma unroll 1
        for (int row = 0; row < 16; row += 4) {
            const int own = row + Lines::own_row();
            const float4 four =
                *reinterpret_cast<const float4 *>(lines.at(own, Lines::own_piece()));
            float values[4] = {four.x, four.y, four.z, four.w};
            finish<T>(args.epilogue, output, first_row + own,
                      tile.first_m + first + 4 * Lines::own_piece(),
                      first_row + own < args.n ? tile.first_m + tile.m : 0, values);
            __syncwarp();
        }
    }
}

// Every other case: the fp32 sums pass through shared memory, and a thread applies the epilogue to
// four adjacent columns.
using SumRow = float[64 + 4]; // padded against bank conflicts
constexpr int kPassingRows = 48;
static_assert(kPassingRows * sizeof(SumRow) <= 2 * AW_BOX_BYTES, "they lie over the two boxes");

template <typename T, int kSums>
__device__ __forceinline__ void general_epilogue(const aw_dense_args &args,
                                                 const float (&sums)[kSums], const WorkTile &tile,
                                                 SumRow *rows, int consumer) {
    constexpr int kQuads = 64 / 4;
    const int column = threadIdx.x % kQuads * 4;
    const aw_view output = matrix_at(args.output, tile.matrix);
#pragma unroll 1
    for (int first = 0; first < tile.m; first += kPassingRows) {
        const int end = min(first + kPassingRows, tile.m);
        float *own = &rows[lane_index() % 4 * 2 - first][16 * warp_in_group() + lane_index() / 4];
#pragma unroll
        for (int s = 0; s < kSums; s += 8) {
            if (2 * s >= first && 2 * s < end) {
#pragma unroll
                for (int i = 0; i < 8; ++i) {
                    own[(2 * s + i / 4 * 8 + i % 2) * (sizeof(SumRow) / sizeof(float)) +
                        i / 2 % 2 * 8] = sums[s + i];
                }
            }
        }
        sync_threads(1 + consumer, kWarpgroup);
#pragma unroll 1
        for (int row = threadIdx.x % kWarpgroup / kQuads; first + row < end;
             row += kWarpgroup / kQuads) {
            const float4 total = *reinterpret_cast<const float4 *>(&rows[row][column]);
            float values[4] = {total.x, total.y, total.z, total.w};
            finish<T>(args.epilogue, output, tile.first_m + first + row, tile.first_n + column,
                      args.n, values);
        }
        sync_threads(1 + consumer, kWarpgroup);
    }
}

} // namespace aw
