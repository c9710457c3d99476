// What the warps of a lone token's kernel share: its shared memory, and the order of its tiles.
#pragma once

#include "common/access.cuh"
#include "hopper/common/quantised.cuh"
#include "hopper/lone/args.h"

namespace aw {

enum Kind { kLinear, kRouter, kGateUp, kDown };

// Named barriers.
enum { kSetUp = 1, kSquared, kStaged, kSummed };

constexpr int kGroupUnits = AW_LONE_GROUP * 2 / 16;

struct Header {
    // Stages take these in turn. With one for each slot, a warp that skips stages could mistake one
    // phase for another.
    static constexpr unsigned kBarriers = 2 * AW_LONE_SLOTS;
    Barrier full[kBarriers];
    Barrier empty[AW_LONE_SLOTS];
    // In place of kSummed, which is quicker, these let one tile's chain overlap the next one's.
    Barrier summed[2], added[2];
    float squares[AW_LONE_CONSUMERS];
};
static_assert(sizeof(Header) <= AW_LONE_HEADER_BYTES, "the ring follows");

// Of FP8 or int8, by group and row, with rows r and r + 8 side by side. cp.async moves whole words,
// so beside 16-bit scales a tag gives each one's type, and in its low bit which half it is.
struct SlotScales {
    uint32_t words[AW_LONE_BYTE_STAGE_GROUPS * AW_LONE_TILE_N];
    uint8_t tags[AW_LONE_BYTE_STAGE_GROUPS * AW_LONE_TILE_N];
};
static_assert(sizeof(SlotScales) == AW_LONE_SLOT_SCALES_BYTES, "the launcher counts on it");

// In a chain, a partial sum that is yet to come. No arithmetic gives this NaN.
constexpr uint32_t kPending = ~0U;

// A value that the compiler must not work out again at each use.
__device__ inline uint32_t kept(uint32_t value) {
    asm volatile("mov.u32 %0, %0;" : "+r"(value));
    return value;
}

template <typename V> __device__ inline V *shared_at(uint32_t address) {
    return static_cast<V *>(__cvta_shared_to_generic(address));
}

class Block {
  public:
    const aw_lone_args &args;

    __device__ explicit Block(const aw_lone_args &arguments) : args(arguments) {
        extern __shared__ __align__(kGroupBytes) char memory[];
        base_ = kept(shared_address(memory));
    }

    template <typename V> __device__ V *at(int offset) const {
        return shared_at<V>(base_ + offset);
    }

    __device__ Header &header() const { return *at<Header>(0); }
    __device__ Barrier &full(unsigned stage) const {
        return header().full[stage % Header::kBarriers];
    }
    __device__ Barrier &empty(int slot) const { return header().empty[slot]; }
    __device__ Barrier &summed(unsigned turn) const { return header().summed[turn % 2]; }
    __device__ Barrier &added(unsigned turn) const { return header().added[turn % 2]; }
    __device__ static int phase(unsigned stage) { return stage / Header::kBarriers % 2; }

    __device__ char *slot(int index) const {
        return at<char>(AW_LONE_HEADER_BYTES + index * args.layout.slot_bytes);
    }
    __device__ SlotScales &scales(int slot) const {
        return at<SlotScales>(args.layout.scales)[slot];
    }
    __device__ uint4 *inputs() const { return at<uint4>(args.layout.inputs); }
    __device__ float *losses() const { return at<float>(args.layout.losses); }
    __device__ float *weights() const { return at<float>(args.layout.weights); }
    __device__ float *partials(unsigned turn, int row) const {
        return at<float>(args.layout.partials) +
               (turn % 2 * AW_LONE_TILE_N + row) * args.layout.partial_stride;
    }

    // An SM initialises one barrier at a time for each warp, so the consumers share them out.
    __device__ void init_barriers(int consumer) const {
        if (elect_one()) {
#pragma unroll
            for (int turn = 0; turn < AW_LONE_SLOTS / AW_LONE_CONSUMERS; ++turn) {
                const int i = turn * AW_LONE_CONSUMERS + consumer;
                full(i).init(1);
                full(AW_LONE_SLOTS + i).init(1);
                empty(i).init(AW_LONE_STAGE_GROUPS);
            }
            if (args.chained && consumer < 2) {
                summed(consumer).init(AW_LONE_CONSUMERS);
                added(consumer).init(1);
            }
            fence_proxy_async();
        }
        __syncwarp();
    }

  private:
    uint32_t base_;
};

// In down, of a group of the routed experts' inputs.
__device__ inline int route_of(const aw_lone_args &args, unsigned group) {
    return __umulhi(2 * group, args.group_reciprocal);
}

// A block takes tiles in turn: the second product's, and then those of each matrix of the first.
// Down's are y's, and each spans all the matrices.
template <Kind kKind> struct Tile {
    int index = blockIdx.x;
    int matrix = kKind == kRouter || kKind == kGateUp ? -1 : 0;

    __device__ explicit Tile(const aw_lone_args &args) { settle(args); }

    __device__ int product() const { return kKind == kRouter || kKind == kGateUp ? matrix < 0 : 0; }
    __device__ bool is_among(int routes) const { return matrix < (kKind == kGateUp ? routes : 1); }

    __device__ void advance(const aw_lone_args &args) {
        index += gridDim.x;
        settle(args);
    }

  private:
    __device__ void settle(const aw_lone_args &args) {
        if (product() == 1 && index >= args.products[1].tiles) {
            index -= args.products[1].tiles;
            matrix = 0;
        }
        if constexpr (kKind == kGateUp) {
#pragma unroll 1
            for (; product() == 0 && index >= args.products[0].tiles; ++matrix) {
                index -= args.products[0].tiles;
            }
        } else {
            matrix += product() == 0 && index >= args.products[0].tiles;
        }
    }
};

} // namespace aw
