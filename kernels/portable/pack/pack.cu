// aw_pack_args: a thread writes 16 bytes. Neighbouring threads read neighbouring elements, so in a
// transposed matrix they take pairs of chunks from successive rows.
#include "common/access.cuh"
#include "portable/pack/args.h"

namespace aw {

template <typename T> __device__ void pack(const aw_pack_args &args) {
    constexpr int kSize = Chunk<T>::kSize;
    // The copy fits a workspace of 1 GiB, so its chunks can be counted in 32 bits.
    const unsigned pairs = ceil_div(args.columns, 2 * kSize);
    const unsigned rows = args.rows;
    const unsigned blocks = ceil_div(2 * pairs * rows, AW_BLOCK_THREADS);
    const unsigned pair = (blockIdx.x % blocks * AW_BLOCK_THREADS + threadIdx.x) / 2;
    const bool transposed = args.from.first.row_stride == 1;
    const int row = transposed ? pair % rows : pair / pairs;
    const int column = ((transposed ? pair / rows : pair % pairs) * 2 + threadIdx.x % 2) * kSize;
    pdl_wait();
    pdl_launch_dependents();
    if (row < args.rows && column < args.columns) {
        const aw_view from = matrix_at(args.from, blockIdx.x / blocks);
        const aw_view to = matrix_at(args.to, blockIdx.x / blocks);
        const Chunk<T> chunk = load_chunk(from, element<T>(from, row, 0), column, args.columns);
        if (!args.exact || (to.vectors && column + kSize <= args.columns)) {
            *reinterpret_cast<uint4 *>(element<T>(to, row, column)) = bytes_of(chunk);
            return;
        }
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
            if (column + i < args.columns) {
                *element<T>(to, row, column + i) = chunk.values[i];
            }
        }
    }
}

} // namespace aw

AW_ENTRY_PER_TYPE(pack, aw_pack_args, 4)
