/* Opening and closing a device. */
#include "context.h"

#include "core/descriptor.h"
#include "corex/launcher.h"
#include "cuda/device.h"
#include "dispatch/table.h"
#include "dispatch/tuning.h"
#include "internal.h"
#include "vendor/self_check.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* NULL if the variable is unset or empty. */
static const char *setting(const char *variable) {
    const char *value = getenv(variable);
    return value && *value ? value : NULL;
}

/* An option that is on, off, or left to a variable. */
enum { BY_VARIABLE, ON, OFF };
_Static_assert((int)AW_VENDOR_ON == ON && (int)AW_VENDOR_OFF == OFF &&
                   (int)AW_INVARIANCE_ON == ON && (int)AW_INVARIANCE_OFF == OFF,
               "both are read alike");

static aw_status read_switch(const char *field, const char *type, const char *variable,
                             int64_t *option) {
    if (*option < BY_VARIABLE || *option > OFF) {
        return AW_FAIL(AW_INVALID_ARGUMENT, "options->%s is %" PRId64 ", which is no %s", field,
                       *option, type);
    }
    const char *value = setting(variable);
    if (*option == BY_VARIABLE && value) {
        if (strcmp(value, "0") != 0 && strcmp(value, "1") != 0) {
            return AW_FAIL(AW_INVALID_ARGUMENT, "%s is '%.100s', not 0 or 1", variable, value);
        }
        *option = value[0] == '1' ? ON : OFF;
    }
    return AW_OK;
}

static aw_status read_options(const aw_context_options *given, aw_context_options *options) {
    *options = (aw_context_options)AW_INIT(aw_context_options);
    if (given) {
        AW_TRY(aw_read_descriptor("options", given, sizeof(size_t), options, sizeof *options));
    }
    if (options->device < AW_DEVICE_AUTO || options->device > AW_DEVICE_GPU) {
        return AW_FAIL(AW_INVALID_ARGUMENT, "options->device is %d, which is no aw_device_kind",
                       options->device);
    }
    if (options->device_index < 0) {
        return AW_FAIL(AW_INVALID_ARGUMENT, "options->device_index is %d, below 0",
                       options->device_index);
    }
    if (options->cpu_threads < 0) {
        return AW_FAIL(AW_INVALID_ARGUMENT, "options->cpu_threads is %" PRId64 ", below 0",
                       options->cpu_threads);
    }
    AW_TRY(read_switch("vendor", "aw_vendor_use", "ANYWARP_VENDOR", &options->vendor));
    return read_switch("batch_invariant", "aw_invariance", "ANYWARP_BATCH_INVARIANT",
                       &options->batch_invariant);
}

static aw_status open_backend(aw_context *context, const aw_backend *backend,
                              const aw_context_options *options) {
    context->backend = backend;
    context->props = (aw_device_props){0};
    return backend->open(options, &context->device, &context->props);
}

static aw_status open_device(aw_context *context, const aw_context_options *options) {
    if (options->device != AW_DEVICE_CPU) {
        /* A GPU that is there but fails is reported: the CPU would hide it, at a hundredth of the
         * speed. */
        const aw_status status = open_backend(context, &aw_gpu_backend, options);
        if (status != AW_NO_DEVICE || options->device == AW_DEVICE_GPU) {
            return status;
        }
        if (context->log) {
            aw_log("using the CPU: %s", aw_last_error());
        }
    }
    return open_backend(context, &aw_cpu_backend, options);
}

static aw_status open_and_check_vendor(aw_context *context) {
    aw_device_props *props = &context->props;
    aw_vendor *vendor = NULL;
    AW_TRY(aw_vendor_open(context->device, props, &vendor));
    const aw_status status =
        aw_vendor_require(vendor, NULL) == AW_OK
            ? aw_vendor_self_check(vendor, context->backend, context->device, props)
            : AW_OK;
    if (status != AW_OK) {
        memset(props->vendor_capabilities, 0, sizeof props->vendor_capabilities);
        aw_vendor_close(vendor);
        return status;
    }
    context->vendor = vendor;
    props->cublas_version = vendor->opened[AW_CUBLAS].status == AW_OK ? vendor->cublas.version : 0;
    if (context->log) {
        aw_vendor_log(vendor);
    }
    return AW_OK;
}

static aw_status open_vendor_in_runtime(aw_context *context) {
    int previous = 0;
    AW_TRY(aw_runtime_enter(context->device, &previous));
    const unsigned mode = aw_gpu_relax_capture(context->device);
    const aw_status status = open_and_check_vendor(context);
    aw_gpu_restore_capture(context->device, mode);
    return aw_runtime_leave(context->device, previous, status);
}

static aw_status open_vendor(aw_context *context) {
    if (context->vendor) {
        return AW_OK;
    }
    if (context->props.kind != AW_DEVICE_GPU) {
        return AW_FAIL(AW_NO_DEVICE, "cuBLAS needs a GPU");
    }
    AW_RETURN_ON_DEVICE(context, open_vendor_in_runtime(context));
}

static void close_vendor(aw_context *context) {
    bool switched = false;
    if (context->vendor && context->backend->enter(context->device, &switched) == AW_OK) {
        int previous = 0;
        const bool entered = aw_runtime_enter(context->device, &previous) == AW_OK;
        aw_vendor_close(context->vendor);
        if (entered) {
            (void)aw_runtime_leave(context->device, previous, AW_OK);
        }
        context->backend->leave(context->device, switched);
    }
}

aw_status aw_context_use_vendor(aw_context *context, bool use) {
    if (use) {
        AW_TRY(open_vendor(context));
        AW_TRY(aw_vendor_require(context->vendor, NULL));
    }
    context->use_vendor = use;
    return AW_OK;
}

/* The libraries are optional, unless one has left the device unusable. */
static aw_status try_vendor(aw_context *context) {
    const aw_finding outcome = aw_finding_of(aw_context_use_vendor(context, true));
    const bool checked_in_vain = !context->vendor && context->props.kind == AW_DEVICE_GPU;
    if (checked_in_vain && aw_stream_synchronize(context, NULL) != AW_OK) {
        return AW_FAIL(AW_DEVICE_ERROR, "%s", outcome.reason);
    }
    if (outcome.status != AW_OK && context->log) {
        aw_log("going without the vendor's libraries: %s", outcome.reason);
    }
    return AW_OK;
}

static void log_faults(const aw_device_props *props) {
    if (props->shared_fault[0]) {
        aw_log("using %d KiB of shared memory: %s", props->shared_bytes >> 10, props->shared_fault);
    }
    if (props->matrix_fault[0]) {
        aw_log("using FMA in place of the matrix instruction: %s", props->matrix_fault);
    }
}

aw_status aw_context_create(const aw_context_options *options, aw_context **context) {
    AW_REQUIRE(context);
    *context = NULL;
    aw_context_options checked;
    AW_TRY(read_options(options, &checked));

    aw_context *created = calloc(1, sizeof *created);
    if (!created) {
        return AW_FAIL(AW_OUT_OF_MEMORY, "no memory for a context");
    }
    created->log = aw_log_is_wanted();
    created->invariant = checked.batch_invariant == AW_INVARIANCE_ON;
    aw_status status = open_device(created, &checked);
    if (status != AW_OK) {
        free(created);
        return status;
    }
    status = aw_context_force_kernel(created, setting("ANYWARP_KERNEL"));
    if (status != AW_OK) {
        aw_context_destroy(created);
        return AW_FAIL(status, "ANYWARP_KERNEL: %s", aw_last_error());
    }
    if (created->log) {
        aw_log("opened %s, with %d %s", created->props.name, created->props.processors,
               created->props.kind == AW_DEVICE_GPU ? "multiprocessors" : "threads");
        log_faults(&created->props);
    }
    status = checked.vendor == AW_VENDOR_ON ? try_vendor(created) : AW_OK;
    if (status != AW_OK) {
        aw_context_destroy(created);
        return status;
    }
    created->tuning = aw_tuning_load(checked.tuning_file, &created->props, created->log);
    *context = created;
    return AW_OK;
}

void aw_context_destroy(aw_context *context) {
    if (context) {
        aw_tuning_free(&context->tuning);
        close_vendor(context);
        context->backend->close(context->device);
        free(context);
    }
}

aw_status aw_context_device(const aw_context *context, aw_device_info *info) {
    AW_REQUIRE(context);
    AW_TRY(aw_check_descriptor("info", info, sizeof(size_t)));
    const aw_device_props *props = &context->props;
    aw_device_info known = {
        .struct_size = info->struct_size,
        .device = (int32_t)props->kind,
        .device_index = props->index,
        .processors = props->processors,
        .warp_lanes = props->warp_lanes,
        .memory_bytes = props->memory_bytes,
    };
    _Static_assert(sizeof known.name == sizeof props->name, "the name is copied whole");
    memcpy(known.name, props->name, sizeof known.name);
    memset(info, 0, known.struct_size);
    memcpy(info, &known, known.struct_size < sizeof known ? known.struct_size : sizeof known);
    return AW_OK;
}

const aw_device_props *aw_context_props(const aw_context *context) { return &context->props; }

const struct aw_vendor *aw_context_vendor(const aw_context *context) { return context->vendor; }

aw_status aw_context_force_kernel(aw_context *context, const char *name) {
    AW_REQUIRE(context);
    const aw_kernel *kernel = NULL;
    if (name) {
        AW_TRY(aw_find_kernel(name, context->props.kind, &kernel));
    }
    if (kernel && kernel->vendor) {
        AW_TRY(open_vendor(context));
        AW_TRY(aw_vendor_require(context->vendor, kernel));
    }
    context->forced = kernel;
    return AW_OK;
}
