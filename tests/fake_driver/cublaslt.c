/* The stand-in's cuBLASLt entries. */
#include "blas_product.h"

#include <stdlib.h>
#include <string.h>

enum { ATTRIBUTES = 9, ALL_SCHEMES = 7, USUAL_ALIGNMENT = 256 };

struct cublasLtContext {
    fake_object object;
};

struct aw_lt_opaque_operation {
    uint64_t values[ATTRIBUTES];
    unsigned compute;
};

struct aw_lt_opaque_layout {
    uint64_t values[ATTRIBUTES];
    unsigned type;
    int64_t rows, columns, leading;
};

struct aw_lt_opaque_preference {
    uint64_t values[ATTRIBUTES];
};

size_t cublasLtGetVersion(void);
size_t cublasLtGetVersion(void) { return (size_t)fake_version(); }

aw_blas_result cublasLtCreate(aw_lt_handle *handle) {
    FAKE_TRY(fake_cublas.lt_create_result);
    return fake_create(sizeof **handle, handle) ? AW_CUBLAS_STATUS_ALLOC_FAILED : 0;
}

aw_blas_result cublasLtDestroy(aw_lt_handle handle) { return fake_destroy(handle); }

/* `descriptor` is the address of a pointer, which gets a copy of `first`. */
static aw_blas_result create(const char *call, void *descriptor, const void *first, size_t bytes) {
    void *made = card_step(call) ? NULL : malloc(bytes);
    if (!made) {
        return AW_CUBLAS_STATUS_ALLOC_FAILED;
    }
    memcpy(made, first, bytes);
    memcpy(descriptor, &made, sizeof made);
    fake_cublas.live_descriptors++;
    return AW_CUBLAS_STATUS_SUCCESS;
}

static aw_blas_result destroy(void *descriptor) {
    free(descriptor);
    fake_cublas.live_descriptors--;
    return AW_CUBLAS_STATUS_SUCCESS;
}

/* Each descriptor has one attribute of 8 bytes among those that we use. The rest have 4. */
static aw_blas_result set(const char *call, uint64_t *values, unsigned wide, unsigned attribute,
                          const void *value, size_t bytes) {
    if (attribute >= ATTRIBUTES || bytes != (attribute == wide ? 8 : 4)) {
        return AW_CUBLAS_STATUS_INVALID_VALUE;
    }
    values[attribute] = bytes == 8 ? *(const uint64_t *)value : *(const uint32_t *)value;
    return card_step(call) ? AW_CUBLAS_STATUS_INTERNAL_ERROR : AW_CUBLAS_STATUS_SUCCESS;
}

/* Before version 11 there is no scale argument, so it is not looked at. */
aw_blas_result cublasLtMatmulDescCreate(aw_lt_operation **operation, unsigned compute,
                                        unsigned scale) {
    const aw_dtype sum_type = fake_sum_type(compute);
    if (sum_type == AW_DTYPE_NONE || fake_flaw_of(__func__) == FLAW_NEWER_ABI ||
        (fake_cublas.major >= 11 &&
         scale != (sum_type == AW_F16 ? AW_CUDA_R_16F : AW_CUDA_R_32F))) {
        return AW_CUBLAS_STATUS_INVALID_VALUE;
    }
    const aw_lt_operation first = {.compute = compute};
    return create(__func__, operation, &first, sizeof first);
}

aw_blas_result cublasLtMatrixLayoutCreate(aw_lt_layout **layout, unsigned type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
    const aw_lt_layout first = {{[AW_CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT] = 1},
                                type,
                                (int64_t)rows,
                                (int64_t)columns,
                                leading};
    return create(__func__, layout, &first, sizeof first);
}

aw_blas_result cublasLtMatmulPreferenceCreate(aw_lt_preference **preference) {
    aw_lt_preference first = {{[AW_CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK] = ALL_SCHEMES}};
    for (int i = 0; i < 4; i++) {
        first.values[AW_CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i] = USUAL_ALIGNMENT;
    }
    return create(__func__, preference, &first, sizeof first);
}

aw_blas_result cublasLtMatmulDescSetAttribute(aw_lt_operation *operation, unsigned attribute,
                                              const void *value, size_t bytes) {
    return set(__func__, operation->values, AW_CUBLASLT_MATMUL_DESC_BIAS_POINTER, attribute, value,
               bytes);
}

aw_blas_result cublasLtMatrixLayoutSetAttribute(aw_lt_layout *layout, unsigned attribute,
                                                const void *value, size_t bytes) {
    return set(__func__, layout->values, AW_CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, attribute,
               value, bytes);
}

aw_blas_result cublasLtMatmulPreferenceSetAttribute(aw_lt_preference *preference,
                                                    unsigned attribute, const void *value,
                                                    size_t bytes) {
    return set(__func__, preference->values, AW_CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, attribute,
               value, bytes);
}

aw_blas_result cublasLtMatmulDescDestroy(aw_lt_operation *operation) { return destroy(operation); }
aw_blas_result cublasLtMatrixLayoutDestroy(aw_lt_layout *layout) { return destroy(layout); }
aw_blas_result cublasLtMatmulPreferenceDestroy(aw_lt_preference *preference) {
    return destroy(preference);
}

/* The algorithm takes every liberty that the preference leaves it: the four alignments come first,
 * and then the reduction schemes. */
aw_blas_result cublasLtMatmulAlgoGetHeuristic(aw_lt_handle handle, aw_lt_operation *operation,
                                              aw_lt_layout *a, aw_lt_layout *b, aw_lt_layout *c,
                                              aw_lt_layout *d, aw_lt_preference *preference,
                                              int wanted, aw_lt_suggestion *suggestions,
                                              int *found) {
    if (fake_owns(handle) || !operation || !a || !b || !c || !d || wanted < 1) {
        return AW_CUBLAS_STATUS_INVALID_VALUE;
    }
    uint64_t *choices = suggestions->algorithm.opaque;
    memcpy(choices, &preference->values[AW_CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES],
           4 * sizeof *choices);
    choices[4] = preference->values[AW_CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK];
    *found = fake_flaw_of(__func__) != FLAW_NO_ALGORITHM;
    return FAKE_BLAS_STEP();
}

static fake_matrix matrix_of(const void *data, const aw_lt_layout *layout, uint64_t op) {
    return (fake_matrix){data, layout->type, (unsigned)op, layout->leading,
                         (int64_t)layout->values[AW_CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET]};
}

static bool fits(const fake_product *p, const fake_matrix *matrix, const aw_lt_layout *layout,
                 int64_t rows, int64_t columns, uint64_t alignment) {
    const bool plain = matrix->op == AW_CUBLAS_OP_N;
    const int64_t stride_bytes = matrix->stride * (matrix->type == AW_CUDA_R_32F ? 4 : 2);
    return layout->rows == (plain ? rows : columns) &&
           layout->columns == (plain ? columns : rows) &&
           (int64_t)layout->values[AW_CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT] == p->batch &&
           ((uintptr_t)matrix->data | (uint64_t)stride_bytes) % alignment == 0;
}

aw_blas_result cublasLtMatmul(aw_lt_handle handle, aw_lt_operation *operation, const void *alpha,
                              const void *a, aw_lt_layout *a_layout, const void *b,
                              aw_lt_layout *b_layout, const void *beta, const void *c,
                              aw_lt_layout *c_layout, void *d, aw_lt_layout *d_layout,
                              const aw_lt_algorithm *algorithm, void *workspace,
                              size_t workspace_bytes, aw_cu_stream stream) {
    const uint64_t *settings = operation->values;
    static const aw_lt_algorithm cautious = {{1, 1, 1, 1}};
    const uint64_t *choices = (algorithm ? algorithm : &cautious)->opaque;
    const fake_product p = {
        .m = d_layout->rows,
        .n = d_layout->columns,
        .k = settings[AW_CUBLASLT_MATMUL_DESC_TRANSA] ? a_layout->rows : a_layout->columns,
        .batch = (int64_t)d_layout->values[AW_CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT],
        .a = matrix_of(a, a_layout, settings[AW_CUBLASLT_MATMUL_DESC_TRANSA]),
        .b = matrix_of(b, b_layout, settings[AW_CUBLASLT_MATMUL_DESC_TRANSB]),
        .c = matrix_of(d, d_layout, AW_CUBLAS_OP_N),
        .compute = operation->compute,
        .narrow_partial_sums = choices[4] & ~(uint64_t)AW_CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
        .epilogue = (unsigned)settings[AW_CUBLASLT_MATMUL_DESC_EPILOGUE],
        .bias = (const void *)(uintptr_t)settings[AW_CUBLASLT_MATMUL_DESC_BIAS_POINTER],
    };
    if (fake_owns(handle) || c != d || c_layout != d_layout ||
        !fits(&p, &p.a, a_layout, p.m, p.k, choices[0]) ||
        !fits(&p, &p.b, b_layout, p.k, p.n, choices[1]) ||
        !fits(&p, &p.c, d_layout, p.m, p.n, choices[2] | choices[3])) {
        return AW_CUBLAS_STATUS_INVALID_VALUE;
    }
    return fake_multiply(__func__, &p, alpha, beta, workspace, workspace_bytes, stream);
}
