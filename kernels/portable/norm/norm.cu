// aw_norm_args: the residual add and RMSNorm. A block takes a row, and a thread every so many
// chunks of it. A thread reads only what it wrote itself, so both steps can work in place.
#include "common/epilogue.cuh"
#include "common/norm.cuh"
#include "portable/norm/args.h"

namespace aw {

// With kWhole, every chunk is whole and aligned, and the weight is T. No branch then parts a
// chunk's loads, so they are in flight together.
template <typename T, bool kWhole> class NormRow {
  public:
    __device__ explicit NormRow(const aw_norm_args &args) : args_(args) {}

    __device__ void run(float *warp_squares) const {
        const int first = threadIdx.x * kSize;
        const int step = blockDim.x * kSize;
        // The first chunk, and most rows have no more, stays in registers.
        Chunk<T> h = {};
        float weights[kSize] = {};
        if (first < args_.form.columns) {
            load_weights(first, weights);
            h = write_sum(first);
        }
        float squares = sum_of_squares(h);
        for (int column = first + step; column < args_.form.columns; column += step) {
            squares += sum_of_squares(write_sum(column));
        }

        const float scale = norm_scale(args_.form, block_sum(squares, warp_squares));
        for (int column = first; column < args_.form.columns; column += step) {
            if (column != first) {
                load_weights(column, weights);
                h = adds() ? load(args_.sum, blockIdx.x, column)
                           : load(args_.x, blockIdx.x, column);
            }
            store(args_.y, column,
                  normalise(args_.form, h, scale, [&](int i) { return weights[i]; }));
        }
    }

  private:
    static constexpr int kSize = Chunk<T>::kSize;

    __device__ bool adds() const { return args_.residual.data != nullptr; }

    __device__ static uint4 &vector_at(const aw_view &view, int row, int column) {
        return *reinterpret_cast<uint4 *>(element<T>(view, row, 0) + column);
    }

    __device__ Chunk<T> load(const aw_view &view, int row, int column) const {
        return kWhole ? chunk_of<T>(vector_at(view, row, column))
                      : load_chunk<T>(view, element<T>(view, row, 0), column, args_.form.columns);
    }

    __device__ void store(const aw_view &view, int column, const Chunk<T> &chunk) const {
        if (kWhole) {
            vector_at(view, blockIdx.x, column) = bytes_of(chunk);
        } else {
            float values[kSize];
#pragma unroll
            for (int i = 0; i < kSize; ++i) {
                values[i] = to_float(chunk.values[i]);
            }
            store_elements<T>(view, blockIdx.x, column, args_.form.columns - column, values);
        }
    }

    __device__ void load_weights(int column, float (&weights)[kSize]) const {
        if (kWhole || sizeof(T) == sizeof(f32) || args_.weight.dtype != AW_F32) {
            const Chunk<T> chunk = load(args_.weight, 0, column);
#pragma unroll
            for (int i = 0; i < kSize; ++i) {
                weights[i] = to_float(chunk.values[i]);
            }
        } else {
#pragma unroll
            for (int i = 0; i < kSize; ++i) {
                weights[i] =
                    *element<f32>(args_.weight, 0, min(column + i, args_.form.columns - 1));
            }
        }
    }

    // Returns h, which without a residual is x.
    __device__ Chunk<T> write_sum(int column) const {
        const Chunk<T> x = load(args_.x, blockIdx.x, column);
        // Without a residual, reading x twice costs less than a branch between the loads.
        const Chunk<T> residual =
            kWhole || adds() ? load(adds() ? args_.residual : args_.x, blockIdx.x, column) : x;
        const Chunk<T> h = add_residual(x, residual);
        if (!adds()) {
            return x;
        }
        store(args_.sum, column, h);
        return h;
    }

    __device__ static float block_sum(float value, float *warp_sums) {
        value = warp_sum(value);
        if (lane_index() == 0) {
            warp_sums[warp_index()] = value;
        }
        __syncthreads();
        float total = 0.0F;
        for (unsigned warp = 0; warp < blockDim.x / kLanes; ++warp) {
            total += warp_sums[warp];
        }
        return total;
    }

    const aw_norm_args &args_;
};

template <typename T> __device__ void norm(const aw_norm_args &args) {
    __shared__ float warp_squares[kBlockWarps];
    const bool whole =
        args.form.columns % Chunk<T>::kSize == 0 && args.weight.dtype == args.x.dtype &&
        args.x.vectors && args.weight.vectors && args.y.vectors &&
        (args.residual.data == nullptr || (args.residual.vectors && args.sum.vectors));
    pdl_wait();
    pdl_launch_dependents();
    if (whole) {
        NormRow<T, true>(args).run(warp_squares);
    } else {
        NormRow<T, false>(args).run(warp_squares);
    }
}

} // namespace aw

AW_ENTRY_PER_TYPE(norm, aw_norm_args, 4)
