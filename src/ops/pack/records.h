/* What the packers of int4 and FP4 share. */
#ifndef AW_OPS_PACK_RECORDS_H
#define AW_OPS_PACK_RECORDS_H

#include "core/status.h"
#include "ops/weight_operands.h"

typedef struct aw_side {
    int64_t size;
    const char *meaning;
} aw_side;

static inline aw_status aw_add_matrix(aw_operands *operands, const char *name, aw_tensor *tensor,
                                      aw_role role, unsigned types, aw_side rows, aw_side columns) {
    AW_TRY(aw_add_operand(operands, name, tensor, role, 2, types));
    AW_TRY(aw_expect_size(name, tensor, 0, rows.size, rows.meaning));
    return aw_expect_size(name, tensor, 1, columns.size, columns.meaning);
}

/* `role` is that of the checkpoint's tensors. */
static inline aw_status aw_add_packed(aw_operands *operands, aw_tensor *packed, aw_role role,
                                      unsigned types) {
    AW_TRY(aw_check_form("packed", packed, 2, types));
    return aw_add_weight(operands, "packed", packed, role == AW_INPUT ? AW_OUTPUT : AW_INPUT, 2,
                         AW_BF16);
}

/* Of a matrix that aw_add_packed has checked. */
static inline char *aw_record_at(const aw_tensor *packed, int64_t row_tile, int64_t index) {
    return (char *)packed->data + row_tile * AW_ROW_TILE * packed->stride[0] +
           index * AW_RECORD_BYTES(packed->dtype);
}

#endif
