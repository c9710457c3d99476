/* Activation order: between a checkpoint's g_idx and the order of a packed matrix's columns. */
#ifndef AW_OPS_PACK_ORDER_H
#define AW_OPS_PACK_ORDER_H

#include "ops/operands.h"

/* Checks the forms of g_idx and order. `role` is that of the checkpoint's tensors. */
aw_status aw_add_order(aw_operands *operands, aw_int4_desc *desc, aw_role role);

/* Each checks the one tensor's values before it writes the other. Without an order, both only check
 * that any g_idx is plain. */
aw_status aw_order_from_groups(const aw_int4_desc *desc);
aw_status aw_groups_from_order(const aw_int4_desc *desc);

static inline int32_t *aw_order_at(const aw_int4_desc *desc, int64_t column) {
    return (int32_t *)desc->order.data + column * desc->order.stride[1];
}

#endif
