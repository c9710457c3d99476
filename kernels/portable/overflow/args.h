/* The entry points and arguments of overflow.cu. */
#ifndef AW_PORTABLE_OVERFLOW_ARGS_H
#define AW_PORTABLE_OVERFLOW_ARGS_H

#include "common/args.h"

#define AW_ENTRIES_overflow(X) X(overflow, redo_overflow_f16)

typedef struct aw_expert_weights {
    aw_weight_stack gate, up, down;
    aw_gating gating;
    aw_floats down_bias;
    int32_t width; /* 0 for a shared expert that is absent */
} aw_expert_weights;

/* Mends the tokens of `result` that overflowed in fp16, and copies it to y if that is elsewhere. */
typedef struct aw_overflow_args {
    aw_routes routes;
    aw_view x, result, y;
    aw_expert_weights routed, shared;
    const float *gate_logits; /* NULL if the shared expert has no gate */
    int32_t hidden;
} aw_overflow_args;

#endif
