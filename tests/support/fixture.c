#include "fixture.h"

#include "testing.h"

#include "check/trial/parts.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

enum { FAILURES_SHOWN = 6, FAILURES_SHOWN_A_TEST = 2 };

/* The quick set takes one case in this many. Quantised sweeps repeat themselves for each format. */
enum { QUICK_STEP = 7, QUANTISED_QUICK_STEP = 13 };

/* The state of one cmocka test. */
typedef struct pairing {
    fixture *fix;
    const fixture_test *test;
    uint64_t number;
} pairing;

static char running_case[CASE_LINE_BYTES + 128];
static int64_t shown_for_kernel, shown_for_test;
static uint64_t outputs_hash; /* of the running kernel's cases */

static void report_running_case(int signal_number) {
    (void)!write(STDERR_FILENO, running_case, strlen(running_case));
    _exit(128 + signal_number);
}

static uint64_t number_from(const char *variable) {
    const char *text = getenv(variable);
    return text ? strtoull(text, NULL, 10) : 0;
}

/* Whether the variable is unset, or one of its comma-separated words is part of a name. */
static bool is_wanted(const char *variable, const char *name, const char *other_name) {
    const char *words = getenv(variable);
    if (!words || !words[0]) {
        return true;
    }
    while (words[0]) {
        char word[128];
        const size_t length = strcspn(words, ",");
        snprintf(word, sizeof word, "%.*s", (int)length, words);
        if (strstr(name, word) || strcmp(other_name, word) == 0) {
            return true;
        }
        words += length + (words[length] == ',');
    }
    return false;
}

bool fixture_can_afford(const fixture *self, const test_case *spec) {
    const double budget = 1e6 * (double)number_from("ANYWARP_TEST_BUDGET");
    return budget == 0 || fixture_work(self, spec) <= budget;
}

static trial *start(fixture *self, test_case spec, bool thinned) {
    spec.seed = self->next_seed++;
    if (!fixture_accepts(self, &spec) || !fixture_can_afford(self, &spec)) {
        self->cases.skipped++;
        return NULL;
    }
    const int64_t step = case_is_quantised(&spec) ? QUANTISED_QUICK_STEP : QUICK_STEP;
    const bool left_out = thinned && self->cases_accepted++ % step != 0;
    const uint64_t only = number_from("ANYWARP_TEST_CASE");
    if (only ? spec.seed != only : left_out) {
        self->cases.skipped += !only;
        return NULL;
    }
    char line[CASE_LINE_BYTES];
    snprintf(running_case, sizeof running_case, "\nStopped in %s: %s\n", self->name,
             case_describe(&spec, line));
    return trial_create(self->device, &spec);
}

trial *fixture_start(fixture *self, test_case spec) {
    if (case_is_quantised(&spec)) {
        fixture_fit_tokens(self, &spec);
    }
    return start(self, spec, false);
}

void fixture_finish(fixture *self, trial *done, const char *verdict) {
    if (!verdict) {
        self->cases.passed++;
        self->highest_severity = fmax(self->highest_severity, done->report.worst[0].severity);
        if (number_from("ANYWARP_TEST_HASH")) {
            outputs_hash = 31 * outputs_hash + trial_collect(done);
        }
    } else {
        self->cases.failed++;
        /* Each failing test shows at least one. */
        if (shown_for_test == 0 ||
            (shown_for_test < FAILURES_SHOWN_A_TEST && shown_for_kernel < FAILURES_SHOWN)) {
            char line[CASE_LINE_BYTES];
            printf("WRONG %s: %s%s%s\n", self->name, case_describe(&done->spec, line),
                   verdict[0] == '\n' ? "" : "\n    ", verdict);
            shown_for_test++;
            shown_for_kernel++;
        }
    }
    trial_destroy(done);
}

static void run_case(fixture *self, test_case spec, bool of_sweep) {
    trial *started = start(self, spec, of_sweep && self->quick);
    if (started) {
        const char *verdict = trial_run(started);
        fixture_finish(self, started, verdict ? verdict : trial_verdict_of_parts(started));
    }
}

/* Those of the operations that the kernel serves and the user wants. */
static unsigned ops_to_run(const aw_kernel *kernel, unsigned ops) {
    static const char *const names[] = {"route", "experts", "moe", "dense", "grouped"};
    for (int i = 0; i < COUNT_OF(names); i++) {
        ops &= is_wanted("ANYWARP_TEST_OPS", names[i], "") ? ~0U : ~(1U << i);
    }
    return kernel ? ops & kernel->ops : ops;
}

static void run_pairing(void **state) {
    const pairing *pair = *state;
    fixture *fix = pair->fix;
    const tally before = fix->cases;
    const unsigned ops = ops_to_run(fix->kernel, pair->test->ops);
    shown_for_test = 0;
    /* A fault in a kernel spoils the context for good. */
    ASSERT_OK(aw_stream_synchronize(fix->device->context, fix->device->stream));
    for (unsigned op = AW_OP_ROUTE; op <= AW_OP_GROUPED; op *= 2) {
        if (!(ops & op)) {
            continue;
        }
        if (!fixture_run(fix, pair->test, (aw_op)op, pair->number)) {
            STOP_TEST("%s refuses the plainest case of an operation that it serves: %s", fix->name,
                      aw_last_error());
        }
    }
    if (fix->cases.failed > before.failed) {
        fail_msg("%lld wrong cases, %lld right", (long long)(fix->cases.failed - before.failed),
                 (long long)(fix->cases.passed - before.passed));
    } else if (fix->cases.passed == before.passed) {
        skip();
    }
}

/* A kernel made for an H100 is absent from other cards; on one of its own kind it must work. */
static bool is_for_another_gpu(const aw_kernel *kernel, const aw_device_props *props) {
    return kernel && kernel->device == AW_DEVICE_GPU &&
           props->compute_capability != recorded_h100.compute_capability &&
           !fixture_takes_a_plain_case(kernel, props) &&
           fixture_takes_a_plain_case(kernel, &recorded_h100);
}

/* Why this processor or build cannot run a CPU kernel, or NULL. cpu_test checks the reasons. */
static const char *missing_instructions(const aw_kernel *kernel, const aw_device_props *props) {
    const test_case plain = case_plain(AW_OP_EXPERTS, AW_BF16);
    const aw_problem problem = trial_problem(&plain);
    return kernel && strstr(kernel->name, "_cpu_avx") ? aw_refusal_of(kernel, props, &problem)
                                                      : NULL;
}

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* Returns the number of tests that failed. */
static int run_group(fixture *fix, const fixture_test *tests, int64_t count) {
    pairing *pairs = allocate_or_stop(count * (int64_t)sizeof *pairs);
    struct CMUnitTest *units = allocate_or_stop(count * (int64_t)sizeof *units);
    size_t used = 0;
    for (int64_t i = 0; i < count; i++) {
        const bool rounds = fixture_rounds_to_fp8(fix);
        const bool is_for_kernel =
            tests[i].weights == IN_TYPE_OF_X ? !rounds : !fix->kernel || fix->kernel->caps.formats;
        if (is_for_kernel && ops_to_run(fix->kernel, tests[i].ops) &&
            is_wanted("ANYWARP_TEST_ONLY", tests[i].name, rounds ? "fp8_activations" : "")) {
            const uint64_t number = number_from("ANYWARP_TEST_SEED") * 100 + (uint64_t)i;
            pairs[used] = (pairing){fix, &tests[i], number};
            units[used] = (struct CMUnitTest){
                .name = tests[i].name, .test_func = run_pairing, .initial_state = &pairs[used]};
            used++;
        }
    }
    shown_for_kernel = 0;
    outputs_hash = 0;
    aw_context *context = fix->device->context;
    ASSERT_OK(aw_context_force_kernel(context, fix->kernel ? fix->name : NULL));
    /* cmocka's own macro takes only arrays of a fixed size. */
    const int failed = _cmocka_run_group_tests(fix->name, units, used, NULL, NULL);
    ASSERT_OK(aw_context_force_kernel(context, NULL));
    free(units);
    free(pairs);
    return failed;
}

/* Adds the kernel to `kernels`, and writes a line on it to `summary`. */
static void run_kernel(const aw_kernel *kernel, aw_device_kind kind, const fixture_test *tests,
                       int64_t count, tally *kernels, FILE *summary) {
    const bool on_gpu = kind == AW_DEVICE_GPU;
    fixture fix = {.name = kernel ? kernel->name : (on_gpu ? "gpu_choice" : "cpu_choice"),
                   .kernel = kernel,
                   .take = run_case,
                   .tile = kernel ? kernel->tile : (aw_tile){16, 16, 16},
                   .quick = number_from("ANYWARP_TEST_QUICK") != 0};
    unsigned ops = 0;
    for (int64_t i = 0; i < count; i++) {
        ops |= ops_to_run(kernel, tests[i].ops);
    }
    if (!ops || !is_wanted("ANYWARP_TEST_KERNEL", fix.name, on_gpu ? "gpu" : "cpu")) {
        return;
    }
    fix.device = device_open(kind);
    if (!fix.device || is_for_another_gpu(kernel, fix.device->props)) {
        fprintf(summary, "skipped %s: its device is not here\n", fix.name);
        kernels->skipped++;
        return;
    }
    const char *missing = missing_instructions(kernel, fix.device->props);
    if (missing) {
        fprintf(summary, "skipped %s: %s\n", fix.name, missing);
        kernels->skipped++;
        return;
    }
    if (kernel && kernel->vendor &&
        aw_context_force_kernel(fix.device->context, fix.name) != AW_OK) {
        fprintf(summary, "skipped %s: %s\n", fix.name, aw_last_error());
        kernels->skipped++;
        return;
    }
    printf("---- %s on %s\n", fix.name, fix.device->props->name);
    const double start_time = seconds_now();
    const int failed_tests = run_group(&fix, tests, count);
    const bool narrowed = getenv("ANYWARP_TEST_ONLY") || getenv("ANYWARP_TEST_CASE");
    const bool failed = failed_tests != 0 || (fix.cases.passed == 0 && !narrowed);
    const bool passed = !failed && fix.cases.passed > 0;
    fprintf(summary,
            "%s %s: %lld cases passed, %lld failed, %lld skipped; errors up to %.2f of the "
            "tolerance; %.1f s\n",
            failed ? "FAILED " : (passed ? "passed " : "skipped"), fix.name,
            (long long)fix.cases.passed, (long long)fix.cases.failed, (long long)fix.cases.skipped,
            fix.highest_severity, seconds_now() - start_time);
    if (number_from("ANYWARP_TEST_HASH")) {
        fprintf(summary, "hash %s %016llx\n", fix.name, (unsigned long long)outputs_hash);
    }
    kernels->failed += failed;
    kernels->passed += passed;
    kernels->skipped += !failed && !passed;
}

static int run_table(const fixture_test *tests, int64_t count, bool with_choice,
                     bool only_ordered) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    sigaction(SIGINT, &(struct sigaction){.sa_handler = report_running_case}, NULL);
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = report_running_case}, NULL);
    char *lines = NULL;
    size_t length = 0;
    FILE *summary = open_memstream(&lines, &length);
    if (!summary) {
        return EXIT_FAILURE;
    }
    tally kernels = {0};
    for (int i = 0; i < aw_kernel_count(); i++) {
        const aw_kernel *kernel = aw_kernel_at(i);
        if (!only_ordered || kernel->caps.order != AW_NO_ORDER) {
            run_kernel(kernel, kernel->device, tests, count, &kernels, summary);
        }
    }
    if (with_choice) {
        run_kernel(NULL, AW_DEVICE_CPU, tests, count, &kernels, summary);
        run_kernel(NULL, AW_DEVICE_GPU, tests, count, &kernels, summary);
    }
    fclose(summary);
    printf("\n%s%lld kernels passed, %lld failed, %lld skipped\n", lines, (long long)kernels.passed,
           (long long)kernels.failed, (long long)kernels.skipped);
    free(lines);
    device_close_all();
    if (kernels.failed > 0) {
        return EXIT_FAILURE;
    }
    return kernels.passed > 0 ? EXIT_SUCCESS : EXIT_SKIPPED;
}

int fixture_run_all(const fixture_test *tests, int64_t count, bool with_choice) {
    return run_table(tests, count, with_choice, false);
}

int fixture_run_all_ordered(const fixture_test *tests, int64_t count) {
    return run_table(tests, count, true, true);
}
