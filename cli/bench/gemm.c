/* The gemm suite: dense products in our kernels, in cuBLAS and by the choice between them, checked
 * and then timed beside the floor. */
#include "gemm_cases.h"
#include "measure/rate.h"
#include "suite.h"
#include "util/message.h"

#include "core/formats.h"
#include "core/status.h"
#include "vendor/vendor.h"

#include <math.h>
#include <stdio.h>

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

typedef struct suite {
    const bench_device *device;
    bench_report report;
    bool with_cublas;
    gemm_speeds classes[GEMM_CLASS_COUNT], dispatch;
    double rates[AW_BF16 + 1]; /* by type, once they are needed; 0 where there is none */
    bool rate_tried[AW_BF16 + 1];
} suite;

/* ---- The report ---- */

static const table_column columns[] = {
    {"type", "dtype", .width = -4},
    {"op", "op", .width = -2},
    {"batch", "batch", .width = 5},
    {"M", "m", .width = 5},
    {"N", "n", .width = 6},
    {"K", "k", .width = 5},
    {"kernel", "kernel", .width = -28, .gap = 1},
    {"us", "us", .width = 9, .decimals = 2},
    {"floor", "floor_us", .width = 9, .decimals = 2},
    {"ratio", "ratio", .width = 6, .decimals = 3},
    {"TFLOP/s", "tflops", .width = 7, .decimals = 2},
    {"cuBLAS", "peer_us", .width = 9, .decimals = 2},
    {"speed", "speed", .width = 6, .decimals = 3},
    {"dispatch", "dispatch_speed", .width = 8, .decimals = 3},
};
static const table_column summary_columns[] = {
    {"class", "class", .width = -10},
    {"holds", "holds", .width = -44},
    {"products", "products", .width = 8},
    {"mean", "geometric_mean", .width = 6, .decimals = 3},
    {"lowest", "lowest", .width = 6, .decimals = 3},
    {"at", "lowest_at", .width = 0, .gap = 1},
};

static bench_report begin_report(const bench_device *device, const bench_options *options,
                                 const char *why_no_cublas) {
    const int number = device->props->cublas_version;
    char version[32];
    snprintf(version, sizeof version, "%d.%d.%d", number / 10000, number / 100 % 100, number % 100);
    const json_field fields[] = {
        {"constant_weights", json_boolean(options->constant_weights)},
        {"cublas", why_no_cublas ? json_null() : json_string(version)},
        {0},
    };
    const bench_report report =
        bench_begin_report("gemm", device, options, fields, TABLE_OF(columns));
    if (options->json) {
        return report;
    }
    printf("%s", options->constant_weights ? "Constant weights. " : "");
    if (why_no_cublas) {
        printf("There is no peer%s (%s).\n",
               bench_on_gpu(device) ? ", and the floor counts reads alone" : "", why_no_cublas);
    } else {
        printf("The peer is the faster of cuBLAS and cuBLASLt %s. speed is its time over the "
               "kernel's,\n"
               "and dispatch the same for the choice with the vendor's kernels enabled.\n",
               version);
    }
    if (options->formats.formats[0]) {
        printf("Our kernels' weights are %s. The peer's stay %s.\n",
               aw_dtype_name(options->formats.formats[0]), aw_dtype_name(options->dtype));
    }
    bench_explain_star(options);
    putchar('\n');
    print_table_heading(report.table);
    return report;
}

static double peer_time(const gemm_result *result) {
    return fmin(bench_right_time(result->cublas), bench_right_time(result->cublaslt));
}

static json_t *shape_json(const product_shape *s) {
    return json_pack("{s:s, s:s, s:I, s:I, s:I, s:I}", "dtype", aw_dtype_name(s->dtype), "op",
                     product_layout_names[s->layout], "batch", (json_int_t)s->batch, "m",
                     (json_int_t)s->m, "n", (json_int_t)s->n, "k", (json_int_t)s->k);
}

static json_t *result_json(const bench_device *device, const gemm_result *result,
                           const bench_entrant *entrant) {
    const aw_kernel *dispatched = result->dispatch ? result->dispatch->kernel : NULL;
    const json_field fields[] = {
        {"format",
         json_string(aw_dtype_name(weight_dtype(result->shape->format, result->shape->dtype)))},
        {"cublas_format",
         result->cublas ? json_string(aw_dtype_name(result->shape->dtype)) : json_null()},
        {"class", json_string(gemm_class_names[result->class])},
        {"cublas_us", json_figure(bench_right_time(result->cublas))},
        {"cublaslt_us", json_figure(bench_right_time(result->cublaslt))},
        {"speed", json_figure(peer_time(result) / bench_right_time(entrant))},
        {"dispatch_kernel", dispatched ? json_string(dispatched->name) : json_null()},
        {"dispatch_us", json_figure(bench_right_time(result->dispatch))},
        {"dispatch_speed", json_figure(peer_time(result) / bench_right_time(result->dispatch))},
        {0},
    };
    const double flops = product_flops(result->shape);
    const bool in_fp8 = device->fp8.request.asked && aw_is_fp8(result->shape->format);
    const bench_work work = {result->calls, product_bytes(result->shape), flops,
                             result->arithmetic_rate, in_fp8 ? flops : 0};
    return json_add_fields(
        bench_add_entrant(device, shape_json(result->shape), result->contest, entrant, work),
        fields);
}

static void tally(gemm_speeds *speeds, double speed, const product_shape *shape) {
    if (!isfinite(speed)) {
        return;
    }
    if (speeds->count++ == 0 || speed < speeds->lowest) {
        speeds->lowest = speed;
        speeds->slowest = *shape;
    }
    speeds->logarithms += log(speed);
}

static void report_result(suite *self, const gemm_result *result) {
    const bench_options *options = self->report.options;
    double best = NAN;
    for (int i = 0; i < options->kernel_count; i++) {
        const bench_entrant *entrant = &result->contest->entrants[i];
        if (!entrant->kernel) {
            continue;
        }
        best = entrant->kernel->vendor ? best : fmin(best, bench_right_time(entrant));
        const json_field shown[] = {
            {"kernel", bench_kernel_label(options, result->contest, entrant)},
            {"peer_us", json_figure(peer_time(result))},
            {0},
        };
        bench_add_result(&self->report, result_json(self->device, result, entrant), shown,
                         bench_verdict_note(result->contest, entrant));
    }
    self->report.faults += result->contest->faults;
    tally(&self->classes[result->class], peer_time(result) / best, result->shape);
    tally(&self->dispatch, peer_time(result) / bench_right_time(result->dispatch), result->shape);
}

/* summary is NULL for a table. */
static void sum_up(json_t *summary, const char *name, const char *words,
                   const gemm_speeds *speeds) {
    if (speeds->count == 0) {
        return;
    }
    json_t *row = json_pack("{s:i, s:f, s:f, s:o}", "products", speeds->count, "geometric_mean",
                            exp(speeds->logarithms / speeds->count), "lowest", speeds->lowest,
                            "lowest_at", shape_json(&speeds->slowest));
    if (summary) {
        json_object_set_new(summary, name, row);
        return;
    }
    const json_field shown[] = {
        {"class", json_string(name)},
        {"holds", json_string(words)},
        {"lowest_at", json_string(product_label(&speeds->slowest).text)},
        {0},
    };
    print_table_row(TABLE_OF(summary_columns), json_add_fields(row, shown), "");
    json_decref(row);
}

static void report_summary(const suite *self) {
    const bench_options *options = self->report.options;
    json_t *summary = options->json ? json_object() : NULL;
    if (!options->json && self->with_cublas && self->report.rows > 0) {
        printf("\nSpeed over cuBLAS%s; mean is the geometric mean.\n",
               options->kernel_count > 1 ? " of the fastest of our kernels above" : "");
        print_table_heading(TABLE_OF(summary_columns));
    }
    for (int i = 0; i < GEMM_CLASS_COUNT; i++) {
        sum_up(summary, gemm_class_names[i], gemm_class_words[i], &self->classes[i]);
    }
    sum_up(summary, "dispatch", "all, with the vendor's kernels enabled", &self->dispatch);
    json_object_set_new(self->report.document, "summary", summary);
}

/* ---- Measuring ---- */

static double arithmetic_rate(suite *self, aw_dtype dtype) {
    if ((self->with_cublas || !bench_on_gpu(self->device)) && !self->rate_tried[dtype]) {
        self->rate_tried[dtype] = true;
        if (bench_arithmetic_rate(self->device, dtype, &self->rates[dtype]) != AW_OK) {
            print_diagnostic("the floor counts reads alone: %s", aw_last_error());
            self->rates[dtype] = 0;
        }
    }
    return self->rates[dtype];
}

static const bench_entrant *enter(bench_contest *contest, bench_entrant entrant) {
    contest->entrants[contest->count] = entrant;
    return &contest->entrants[contest->count++];
}

static aw_status time_product(void *user, const product_shape *shape, gemm_class class) {
    suite *self = user;
    const bench_options *options = self->report.options;
    /* The vendor's kernels cannot take quantised weights, so they then have a contest of their own.
     */
    const int wanted = shape->format && self->with_cublas ? 2 : 1;
    product_shape shapes[2] = {*shape, *shape};
    shapes[1].format = AW_DTYPE_NONE;
    /* Not an initialiser: with -ftrivial-auto-var-init, GCC 12 takes half a pointer for padding. */
    bench_contest contests[2];
    contests[0] = contests[1] = bench_contest_of(options);
    contests[1].count = 0;
    gemm_result result = {.shape = shape,
                          .class = class,
                          .contest = &contests[0],
                          .arithmetic_rate = arithmetic_rate(self, shape->dtype)};
    if (self->with_cublas) {
        bench_contest *peers = &contests[wanted - 1];
        result.cublas = enter(peers, (bench_entrant){.forced = &aw_dense_cublas});
        result.cublaslt =
            enter(peers, (bench_entrant){.forced = &aw_dense_cublaslt, .quiet = true});
        /* Beside named kernels, the library's choice would only lengthen the run. */
        if (!options->kernels_given && !shape->format) {
            result.dispatch = enter(peers, (bench_entrant){.vendor = true});
        }
    }
    bench_products calls[2];
    bench_problem problems[2];
    aw_status status = AW_OK;
    int count = 0;
    for (; count < wanted && status == AW_OK; count++) {
        status = bench_products_create(self->device, &shapes[count], options->constant_weights,
                                       &calls[count]);
        if (status == AW_OK) {
            problems[count] = bench_products_problem(&calls[count]);
        }
    }
    if (status == AW_OK) {
        status = bench_run_contests(problems, contests, count);
    }
    if (status == AW_OK) {
        result.calls = calls[0].count;
        self->report.faults += contests[1].faults;
        report_result(self, &result);
    }
    for (int i = 0; i < count; i++) {
        bench_products_destroy(&calls[i]);
    }
    return status;
}

bool bench_gemm(const bench_device *device, const bench_options *options) {
    const char *why_no_cublas = "--no-vendor";
    if (!options->no_vendor) {
        const bool opened =
            aw_context_use_vendor(device->context, true) == AW_OK &&
            aw_vendor_require(aw_context_vendor(device->context), &aw_dense_cublas) == AW_OK;
        why_no_cublas = opened ? NULL : aw_last_error();
    }
    suite self = {.device = device,
                  .report = begin_report(device, options, why_no_cublas),
                  .with_cublas = !why_no_cublas};
    aw_status status = visit_gemm_cases(options, bench_on_gpu(device), time_product, &self);
    if (status == AW_OK && self.report.rows == 0 && self.report.faults == 0) {
        status =
            AW_FAIL(AW_UNSUPPORTED, "these options leave no product that these kernels can run");
    }
    report_summary(&self);
    return bench_end_report(&self.report, status);
}
