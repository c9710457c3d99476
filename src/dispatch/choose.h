/* The choice of a kernel: a function of the device's properties, the problem and the policy alone.
 */
#ifndef AW_DISPATCH_CHOOSE_H
#define AW_DISPATCH_CHOOSE_H

#include "core/kernel.h"
#include "dispatch/tuning_file.h"

typedef struct aw_policy {
    int64_t workspace_goal;       /* a kernel that needs more for one token is a last resort */
    int64_t workspace_limit;      /* one that needs more than this is refused */
    const aw_kernel *forced;      /* the only candidate, if it serves the operation; may be NULL */
    bool log;                     /* explain the choice */
    bool vendor;                  /* a vendor's kernel is a candidate without being forced */
    const aw_tuning_file *tuning; /* may be NULL */
} aw_policy;

/* Among the kernels that accept the problem, the first in its tuned ranking, or else the cheapest.
 * The earlier one wins a tie. Unless it is forced, it keeps to the problem's order: order.h. */
aw_status aw_choose_kernel(const aw_device_props *props, const aw_problem *problem,
                           const aw_policy *policy, const aw_kernel **kernel);

/* The workspace for a run of the problem's tokens, with any copies of them. Routing takes none. */
int64_t aw_workspace_for_tokens(const aw_kernel *kernel, const aw_device_props *props,
                                const aw_problem *problem, int64_t tokens);

#endif
