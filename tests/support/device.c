#include "device.h"

#include "testing.h"

#include "base/sizes.h"

#include <stdio.h>
#include <sys/mman.h>

static const int64_t far_region_bytes = DEVICE_FAR_BYTES + (INT64_C(1) << 24);

const aw_facts recorded_h100 = {
    .kind = AW_DEVICE_GPU,
    .name = "NVIDIA H100 80GB HBM3",
    .processors = 132,
    .memory_bytes = INT64_C(79) << 30,
    .cache_bytes = INT64_C(50) << 20,
    .warp_lanes = 32,
    .compute_capability = 90,
    .matrix_types = 1U << AW_BF16 | 1U << AW_F16,
    .shared_bytes = 227 * 1024,
    .driver_version = 13000,
    .hopper = true,
};

static test_device devices[2];
static bool tried[2];

test_device *device_open(aw_device_kind kind) {
    const int index = kind == AW_DEVICE_GPU;
    test_device *device = &devices[index];
    if (!tried[index]) {
        tried[index] = true;
        aw_context_options options = AW_INIT(aw_context_options);
        options.device = (int32_t)kind;
        options.cpu_threads = 3; /* work that divides unevenly, on any machine */
        aw_status status = aw_context_create(&options, &device->context);
        if (status == AW_NO_DEVICE && kind == AW_DEVICE_GPU) {
            printf("No GPU: %s\n", aw_last_error());
            return NULL;
        }
        if (status == AW_OK) {
            device->facts = aw_context_facts(device->context);
            status = aw_stream_create(device->context, &device->stream);
        }
        if (status != AW_OK) {
            fprintf(stderr, "The device is there but does not open: %s\n", aw_last_error());
            exit(EXIT_FAILURE);
        }
    }
    return device->context ? device : NULL;
}

static void close_device(test_device *device) {
    for (int i = 0; i < DEVICE_SPARE_BLOCKS; i++) {
        aw_free(device->context, device->spare[i].memory);
    }
    if (device->facts->kind == AW_DEVICE_GPU) {
        aw_free(device->context, device->far);
    } else if (device->far) {
        munmap(device->far, (size_t)far_region_bytes);
    }
    aw_stream_destroy(device->context, device->stream);
    aw_context_destroy(device->context);
}

void device_close_all(void) {
    for (int i = 0; i < COUNT_OF(devices); i++) {
        if (devices[i].context) {
            close_device(&devices[i]);
        }
        devices[i] = (test_device){0};
        tried[i] = false;
    }
}

static bool is_kept(const test_device *device, bool exact) {
    return !exact && device->facts->kind == AW_DEVICE_GPU;
}

device_block device_take(test_device *device, int64_t bytes, bool exact) {
    if (is_kept(device, exact)) {
        int64_t rounded = INT64_C(1) << 20;
        while (rounded < bytes) {
            rounded *= 2;
        }
        bytes = rounded;
        for (int i = 0; i < DEVICE_SPARE_BLOCKS; i++) {
            const device_block block = device->spare[i];
            if (block.bytes == bytes) {
                device->spare[i] = (device_block){0};
                return block;
            }
        }
    }
    void *memory = NULL;
    ASSERT_OK(aw_malloc(device->context, aw_max(bytes, 1), &memory));
    return (device_block){memory, bytes};
}

void device_give(test_device *device, device_block block, bool exact) {
    for (int i = 0; is_kept(device, exact) && i < DEVICE_SPARE_BLOCKS; i++) {
        if (!device->spare[i].memory) {
            device->spare[i] = block;
            return;
        }
    }
    ASSERT_OK(aw_free(device->context, block.memory));
}

unsigned char *device_far_memory(test_device *device) {
    if (device->far) {
        return device->far;
    }
    void *memory = NULL;
    if (device->facts->kind == AW_DEVICE_GPU) {
        device->far =
            aw_malloc(device->context, far_region_bytes, &memory) == AW_OK ? memory : NULL;
    } else {
        memory = mmap(NULL, (size_t)far_region_bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (memory != MAP_FAILED) {
            /* Each touched row would otherwise take a 2 MiB page. */
            madvise(memory, (size_t)far_region_bytes, MADV_NOHUGEPAGE);
            device->far = memory;
        }
    }
    return device->far;
}
