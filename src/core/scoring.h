/* How a token's logits become its routes, in plain C that the kernels include too. Each back end
 * has one function for it, cpu/route.c and common/scoring.cuh, which is given this struct whole. */
#ifndef AW_CORE_SCORING_H
#define AW_CORE_SCORING_H

#include "core/layouts.h"

/* As aw_router_desc, with its defaults filled in. */
typedef struct aw_scoring {
    aw_floats logit_bias, selection_bias, expert_scales;
    int32_t score; /* an aw_score */
    int32_t renormalize;
    int32_t bias_on_logits;                /* only with a selection bias */
    int32_t groups, top_groups, group_top; /* one group, unless some are left out */
    int32_t logits_dtype, scores_dtype;
    int32_t sums_dtype; /* to which the sums that rank experts and groups are rounded, or none */
    float scale, epsilon, softcap, jitter;
    int32_t plain; /* nonzero: a softmax, with no options but renormalize and logits_dtype */
    int32_t plain_after_bias; /* the same, but that it may have a logit_bias */
} aw_scoring;

/* What each of those functions computes, for the aw_caps of the kernels that call it. */
#define AW_CPU_SCORES                                                                              \
    (1U << AW_SOFTMAX | 1U << AW_SIGMOID | 1U << AW_SQRT_SOFTPLUS | 1U << AW_SPARSE_MIXER)
#define AW_GPU_SCORES                                                                              \
    (1U << AW_SOFTMAX | 1U << AW_SIGMOID | 1U << AW_SQRT_SOFTPLUS | 1U << AW_SPARSE_MIXER)

/* Above this a softplus is its argument, to fp32's precision. */
#define AW_SOFTPLUS_KNEE 20.0F

#endif
