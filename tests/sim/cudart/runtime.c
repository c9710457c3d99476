/* The simulated CoreX runtime. Whether the real one follows the driver's current context is not
 * known, so this one does the more awkward thing: it has a current device of its own, which
 * overwrites the driver's when it is set. */
#include "cuda_runtime.h"

#include "sim/driver/card.h"

#include <stdlib.h>

enum { MAX_FUNCTIONS = 1024, INVALID_FUNCTION = 98, INVALID_DEVICE = 101 };

static struct {
    const void *address;
    const char *symbol;
} functions[MAX_FUNCTIONS];
static int function_count;

static _Thread_local int current_device;
static _Thread_local cudaError_t last_error;

int sim_register_function(const void *function, const char *symbol) {
    if (function_count == MAX_FUNCTIONS) {
        abort();
    }
    functions[function_count].address = function;
    functions[function_count++].symbol = symbol;
    return 0;
}

static cudaError_t noted(aw_cu_result result) {
    last_error = result ? (cudaError_t)result : last_error;
    return (cudaError_t)result;
}

cudaError_t cudaGetLastError(void) {
    const cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    const char *words = NULL;
    cuGetErrorString((aw_cu_result)error, &words);
    return words;
}

cudaError_t cudaGetDevice(int *index) {
    *index = current_device;
    return noted(fake_step());
}

cudaError_t cudaSetDevice(int index) {
    const aw_cu_result result = index >= 0 && index < card.devices
                                    ? fake_step()
                                    : card_fail(INVALID_DEVICE, "there is no such device");
    if (result == AW_CUDA_SUCCESS) {
        current_device = index;
        fake_set_primary(index);
    }
    return noted(result);
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = 10020;
    return 0;
}

bool sim_runtime_is_on_another_device(void) {
    aw_cu_device device = 0;
    return cuCtxGetDevice(&device) == AW_CUDA_SUCCESS && device != current_device;
}

static aw_cu_result find(const char *call, const void *function, const sim_kernel **kernel) {
    FAKE_TRY(card_step(call));
    if (sim_runtime_is_on_another_device()) {
        return card_fail(INVALID_DEVICE, "the runtime's device is not the current context's");
    }
    /* By name, so that a kernel with a planted fault can take the place of the launcher's own. */
    for (int i = 0; i < function_count && !*kernel; i++) {
        if (functions[i].address == function) {
            *kernel = sim_find_kernel(functions[i].symbol, card.lanes);
        }
    }
    return *kernel ? AW_CUDA_SUCCESS
                   : card_fail(INVALID_FUNCTION, "that is no kernel of this card");
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *function) {
    const sim_kernel *kernel = NULL;
    const aw_cu_result result = find(__func__, function, &kernel);
    if (result == AW_CUDA_SUCCESS) {
        *attributes = (cudaFuncAttributes){sim_static_shared_bytes(kernel), card.architecture};
    }
    return noted(result);
}

cudaError_t cudaFuncSetAttribute(const void *function, int attribute, int value) {
    (void)function, (void)attribute, (void)value;
    return noted(card_fail(AW_CUDA_ERROR_INVALID_VALUE, "this card has nothing to opt in to"));
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **parameters,
                             size_t shared_bytes, cudaStream_t stream) {
    const sim_kernel *kernel = NULL;
    const aw_cu_result result = find(__func__, function, &kernel);
    if (result != AW_CUDA_SUCCESS) {
        return noted(result);
    }
    const card_launch launch = {.kernel = kernel,
                                .grid = {grid.x, grid.y, grid.z},
                                .block = {block.x, block.y, block.z},
                                .shared_bytes = shared_bytes,
                                .shared_limit = (size_t)card.shared_bytes};
    return noted(card_submit(&launch, parameters[0], stream));
}
