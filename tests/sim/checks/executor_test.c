/* Each fault that the executor claims to catch, beside the same kernel without it. */
#include "faults.h"

#include "sim/executor/executor.h"
#include "support/testing.h"

#include <math.h>

enum { BYTES = FAULT_THREADS * sizeof(int), SHARED_LIMIT = 48 << 10 };

static int lanes;
static fault_args args;
static char message[SIM_MESSAGE_BYTES];

static sim_launch launch_of(const char *name, int fault) {
    for (int i = 0; i < FAULT_THREADS; i++) {
        args.in[i] = i;
        args.out[i] = -1;
    }
    args.fault = fault;
    const sim_kernel *kernel = sim_find_kernel(name, lanes);
    assert_non_null(kernel);
    return (sim_launch){kernel, &args, 2, FAULT_THREADS, BYTES, SHARED_LIMIT, 1};
}

static bool copies(const char *name, int fault) {
    const sim_launch launch = launch_of(name, fault);
    if (!sim_run(&launch, message)) {
        STOP_TEST("%s: %s", name, message);
    }
    return memcmp(args.in, args.out, BYTES) == 0;
}

static void assert_stops(sim_launch launch, const char *words) {
    assert_false(sim_run(&launch, message));
    assert_contains(message, words);
}

/* The sound kernel comes second, so it also shows that the executor has recovered. */
static void assert_caught(const char *name, int fault, const char *words) {
    assert_stops(launch_of(name, fault), words);
    assert_true(copies(name, 0));
}

static void a_missing_barrier_spoils_the_result(void **state) {
    (void)state;
    assert_true(copies("through_shared", 0));
    assert_false(copies("through_shared", 1));
}

static void fresh_memory_holds_garbage(void **state) {
    (void)state;
    assert_true(copies("unwritten_shared", 0));
    assert_false(copies("unwritten_shared", 1));
    assert_false(copies("unwritten_shared", 2));
    enum { COUNT = 3 << 20 };
    float *fresh = sim_allocate(COUNT * sizeof *fresh);
    assert_non_null(fresh);
    assert_true(isnan(fresh[0]) && isnan(fresh[COUNT - 1]));
    sim_free(fresh);
}

static void a_copy_lands_only_when_waited_for(void **state) {
    (void)state;
    assert_true(copies("copy_ahead", 0));
    assert_int_equal(copies("copy_ahead", 1), lanes == 64); /* whose copies are not asynchronous */
}

static void divergence_is_an_error(void **state) {
    (void)state;
    assert_caught("diverge", 1, "has ended");
    assert_caught("diverge", 2, "a divergent barrier");
    assert_caught("diverge", 3, "a divergent shuffle");
    assert_caught("diverge", 4, "reads lane");
}

static void a_stray_access_is_an_error(void **state) {
    (void)state;
    assert_caught("read_beside", 1, "at byte 1024 of an allocation of 1024 bytes");
    assert_caught("read_beside", -2048, "an access out of bounds");
    assert_caught("write_beside", 1, "at byte 1024 of an allocation");
    assert_caught("write_beside", -1, "a write out of bounds, at byte -4 of an allocation");
    assert_caught("overrun_shared", 1, "at byte 1024 of a shared array");
    assert_caught("overrun_shared", 2, "at byte 1024 of dynamic shared memory");
    assert_caught("misalign", 1, "a misaligned access");
}

static void a_launch_past_the_limits_is_an_error(void **state) {
    (void)state;
    const sim_launch sound = launch_of("through_shared", 0);
    sim_launch launch = sound;
    launch.threads = SIM_MAX_THREADS + 1;
    assert_stops(launch, "4097 threads");
    launch = sound;
    launch.blocks = 1U << 31;
    assert_stops(launch, "2147483648 blocks");
    launch = sound;
    launch.shared_bytes = SHARED_LIMIT; /* which leaves nothing for the kernel's own array */
    assert_stops(launch, "bytes of shared memory");
}

static void the_seed_alone_decides_the_order(void **state) {
    (void)state;
    int orders[3][FAULT_THREADS];
    for (int i = 0; i < 3; i++) {
        sim_launch launch = launch_of("take_turns", 0);
        launch.seed = i == 2;
        assert_true(sim_run(&launch, message));
        assert_int_equal(args.in[0], 2 * FAULT_THREADS);
        memcpy(orders[i], args.out, BYTES);
    }
    assert_memory_equal(orders[0], orders[1], BYTES);
    assert_memory_not_equal(orders[0], orders[2], BYTES);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_missing_barrier_spoils_the_result),
        cmocka_unit_test(fresh_memory_holds_garbage),
        cmocka_unit_test(a_copy_lands_only_when_waited_for),
        cmocka_unit_test(divergence_is_an_error),
        cmocka_unit_test(a_stray_access_is_an_error),
        cmocka_unit_test(a_launch_past_the_limits_is_an_error),
        cmocka_unit_test(the_seed_alone_decides_the_order),
    };
    args.in = sim_allocate(BYTES);
    args.out = sim_allocate(BYTES);
    int failed = !args.in || !args.out;
    for (lanes = 32; lanes <= 64 && !failed; lanes *= 2) {
        failed = cmocka_run_group_tests(tests, NULL, NULL);
    }
    sim_free(args.in);
    sim_free(args.out);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
