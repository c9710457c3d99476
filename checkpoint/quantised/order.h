/* The activation order of a matrix, from its g_idx. A function that returns false has printed why.
 */
#ifndef AW_CHECKPOINT_QUANTISED_ORDER_H
#define AW_CHECKPOINT_QUANTISED_ORDER_H

#include "checkpoint/safetensors.h"
#include "schemes.h"

typedef struct column_groups {
    const stored_tensor *g_idx; /* int32 [columns], or NULL for the plain order */
    int64_t columns;
    int64_t size; /* of each group but the last, or WHOLE_SIDE */
} column_groups;

/* Writes the columns, sorted by group as aw_int4_pack sorts them. */
bool load_order(column_groups stored, int32_t *order);

/* Whether two matrices of one width have the same order. */
bool compare_orders(column_groups one, column_groups other, bool *same);

#endif
