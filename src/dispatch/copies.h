/* The experts' and grouped kernels of a GPU refuse, or sum otherwise, rows that are not contiguous
 * and aligned. An invariant call may not change its order for that, so it runs on aligned copies of
 * such an x, router's input or y, at the start of its workspace. Dense kernels make their own. */
#ifndef AW_DISPATCH_COPIES_H
#define AW_DISPATCH_COPIES_H

#include "context.h"

/* 0 if the problem needs none. */
int64_t aw_copies_bytes(const aw_device_props *props, const aw_problem *problem);

/* The problem as a kernel will see it, but for the copies' addresses: itself, or `storage`. */
const aw_problem *aw_with_copies(const aw_device_props *props, const aw_problem *problem,
                                 aw_problem *storage);

/* The kernel's launch, between any copies. */
aw_status aw_launch_kernel(const aw_context *context, const aw_kernel *kernel,
                           const aw_problem *problem, char *workspace, aw_stream stream);

/* Rows as a copy has them, without an address. */
aw_matrices_view aw_aligned_rows(aw_dtype dtype, int64_t columns);
aw_tensor aw_aligned_tensor(aw_dtype dtype, int64_t rows, int64_t columns);

#endif
