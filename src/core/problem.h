/* A call as the kernels are given it. */
#ifndef AW_CORE_PROBLEM_H
#define AW_CORE_PROBLEM_H

#include "core/scoring.h"
#include "core/weights.h"

typedef enum aw_op {
    AW_OP_ROUTE = 1,
    AW_OP_EXPERTS = 2,
    AW_OP_MOE = 4,
    AW_OP_DENSE = 8, /* GEMM, GEMV and linear, batched or not */
    AW_OP_GROUPED = 16
} aw_op;

/* y[b] = activation(alpha x[b] w[b]^T + beta y[b] + bias), with x [m, k], w [n, k] and y [m, n].
 *
 * When a kernel sees one, batch, m and n are from 1 to 2^30 - 1, and y has fewer than 2^40
 * elements. k is any size from 0 on, and is 0 wherever the caller's alpha was; alpha is then 1, and
 * the factors' data may be NULL. For AW_OP_GROUPED, `batch` counts the groups and only w has a
 * batch stride; alpha is 1, and there is no beta, bias or activation. Only w can be
 * quantised, and then k is above 0, x has 16 bits, and nothing lies behind pointers. */
typedef struct aw_product {
    int64_t batch, m, n, k;
    aw_matrices_view x, w, y;
    aw_tensor bias, offsets; /* all zeros if absent */
    bool zero_rest;          /* as in aw_grouped_desc */
    float alpha, beta;
    aw_activation activation;
    bool allow_tf32;
} aw_product;

typedef struct aw_router {
    aw_weight weight; /* that makes the logits, in the whole block; it may be fp32 */
    aw_tensor x;      /* what it reads: the block's x, or router_x */
    bool has_own_x;
    aw_scoring scoring;
} aw_router;

/* A validated call. Tensors are as in the public descriptors, and an absent one is all zeros. The
 * stride of a dimension of size 1 is set to that of a dense layout. When a kernel sees a problem,
 * tokens, hidden, width, experts, global_experts and top_k are at least 1 where the operation has
 * them, and each of these sizes and tokens * (top_k + 1) is below 2^30. */
typedef struct aw_problem {
    aw_op op;
    aw_dtype dtype;         /* of x, or of the logits when routing */
    int64_t tokens;         /* T */
    int64_t hidden;         /* H */
    int64_t width;          /* I */
    int64_t shared_width;   /* S; 0 without a shared expert */
    int64_t experts;        /* E */
    int64_t global_experts; /* G */
    int64_t top_k;          /* k */
    bool constant_weights;
    bool invariant;           /* the kernel must keep to its aw_sum_order */
    const aw_norm_desc *norm; /* NULL, or one that the kernel fuses: it has yet to write x */
    aw_fp8_desc fp8;          /* all zeros unless a kernel may round the activations */
    aw_product product;       /* the dense and grouped operations use no field below this */
    aw_tensor logits;
    aw_tensor x, y;
    aw_tensor ids, weights; /* inputs of AW_OP_EXPERTS, outputs of the others */
    aw_tensor expert_map;
    aw_router router;
    aw_mlp routed, shared;
    aw_weight shared_gate;
} aw_problem;

static inline bool aw_is_product(const aw_problem *problem) {
    return problem->op == AW_OP_DENSE || problem->op == AW_OP_GROUPED;
}

static inline bool aw_allows_fp8(const aw_problem *problem) { return problem->fp8.struct_size > 0; }

static inline aw_weight aw_weight_of_product(const aw_product *p) {
    return (aw_weight){p->w, p->batch, p->n, p->k};
}

/* A product's weights, or the routed experts' gate. */
static inline const aw_matrices_view *aw_main_weights(const aw_problem *p) {
    return aw_is_product(p) ? &p->product.w : &p->routed.gate.view;
}

static inline aw_dtype aw_weight_dtype(const aw_problem *p) { return aw_main_weights(p)->dtype; }

/* Bit 1 << format for each of its quantised formats. */
unsigned aw_formats_in(const aw_problem *problem);

/* The format of its main weights, or their type. NULL unless some weights are quantised. */
const char *aw_format_label(const aw_problem *problem);

/* Leaves only tokens first to first + count - 1. Strides stay, even for a single token, so that a
 * kernel that accepted them still does. */
void aw_narrow_to_tokens(aw_problem *problem, int64_t first, int64_t count);

#endif
