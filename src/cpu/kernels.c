/* Two kernels for each instruction set: one for the MoE operations, and one for products. */
#include "cpu/kernels.h"

#include "core/product.h"
#include "cpu/activation.h"
#include "cpu/moe.h"
#include "cpu/product.h"
#include "cpu/sets.h"
#include "dispatch/cards.h"

#include <math.h>

typedef struct set {
    const aw_loops *loops;
    unsigned needs;
    const char *absent;
    const double *rate;
} set;

static const set plain = {&aw_plain_loops, 0, NULL, &aw_cpu_core.plain};
static const set avx2 = {&aw_avx2_loops, AW_CPU_AVX2, "this processor lacks AVX2",
                         &aw_cpu_core.avx2};
static const set avx512 = {&aw_avx512_loops, AW_CPU_AVX512, "this processor lacks AVX-512",
                           &aw_cpu_core.avx512};
static const set avx512_bf16 = {&aw_avx512_bf16_loops, AW_CPU_AVX512_BF16,
                                "this processor lacks AVX-512's bf16 instructions",
                                &aw_cpu_core.avx512_bf16};

static const char *refusal_of(const set *own, const aw_device_props *props, aw_dtype dtype) {
    if ((props->cpu_sets & own->needs) != own->needs) {
        return own->absent;
    }
    if (!own->loops->stage) {
        return "this build's compiler lacked its instructions";
    }
    return own->loops->general && dtype != AW_BF16 ? "it takes only bf16" : NULL;
}

static double rate_of(const set *own, const aw_device_props *props) {
    const bool quick = own == &avx512_bf16 && props->cpu_sets & AW_CPU_QUICK_BF16;
    return *own->rate * (quick ? aw_cpu_core.quick_bf16_gain : 1) * props->processors;
}

static double cost_of(const set *own, const aw_device_props *props, const aw_problem *p) {
    const aw_product *q = &p->product;
    const int read = aw_cpu_core.read_as_tokens;
    if (aw_is_product(p)) {
        const double passes = p->op == AW_OP_GROUPED
                                  ? (double)(q->m + read * aw_min(q->m, q->batch))
                                  : (double)q->batch * (double)(q->m + read);
        return passes * (double)q->n * ((double)q->k + 1) / rate_of(own, props);
    }
    const int64_t routes = p->tokens * p->top_k;
    const double rows = (double)(routes + read * aw_min(routes, p->experts)) * (double)p->width +
                        (double)(p->tokens + read) * (double)p->shared_width;
    return aw_matrix_count(&p->routed) * rows * (double)p->hidden / rate_of(own, props);
}

const aw_loops *aw_fastest_loops(const aw_device_props *props, aw_dtype dtype) {
    const set *const sets[] = {&avx2, &avx512, &avx512_bf16};
    const set *best = &plain;
    for (size_t i = 0; i < sizeof sets / sizeof sets[0]; i++) {
        if (!refusal_of(sets[i], props, dtype) && rate_of(sets[i], props) > rate_of(best, props)) {
            best = sets[i];
        }
    }
    return best->loops;
}

#define CPU_KERNEL(kind, own, own_order, own_ops, workspace)                                       \
    const aw_kernel aw_##kind##_cpu_##own = {                                                      \
        .name = #kind "_cpu_" #own,                                                                \
        .ops = (own_ops),                                                                          \
        .caps = {.formats = AW_CPU_FORMATS,                                                        \
                 .activations = AW_CPU_ACTIVATIONS,                                                \
                 .scores = AW_CPU_SCORES,                                                          \
                 .order = (own_order)},                                                            \
        .device = AW_DEVICE_CPU,                                                                   \
        .tile = {.m = AW_STREAMED_ROWS / 2, .n = AW_FEATURE_STEP, .k = 2 * AW_RUN_TERMS},          \
        .refusal = own##_refusal,                                                                  \
        .cost = own##_cost,                                                                        \
        .workspace_bytes = (workspace),                                                            \
        .launch = own##_launch}

#define DEFINE_KERNELS(own, order)                                                                 \
    static const char *own##_refusal(const aw_device_props *props, const aw_problem *problem) {    \
        return refusal_of(&(own), props, problem->dtype);                                          \
    }                                                                                              \
    static double own##_cost(const aw_device_props *props, const aw_problem *problem) {            \
        return cost_of(&(own), props, problem);                                                    \
    }                                                                                              \
    static aw_status own##_launch(void *pool, const aw_problem *problem, void *workspace,          \
                                  aw_stream stream) {                                              \
        (void)stream;                                                                              \
        return aw_is_product(problem) ? aw_cpu_product(pool, (own).loops, problem)                 \
                                      : aw_cpu_moe(pool, (own).loops, problem, workspace);         \
    }                                                                                              \
    CPU_KERNEL(moe, own, order, AW_OP_EXPERTS | AW_OP_MOE, aw_cpu_moe_workspace);                  \
    CPU_KERNEL(product, own, order, AW_OP_DENSE | AW_OP_GROUPED, aw_needs_no_workspace)

DEFINE_KERNELS(plain, AW_CPU_PLAIN_ORDER);
DEFINE_KERNELS(avx2, AW_CPU_AVX2_ORDER);
DEFINE_KERNELS(avx512, AW_CPU_AVX512_ORDER);
DEFINE_KERNELS(avx512_bf16, AW_CPU_AVX512_BF16_ORDER);
