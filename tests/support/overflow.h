/* Inputs of the experts or the block that overflow fp16 on the way. */
#ifndef AW_TESTS_OVERFLOW_H
#define AW_TESTS_OVERFLOW_H

#include "trial.h"

/* Two tokens in three are so large that their activations and their routes' outputs pass 65504.
 * Small route weights, and a nearly closed gate for the shared expert, keep y far below that. */
void make_overflow(trial *call);

#endif
