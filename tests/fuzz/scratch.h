/* The files and the printed text of one try. */
#ifndef AW_TESTS_FUZZ_SCRATCH_H
#define AW_TESTS_FUZZ_SCRATCH_H

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>

#define REQUIRE(promise) ((promise) ? (void)0 : report_finding(__FILE__, __LINE__, #promise))
_Noreturn void report_finding(const char *file, int line, const char *promise);

typedef struct scratch_path {
    char text[PATH_MAX];
} scratch_path;

/* In a folder of this process, under TMPDIR. */
scratch_path in_scratch(const char *name);
FILE *create_in_scratch(const char *name);
void empty_scratch(void);

/* Between the two, stdout and stderr go to memory. A step that failed must have said why, in one
 * line. */
void capture_output(void);
void check_output(bool succeeded);

#endif
