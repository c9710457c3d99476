/* Seeded random numbers on the host. A seed gives the same values on every machine. */
#ifndef AW_UTIL_RANDOM_H
#define AW_UTIL_RANDOM_H

#include "anywarp.h"

/* Start from any seed: random_state random = {seed}; */
typedef struct random_state {
    uint64_t counter;
} random_state;

uint64_t random_bits(random_state *random);

/* One of 0..limit-1. limit is at least 1. */
int64_t random_below(random_state *random, int64_t limit);

/* Uniform, with mean 0 and this standard deviation. */
float random_centered(random_state *random, float deviation);

/* Fills host memory with count such values in a float type. */
void random_fill(random_state *random, void *memory, aw_dtype dtype, int64_t count,
                 float deviation);

/* The numbers below `count` in a random order, `step` elements apart. */
void random_order(random_state *random, int32_t *order, int64_t count, int64_t step);

#endif
