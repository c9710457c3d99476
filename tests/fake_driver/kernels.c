/* The fake driver's modules and launches. With FAKE_OLD it lacks the optional
 * symbols, as a driver for CUDA 10 does. */
#include "internals.h"

#include "core/elements.h"
#include "portable/probe/args.h"

#include <stdio.h>
#include <string.h>

enum { MAX_FUNCTIONS = 256, MAX_THREADS = 1024 };

struct CUfunc_st {
    fake_object object;
    char name[64];
    int dynamic_limit;
};

struct CUmod_st {
    fake_object object;
    struct CUfunc_st functions[MAX_FUNCTIONS];
    int count;
};

static aw_cu_result run_read(const fake_node *call) {
    const aw_read_args *args = (const void *)call->args;
    const int64_t covered =
        (int64_t)call->launch.blocks * call->launch.threads * AW_READ_LOADS * 16;
    fake_driver.bytes_read += covered < args->bytes ? covered : args->bytes;
    return fake_holds(args->memory, (size_t)args->bytes);
}

static aw_cu_result run_spin(const fake_node *call) {
    fake_microseconds += ((const aw_spin_args *)call->args)->cycles / 2000;
    return AW_CUDA_SUCCESS;
}

static aw_cu_result run_fill(const fake_node *call) {
    static const aw_dtype dtypes[] = {
        [AW_FILL_F32] = AW_F32, [AW_FILL_F16] = AW_F16, [AW_FILL_BF16] = AW_BF16};
    const aw_fill_args *args = (const void *)call->args;
    FAKE_TRY(fake_holds(args->memory, (size_t)args->count * (args->format == AW_FILL_F32 ? 4 : 2)));
    for (int64_t i = 0; i < args->count; i++) {
        aw_store_float(args->memory, dtypes[args->format], i, aw_random_at(args->series, i));
    }
    return AW_CUDA_SUCCESS;
}

static aw_cu_result run_clear(const fake_node *call) {
    const aw_clear_args *args = (const void *)call->args;
    for (int64_t row = 0; row < args->rows; row++) {
        for (int64_t column = 0; column < args->columns; column++) {
            const int64_t element = row * args->row_stride + column * args->column_stride;
            char *at = (char *)args->data + element * args->element_bytes;
            FAKE_TRY(fake_holds(at, (size_t)args->element_bytes));
            memset(at, 0, (size_t)args->element_bytes);
        }
    }
    return AW_CUDA_SUCCESS;
}

typedef struct probe {
    const char *name;
    size_t argument_bytes;
    aw_cu_result (*run)(const fake_node *call);
} probe;

static const probe *find_probe(const char *name) {
    static const probe probes[] = {{"aw_read_bytes", sizeof(aw_read_args), run_read},
                                   {"aw_spin", sizeof(aw_spin_args), run_spin},
                                   {"aw_fill_uniform", sizeof(aw_fill_args), run_fill},
                                   {"aw_clear_matrix", sizeof(aw_clear_args), run_clear}};
    for (size_t i = 0; i < sizeof probes / sizeof *probes; i++) {
        if (strcmp(probes[i].name, name) == 0) {
            return &probes[i];
        }
    }
    return NULL;
}

aw_cu_result card_run(const fake_node *call) {
    const probe *known = find_probe(call->launch.name);
    fake_driver.launches++;
    fake_driver.last_launch = call->launch;
    fake_microseconds += FAKE_LAUNCH_MICROSECONDS;
    if (call->body) {
        call->body(call->args);
    }
    return known ? known->run(call) : AW_CUDA_SUCCESS;
}

static aw_cu_result submit(aw_cu_function function, fake_launch launch, const void *argument,
                           aw_cu_stream stream) {
    FAKE_TRY(fake_step());
    FAKE_TRY(fake_owns(function));
    FAKE_TRY(fake_owns(stream));
    if (launch.threads < 1 || launch.threads > MAX_THREADS ||
        launch.shared_bytes > (unsigned)function->dynamic_limit ||
        (launch.cluster && launch.blocks % launch.cluster)) {
        return AW_CUDA_ERROR_INVALID_VALUE;
    }
    fake_node call = {.launch = launch};
    memcpy(call.launch.name, function->name, sizeof call.launch.name);
    call.launch.device = function->object.context->device;
    call.launch.context = fake_context_of(stream);
    const probe *known = find_probe(function->name);
    if (known) {
        memcpy(call.args, argument, known->argument_bytes);
    }
    return fake_submit(stream, &call);
}

aw_cu_result cuModuleLoadData(aw_cu_module *module, const void *image) {
    const char *refused = fake_driver.refused_image;
    if (strncmp(image, refused, strlen(refused)) == 0) {
        FAKE_TRY(fake_driver.load_result);
    }
    return fake_create(sizeof **module, module);
}

aw_cu_result cuModuleUnload(aw_cu_module module) { return fake_destroy(module); }

aw_cu_result cuModuleGetFunction(aw_cu_function *function, aw_cu_module module, const char *name) {
    FAKE_TRY(fake_step());
    FAKE_TRY(fake_owns(module));
    if (module->count == MAX_FUNCTIONS) {
        return AW_CUDA_ERROR_OUT_OF_MEMORY;
    }
    *function = &module->functions[module->count++];
    (*function)->object = module->object;
    snprintf((*function)->name, sizeof(*function)->name, "%s", name);
    return AW_CUDA_SUCCESS;
}

/* Hopper's dense and grouped kernels ask for all of shared memory, and have no static part. */
static int static_bytes(aw_cu_function function) {
    const char *name = function->name;
    return find_probe(name) || strstr(name, "aw_dense") || strstr(name, "aw_narrow") ||
                   strstr(name, "aw_any_") || strstr(name, "aw_wide_")
               ? 0
               : FAKE_STATIC_SHARED_BYTES;
}

aw_cu_result cuFuncGetAttribute(int *value, unsigned attribute, aw_cu_function function) {
    if (attribute == AW_CU_FUNC_ATTRIBUTE_PTX_VERSION) {
        *value = fake_driver.built_for ? fake_driver.built_for : fake_driver.compute_capability;
        return fake_step();
    }
    *value = static_bytes(function);
    return attribute == AW_CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES ? fake_step()
                                                               : AW_CUDA_ERROR_INVALID_VALUE;
}

aw_cu_result cuFuncSetAttribute(aw_cu_function function, unsigned attribute, int value) {
    if (attribute == AW_CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
        return value >= -1 && value <= 100 ? fake_step() : AW_CUDA_ERROR_INVALID_VALUE;
    }
    if (attribute != AW_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ||
        value + static_bytes(function) > FAKE_SHARED_BYTES) {
        return AW_CUDA_ERROR_INVALID_VALUE;
    }
    function->dynamic_limit = value;
    return fake_step();
}

aw_cu_result cuLaunchKernel(aw_cu_function function, unsigned grid_x, unsigned grid_y,
                            unsigned grid_z, unsigned block_x, unsigned block_y, unsigned block_z,
                            unsigned shared_bytes, aw_cu_stream stream, void **parameters,
                            void **extra) {
    const fake_launch launch = {.blocks = grid_x * grid_y * grid_z,
                                .threads = block_x * block_y * block_z,
                                .shared_bytes = shared_bytes};
    return extra ? AW_CUDA_ERROR_INVALID_VALUE : submit(function, launch, parameters[0], stream);
}

#ifndef FAKE_OLD

aw_cu_result cuFuncLoad(aw_cu_function function) {
    FAKE_TRY(fake_owns(function));
    fake_driver.functions_loaded++;
    return fake_step();
}

aw_cu_result cuLaunchKernelEx(const aw_cu_launch_config *config, aw_cu_function function,
                              void **parameters, void **extra) {
    fake_launch launch = {.blocks = config->grid[0] * config->grid[1] * config->grid[2],
                          .threads = config->block[0] * config->block[1] * config->block[2],
                          .shared_bytes = config->shared_bytes};
    for (unsigned i = 0; i < config->attribute_count; i++) {
        const aw_cu_launch_attribute *attribute = &config->attributes[i];
        const unsigned *cluster = attribute->value.cluster;
        if (attribute->id == AW_CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
            launch.cluster = cluster[0] * cluster[1] * cluster[2];
        } else if (attribute->id == AW_CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
            launch.pdl = attribute->value.overlap;
        }
    }
    return extra || fake_driver.compute_capability < 90
               ? AW_CUDA_ERROR_INVALID_VALUE
               : submit(function, launch, parameters[0], config->stream);
}

/* Refuses what cuda.h rules out for 16-bit elements under the 128-byte swizzle, and for plain
 * words. */
aw_cu_result cuTensorMapEncodeTiled(aw_cu_tensor_map *map, unsigned type, uint32_t rank, void *data,
                                    const uint64_t *size, const uint64_t *stride_bytes,
                                    const uint32_t *box, const uint32_t *step, unsigned interleave,
                                    unsigned swizzle, unsigned promotion, unsigned fill) {
    FAKE_TRY(fake_owns(NULL));
    fake_tensor_map seen = {.rank = rank, .swizzle = swizzle, .promotion = promotion, .data = data};
    const bool halves =
        type == AW_CU_TENSOR_MAP_DATA_TYPE_UINT16 && box[0] % 8 == 0 && box[0] <= 64;
    const bool words = type == AW_CU_TENSOR_MAP_DATA_TYPE_UINT32 && box[0] % 4 == 0 &&
                       swizzle == AW_CU_TENSOR_MAP_SWIZZLE_NONE;
    bool valid = (uintptr_t)map % 64 == 0 && (uintptr_t)data % 16 == 0 && rank >= 1 && rank <= 5 &&
                 !interleave && !fill && (halves || words);
    for (uint32_t i = 0; valid && i < rank; i++) {
        seen.size[i] = size[i];
        seen.box[i] = box[i];
        valid = size[i] >= 1 && size[i] <= UINT64_C(1) << 32 && box[i] >= 1 && box[i] <= 256 &&
                step[i] == 1;
        if (i > 0) {
            seen.stride_bytes[i - 1] = stride_bytes[i - 1];
            valid = valid && stride_bytes[i - 1] % 16 == 0 && stride_bytes[i - 1] >> 40 == 0;
        }
    }
    fake_driver.last_map = seen;
    return valid ? AW_CUDA_SUCCESS : AW_CUDA_ERROR_INVALID_VALUE;
}

#endif
