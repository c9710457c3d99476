/* Launches of the grouped kernel, which the grouped GEMM and the MoE block share. */
#ifndef AW_HOPPER_GROUPED_LAUNCH_H
#define AW_HOPPER_GROUPED_LAUNCH_H

#include "dispatch/cost.h"
#include "hopper/common/tma.h"
#include "hopper/grouped/args.h"

typedef struct aw_grouped_config {
    aw_entry entry;
    int consumers, tile_m;
    int job_k;   /* the least K that a job's tiles have together, to hide the search for the next */
    bool rounds; /* W8A8 */
} aw_grouped_config;

const aw_grouped_config *aw_grouped_config_for(aw_tile_size size, aw_dtype weights);
extern const aw_grouped_config aw_w8a8_config;

aw_status aw_encode_grouped(aw_gpu *gpu, const aw_grouped_config *config, aw_weight weights,
                            aw_weight_source *source);

/* Describes product `index`, as one whose tiles are runs of the weights' rows. One that stores rows
 * needs args->slice_n. */
aw_status aw_describe_grouped(aw_gpu *gpu, const aw_grouped_config *config, aw_grouped_args *args,
                              int index, aw_grouped_epilogue epilogue, aw_view input,
                              aw_weight weights, aw_view output);

aw_status aw_launch_grouped(aw_gpu *gpu, const aw_grouped_config *config, aw_dtype dtype,
                            const aw_grouped_args *args, aw_stream stream);

double aw_grouped_cost(const aw_device_props *props, const aw_problem *problem,
                       const aw_rates *rates, const aw_grouped_config *config);

/* A family's two kernels: a narrow one for where reading the weights is the limit, and a wide one
 * for prefill. Its functions for the workspace and the launch take its configuration too. */
#define AW_GROUPED_KERNELS(family, ...)                                                            \
    AW_GROUPED_KERNEL(family##_sm90_64x128, AW_NARROW, __VA_ARGS__);                               \
    AW_GROUPED_KERNEL(family##_sm90_176x256, AW_WIDE, __VA_ARGS__)

#define AW_GROUPED_KERNEL(kernel, size, operations, refuse, size_workspace, launch_sized)          \
    static const aw_grouped_config *kernel##_config(const aw_problem *problem) {                   \
        return aw_grouped_config_for(size, aw_weight_dtype(problem));                              \
    }                                                                                              \
    static double kernel##_cost(const aw_device_props *props, const aw_problem *problem) {         \
        return aw_grouped_cost(props, problem,                                                     \
                               &aw_h100.grouped[size][aw_loader_of(aw_weight_dtype(problem))],     \
                               kernel##_config(problem));                                          \
    }                                                                                              \
    static int64_t kernel##_workspace(const aw_device_props *props, const aw_problem *problem) {   \
        (void)props;                                                                               \
        return size_workspace(problem, kernel##_config(problem));                                  \
    }                                                                                              \
    static aw_status kernel##_launch(void *gpu, const aw_problem *problem, void *workspace,        \
                                     aw_stream stream) {                                           \
        return launch_sized(gpu, problem, kernel##_config(problem), workspace, stream);            \
    }                                                                                              \
    const aw_kernel aw_##kernel = {                                                                \
        .name = #kernel,                                                                           \
        .ops = (operations),                                                                       \
        .device = AW_DEVICE_GPU,                                                                   \
        .tile = {size##_TILE_M, size##_CONSUMERS * AW_CONSUMER_ROWS, AW_CHUNK_COLUMNS},            \
        .refusal = (refuse),                                                                       \
        .cost = kernel##_cost,                                                                     \
        .workspace_bytes = kernel##_workspace,                                                     \
        .launch = kernel##_launch,                                                                 \
        .caps = {.formats = AW_HOPPER_FORMATS,                                                     \
                 .activations = AW_GPU_ACTIVATIONS,                                                \
                 .scores = AW_GPU_SCORES,                                                          \
                 .order = AW_HOPPER_ORDER}}

#endif
