#include "footprint.h"

#include "check/cases/stop.h"

#include "context.h"
#include "cuda/device.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <malloc.h>
#include <sys/prctl.h>
#include <unistd.h>

static void find(void *library, const char *name, void *function) {
    void *address = dlsym(library, name);
    memcpy(function, (void *)&address, sizeof address);
}

static int64_t heap_bytes(void) {
    size_t (*sanitizers_count)(void) = NULL;
    find(RTLD_DEFAULT, "__sanitizer_get_current_allocated_bytes", (void *)&sanitizers_count);
    if (sanitizers_count) {
        return (int64_t)sanitizers_count();
    }
#if __GLIBC_PREREQ(2, 33)
    const struct mallinfo2 heap = mallinfo2();
#else
    const struct mallinfo heap = mallinfo();
#endif
    return (int64_t)heap.uordblks + (int64_t)heap.hblkhd;
}

static int64_t resident_bytes(void) {
    /* Neither a huge page's unused part nor what has been freed is growth. */
    prctl(PR_SET_THP_DISABLE, 1UL, 0UL, 0UL, 0UL);
    malloc_trim(0);
    char text[128] = "";
    const int file = open("/proc/self/statm", O_RDONLY);
    const char *second =
        file >= 0 && read(file, text, sizeof text - 1) > 0 ? strchr(text, ' ') : NULL;
    if (!second) {
        trial_stop("cannot read /proc/self/statm");
    }
    close(file);
    return strtoll(second, NULL, 10) * sysconf(_SC_PAGESIZE);
}

static int64_t device_bytes(aw_gpu *gpu) {
    aw_cu_result (*count_memory)(size_t *, size_t *) = NULL;
    find(gpu->driver.library, "cuMemGetInfo_v2", (void *)&count_memory);
    if (!count_memory) {
        trial_stop("the driver has no cuMemGetInfo_v2");
    }
    size_t unused = 0;
    size_t total = 0;
    bool switched = false;
    OK_OR_STOP(aw_gpu_enter(gpu, &switched));
    OK_OR_STOP(aw_driver_check(&gpu->driver, count_memory(&unused, &total), "count its memory"));
    aw_gpu_leave(gpu, switched);
    return (int64_t)(total - unused);
}

footprint footprint_now(const test_device *device) {
    const bool on_gpu = device->props->kind == AW_DEVICE_GPU;
    const int64_t on_device = on_gpu ? device_bytes(device->context->device) : 0;
    return (footprint){heap_bytes(), resident_bytes(), on_device};
}
