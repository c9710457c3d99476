/* The matrix instructions of both cards, for sim_warp_instruction. */
#ifndef TESTS_SIM_MATRIX_H
#define TESTS_SIM_MATRIX_H

#include "anywarp.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A lane's registers. Only mma.sync uses the second half of `a`. */
typedef struct sim_matrix_share {
    uint16_t a[8], b[4];
    float sums[4];
    aw_dtype dtype;
} sim_matrix_share;

void sim_ivcorex_matrix_mad(void *const shares[]);
void sim_mma_m16n8k16(void *const shares[]);

/* A share is four words: first the row that the lane names, and afterwards its registers. */
void sim_ldmatrix_x4(void *const shares[]);

#ifdef __cplusplus
}
#endif

#endif
