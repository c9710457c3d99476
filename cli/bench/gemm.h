/* The gemm suite: dense products in our kernels, in cuBLAS and by the choice between them, checked
 * and then timed beside the floor. */
#ifndef CLI_BENCH_GEMM_H
#define CLI_BENCH_GEMM_H

#include "options.h"

/* False if a kernel was wrong or the suite could not finish, which it has explained. */
bool bench_gemm(const bench_device *device, const bench_options *options);

#endif
