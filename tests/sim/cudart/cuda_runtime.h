/* Stands in for the SDK's header of this name: as much of the runtime as a launcher uses. */
#ifndef TESTS_SIM_CUDA_RUNTIME_H
#define TESTS_SIM_CUDA_RUNTIME_H

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef int cudaError_t;
typedef struct CUstream_st *cudaStream_t;

enum { cudaSuccess = 0, cudaFuncAttributeMaxDynamicSharedMemorySize = 8 };

typedef struct dim3 {
    unsigned x, y, z;
#ifdef __cplusplus
    explicit dim3(unsigned count) : x(count), y(1), z(1) {}
#endif
} dim3;

typedef struct cudaFuncAttributes {
    size_t sharedSizeBytes;
    int ptxVersion;
} cudaFuncAttributes;

const char *cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetLastError(void);
cudaError_t cudaRuntimeGetVersion(int *version);
cudaError_t cudaGetDevice(int *index);
cudaError_t cudaSetDevice(int index);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *function);
cudaError_t cudaFuncSetAttribute(const void *function, int attribute, int value);
cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **parameters,
                             size_t shared_bytes, cudaStream_t stream);

/* Whether this thread's device is not that of the driver's current context. */
bool sim_runtime_is_on_another_device(void);

/* A CUDA compiler has each kernel's address registered as its library loads. Here translate.cmake
 * does, with this. Returns 0. */
int sim_register_function(const void *function, const char *symbol);
#define SIM_REGISTER(symbol)                                                                       \
    static const int registered_##symbol = sim_register_function((const void *)(symbol), #symbol);

#ifdef __cplusplus
}
#endif

#endif
