/* The cards that the fake driver plays. */
#include "internals.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MEMORY_BYTES = 1 << 30 };

void *card_allocate(size_t bytes) {
    void *memory = NULL;
    return bytes <= MEMORY_BYTES && posix_memalign(&memory, 256, bytes) == 0 ? memory : NULL;
}

void card_free(void *memory) { free(memory); }

void card_copy(void *to, const void *from, size_t bytes, const void *device_side) {
    (void)device_side;
    memcpy(to, from, bytes);
}

aw_cu_result card_step(const char *call) {
    (void)call;
    const bool fails = fake_driver.calls_until_failure > 0 && !--fake_driver.calls_until_failure;
    return fails ? AW_CUDA_ERROR_OUT_OF_MEMORY : AW_CUDA_SUCCESS;
}

int card_api_version(void) {
#ifdef FAKE_OLD
    return 10020;
#else
    return 12040;
#endif
}

aw_cu_result cuInit(unsigned flags) {
    return flags ? AW_CUDA_ERROR_INVALID_VALUE : fake_driver.init_result;
}

aw_cu_result cuGetErrorString(aw_cu_result result, const char **words) {
    *words = result == AW_CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "the fake driver refuses";
    return AW_CUDA_SUCCESS;
}

aw_cu_result cuDeviceGetCount(int *count) {
    *count = fake_driver.device_count;
    return fake_step();
}

aw_cu_result cuDeviceGetName(char *name, int bytes, aw_cu_device device) {
    snprintf(name, (size_t)bytes, "Fake GPU %d", device);
    return fake_step();
}

aw_cu_result cuDeviceTotalMem_v2(size_t *bytes, aw_cu_device device) {
    (void)device;
    *bytes = MEMORY_BYTES;
    return fake_step();
}

aw_cu_result cuDeviceGetAttribute(int *value, unsigned attribute, aw_cu_device device) {
    const int values[] = {
        [AW_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK] = 48 << 10,
        [AW_CU_DEVICE_ATTRIBUTE_WARP_SIZE] = 32,
        [AW_CU_DEVICE_ATTRIBUTE_CLOCK_RATE] = 2000000,
        [AW_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = 132 - device,
        [AW_CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE] = 1 << 20,
        [AW_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = fake_driver.compute_capability / 10,
        [AW_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR] = fake_driver.compute_capability % 10,
        [AW_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN] = FAKE_SHARED_BYTES,
    };
    if (attribute >= sizeof values / sizeof *values) {
        return AW_CUDA_ERROR_INVALID_VALUE;
    }
    *value = values[attribute];
    return fake_step();
}
