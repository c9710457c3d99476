/* The checks that every operation makes on its tensors. */
#ifndef AW_OPS_OPERANDS_H
#define AW_OPS_OPERANDS_H

#include "core/problem.h"

/* Sets of element types. */
#define AW_TYPE(dtype) (1U << (dtype))
#define AW_FLOATS (AW_TYPE(AW_F32) | AW_TYPE(AW_F16) | AW_TYPE(AW_BF16))
#define AW_INTEGERS (AW_TYPE(AW_I32) | AW_TYPE(AW_I64))

typedef enum aw_role {
    AW_INPUT,
    AW_OUTPUT,
    AW_UNREAD /* an input that this call ignores: its data may be NULL, and it is not listed */
} aw_role;

typedef struct aw_operand {
    const char *name;
    const aw_tensor *tensor;
    aw_role role;
    int64_t span; /* bytes from the first element to the end of the last; above 0 */
} aw_operand;

enum { AW_MAX_OPERANDS = 40 }; /* more than the whole block has */

/* The tensors of one call that hold elements. */
typedef struct aw_operands {
    bool sizes_only; /* a size query, in which data may be NULL */
    int count;
    aw_operand items[AW_MAX_OPERANDS];
} aw_operands;

typedef enum aw_effect {
    AW_RUNS_KERNEL,
    AW_WRITES_NOTHING, /* no output has an element, but for the norm's */
    AW_CLEARS_Y        /* every sum is empty */
} aw_effect;

/* The operands point into the call, so it is never copied. */
typedef struct aw_call {
    aw_problem problem;
    aw_tensor x, w, w_scales, y; /* a product's operands as the caller holds them */
    aw_moe_desc block;           /* likewise, the weights of aw_moe or aw_experts */
    aw_router_desc routing;
    aw_mlp_desc mlp;
    aw_norm_desc norm; /* checked; its y is absent if the call has none */
    aw_operands operands;
    aw_effect effect;
} aw_call;

/* Checks a tensor by itself, gives its dimensions of size 1 their dense strides, and lists it. The
 * tensor must outlive the list. */
aw_status aw_add_operand(aw_operands *operands, const char *name, aw_tensor *tensor, aw_role role,
                         int rank, unsigned types);

/* The first of those checks: the type and the rank, and that no size or stride is negative. */
aw_status aw_check_form(const char *name, const aw_tensor *tensor, int rank, unsigned types);

/* Refuses a well-formed view with elements that its `bytes` cannot hold, wherever its data is. */
aw_status aw_check_extent(const char *name, const aw_tensor *tensor);

/* Whether an optional tensor is given. One that is not becomes all zeros. */
bool aw_is_given(aw_tensor *tensor);

/* Whether two checked tensors are one view of one matrix. */
bool aw_is_same_matrix(const aw_tensor *a, const aw_tensor *b);

/* `source` says where the size comes from, as in "H, from x". */
aw_status aw_expect_size(const char *name, const aw_tensor *tensor, int dimension, int64_t size,
                         const char *source);

/* Refuses an output or a workspace that overlaps another operand, except where a step of the call,
 * if there is one, may work in place. Slices of one wider tensor are told apart. Views that
 * interleave with no stride in common are taken to overlap. */
aw_status aw_check_overlaps(const aw_operands *operands, const aw_call *call, const void *workspace,
                            int64_t workspace_bytes);

#endif
