/* Kernels that come from a launcher library (kernels/launcher) instead of the embedded images. */
#ifndef AW_GPU_LAUNCHER_H
#define AW_GPU_LAUNCHER_H

#include "gpu/launch.h"

/* Opens the library, checks that it is this build's, and loads its kernels. The GPU's context is
 * current in both. */
aw_status aw_launcher_load(aw_gpu *gpu);
aw_status aw_launcher_launch(aw_gpu *gpu, const aw_launch *launch, const void *argument,
                             size_t argument_bytes, aw_stream stream);

#endif
