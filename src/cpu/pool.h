/* A pool of threads that sleep while idle. It is the `device` of the CPU back end. */
#ifndef AW_CPU_POOL_H
#define AW_CPU_POOL_H

#include "cpu/multiply.h"

typedef struct aw_pool aw_pool;

/* threads counts the calling thread, so a pool of 1 starts none. */
aw_status aw_pool_create(int threads, aw_pool **pool);
void aw_pool_destroy(aw_pool *pool);

/* Among how many threads this many multiply-adds are worth sharing. It sizes the tasks, and a loop
 * then wakes a thread for each task, as far as the pool goes. */
int aw_threads_for(const aw_pool *pool, double work);

/* Scratch for a calling thread. The pool starts with one, and allocates more only for threads that
 * call at once. */
aw_status aw_borrow_scratch(aw_pool *pool, aw_scratch **scratch);
void aw_return_scratch(aw_pool *pool, aw_scratch *scratch);

typedef void (*aw_task)(void *user, int64_t index, aw_scratch *scratch);

/* Runs the tasks 0 to count - 1 in any order, on the pool and the calling thread, and
 * returns when all have ended. Several threads may call it at once. In a forked child the calling
 * thread does all the work. `scratch` is what the tasks get on the calling thread. */
void aw_parallel_for(aw_pool *pool, int64_t count, aw_task task, void *user, aw_scratch *scratch);

#endif
