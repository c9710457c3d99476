/* Makes a call of the simulated SDK fail on request. A call goes by its symbol, and "any" stands
 * for them all. Those that only release something, or ask what is current, never fail.
 *
 *   ANYWARP_SIM_FAIL=name     every such call fails
 *   ANYWARP_SIM_FAIL=name:n   the nth does, counting from 1
 *
 * A test reaches these functions by linking to the driver, or with dlsym. */
#ifndef TESTS_SIM_FAILURES_H
#define TESTS_SIM_FAILURES_H

#include <stdbool.h>

/* Replaces the request with one in the variable's form, or with none for NULL. Returns false if it
 * is malformed. */
bool sim_request_failure(const char *request);

/* How many calls have failed since the request was made. */
int sim_failures(void);

/* A stand-in asks this as a call begins, and if so returns its own library's kind of error. */
bool sim_call_fails(const char *name);

#endif
