// The primitives on an NVIDIA card.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

// A multiprocessor has the registers for at least `blocks` blocks.
#define AW_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)

namespace aw {

constexpr int kLanes = 32;

using bf16 = __nv_bfloat16;
using f16 = __half;
using f32 = float;

__device__ inline float to_float(f32 value) { return value; }
__device__ inline float to_float(f16 value) { return __half2float(value); }
__device__ inline float to_float(bf16 value) { return __bfloat162float(value); }

template <typename T> __device__ inline T from_float(float value);
template <> __device__ inline f32 from_float<f32>(float value) { return value; }
template <> __device__ inline f16 from_float<f16>(float value) { return __float2half_rn(value); }
template <> __device__ inline bf16 from_float<bf16>(float value) {
    return __float2bfloat16_rn(value);
}

__device__ inline float quick_exp(float value) { return __expf(value); }
__device__ inline float quick_reciprocal(float value) { return __fdividef(1.0F, value); }
__device__ inline float quick_rsqrt(float value) { return rsqrtf(value); }

// (value & mask) | bits. Given two constants, the compiler would spend two instructions.
__device__ inline unsigned and_or(unsigned value, unsigned mask, unsigned bits) {
    unsigned result;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
    return result;
}

// Values have 32 or 64 bits, and the whole warp takes part. No shuffle orders memory.
template <typename T> __device__ inline T shuffle_xor(T value, int mask) {
    return __shfl_xor_sync(~0U, value, mask);
}

// What the lanes below `distance` get is undefined.
template <typename T> __device__ inline T shuffle_up(T value, int distance) {
    return __shfl_up_sync(~0U, value, distance);
}

__device__ inline unsigned warp_max(unsigned value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(~0U, value);
#else
    for (int mask = kLanes / 2; mask > 0; mask /= 2) {
        value = max(value, shuffle_xor(value, mask));
    }
    return value;
#endif
}

__device__ inline int64_t cycle_count() { return clock64(); }

// Lets the compiler use the quicker loads for a pointer that was itself loaded.
__device__ inline void assume_global(const void *pointer) { __builtin_assume(__isGlobal(pointer)); }

// For memory that the kernel does not write.
template <typename T> __device__ inline T load_read_only(const T *from) { return __ldg(from); }

// Programmatic dependent launch (PDL). A kernel launched with `pdl` starts while the one before it
// still runs, and touches no memory before this returns.
__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Called after the wait, unless the next kernel cannot count on that. So one that starts early
// knows that everything before its predecessor in the same call has finished.
__device__ inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Starts to copy from global to shared memory.
__device__ inline void start_copy(uint4 *to, const uint4 *from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(
                     static_cast<unsigned>(__cvta_generic_to_shared(to))),
                 "l"(from)
                 : "memory");
#else
    *to = *from;
#endif
}

// The same, but a platform may hold the bytes in registers until end(), which comes before the
// wait. `from` is readable even if the copy is not wanted.
struct Fetch {
    __device__ void start(uint4 *to, const uint4 *from, bool wanted) {
        if (wanted) {
            start_copy(to, from);
        }
    }
    __device__ void end(uint4 *) const {}
};

// Makes a group of the copies that this thread has started since the last.
__device__ inline void group_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all this thread's groups but the latest kPending.
template <int kPending> __device__ inline void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

#if __CUDA_ARCH__ >= 800
#define AW_MATRIX_UNIT 1

// Each lane names one row of four 8 x 8 matrices of 16-bit values.
__device__ inline uint4 ldmatrix_x4(const void *row) {
    uint4 v;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(static_cast<unsigned>(__cvta_generic_to_shared(row)))
                 : "memory");
    return v;
}

template <typename T> __device__ inline void mma_m16n8k16(float *d, uint4 a, uint2 b);

#define AW_DEFINE_MMA(T, name)                                                                     \
    template <> __device__ inline void mma_m16n8k16<T>(float *d, uint4 a, uint2 b) {               \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." name "." name ".f32 {%0, %1, %2, %3}, "       \
            "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                        \
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                       \
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));                         \
    }
AW_DEFINE_MMA(bf16, "bf16")
AW_DEFINE_MMA(f16, "f16")
#undef AW_DEFINE_MMA

// a - b, with two values of T in each.
template <typename T> __device__ inline unsigned subtract_pairs(unsigned a, unsigned b);

template <> __device__ inline unsigned subtract_pairs<f16>(unsigned a, unsigned b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// bf16 has no subtraction before Hopper.
template <> __device__ inline unsigned subtract_pairs<bf16>(unsigned a, unsigned b) {
    constexpr unsigned kMinusOnes = 0xBF80BF80U;
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(a) : "r"(b), "r"(kMinusOnes));
    return a;
}
#endif

} // namespace aw
