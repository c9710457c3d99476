/* What a program that makes a context here will get. */
#include "steps.h"

#include "checkpoint/presets.h"
#include "core/elements.h"
#include "devices.h"
#include "samples.h"
#include "session.h"

#include "context.h"
#include "vendor/vendor.h"

#include <string.h>

enum { SIZES = 2, TYPES = 2, CASES = SIZES * TYPES };

static const char *const size_names[SIZES] = {"decode", "prefill"};

static aw_dtype type_of_case(int i) { return i < SIZES ? AW_BF16 : AW_F16; }

/* NULL, with a message, if no kernel can run it. */
static const aw_kernel *choice(const aw_context *context, int op, int i, aw_problem *problem) {
    const aw_kernel *kernel = NULL;
    plan_sample(context, (sample_op)op, type_of_case(i), i % SIZES ? PREFILL_TOKENS : DECODE_TOKENS,
                problem, &kernel);
    return kernel;
}

/* As AW_DEVICE_AUTO chooses. NULL after reporting the step. */
static const aw_context *chosen_context(const probe_options *options, const probe_step *step) {
    const bool on_cpu = open_gpu_session(options)->status == AW_NO_DEVICE;
    const bench_device *device = on_cpu ? need_cpu(step) : need_context(options, step);
    return device ? device->context : NULL;
}

void report_chosen_device(const probe_options *options, const probe_step *step) {
    const gpu_session *session = open_gpu_session(options);
    if (session->status != AW_OK && session->status != AW_NO_DEVICE) {
        report_finding(step->id, ANSWER_FAILED, NULL, "programs get no context: %s",
                       session->reason);
        return;
    }
    const aw_context *context = chosen_context(options, step);
    if (!context) {
        return;
    }
    const bool on_gpu = session->status == AW_OK;
    json_t *lines =
        json_pack("[o]", json_textf("the kernels below are for %s in bf16, at %d and %d tokens%s",
                                    presets[0].name, DECODE_TOKENS, PREFILL_TOKENS,
                                    context->forced ? ", with ANYWARP_KERNEL set" : ""));
    report_finding(step->id, ANSWER_OK,
                   json_pack("{ss ss sb so}", "device", on_gpu ? "gpu" : "cpu", "model",
                             presets[0].name, "tunable", on_gpu && context->tuning.count == 0,
                             "lines", lines),
                   "%s%s", on_gpu ? context->props.name : "the CPU, since ",
                   on_gpu         ? ""
                   : count_gpus() ? session->reason
                                  : "no GPU was found");
}

static bool is_own_candidate(const aw_kernel *kernel, const aw_context *context,
                             const aw_problem *problem) {
    return kernel->device == context->props.kind && (kernel->ops & problem->op) && !kernel->vendor;
}

static json_t *list_refusals(const aw_context *context, const aw_problem *problem) {
    json_t *refusals = json_object();
    for (int i = 0; i < aw_kernel_count(); i++) {
        const aw_kernel *kernel = aw_kernel_at(i);
        const char *why = is_own_candidate(kernel, context, problem)
                              ? aw_refusal_of(kernel, &context->props, problem)
                              : NULL;
        if (why) {
            json_object_set_new(refusals, kernel->name, json_text(why));
        }
    }
    return refusals;
}

void report_chosen_kernels(const probe_options *options, const probe_step *step) {
    const aw_context *context = chosen_context(options, step);
    if (!context) {
        return;
    }
    json_t *cases = json_array();
    json_t *lines = json_array();
    const char *names[CASES];
    answer which = ANSWER_OK;
    for (int i = 0; i < CASES; i++) {
        aw_problem problem;
        const aw_kernel *kernel = choice(context, step->variant, i, &problem);
        names[i] = kernel ? kernel->name : "none";
        if (!kernel) {
            which = ANSWER_FAILED;
            json_array_append_new(lines, json_text(aw_last_error()));
        } else if (i >= SIZES && strcmp(names[i], names[i - SIZES]) != 0) {
            json_array_append_new(lines,
                                  json_textf("in fp16, %s: %s", size_names[i % SIZES], names[i]));
        }
        json_array_append_new(cases, json_pack("{ss ss ss? so}", "size", size_names[i % SIZES],
                                               "dtype", aw_dtype_name(type_of_case(i)), "kernel",
                                               kernel ? kernel->name : NULL, "refused",
                                               list_refusals(context, &problem)));
    }
    report_finding(step->id, which, json_pack("{so so}", "cases", cases, "lines", lines),
                   "decode: %-22s prefill: %s", names[0], names[1]);
}

/* NULL if the kernel takes any sample, or else its reason for the first at prefill size. */
static const char *refusal_of_all(const aw_context *context, const aw_kernel *kernel) {
    const char *reason = NULL;
    for (int i = 0; i < SAMPLE_OPS * CASES; i++) {
        aw_problem problem;
        choice(context, i / CASES, (i % CASES) ^ 1, &problem);
        if (is_own_candidate(kernel, context, &problem)) {
            const char *why = aw_refusal_of(kernel, &context->props, &problem);
            if (!why) {
                return NULL;
            }
            reason = reason ? reason : why;
        }
    }
    return reason;
}

/* Adds a word to the list that is kept under a reason. */
static void group(json_t *by_reason, const char *reason, const char *word) {
    json_t *key = json_text(reason);
    const char *before = json_string_value(json_object_get(by_reason, json_string_value(key)));
    json_object_set_new(by_reason, json_string_value(key),
                        json_textf("%s%s%s", before ? before : "", before ? ", " : "", word));
    json_decref(key);
}

/* Releases the groups. */
static json_t *lines_of_groups(json_t *by_reason) {
    json_t *lines = json_array();
    const char *reason = NULL;
    json_t *words = NULL;
    json_object_foreach(by_reason, reason, words) {
        json_array_append_new(lines, json_textf("%s: %s", json_string_value(words), reason));
    }
    json_decref(by_reason);
    return lines;
}

void report_ruled_out(const probe_options *options, const probe_step *step) {
    const aw_context *context = chosen_context(options, step);
    if (!context) {
        return;
    }
    json_t *kernels = json_object();
    json_t *by_reason = json_object();
    for (int i = 0; i < aw_kernel_count(); i++) {
        const aw_kernel *kernel = aw_kernel_at(i);
        const char *why = refusal_of_all(context, kernel);
        if (why) {
            json_object_set_new(kernels, kernel->name, json_text(why));
            group(by_reason, why, kernel->name);
        }
    }
    const size_t count = json_object_size(kernels);
    report_finding(step->id, ANSWER_OK,
                   json_pack("{so so}", "kernels", kernels, "lines", lines_of_groups(by_reason)),
                   "%zu of this device's kernels refuse all those calls", count);
}

static void report_library(const aw_vendor *vendor, aw_vendor_library library) {
    static const char *const ids[] = {"verdict.cublas", "verdict.cublaslt", "verdict.cuinfer"};
    const aw_finding *opened = &vendor->opened[library];
    if (!opened->tried || opened->status != AW_OK) {
        const answer which = opened->status == AW_NO_DEVICE ? ANSWER_ABSENT : ANSWER_FAILED;
        report_finding(ids[library], opened->tried ? which : ANSWER_NOT_TRIED, NULL, "%s",
                       opened->reason[0] ? opened->reason : "not sought on this card");
        return;
    }
    json_t *lines = json_array();
    int tried = 0;
    int passed = 0;
    for (int i = 0; i < AW_FLOAT_TYPES * AW_CAP_COUNT; i++) {
        const aw_finding *check = &vendor->checked[library][i / AW_CAP_COUNT][i % AW_CAP_COUNT];
        tried += check->tried;
        passed += check->tried && check->status == AW_OK;
        if (check->tried && check->status != AW_OK) {
            json_array_append_new(lines,
                                  json_textf("not used for %s in %s: %s",
                                             aw_capability_name((aw_capability)(i % AW_CAP_COUNT)),
                                             aw_dtype_name((aw_dtype)(AW_F32 + i / AW_CAP_COUNT)),
                                             check->reason));
        }
    }
    json_t *details = json_pack("{si si so}", "checks", tried, "passed", passed, "lines", lines);
    if (tried) {
        report_finding(ids[library], passed ? ANSWER_OK : ANSWER_FAILED, details,
                       "%s passes %d of %d start-up checks", aw_vendor_name(library), passed,
                       tried);
    } else {
        report_finding(ids[library], ANSWER_OK, details, "%s is open, and is trusted on this card",
                       aw_vendor_name(library));
    }
}

void report_vendor_use(const probe_options *options, const probe_step *step) {
    const bench_device *device = need_context(options, step);
    if (!device) {
        return;
    }
    aw_context *context = device->context;
    const bool in_use = context->use_vendor;
    const aw_finding outcome = aw_finding_of(aw_context_use_vendor(context, true));
    const aw_vendor *vendor = aw_context_vendor(context);
    if (!vendor) {
        step_survives(step, outcome.status);
        return;
    }
    for (int library = 0; library < AW_VENDOR_LIBRARIES; library++) {
        report_library(vendor, (aw_vendor_library)library);
    }
    if (outcome.status != AW_OK) {
        report_finding(step->id, ANSWER_NOT_TRIED, NULL, "none of the vendor's libraries is open");
        return;
    }
    json_t *by_kernel = json_object();
    for (int i = 0; i < SAMPLE_OPS * CASES; i++) {
        aw_problem problem;
        const aw_kernel *kernel = choice(context, i / CASES, i % CASES, &problem);
        if (kernel && kernel->vendor) {
            char call[64];
            (void)snprintf(call, sizeof call, "%s %s %s", sample_name((sample_op)(i / CASES)),
                           size_names[i % SIZES], aw_dtype_name(type_of_case(i % CASES)));
            group(by_kernel, kernel->name, call);
        }
    }
    const bool chosen = json_object_size(by_kernel) > 0;
    report_finding(step->id, ANSWER_OK,
                   json_pack("{sb sb so}", "enabled", in_use, "would_gain", chosen && !in_use,
                             "lines", lines_of_groups(by_kernel)),
                   "%s the vendor's libraries %s %s of those calls",
                   in_use ? "as ANYWARP_VENDOR is 1," : "with ANYWARP_VENDOR=1",
                   in_use ? "take" : "would take", chosen ? "some" : "none");
    aw_context_use_vendor(context, in_use);
}
