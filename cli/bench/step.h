/* The step suite: all the matrix work of one pass through a model, beside one unbroken read. */
#ifndef CLI_BENCH_STEP_H
#define CLI_BENCH_STEP_H

#include "options.h"

/* False if anything failed or was wrong, which it has explained. */
bool bench_step(const bench_device *device, const bench_options *options);

#endif
