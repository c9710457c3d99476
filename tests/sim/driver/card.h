/* The card that the simulated driver plays. cuInit reads it from the environment:
 *
 *   ANYWARP_SIM_LANES=32|64   the width of a warp; 64 unless set
 *   ANYWARP_SIM_DEVICES=n     from 1, unless set, to 8
 *   ANYWARP_SIM_SEED=n        another order of blocks, warps and lanes */
#ifndef TESTS_SIM_CARD_H
#define TESTS_SIM_CARD_H

#include "fake_driver/internals.h"

/* The oldest architecture on which every portable row is offered. */
enum { CARD_ARCHITECTURE = 80, CARD_DEFAULT_SHARED_BYTES = 48 << 10 };

typedef struct card_settings {
    bool corex; /* a BI-V100, or else an NVIDIA card */
    int lanes, devices;
    int shared_bytes;
    uint64_t seed;
} card_settings;

/* Valid once cuInit has succeeded. */
extern card_settings card;

/* Returns `result`, for which cuGetErrorString then gives these words on this thread. */
aw_cu_result card_fail(aw_cu_result result, const char *words);

#endif
