/* The residual add and RMSNorm against the float64 reference: alone, and before every kernel that
 * serves linear layers or the block, and the library's own choice. Only a Hopper card runs the
 * fused norm: ANYWARP_TEST_KERNEL=sm90_lone picks it.
 * support/fixture.h lists the environment variables that narrow a run. */
#include "support/fixture.h"

#include "check/suites/suites.h"

int main(void) { return fixture_run_all(norm_suite.tests, norm_suite.count, true); }
