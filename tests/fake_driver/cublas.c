/* The stand-in's cuBLAS entries. With FAKE_COREX it is that SDK's file, which has no workspace. */
#include "blas_product.h"

#include <pthread.h>
#include <sched.h>

struct cublasContext {
    fake_object object;
    unsigned math_mode;
    aw_cu_stream stream;
    pthread_t stream_setter;
    void *workspace;
    size_t workspace_bytes;
};

aw_blas_result cublasGetProperty(unsigned property, int *value) {
    const int parts[] = {fake_cublas.major, fake_cublas.minor, 3};
    if (property > AW_PATCH_LEVEL) {
        return AW_CUBLAS_STATUS_INVALID_VALUE;
    }
    *value = parts[property];
    return FAKE_BLAS_STEP();
}

aw_blas_result cublasGetVersion_v2(aw_blas_handle handle, int *version);
aw_blas_result cublasGetVersion_v2(aw_blas_handle handle, int *version) {
    (void)handle;
    *version = fake_version();
    return FAKE_BLAS_STEP();
}

aw_blas_result cublasCreate_v2(aw_blas_handle *handle) {
    FAKE_TRY(fake_cublas.create_result);
    if (fake_cublas.corex != FAKE_COREX) {
        return AW_CUBLAS_STATUS_ARCH_MISMATCH;
    }
    if (fake_create(sizeof **handle, handle)) {
        return AW_CUBLAS_STATUS_ALLOC_FAILED;
    }
    (*handle)->stream_setter = pthread_self();
    return AW_CUBLAS_STATUS_SUCCESS;
}

aw_blas_result cublasDestroy_v2(aw_blas_handle handle) { return fake_destroy(handle); }

aw_blas_result cublasSetStream_v2(aw_blas_handle handle, aw_cu_stream stream) {
    handle->stream = stream;
    handle->stream_setter = pthread_self();
    handle->workspace = NULL;
    sched_yield(); /* so that another thread gets in between, if it can */
    return fake_owns(handle) ? AW_CUBLAS_STATUS_NOT_INITIALIZED : FAKE_BLAS_STEP();
}

#if !FAKE_COREX
aw_blas_result cublasSetWorkspace_v2(aw_blas_handle handle, void *workspace, size_t bytes) {
    handle->workspace = workspace;
    handle->workspace_bytes = bytes;
    return FAKE_BLAS_STEP();
}
#endif

aw_blas_result cublasSetMathMode(aw_blas_handle handle, unsigned mode) {
    handle->math_mode = mode;
    return fake_cublas.major < 11 && mode > 1 ? AW_CUBLAS_STATUS_INVALID_VALUE : FAKE_BLAS_STEP();
}

static aw_blas_result submit(const char *name, aw_blas_handle handle, fake_product p,
                             const void *alpha, const void *beta, int algorithm) {
    if (!pthread_equal(handle->stream_setter, pthread_self())) {
        return AW_CUBLAS_STATUS_INTERNAL_ERROR;
    }
    const bool modern = fake_cublas.major >= 11;
    p.narrow_partial_sums =
        modern && !(handle->math_mode & AW_CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
    p.fp16_factors = !modern && algorithm == AW_CUBLAS_GEMM_DEFAULT_TENSOR_OP;
    return fake_multiply(name, &p, alpha, beta, handle->workspace, handle->workspace_bytes,
                         handle->stream);
}

aw_blas_result cublasGemmStridedBatchedEx(aw_blas_handle handle, unsigned a_op, unsigned b_op,
                                          int m, int n, int k, const void *alpha, const void *a,
                                          unsigned a_type, int lda, long long a_stride,
                                          const void *b, unsigned b_type, int ldb,
                                          long long b_stride, const void *beta, void *c,
                                          unsigned c_type, int ldc, long long c_stride, int batch,
                                          unsigned compute, int algorithm) {
    const fake_product p = {m,
                            n,
                            k,
                            batch,
                            {a, a_type, a_op, lda, a_stride},
                            {b, b_type, b_op, ldb, b_stride},
                            {c, c_type, AW_CUBLAS_OP_N, ldc, c_stride},
                            .compute = compute};
    return submit(__func__, handle, p, alpha, beta, algorithm);
}

aw_blas_result cublasGemmEx(aw_blas_handle handle, unsigned a_op, unsigned b_op, int m, int n,
                            int k, const void *alpha, const void *a, unsigned a_type, int lda,
                            const void *b, unsigned b_type, int ldb, const void *beta, void *c,
                            unsigned c_type, int ldc, unsigned compute, int algorithm) {
    const fake_product p = {m,
                            n,
                            k,
                            1,
                            {a, a_type, a_op, lda, 0},
                            {b, b_type, b_op, ldb, 0},
                            {c, c_type, AW_CUBLAS_OP_N, ldc, 0},
                            .compute = compute};
    return submit(__func__, handle, p, alpha, beta, algorithm);
}

aw_blas_result cublasGemmBatchedEx(aw_blas_handle handle, unsigned a_op, unsigned b_op, int m,
                                   int n, int k, const void *alpha, const void *const *a,
                                   unsigned a_type, int lda, const void *const *b, unsigned b_type,
                                   int ldb, const void *beta, void *const *c, unsigned c_type,
                                   int ldc, int batch, unsigned compute, int algorithm) {
    const fake_product p = {m,
                            n,
                            k,
                            batch,
                            {a, a_type, a_op, lda, 0},
                            {b, b_type, b_op, ldb, 0},
                            {c, c_type, AW_CUBLAS_OP_N, ldc, 0},
                            .compute = compute,
                            .pointers = true};
    return submit(__func__, handle, p, alpha, beta, algorithm);
}

/* The calls that have one type for matrices, scalars and sums. */
#define TYPED_PARAMETERS                                                                           \
    aw_blas_handle handle, unsigned a_op, unsigned b_op, int m, int n, int k, const void *alpha,   \
        const void *a, int lda, long long a_stride, const void *b, int ldb, long long b_stride,    \
        const void *beta, void *c, int ldc, long long c_stride, int batch
#define TYPED_GEMM(name, type, modern_compute)                                                     \
    aw_blas_result name(TYPED_PARAMETERS);                                                         \
    aw_blas_result name(TYPED_PARAMETERS) {                                                        \
        const fake_product p = {m,                                                                 \
                                n,                                                                 \
                                k,                                                                 \
                                batch,                                                             \
                                {a, type, a_op, lda, a_stride},                                    \
                                {b, type, b_op, ldb, b_stride},                                    \
                                {c, type, AW_CUBLAS_OP_N, ldc, c_stride},                          \
                                .compute = fake_cublas.major >= 11 ? (unsigned)(modern_compute)    \
                                                                   : (type)};                      \
        return submit(__func__, handle, p, alpha, beta, AW_CUBLAS_GEMM_DEFAULT);                   \
    }

TYPED_GEMM(cublasHgemmStridedBatched, AW_CUDA_R_16F, FAKE_COMPUTE_16F)
TYPED_GEMM(cublasSgemmStridedBatched, AW_CUDA_R_32F, AW_CUBLAS_COMPUTE_32F)
