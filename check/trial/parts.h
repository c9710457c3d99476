/* Batch invariance: a token's bits are the same in a part of its batch, however that is laid out.
 */
#ifndef AW_CHECK_TRIAL_PARTS_H
#define AW_CHECK_TRIAL_PARTS_H

#include "trial.h"

/* After a trial has passed, calls the case's parts, of one token and more. Returns NULL, or the
 * first token whose bits differ. Parts that a forced kernel refuses are left out. A product has no
 * forms, and if dense no batch. */
const char *trial_verdict_of_parts(trial *whole);

#endif
