// As much of a runtime as the probe's trial program needs, on top of the simulated driver.
#include <stddef.h>

extern "C" {
int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(void **, int);
int cuCtxPushCurrent_v2(void *);
int cuMemAlloc_v2(void **, size_t);
int cuMemcpyHtoDAsync_v2(void *, const void *, size_t, void *);
int cuMemcpyDtoHAsync_v2(void *, const void *, size_t, void *);
int cuStreamSynchronize(void *);
}

enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };

inline int cudaSetDevice(int index) {
    void *context;
    return cuInit(0) || cuDevicePrimaryCtxRetain(&context, index) || cuCtxPushCurrent_v2(context);
}

inline int cudaMalloc(void **memory, size_t bytes) { return cuMemAlloc_v2(memory, bytes); }

inline int cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
    const auto copy = kind == cudaMemcpyHostToDevice ? cuMemcpyHtoDAsync_v2 : cuMemcpyDtoHAsync_v2;
    return copy(to, from, bytes, nullptr) || cuStreamSynchronize(nullptr);
}
