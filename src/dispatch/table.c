#include "dispatch/table.h"

#include "core/status.h"
#include "internal.h"
#include "vendor/kernels.h"

#include <stdio.h>
#include <string.h>

/* X(name): a launcher defines `const aw_kernel aw_<name>`. The earlier wins a tie. */
// clang-format off
#define OWN_KERNELS(X) \
    X(route_cpu_plain) \
    X(moe_cpu_plain) \
    X(product_cpu_plain) \
    X(moe_cpu_avx2) \
    X(product_cpu_avx2) \
    X(moe_cpu_avx512) \
    X(product_cpu_avx512) \
    X(moe_cpu_avx512_bf16) \
    X(product_cpu_avx512_bf16) \
    X(route_portable) \
    X(moe_portable_direct) \
    X(moe_portable_64x128) \
    X(moe_portable_128x256) \
    X(moe_sm90_lone) \
    X(moe_sm90_stream) \
    X(moe_sm90_64x128) \
    X(moe_sm90_176x256) \
    X(moe_sm90_w8a8) \
    X(gemv_portable_direct) \
    X(gemv_portable_columns) \
    X(gemm_portable_64x128) \
    X(gemm_portable_128x256) \
    X(gemm_portable_simt) \
    X(gemv_sm90_lone) \
    X(gemv_sm90_stream) \
    X(gemm_sm90_64) \
    X(gemm_sm90_128) \
    X(gemm_sm90_pair) \
    X(gemm_sm90_split) \
    X(gemm_sm90_w8a8_64) \
    X(gemm_sm90_w8a8_128) \
    X(grouped_sm90_64x128) \
    X(grouped_sm90_176x256)
// clang-format on

#define DECLARATION(name) extern const aw_kernel aw_##name;
OWN_KERNELS(DECLARATION)

#define ADDRESS(name) &aw_##name,
static const aw_kernel *const table[] = {OWN_KERNELS(ADDRESS) AW_VENDOR_KERNELS(ADDRESS)};

enum { KERNEL_COUNT = sizeof table / sizeof table[0] };

int aw_kernel_count(void) { return KERNEL_COUNT; }

const aw_kernel *aw_kernel_at(int index) {
    return index >= 0 && index < KERNEL_COUNT ? table[index] : NULL;
}

static void list_names(aw_device_kind device, char *text, size_t size) {
    size_t length = 0;
    text[0] = '\0';
    for (int i = 0; i < KERNEL_COUNT && length < size; i++) {
        if (table[i]->device == device) {
            length += (size_t)snprintf(text + length, size - length, "%s%s", length ? ", " : "",
                                       table[i]->name);
        }
    }
}

aw_status aw_find_kernel(const char *name, aw_device_kind device, const aw_kernel **kernel) {
    const aw_kernel *found = NULL;
    for (int i = 0; i < KERNEL_COUNT && !found; i++) {
        if (strcmp(table[i]->name, name) == 0) {
            found = table[i];
        }
    }
    if (found && found->device == device) {
        *kernel = found;
        return AW_OK;
    }
    char names[768];
    list_names(device, names, sizeof names);
    return AW_FAIL(AW_INVALID_ARGUMENT, "'%.100s' is %s; the %s has %s", name,
                   found ? "another device's kernel" : "no kernel's name",
                   device == AW_DEVICE_GPU ? "GPU" : "CPU", names);
}
