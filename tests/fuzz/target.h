/* What a fuzzed reader provides. With libfuzzer.c it is a fuzzer, and with replay.c a test. */
#ifndef AW_TESTS_FUZZ_TARGET_H
#define AW_TESTS_FUZZ_TARGET_H

#include <stdbool.h>
#include <stddef.h>

/* Whether the reader accepted the input. Aborts if it broke a promise. data[size] is 0. */
bool try_input(const char *data, size_t size);

/* Hands over inputs that the reader must accept. */
typedef void seed_taker(const char *data, size_t size);
void make_seeds(seed_taker *take);

#endif
