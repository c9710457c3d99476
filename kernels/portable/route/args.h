/* The entry points and arguments of route.cu. */
#ifndef AW_PORTABLE_ROUTE_ARGS_H
#define AW_PORTABLE_ROUTE_ARGS_H

#include "common/args.h"

#define AW_ENTRIES_route(X) AW_PER_TYPE(X, route, route) AW_PER_TYPE(X, route, any_route)

typedef struct aw_route_args {
    aw_view logits;   /* [tokens, global_experts] */
    aw_routes routes; /* ids and weights are written */
    aw_view ids_copy, weights_copy;
    aw_view x, shared_gate; /* optional: gate_logits[t] = x[t] . shared_gate */
    float *gate_logits;
    int32_t hidden;
    aw_scoring scoring;
} aw_route_args;

#endif
