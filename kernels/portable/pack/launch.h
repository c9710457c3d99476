/* Aligned copies, in the workspace, of factors that a fast kernel cannot read where they lie. */
#ifndef AW_PORTABLE_PACK_LAUNCH_H
#define AW_PORTABLE_PACK_LAUNCH_H

#include "common/views.h"

typedef enum aw_copy {
    AW_NO_COPY,
    AW_COPY_ALONG, /* contiguous along the sum */
    AW_COPY_ACROSS
} aw_copy;

typedef struct aw_staging {
    aw_copy x, w;
} aw_staging;

/* Far above any workspace if the sizes would overflow. */
int64_t aw_staging_bytes(const aw_product *product, aw_staging staging);
double aw_staging_us(const aw_product *product, aw_staging staging);

/* Enqueues the copies, and points the product at them. */
aw_status aw_stage(aw_gpu *gpu, aw_product *product, aw_staging staging, char *workspace,
                   aw_stream stream);

/* aw_backend's copy. One of the two lies in a workspace. */
aw_status aw_gpu_copy(void *gpu, aw_matrices_view to, aw_matrices_view from, int64_t rows,
                      int64_t columns, aw_stream stream);

#endif
