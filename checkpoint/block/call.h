/* A block's layout as the library's descriptors. weights is its buffer, or NULL. */
#ifndef AW_CHECKPOINT_BLOCK_CALL_H
#define AW_CHECKPOINT_BLOCK_CALL_H

#include "layout.h"

aw_tensor part_in(const set_layout *set, block_part part, char *weights);

/* The descriptors that a call points to. They must last as long as it does. */
typedef struct call_rules {
    aw_router_desc routing;
    aw_mlp_desc mlp;
} call_rules;

/* The first set's call, without its tokens and outputs. */
aw_moe_desc describe_weights(const block_layout *layout, char *weights, call_rules *rules);

/* Gives a call this set's routed experts, in place of those that it has. */
void take_experts(const set_layout *set, char *weights, aw_moe_desc *call);

#endif
