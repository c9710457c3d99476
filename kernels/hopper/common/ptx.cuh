// Hopper's mbarrier, TMA, cluster and ordering instructions, one to a function.
#pragma once

#include "common/platform/primitives.cuh"
#include "hopper/common/args.h"

#include <stdint.h>
#include <type_traits>

namespace aw {

constexpr int kGroupBytes = 8 * AW_CHUNK_BYTES; // eight rows: one period of the swizzle

__device__ inline uint32_t shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The same place in another block of the cluster.
__device__ inline uint32_t cluster_address(const void *pointer, int block) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(pointer)), "r"(block));
    return address;
}

// Development builds turn a wait that never ends into an error.
template <typename Done> __device__ inline void spin_until(Done done) {
#ifdef AW_KERNEL_TIMEOUTS
    if (done()) {
        return;
    }
    const uint32_t start = clock();
    while (!done()) {
        if (static_cast<uint32_t>(clock()) - start > 2000000000U) {
            // A trap instruction would make ptxas ignore setmaxnreg, so fault instead.
            asm volatile("st.global.u32 [%0], 0;" ::"l"(uint64_t{4}));
        }
    }
#else
    while (!done()) {
    }
#endif
}

// Shorter and more exact than nanosleep.
__device__ inline void pause(uint32_t cycles) {
    const uint32_t start = clock();
    while (static_cast<uint32_t>(clock()) - start < cycles) {
    }
    __syncwarp();
}

// ---- mbarrier ----

struct Barrier {
    uint64_t state;

    __device__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                     "r"(arrivals)
                     : "memory");
    }

    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    __device__ void arrive(int count) {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                     "r"(count)
                     : "memory");
    }

    // On this barrier's twin in another block of the cluster.
    __device__ void arrive_in(int block) {
        asm volatile(
            "mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(cluster_address(this, block))
            : "memory");
    }

    __device__ void arrive_expecting(int bytes) {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
            "r"(bytes)
            : "memory");
    }

    // Arrives once this thread's cp_async copies so far have landed.
    __device__ void arrive_after_copies() {
        asm volatile(
            "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
            : "memory");
    }

    // Makes the phase last until they have, without counting as an arrival.
    __device__ void include_copies() {
        asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    __device__ bool try_wait(int parity) {
        uint32_t done;
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; "
                     "selp.u32 %0, 1, 0, p; }"
                     : "=r"(done)
                     : "r"(shared_address(this)), "r"(parity)
                     : "memory");
        return done != 0;
    }

    // The same, but it sleeps for about this long if the phase has not ended.
    __device__ bool try_wait(int parity, uint32_t nanoseconds) {
        uint32_t done;
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2, %3; "
                     "selp.u32 %0, 1, 0, p; }"
                     : "=r"(done)
                     : "r"(shared_address(this)), "r"(parity), "r"(nanoseconds)
                     : "memory");
        return done != 0;
    }

    // Waits for the end of a phase of this parity. On a fresh barrier, parity 1 passes at once.
    __device__ void wait(int parity) {
        spin_until([&] { return try_wait(parity); });
    }
};

// Orders ordinary shared-memory accesses before those of TMA and the tensor cores.
__device__ inline void fence_proxy_async() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// ---- Clusters; without any, each block is its own ----

__device__ inline int cluster_rank() {
    int rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

__device__ inline int cluster_index() {
    int index;
    asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
    return index;
}

__device__ inline int cluster_count() {
    int count;
    asm("mov.u32 %0, %%nclusterid.x;" : "=r"(count));
    return count;
}

// ---- Barriers of threads ----

// `id` is from 1 to 15. All who wait must do so in the same instruction.
__device__ inline void sync_threads(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// The same for warps of different roles, which each wait in their own code.
__device__ inline void sync_roles(int id, int threads) {
    asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts towards it without waiting.
__device__ inline void arrive_threads(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Among the cluster's threads that have not exited. It orders no memory, and so waits for no store.
__device__ inline void meet_cluster() {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Lets that order the mbarriers that this thread has initialised.
__device__ inline void fence_barrier_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Four floats, into the twin of `to` in a block of the cluster. Its twin of `landed` counts them.
__device__ inline void send_to_block(int block, float4 *to, const float *four, Barrier &landed) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], "
                 "{%1, %2, %3, %4}, [%5];" ::"r"(cluster_address(to, block)),
                 "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]),
                 "r"(cluster_address(&landed, block))
                 : "memory");
}

// ---- Copies ----

// The two fixed L2 policies that createpolicy would make.
constexpr uint64_t kEvictNormal = 0x1000000000000000ULL;
constexpr uint64_t kEvictFirst = 0x12F0000000000000ULL;

__device__ inline void prefetch_tensor_map(const void *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

__device__ inline void tma_load_3d(void *to, const void *map, int x, int y, int z, Barrier &landed,
                                   uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
                 "l"(map), "r"(x), "r"(y), "r"(z), "r"(shared_address(&landed)), "l"(policy)
                 : "memory");
}

// Lands in both blocks of a cluster of two, at the same place and on the same barrier.
__device__ inline void tma_load_3d_multicast(void *to, const void *map, int x, int y, int z,
                                             Barrier &landed) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
        "l"(map), "r"(x), "r"(y), "r"(z), "r"(shared_address(&landed)), "h"(uint16_t{3})
        : "memory");
}

// The same box, into L2.
__device__ inline void tma_prefetch_3d(const void *map, int x, int y, int z) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(map),
                 "r"(x), "r"(y), "r"(z)
                 : "memory");
}

__device__ inline void tma_store_3d(const void *from, const void *map, int x, int y, int z) {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(
            map),
        "r"(x), "r"(y), "r"(z), "r"(shared_address(from))
        : "memory");
}

__device__ inline void tma_commit_stores() {
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until this thread's committed stores have read their shared memory.
__device__ inline void tma_wait_for_stores() {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ inline void tma_load_4d(void *to, const void *map, int x, int y, int z, int w,
                                   Barrier &landed, uint64_t policy) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(to)),
        "l"(map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared_address(&landed)), "l"(policy)
        : "memory");
}

// The same box, into L2.
__device__ inline void tma_prefetch_4d(const void *map, int x, int y, int z, int w) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map),
                 "r"(x), "r"(y), "r"(z), "r"(w)
                 : "memory");
}

// One instruction. Given mad.wide, ptxas would take three.
__device__ inline uint64_t row_address(const void *base, uint32_t row, uint32_t stride) {
    uint64_t address;
    asm volatile("{ .reg .u32 low, high; mov.b64 {low, high}, %1; mad.lo.cc.u32 low, %2, %3, low; "
                 "madc.hi.u32 high, %2, %3, high; mov.b64 %0, {low, high}; }"
                 : "=l"(address)
                 : "l"(base), "r"(row), "r"(stride));
    return address;
}

// Copies `bytes`, 16 or 0, and fills the rest of 16 with zeros.
__device__ inline void cp_async_16(uint32_t to, uint64_t from, int bytes) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(bytes)
                 : "memory");
}

__device__ inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ inline void prefetch_line(const void *line) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

// Into L2. Both are multiples of 16.
__device__ inline void prefetch_bytes(const void *from, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Copies up to 4 bytes likewise, and leaves their sector in L1.
__device__ inline void cp_async_4(void *to, const void *from, int bytes = 4) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes)
                 : "memory");
}

__device__ inline uint32_t load_shared_16(uint32_t address) {
    uint32_t value;
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(value) : "r"(address));
    return value;
}

// For a value that one warp polls and another writes.
__device__ inline float load_shared(const float *from) {
    float value;
    asm volatile("ld.relaxed.cta.shared.f32 %0, [%1];"
                 : "=f"(value)
                 : "r"(shared_address(from))
                 : "memory");
    return value;
}

__device__ inline void store_shared(float *to, float value) {
    asm volatile("st.relaxed.cta.shared.f32 [%0], %1;" ::"r"(shared_address(to)), "f"(value)
                 : "memory");
}

// From L2 if `wanted`, or else zeros, without a branch.
__device__ inline uint4 load_16(bool wanted, const void *from) {
    uint4 v = {};
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%5]; }"
        : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
        : "r"(static_cast<int>(wanted)), "l"(from)
        : "memory");
    return v;
}

// Frees a 128-byte line of L2 without writing it to memory, which leaves its content undefined.
__device__ inline void discard_line(const void *line) {
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

// Stores at base + row * stride if `wanted`, without a branch.
__device__ inline void store_16(bool wanted, void *base, uint32_t row, uint32_t stride, uint4 v) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; "
                 "@p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(static_cast<int>(wanted)),
                 "l"(row_address(base, row, stride)), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
                 : "memory");
}

// Stores four 8 x 8 matrices; each lane names one row.
__device__ inline void stmatrix_x4(void *row, uint4 v) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(row)),
                 "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
                 : "memory");
}

// The same, each of them transposed.
__device__ inline void stmatrix_x4_trans(void *row, uint4 v) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(row)),
                 "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
                 : "memory");
}

// ---- Flags between blocks ----

__device__ inline void increment_release(int *counter) {
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ inline int load_acquire(const int *counter) {
    int value;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
    return value;
}

// ---- Registers ----

// Values that the compiler knows to be the same in every lane stay in uniform registers.
__device__ inline int uniform(int value) { return __shfl_sync(~0U, value, 0); }

// True in one lane. Unlike a test of the lane's index, it leaves uniform values uniform.
__device__ inline bool elect_one() {
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                 : "=r"(elected));
    return elected != 0;
}

template <int kCount> __device__ inline void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount> __device__ inline void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// a + b, with two values of T in each. It rounds as a sum in fp32 would be rounded.
template <typename T> __device__ inline uint32_t add_pairs(uint32_t a, uint32_t b) {
    if constexpr (std::is_same_v<T, bf16>) {
        asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
        asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    }
    return a;
}

template <typename T> __device__ inline uint32_t pack(float low, float high);

template <> __device__ inline uint32_t pack<bf16>(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <> __device__ inline uint32_t pack<f16>(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

} // namespace aw
