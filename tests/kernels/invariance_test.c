/* A token's bits alone and in a batch, on every kernel that has an order and on the library's own
 * choice. support/fixture.h lists the environment variables that narrow a run. */
#include "support/fixture.h"
#include "support/overflow.h"
#include "support/testing.h"

#include "check/suites/invariance_suite.h"
#include "check/trial/parts.h"

/* Which tokens are computed again, and how, must not depend on the batch either. */
static void invariance_where_fp16_overflows(fixture *fix) {
    test_case spec = fixture_case(fix);
    spec.dtype = spec.weights_dtype = AW_F16;
    spec.hidden = spec.width = spec.shared_width = 128;
    spec.experts = fix->op == AW_OP_MOE ? 128 : 3;
    spec.shared_gate = true;
    spec.renormalize = false;
    const bool fits = fixture_is_on_gpu(fix) &&
                      invariance_fit(fix, &spec, fix->quick ? 4 : 70, fix->quick ? 2 : 8);
    trial *whole = fits ? fixture_start(fix, spec) : NULL;
    if (whole) {
        make_overflow(whole);
        const char *verdict = trial_run(whole);
        fixture_finish(fix, whole, verdict ? verdict : trial_verdict_of_parts(whole));
    }
}

/* Or else the other tests would show nothing. */
static void the_bits_differ_without_the_option(fixture *fix) {
    test_case spec = case_plain(AW_OP_DENSE, AW_F32); /* Hopper's kernels might agree */
    spec.tokens = 1000;
    spec.parts = 1;
    spec.product.features = 256;
    spec.product.depth = 512;
    spec.product.fractions = true;
    spec.product.forms[ROLE_W] = FORM_TRANSPOSED;
    if (fixture_is_on_gpu(fix) && !fix->kernel) {
        trial *whole = trial_create(fix->device, &spec);
        assert_null(trial_run(whole));
        const char *verdict = trial_verdict_of_parts(whole);
        fixture_finish(fix, whole,
                       verdict && strstr(verdict, "has other bits") ? NULL
                                                                    : "the bits are the same");
    }
}

static const fixture_test tests[] = {
    INVARIANCE_SUITE,
    FIXTURE_TEST(invariance_where_fp16_overflows, EXPERT_OPS),
    QUANTISED_TEST(invariance_where_fp16_overflows, EXPERT_OPS, IN_SOME_FORMAT),
    FIXTURE_TEST(the_bits_differ_without_the_option, AW_OP_DENSE),
};

int main(void) { return fixture_run_all_ordered(tests, COUNT_OF(tests)); }
