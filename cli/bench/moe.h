/* The moe suite: each kernel on each problem, checked and then timed beside the read floor. */
#ifndef CLI_BENCH_MOE_H
#define CLI_BENCH_MOE_H

#include "moe_report.h"

/* A kernel that is wrong or cannot start counts among the report's faults, and the suite goes on.
 * The status is for what stops it. */
aw_status bench_moe(const bench_device *device, bench_report *report);

#endif
