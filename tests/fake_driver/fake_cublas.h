/* What tests see of the stand-ins for the vendor's libraries, beside the fake driver or the
 * simulated one. They compute on the host, play any version, refuse what that version would, and go
 * wrong where the real ones may. */
#ifndef TESTS_FAKE_CUBLAS_H
#define TESTS_FAKE_CUBLAS_H

#include <stdbool.h>

/* X(name) gives the constant FLAW_<name>. */
#define FAKE_FLAWS(X)                                                                              \
    X(NONE)                                                                                        \
    X(RELU_DROPS_NAN)                                                                              \
    X(ROUGH_GELU)          /* its tanh has 11 bits */                                              \
    X(LATE_BIAS)           /* added to a rounded product */                                        \
    X(NARROW_PARTIAL_SUMS) /* even where they are forbidden */                                     \
    X(NARROW_SUMS)         /* in the factors' type */                                              \
    X(NARROW_OUTPUT)       /* an fp32 one passes through the factors' type */                      \
    X(WRONG_FP32)          /* one element is off by 1 */                                           \
    X(WRONG_FP16)                                                                                  \
    X(WRONG_BF16)                                                                                  \
    X(WRONG_NN)                                                                                    \
    X(WRONG_TT)                                                                                    \
    X(WRONG_NT)                                                                                    \
    X(NO_KERNELS)                                                                                  \
    X(NO_BF16) /* it has another number for the type */                                            \
    X(IGNORES_ALPHA)                                                                               \
    X(IGNORES_BETA)                                                                                \
    X(IGNORES_BATCH)                                                                               \
    X(DROPS_ODD_TERMS) /* those after the last multiple of 8 */                                    \
    X(WRITES_ODD_GAPS) /* after a column whose length is no multiple of 8 */                       \
    X(HALF_AS_WIDE)    /* it goes wrong beyond 65536 already */                                    \
    X(NO_ALGORITHM)    /* cuBLASLt suggests none */                                                \
    X(NEWER_ABI)       /* CoreX's cuBLASLt takes version 11's arguments, and cuinfer is 8.6.5 */   \
    X(FAULTS_IF_ODD)   /* cuinfer then breaks the simulated context */

#define FAKE_FLAW(name) FLAW_##name,
typedef enum fake_flaw { FAKE_FLAWS(FAKE_FLAW) FLAW_COUNT } fake_flaw;
#undef FAKE_FLAW

typedef struct fake_cublas_state {
    /* Settings. */
    int major, minor;
    bool corex;     /* it has bf16, spoils wide outputs and cannot be captured */
    bool simulated; /* it refuses a product that is too long to compute, instead of skipping it */
    bool (*on_another_device)(void); /* where the library's runtime has a current one of its own */
    unsigned create_result, lt_create_result;
    fake_flaw flaw;
    const char *flawed; /* only the functions whose names start with this have it */

    /* The latest product. */
    bool used_tf32;
    const void *workspace;
    _Atomic int live_descriptors;
} fake_cublas_state;

#define FAKE_CUBLAS_DEFAULTS                                                                       \
    { .major = 13, .minor = 1, .flawed = "" }

/* Tests find it with dlsym, or link to it. */
extern fake_cublas_state fake_cublas;

#endif
