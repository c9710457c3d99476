/* Launches of kernels/hopper/grouped.cu, which the grouped and MoE rows share. */
#ifndef AW_GPU_GROUPED_LAUNCH_H
#define AW_GPU_GROUPED_LAUNCH_H

#include "gpu/cost.h"
#include "gpu/hopper.h"

typedef struct aw_geometry {
    aw_entry entry;
    int consumers;
    int job_terms; /* the least that a job's tiles have together, to hide the search for the next */
    aw_rates rates;
} aw_geometry;

/* The first is bound by reading the weights, and the second by arithmetic. */
typedef enum aw_breadth { AW_NARROW, AW_WIDE } aw_breadth;

const aw_geometry *aw_geometry_for(aw_breadth breadth, aw_dtype weights);

aw_status aw_encode_grouped(aw_gpu *gpu, const aw_geometry *shape, aw_stack weights,
                            aw_weight_source *source);

/* Describes product `index`, as one whose tiles are runs of the weights' rows. One that stores rows
 * needs args->band_features. */
aw_status aw_describe_grouped(aw_gpu *gpu, const aw_geometry *shape, aw_grouped_args *args,
                              int index, aw_epilogue epilogue, aw_view input, aw_stack weights,
                              aw_view output);

aw_status aw_launch_grouped(aw_gpu *gpu, const aw_geometry *shape, aw_dtype dtype,
                            const aw_grouped_args *args, aw_stream stream);

#endif
