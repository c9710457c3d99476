/* The products that the gemm suite times, and the classes that it sums them up by. */
#ifndef CLI_BENCH_GEMM_CASES_H
#define CLI_BENCH_GEMM_CASES_H

#include "options.h"

/* X(constant, name, what it holds). */
#define GEMM_CLASSES(X)                                                                            \
    X(GEMM_DECODE, "decode", "layers, M up to 16")                                                 \
    X(GEMM_MEDIUM, "medium", "layers, M from 17 to 1023")                                          \
    X(GEMM_LARGE, "large", "layers from M = 1024, aligned 16-bit squares")                         \
    X(GEMM_UNALIGNED, "unaligned", "4095 cubed, 16-bit")                                           \
    X(GEMM_TRANSPOSED, "transposed", "nn, tn and tt, at 4096 cubed and M = 1")                     \
    X(GEMM_FP32, "fp32", "4096 cubed, without TF32")                                               \
    X(GEMM_FP32_REST, "fp32-rest", "the other fp32 squares")                                       \
    X(GEMM_BATCHED, "batched", "strided batches")

#define GEMM_CLASS_CONSTANT(constant, name, words) constant,
typedef enum gemm_class { GEMM_CLASSES(GEMM_CLASS_CONSTANT) GEMM_CLASS_COUNT } gemm_class;
#undef GEMM_CLASS_CONSTANT

extern const char *const gemm_class_names[GEMM_CLASS_COUNT];
extern const char *const gemm_class_words[GEMM_CLASS_COUNT];

typedef aw_status (*gemm_visitor)(void *user, const product_shape *shape, gemm_class class);

/* Visits each product that the options ask for, until a visit fails. */
aw_status visit_gemm_cases(const bench_options *options, bool on_gpu, gemm_visitor visit,
                           void *user);

#endif
