/* Runs a test once for each of the CPU's instruction sets. */
#ifndef AW_TESTS_CPU_EACH_SET_H
#define AW_TESTS_CPU_EACH_SET_H

#include "support/testing.h"

#include "cpu/loops/loops.h"
#include "cpu/sets.h"

#include <stdlib.h>

typedef struct set {
    const char *name;
    const aw_loops *loops;
    unsigned needs;
    const char *flags[5]; /* as Linux names them */
} set;

static const set sets[] = {
    {"plain", &aw_plain_loops, 0, {NULL}},
    {"avx2", &aw_avx2_loops, AW_CPU_AVX2, {" avx2 ", " fma ", " f16c "}},
    {"avx512", &aw_avx512_loops, AW_CPU_AVX512, {" avx512f ", " avx512bw ", " avx512dq "}},
    {"avx512_bf16", &aw_avx512_bf16_loops, AW_CPU_AVX512_BF16, {" avx512bw ", " avx512_bf16 "}}};

static inline const set *usable_or_skipped(void **state) {
    const set *own = *state;
    if ((aw_cpu_sets() & own->needs) != own->needs || !own->loops->stage) {
        skip();
    }
#ifdef __SANITIZE_THREAD__ /* it does not see into the loops, so one set will do */
    if (own->needs != (aw_cpu_sets() & AW_CPU_AVX2)) {
        skip();
    }
#endif
    return own;
}

/* Under a sanitizer a test takes every `quick_step`th case, which still meets each type and size.
 */
static inline int step_of(int quick_step) { return getenv("ANYWARP_TEST_QUICK") ? quick_step : 1; }

#define WITH_SET(test, index, name)                                                                \
    { #test " (" name ")", test, NULL, NULL, (void *)&sets[index] }
#define FOR_EACH_SET(test)                                                                         \
    WITH_SET(test, 0, "plain"), WITH_SET(test, 1, "avx2"), WITH_SET(test, 2, "avx512"),            \
        WITH_SET(test, 3, "avx512_bf16")

#endif
