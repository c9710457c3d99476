// Quantised weights in registers. The tensor cores get each weight's number, which 16 bits hold
// exactly, and its scale multiplies the fp32 sum of a group. src/core/layouts.h has the layouts.
#pragma once

#include "common/formats/pieces.cuh"
#include "hopper/common/args.h"
#include "hopper/common/ptx.cuh"

#include <type_traits>

namespace aw {

enum Format { kPlain, kFp8, kInt4, kFp4 };

__host__ __device__ constexpr bool is_packed(Format format) {
    return format == kInt4 || format == kFp4;
}

__device__ inline uint32_t component(const uint4 &words, int i) {
    return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

// The two FP8 numbers in one half of `bytes`. The way through fp16 keeps a NaN.
template <typename T> __device__ inline uint32_t widen_fp8(uint32_t bytes, int half = 0);

template <> __device__ inline uint32_t widen_fp8<f16>(uint32_t bytes, int half) {
    uint16_t low, high; // unlike a shift, this costs no instruction
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(bytes));
    uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(half == 0 ? low : high));
    return pair;
}

template <> __device__ inline uint32_t widen_fp8<bf16>(uint32_t bytes, int half) {
    float low, high;
    asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(low), "=f"(high)
        : "r"(widen_fp8<f16>(bytes, half)));
    return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
}

__device__ inline StoredScale load_block_scale(const aw_scales &scales, int matrix, int row,
                                               int block) {
    const int64_t at = matrix * scales.batch_stride + block * scales.column_stride +
                       unsigned(scales.first_row + row) / AW_FP8_BLOCK * scales.row_stride;
    return StoredScale::load(scales.data + (at << (scales.dtype == AW_F32 ? 2 : 1)), scales.dtype);
}

// One row's group of int4 weights.
template <typename T> class Int4Group {
  public:
    __device__ explicit Int4Group(uint32_t word)
        : word_(word), zeros_(__byte_perm(word, kUnits, 0x5050)) {}

    __device__ float scale() const { return int4_scale(word_); }

    // q - z for the lowest four bits of each half.
    __device__ uint32_t pair(uint32_t numbers) const {
        uint32_t pair = and_or(numbers, 0x000F000F, kUnits);
        if constexpr (kIsBf16) {
            asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(zeros_));
        } else {
            asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(zeros_));
        }
        return pair;
    }

  private:
    static constexpr bool kIsBf16 = std::is_same_v<T, bf16>;
    // In both halves, the power of two at which the type's last bit counts ones.
    static constexpr uint32_t kUnits = kIsBf16 ? 0x43004300 : 0x64006400;

    uint32_t word_, zeros_;
};

// FP4 weights as bf16, each with its block's scale. Moved into a bf16's fields, an E2M1 number
// comes out 2^126 times too small. The scale makes up for 2^110 of that, and the sum's for the
// rest.
class Fp4Blocks {
  public:
    __device__ explicit Fp4Blocks(int dtype)
        : nv_(dtype == AW_NVFP4), step_(1U << (AW_SCALE_SHIFT(dtype) - 16)),
          base_(((AW_SCALE_BASE(dtype) >> 16) + ((254U - AW_MXFP4_MOST_SCALE) << 7)) *
                0x00010001U) {}

    // Of a row's words, the one for the second 64 columns.
    __device__ int second_word() const { return nv_; }

    // For the 16 columns from 16 k on, given the word of their 64.
    __device__ uint32_t factors(uint32_t word, unsigned k) const {
        return __byte_perm(word, 0, 0x4040 + 0x0101 * (nv_ ? k % 4 : k / 2)) * step_ + base_;
    }

    // The numbers at one of the four places of each half. The product copies each to where its sign
    // belongs, and to where its other bits do.
    __device__ static uint32_t pair(uint32_t numbers, int place, uint32_t factors) {
        const int shift = place % 2 * 4;
        uint32_t pair =
            (numbers >> place / 2 * 8 & 0x000F000FU << shift) * (0x1040U >> shift) & 0x81C081C0U;
        asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
        return pair;
    }

    __device__ float scale(const char *record) const {
        constexpr float kRest = 1U << (126 - (254 - AW_MXFP4_MOST_SCALE));
        return nv_ ? kRest * load_as<float>(record + AW_GLOBAL_SCALE_OFFSET) : kRest;
    }

  private:
    bool nv_;
    uint32_t step_, base_;
};

template <int kCount> using Count = std::integral_constant<int, kCount>;

// Calls work(Count<groups in 128 columns>).
template <Format kFormat, typename Work>
__device__ __forceinline__ void with_groups(int dtype, Work work) {
    if constexpr (kFormat == kInt4) {
        if (dtype == AW_INT4_G32) {
            work(Count<4>());
            return;
        }
        if (dtype == AW_INT4_G64) {
            work(Count<2>());
            return;
        }
    }
    work(Count<1>());
}

__device__ constexpr int record_bytes(int groups) {
    return AW_RECORD_NUMBER_BYTES + groups * AW_GROUP_WORD_BYTES;
}

// AW_ROW_TILE_BYTES, which is a constant unless the format is packed.
template <Format kFormat> __device__ inline int row_tile_bytes(int dtype) {
    return kFormat == kInt4  ? AW_INT4_RECORD_BYTES(dtype)
           : kFormat == kFp4 ? AW_FP4_RECORD_BYTES(dtype)
                             : AW_ROW_TILE_BYTES(AW_BF16);
}

// Fetches the box of a weight map from a row and a column on.
template <Format kFormat>
__device__ inline void load_box(void *to, const aw_tma &map, int dtype, int matrix, unsigned row,
                                unsigned column, Barrier &landed, uint64_t policy) {
    if constexpr (is_packed(kFormat)) {
        tma_load_3d(to, &map, column / AW_RECORD_COLUMNS * (row_tile_bytes<kFormat>(dtype) / 4),
                    row / AW_ROW_TILE, matrix, landed, policy);
    } else {
        tma_load_3d(to, &map, kFormat == kFp8 ? column / 2 : column, row, matrix, landed, policy);
    }
}

} // namespace aw

// Makes the entry points of one format.
#define AW_FOR_TYPES(entry, name, format, ...)                                                     \
    entry(aw_##name##_bf16, aw::bf16, aw::format, __VA_ARGS__)                                     \
        entry(aw_##name##_f16, aw::f16, aw::format, __VA_ARGS__)
#define AW_FOR_FP4(entry, name, ...) entry(aw_##name##_fp4_bf16, aw::bf16, aw::kFp4, __VA_ARGS__)
