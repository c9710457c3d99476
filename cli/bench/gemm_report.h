/* The gemm suite's output: a table that grows as results come and then a summary, or JSON. */
#ifndef CLI_BENCH_GEMM_REPORT_H
#define CLI_BENCH_GEMM_REPORT_H

#include "gemm_cases.h"

#include <jansson.h>

/* One product. The contest's first entrants are the options' kernels. */
typedef struct gemm_result {
    const product_shape *shape;
    gemm_class class;
    int64_t calls;
    double arithmetic_rate; /* TFLOP/s; 0 if unknown */
    const bench_contest *contest;
    const bench_entrant *cublas, *cublaslt, *dispatch; /* NULL where they took no part */
} gemm_result;

/* Speeds over cuBLAS's. */
typedef struct gemm_speeds {
    int count;
    double logarithms; /* their sum */
    double lowest;
    product_shape slowest;
} gemm_speeds;

typedef struct gemm_report {
    const bench_options *options;
    bool with_cublas;
    json_t *document; /* NULL for a table */
    json_t *results;
    int rows, faults;
    gemm_speeds classes[GEMM_CLASS_COUNT], dispatch;
} gemm_report;

/* why_no_cublas is NULL where cuBLAS is open. */
gemm_report gemm_report_begin(const bench_options *options, const bench_device *device,
                              const char *why_no_cublas);
void gemm_report_result(gemm_report *report, const gemm_result *result);

/* False, with a message, if the JSON could not be written. */
bool gemm_report_end(gemm_report *report);

#endif
