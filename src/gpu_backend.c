/* Opens a GPU: the driver, a context, and the kernels, from the embedded code or a launcher
 * library. */
#include "gpu_backend.h"

#include "core/status.h"
#include "corex/card_check.h"
#include "corex/launcher.h"
#include "corex/launcher_file.h"
#include "cuda/graph.h"
#include "cuda/memory.h"
#include "cuda/modules.h"
#include "portable/norm/launch.h"
#include "portable/pack/launch.h"
#include "portable/probe/launch.h"

#include <stdlib.h>

static aw_status load_hopper(aw_gpu *gpu) {
    if (!gpu->driver.encode_tensor_map || !gpu->driver.launch_with_attributes) {
        return AW_FAIL(AW_NO_DEVICE, "the driver is too old to encode tensor maps");
    }
    return aw_modules_load(gpu, true);
}

static aw_status load_kernels(aw_gpu *gpu) {
    AW_TRY(gpu->props.corex || aw_launcher_named() ? aw_launcher_load(gpu)
                                                   : aw_modules_load(gpu, false));
    /* Code for an older architecture has no mma.sync, whatever the card. */
    if (gpu->built_for[AW_ENTRY_tiled_bf16] >= 80) {
        gpu->props.matrix_types = 1U << AW_BF16 | 1U << AW_F16;
    }
    /* sm_90a code runs on no other architecture, not even a later one. */
    if (gpu->props.compute_capability != 90 || gpu->launcher) {
        return AW_OK;
    }
    const aw_status status = load_hopper(gpu);
    gpu->props.hopper = status == AW_OK;
    if (status != AW_NO_DEVICE) {
        return status;
    }
    if (gpu->log) {
        aw_log("using the portable kernels alone: %s", aw_last_error());
    }
    return AW_OK;
}

static void close_gpu(void *device) {
    aw_gpu_part(device, aw_modules_unload);
    free(device);
}

static aw_status set_up(aw_gpu *gpu, int index, bool checked) {
    gpu->log = aw_log_is_wanted();
    gpu->log_launches = aw_log_names_launches();
    char launcher[PATH_MAX];
    AW_TRY(aw_launcher_find(launcher) ? AW_OK : aw_modules_present(false));
    AW_TRY(aw_gpu_identify(gpu, index));
    AW_TRY(aw_graphs_decide(gpu));
    AW_TRY(aw_gpu_join_context(gpu));
    bool switched = false;
    AW_TRY(aw_gpu_enter(gpu, &switched));
    const unsigned mode = aw_gpu_relax_capture(gpu);
    aw_status status = load_kernels(gpu);
    if (status == AW_OK && gpu->launcher && checked) {
        status = aw_check_card(gpu);
    }
    aw_gpu_restore_capture(gpu, mode);
    aw_gpu_leave(gpu, switched);
    return status;
}

static aw_status open_gpu(int index, bool checked, aw_gpu **opened) {
    aw_gpu *gpu = calloc(1, sizeof *gpu);
    if (!gpu) {
        return AW_FAIL(AW_OUT_OF_MEMORY, "no host memory for a GPU context");
    }
    const aw_status status = set_up(gpu, index, checked);
    if (status != AW_OK) {
        close_gpu(gpu);
        return status;
    }
    *opened = gpu;
    return AW_OK;
}

aw_status aw_gpu_open_unchecked(int index, aw_gpu **gpu) { return open_gpu(index, false, gpu); }

static aw_status open_checked(const aw_context_options *options, void **device,
                              aw_device_props *props) {
    aw_gpu *gpu = NULL;
    AW_TRY(open_gpu(options->device_index, true, &gpu));
    *device = gpu;
    *props = gpu->props;
    return AW_OK;
}

static aw_status clear(void *device, const aw_tensor *matrix, aw_stream stream) {
    return aw_gpu_clear(device, matrix, stream);
}

const aw_backend aw_gpu_backend = {
    .open = open_checked,
    .close = close_gpu,
    .enter = aw_gpu_enter,
    .enter_stream = aw_gpu_enter_stream,
    .leave = aw_gpu_leave,
    .allocate = aw_gpu_allocate,
    .release = aw_gpu_release,
    .upload = aw_gpu_upload,
    .download = aw_gpu_download,
    .create_stream = aw_gpu_create_stream,
    .destroy_stream = aw_gpu_destroy_stream,
    .synchronize = aw_gpu_synchronize,
    .clear = clear,
    .norm = aw_gpu_norm,
    .copy = aw_gpu_copy,
};
