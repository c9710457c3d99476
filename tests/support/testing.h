/* cmocka, after the headers that it needs, and the assertions that every test shares. */
#ifndef AW_TESTS_TESTING_H
#define AW_TESTS_TESTING_H

#include "anywarp.h"
#include "check/cases/stop.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

enum { EXIT_SKIPPED = 77 }; /* of a program whose device is absent */

/* The user's own tuning and settings must not change what is tested. */
__attribute__((constructor)) static void ignore_the_users_choices(void) {
    setenv("ANYWARP_TUNING", "none", 1);
    unsetenv("ANYWARP_VENDOR");
    unsetenv("ANYWARP_BATCH_INVARIANT");
}

static inline void fail_the_test(const char *reason) { fail_msg("%s", reason); }

__attribute__((constructor)) static void let_trials_fail_tests(void) {
    trial_on_stop(fail_the_test);
}

/* fail_msg does not return, but only abort() tells analysers so. */
#define STOP_TEST(...)                                                                             \
    do {                                                                                           \
        fail_msg(__VA_ARGS__);                                                                     \
        abort();                                                                                   \
    } while (0)

#define ASSERT_OK(call) assert_ok_at((call), #call)

static inline void assert_ok_at(aw_status status, const char *call) {
    if (status != AW_OK) {
        STOP_TEST("%s: %s: %s", call, aw_status_name(status), aw_last_error());
    }
}

static inline void assert_contains(const char *text, const char *part) {
    if (!strstr(text, part)) {
        STOP_TEST("\"%s\" lacks \"%s\"", text, part);
    }
}

#define ASSERT_FAILS(call, status, words)                                                          \
    do {                                                                                           \
        assert_int_equal(call, status);                                                            \
        assert_contains(aw_last_error(), words);                                                   \
    } while (0)

#endif
