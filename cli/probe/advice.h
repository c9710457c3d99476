/* What to do about the findings. */
#ifndef CLI_PROBE_ADVICE_H
#define CLI_PROBE_ADVICE_H

#include <jansson.h>

/* Ends the verdict with "verdict.advice". */
void add_advice(json_t *sections);

#endif
