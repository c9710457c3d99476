/* Tests that a token's bits depend neither on its batch nor on strides: with aw_invariance, and on
 * the CPU without it too unless the weights are quantised. A kernel without an order gets no cases.
 */
#ifndef AW_CHECK_SUITES_INVARIANCE_SUITE_H
#define AW_CHECK_SUITES_INVARIANCE_SUITE_H

#include "fixture.h"

/* Gives the case its batch and its parts. False if the kernel cannot take one token of it. */
bool invariance_fit(const fixture *fix, test_case *spec, int64_t tokens, int64_t parts);

void invariance_of_ragged_sums(fixture *fix);
void invariance_from_decode_to_prefill(fixture *fix);
void invariance_with_options(fixture *fix);
void invariance_in_a_large_batch(fixture *fix);

#define INVARIANCE_SUITE                                                                           \
    FIXTURE_TEST(invariance_from_decode_to_prefill, ALL_OPS),                                      \
        FIXTURE_TEST(invariance_of_ragged_sums, ALL_OPS),                                          \
        FIXTURE_TEST(invariance_with_options, AW_OP_DENSE | AW_OP_MOE),                            \
        FIXTURE_TEST(invariance_in_a_large_batch, ALL_OPS),                                        \
        QUANTISED_TEST(invariance_from_decode_to_prefill, WEIGHT_OPS, IN_EVERY_FORMAT),            \
        QUANTISED_TEST(invariance_of_ragged_sums, WEIGHT_OPS, IN_EVERY_FORMAT),                    \
        QUANTISED_TEST(invariance_in_a_large_batch, WEIGHT_OPS, IN_EVERY_FORMAT)

#endif
