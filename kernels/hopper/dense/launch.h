/* The Hopper dense kernel, for another launcher's use. */
#ifndef AW_HOPPER_DENSE_LAUNCH_H
#define AW_HOPPER_DENSE_LAUNCH_H

#include "cuda/launch.h"

/* Runs a product of this problem, whose operands are K-major and suit TMA, in the quickest way that
 * the problem allows. */
aw_status aw_launch_hopper_gemm(aw_gpu *gpu, const aw_problem *problem, const aw_product *product,
                                aw_stream stream);

#endif
