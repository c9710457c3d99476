// The probe builds this with the SDK's compiler and headers, once for each TRY_ macro. It calls
// what it links, checks the result, and prints "right". Its argument is the index of a GPU.
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>

enum { N = 32, COUNT = N * N, ONE = 0x3C00, TWO = 0x4000, SIXTY_FOUR = 0x5400 }; // fp16 bits

static void require(int status, const char *call) {
    if (status != 0) {
        fprintf(stderr, "error: %s returned %d\n", call, status);
        exit(1);
    }
}
#define REQUIRE(function, ...) require((int)function(__VA_ARGS__), #function)

// Each multiply() leaves 64 in every element of c, as the product of a's ones and b's twos does.
#if defined(TRY_CUBLAS)
#include <cublas_v2.h>

static void multiply(void *a, void *b, void *c) {
    const unsigned short one = ONE, zero = 0;
    cublasHandle_t handle;
    REQUIRE(cublasCreate, &handle);
    REQUIRE(cublasHgemmStridedBatched, handle, CUBLAS_OP_T, CUBLAS_OP_N, N, N / 2, N,
            (const __half *)&one, (__half *)a, N, 0, (__half *)b, N, COUNT / 2,
            (const __half *)&zero, (__half *)c, N, COUNT / 2, 2);
}

#elif defined(TRY_CUBLASLT)
#include <cublasLt.h>

// The header's own declaration picks the form of version 10.2, or the later one.
template <class Status, class Type>
static Status describe(Status (*create)(cublasLtMatmulDesc_t *, Type), cublasLtMatmulDesc_t *made) {
    return create(made, (Type)CUDA_R_32F);
}

template <class Status, class Compute, class Type>
static Status describe(Status (*create)(cublasLtMatmulDesc_t *, Compute, Type),
                       cublasLtMatmulDesc_t *made) {
    return create(made, (Compute)68, CUDA_R_32F); // CUBLAS_COMPUTE_32F
}

static void multiply(void *a, void *b, void *c) {
    const float one = 1, zero = 0;
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t square;
    REQUIRE(cublasLtCreate, &handle);
    require((int)describe(cublasLtMatmulDescCreate, &operation), "cublasLtMatmulDescCreate");
    REQUIRE(cublasLtMatrixLayoutCreate, &square, CUDA_R_16F, N, N, N);
    REQUIRE(cublasLtMatmul, handle, operation, &one, a, square, b, square, &zero, c, square, c,
            square, nullptr, nullptr, 0, nullptr);
}

#elif defined(TRY_CUINFER)
#include <ixinfer.h>

// Becomes whichever enum the header declares.
struct Enum {
    int value;
    template <class Type> operator Type() const { return (Type)value; }
};

static void multiply(void *a, void *b, void *c) {
    const float one = 1, zero = 0;
    const Enum on_host{0}, plain{0}, transposed{1}, fp32{0}, fp16{2}, no_epilogue{0};
    cuinferHandle_t handle;
    REQUIRE(cuinferCreate, &handle);
    REQUIRE(cuinferCustomGemm, handle, nullptr, on_host, transposed, plain, N, N, N, &one, a, fp16,
            N, COUNT, b, fp16, N, COUNT, &zero, c, fp16, N, COUNT, 1, fp32, fp32, nullptr, nullptr,
            no_epilogue);
}

#else
#if defined(TRY_CUTLASS)
#include <cutlass/cutlass.h>
#include <cutlass/numeric_types.h>
typedef cutlass::half_t Half;
#else
#include <cuda_fp16.h>
typedef __half Half;
#endif

__global__ void product(const Half *a, const Half *b, Half *c) {
    float sum = 0;
    for (int k = 0; k < N; k++) {
        sum += (float)a[threadIdx.x * N + k] * (float)b[blockIdx.x * N + k];
    }
    c[blockIdx.x * N + threadIdx.x] = Half(sum);
}

static void multiply(void *a, void *b, void *c) {
    product<<<N, N>>>((Half *)a, (Half *)b, (Half *)c);
    require((int)cudaGetLastError(), "the launch");
}
#endif

static unsigned short host[COUNT];

static void *filled_with(unsigned short bits) {
    for (int i = 0; i < COUNT; i++) {
        host[i] = bits;
    }
    void *matrix = nullptr;
    REQUIRE(cudaMalloc, &matrix, sizeof host);
    REQUIRE(cudaMemcpy, matrix, host, sizeof host, cudaMemcpyHostToDevice);
    return matrix;
}

int main(int count, char **arguments) {
    REQUIRE(cudaSetDevice, count > 1 ? atoi(arguments[1]) : 0);
    void *c = filled_with(0);
    multiply(filled_with(ONE), filled_with(TWO), c);
    REQUIRE(cudaMemcpy, host, c, sizeof host, cudaMemcpyDeviceToHost);
    for (int i = 0; i < COUNT; i++) {
        if (host[i] != SIXTY_FOUR) {
            fprintf(stderr, "error: wrong answer in element %d\n", i);
            return 1;
        }
    }
    puts("right");
    return 0;
}
