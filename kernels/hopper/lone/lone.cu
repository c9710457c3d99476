// The products of a lone token: a linear layer, and the MoE block's router, gate-up and down. Each
// takes only microseconds, and all that follows its wait for the previous kernel runs once, from
// cold caches. So that path is kept to a few hundred instructions.
//
// A tile is 16 of N, or for gate-up the gate and up rows of 8. The kernels are persistent, with
// warp specialisation:
//
//   warp 0      the producer: finds the experts, and fetches weights by TMA (producer.cuh)
//   warp 1      the finisher: adds each tile's partial sums, and runs the epilogue (finisher.cuh)
//   consumers   bring in the inputs (inputs.cuh), and share each tile by split-K (consumer.cuh),
//               a run of K at a time (run.cuh)
//
// A block of down ends with the weighted sum of its columns, so no route's output reaches memory.
// Under PDL (programmatic dependent launch), each kernel starts while the one before runs, and
// fetches the weights that it knows to be final. No block waits for another. What lies past the end
// of N or K reads as zero.
#include "hopper/lone/consumer.cuh"
#include "hopper/lone/finisher.cuh"
#include "hopper/lone/producer.cuh"

namespace aw {

template <typename T, Format kFormat, Kind kKind>
__device__ __forceinline__ void lone(const aw_lone_args &args) {
    const Block block(args);
    const int warp = uniform(warp_index());
    // Tests of equality would become a table of jumps, and a miss of the constant cache.
    if (warp >= AW_LONE_HELPERS) {
        block.init_barriers(warp - AW_LONE_HELPERS);
        Consumer<T, kKind, kFormat>(block, warp - AW_LONE_HELPERS).run();
    } else if (uniform(warp % 2)) {
        Finisher<T, kKind>(block).run();
    } else {
        Producer<kKind, kFormat>(block).run();
    }
}

} // namespace aw

// Any two of the kernels must fit an SM together.
#define AW_LONE_ENTRY(name, T, format, kind)                                                       \
    extern "C" __global__ void __launch_bounds__(AW_LONE_THREADS, 2)                               \
        name(const __grid_constant__ aw_lone_args args) {                                          \
        aw::lone<T, format, aw::kind>(args);                                                       \
    }

#define AW_LONE_ENTRIES(name, kind)                                                                \
    AW_FOR_TYPES(AW_LONE_ENTRY, name, kPlain, kind)                                                \
    AW_FOR_TYPES(AW_LONE_ENTRY, name##_fp8, kFp8, kind)                                            \
    AW_FOR_TYPES(AW_LONE_ENTRY, name##_int8, kInt8, kind)                                          \
    AW_FOR_TYPES(AW_LONE_ENTRY, name##_int4, kInt4, kind)                                          \
    AW_FOR_FP4(AW_LONE_ENTRY, name, kind)

AW_LONE_ENTRIES(lone_linear, kLinear)
AW_FOR_TYPES(AW_LONE_ENTRY, lone_router, kPlain, kRouter)
AW_LONE_ENTRIES(lone_gate_up, kGateUp)
AW_LONE_ENTRIES(lone_down, kDown)
