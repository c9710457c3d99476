// How the consumers bring a lone token's inputs into shared memory, 16 bytes a thread, with zeros
// up to a whole stage. A linear layer or the router may begin with a norm: each block works it out
// for itself, and block 0 also writes it out.
#pragma once

#include "common/norm.cuh"
#include "hopper/common/rounding.cuh"
#include "hopper/lone/block.cuh"

namespace aw {

template <typename T, Kind kKind> class Inputs {
  public:
    __device__ explicit Inputs(const Block &block) : block_(block), args_(block.args) {}

    // Rows of routes from `routes` on hold whatever the workspace did, and count as zeros.
    __device__ __forceinline__ void copy(int routes) const {
        const int first_units = args_.inputs[0].units;
        const int units = first_units + (kKind == kLinear ? 0 : args_.inputs[1].units);
#pragma unroll 1
        for (int unit = thread(); unit < units; unit += kThreads) {
            const bool second = kKind != kLinear && unit >= first_units;
            const int row_units = second ? args_.inputs[1].row_units : args_.inputs[0].row_units;
            const int row = kKind == kDown && !second ? route_of(args_, unit / kGroupUnits) : 0;
            const int own =
                unit - (second ? first_units : row * args_.products[0].groups * kGroupUnits);
            const bool inside = own < row_units && (kKind != kDown || second || row < routes);
            const uint64_t from = row_address(second ? args_.inputs[1].data : args_.inputs[0].data,
                                              inside ? row * row_units + own : 0, 16);
            pdl_wait();
            cp_async_16(shared_address(block_.inputs() + unit), from, inside ? 16 : 0);
        }
        pdl_wait();
        cp_async_wait_all();
    }

    __device__ __forceinline__ void normalise_all() const {
        static_assert(kThreads == AW_BLOCK_THREADS, "for the norm kernel's order of summation");
        const aw_lone_norm &norm = args_.norm;
        prefetch_line(unit_of(norm.weight, min(int(thread()), args_.inputs[0].row_units - 1)));
        Loaded first = load(thread());
        float squares = sum_of_squares(chunk_of<T>(first.h));
#pragma unroll 1
        for (int unit = thread() + kThreads; unit < args_.inputs[0].units; unit += kThreads) {
            block_.inputs()[unit] = load(unit).h;
            squares += sum_of_squares(chunk_of<T>(block_.inputs()[unit]));
        }
        const float scale = norm_scale(norm.form, block_sum(squares));
#pragma unroll 1
        for (int unit = thread(); unit < args_.inputs[0].units; unit += kThreads) {
            const bool inside = unit < args_.inputs[0].row_units;
            if (unit != thread() && inside) {
                first = {block_.inputs()[unit], __ldcg(unit_of(norm.weight, unit))};
            }
            const Chunk<T> gains = chunk_of<T>(first.weight);
            const uint4 y = bytes_of(normalise(norm.form, chunk_of<T>(first.h), scale,
                                               [&](int i) { return to_float(gains.values[i]); }));
            block_.inputs()[unit] = inside ? y : uint4{};
            if (blockIdx.x == 0 && inside) {
                *unit_of(norm.y, unit) = y;
                if (norm.residual != nullptr) {
                    *unit_of(norm.sum, unit) = first.h;
                }
            }
        }
    }

    // Hopper widens FP8 to fp16 in one instruction, and to bf16 in four. So bf16 inputs become fp16
    // instead, times a power of two that keeps them exact, and each group's loss undoes that. Where
    // a warp's lie too far apart or are extreme, they stay as they are, with a loss of 0.
    __device__ __forceinline__ void narrow() const {
        // Exponents: the largest input's becomes kTop, and fp16 is normal for kRange below that.
        constexpr int kBias = 127, kTop = 15, kRange = 29;
        const bool both = kKind != kLinear && AW_IS_QUANTISED(args_.products[1].dtype);
        const int units = args_.inputs[0].units + (both ? args_.inputs[1].units : 0);
#pragma unroll 1
        for (int unit = thread(); unit - lane_index() < units; unit += kThreads) {
            const uint4 own = unit < units ? block_.inputs()[unit] : uint4{};
            uint32_t pairs[4] = {own.x, own.y, own.z, own.w};
            const int largest = warp_max(largest_size<4>(pairs)) >> 23;
            const float gain = __uint_as_float((2 * kBias + kTop - largest) << 23);
            uint32_t least = ~0U; // less one, so that a zero counts as the most
#pragma unroll
            for (uint32_t &pair : pairs) {
                least = __vminu2(least, __vsub2(pair & 0x7FFF7FFF, 0x00010001));
                pair = pack<f16>(__uint_as_float(pair << 16) * gain,
                                 __uint_as_float(pair & 0xFFFF0000) * gain);
            }
            const int smallest = min(least & 0xFFFF, least >> 16) >> 7;
            const bool exact =
                __all_sync(~0U, smallest >= largest - kRange) && abs(largest - kBias) < kBias / 2;
            if (unit < units) {
                block_.losses()[unit / kGroupUnits] =
                    __uint_as_float(exact ? (largest - kTop) << 23 : 0);
                if (exact) {
                    block_.inputs()[unit] = {pairs[0], pairs[1], pairs[2], pairs[3]};
                }
            }
        }
    }

    __device__ static void meet(int barrier) { sync_threads(barrier, kThreads); }

  private:
    static constexpr int kThreads = AW_LONE_CONSUMERS * kLanes;

    struct Loaded {
        uint4 h, weight;
    };

    __device__ static unsigned thread() { return threadIdx.x - AW_LONE_HELPERS * kLanes; }

    __device__ static uint4 *unit_of(char *row, int unit) {
        return reinterpret_cast<uint4 *>(row) + unit;
    }

    // No branch parts the loads, so that they are in flight together.
    __device__ Loaded load(int unit) const {
        const aw_lone_norm &norm = args_.norm;
        const bool adds = norm.residual != nullptr;
        const bool inside = unit < args_.inputs[0].row_units;
        const uint4 *rows[] = {unit_of(norm.x, unit), unit_of(norm.residual, unit),
                               unit_of(norm.weight, unit)};
        pdl_wait();
        const uint4 x = load_16(inside, rows[0]);
        const uint4 residual = load_16(inside && adds, rows[1]);
        const uint4 weight = load_16(inside, rows[2]);
        const auto add = [&](int i) {
            return add_pairs<T>(component(x, i), component(residual, i));
        };
        return {adds ? uint4{add(0), add(1), add(2), add(3)} : x, weight};
    }

    __device__ float block_sum(float value) const {
        float *sums = block_.header().squares;
        sums[thread() / kLanes] = warp_sum(value);
        meet(kSquared);
        float total = 0.0F;
#pragma unroll
        for (int warp = 0; warp < AW_LONE_CONSUMERS; ++warp) {
            total += sums[warp];
        }
        return total;
    }

    const Block &block_;
    const aw_lone_args &args_;
};

} // namespace aw
