/* Dense and grouped products on the CPU. */
#ifndef AW_CPU_PRODUCT_H
#define AW_CPU_PRODUCT_H

#include "core/problem.h"
#include "cpu/pool.h"

/* The product is grouped if it has offsets. */
aw_status aw_cpu_product(aw_pool *pool, const aw_loops *loops, const aw_problem *problem);

/* The same, for a calling thread that already has its scratch. */
void aw_cpu_multiply_all(aw_pool *pool, const aw_loops *loops, const aw_product *product,
                         bool invariant, aw_scratch *scratch);

#endif
