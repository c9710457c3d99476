/* Runs a list of tests on every kernel, for each operation that it serves.
 *
 *   ANYWARP_TEST_KERNEL=a,b  only the kernels whose name holds a or b, or whose device is a or b
 *   ANYWARP_TEST_OPS=a,b     only these of route, experts, moe, dense and grouped
 *   ANYWARP_TEST_ONLY=a,b    only the tests whose name holds a or b, such as "quantised".
 *                            "fp8_activations" also takes every test of a kernel that rounds them
 *   ANYWARP_TEST_CASE=seed   only the case that a failure named
 *   ANYWARP_TEST_SEED=n      other values and other random shapes
 *   ANYWARP_TEST_QUICK=1     for compute-sanitizer: fewer cases, each buffer a whole allocation
 *   ANYWARP_TEST_HASH=1      prints a hash of each kernel's outputs
 *   ANYWARP_TEST_BUDGET=n    for the simulation: skips cases of over n million multiply-adds
 *
 * A program that is interrupted or terminated prints the case that was running. */
#ifndef AW_TESTS_FIXTURE_H
#define AW_TESTS_FIXTURE_H

#include "trial.h"

#include "check/suites/fixture.h"

/* Returns the program's exit status. with_choice adds, for each device, a fixture that forces no
 * kernel. */
int fixture_run_all(const fixture_test *tests, int64_t count, bool with_choice);

/* The same with the choice, but only for kernels that have an order of summation. */
int fixture_run_all_ordered(const fixture_test *tests, int64_t count);

/* Whether the case is within ANYWARP_TEST_BUDGET, if that is set. */
bool fixture_can_afford(const fixture *self, const test_case *spec);

/* For tests that make their own calls. fixture_start returns NULL if the case is skipped, and
 * fixture_finish counts it as failed if there is a verdict, and destroys the trial. */
trial *fixture_start(fixture *self, test_case spec);
void fixture_finish(fixture *self, trial *done, const char *verdict);

#endif
