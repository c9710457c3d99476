// Routing: one warp a token. For the whole block it also takes the shared expert's gate logit.
#include "common/dots.cuh"
#include "common/scoring.cuh"
#include "portable/route/args.h"

namespace aw {

// T is the type of x, which only the gate logit reads. Any router but a plain one needs more
// registers, and so has entry points of its own. clang would find that code too long to inline.
template <typename T, bool kAny = false>
__device__ inline __attribute__((always_inline)) void route(const aw_route_args &args) {
    pdl_wait();
    pdl_launch_dependents();
    const aw_routes &routes = args.routes;
    const int token = blockIdx.x * kBlockWarps + warp_index();
    if (token >= routes.tokens) {
        return;
    }
    const auto emit = [&](int slot, int id, float weight) {
        store_route(routes.ids, routes.weights, token, slot, id, weight);
        store_route(args.ids_copy, args.weights_copy, token, slot, id, weight);
    };
    if constexpr (kAny) {
        choose_routes(args.scoring, args.logits, token, routes, emit);
    } else {
        route_plainly(args.scoring, args.logits, token, routes, emit);
    }
    if (args.shared_gate.data != nullptr) {
        float logit[1];
        warp_dots<T, 1>(args.shared_gate, element<T>(args.shared_gate, 0, 0), args.x,
                        {element<T>(args.x, token, 0)}, args.hidden, logit);
        if (lane_index() == 0) {
            args.gate_logits[token] = logit[0];
        }
    }
}

template <typename T>
__device__ inline __attribute__((always_inline)) void any_route(const aw_route_args &args) {
    route<T, true>(args);
}

} // namespace aw

AW_ENTRY_PER_TYPE(route, aw_route_args, 4)
AW_ENTRY_PER_TYPE(any_route, aw_route_args, 2)
