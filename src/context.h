/* What a context holds. It does not change during calls, so threads share it without a lock. */
#ifndef AW_CONTEXT_H
#define AW_CONTEXT_H

#include "core/kernel.h"
#include "core/status.h"
#include "dispatch/tuning_file.h"

struct aw_context {
    const aw_backend *backend;
    void *device; /* the back end's own state */
    aw_device_props props;
    bool log;                 /* ANYWARP_LOG */
    bool invariant;           /* see aw_invariance */
    const aw_kernel *forced;  /* ANYWARP_KERNEL; NULL leaves the choice free */
    struct aw_vendor *vendor; /* NULL until it is asked for */
    bool use_vendor;          /* the choice may fall on a vendor's kernel */
    aw_tuning_file tuning;    /* the entries for this device and build */
};

/* The first argument of the kernel's launch. */
static inline void *aw_kernel_state(const aw_context *context, const aw_kernel *kernel) {
    return kernel->vendor ? context->vendor : context->device;
}

/* Returns from a public function whose pointer argument is NULL. */
#define AW_REQUIRE(pointer)                                                                        \
    do {                                                                                           \
        if (!(pointer)) {                                                                          \
            return AW_FAIL(AW_INVALID_ARGUMENT, #pointer " is NULL");                              \
        }                                                                                          \
    } while (0)

#define AW_RETURN_ENTERED(context, entering, call)                                                 \
    do {                                                                                           \
        bool device_switched = false;                                                              \
        AW_TRY((context)->backend->entering);                                                      \
        const aw_status device_status = (call);                                                    \
        (context)->backend->leave((context)->device, device_switched);                             \
        return device_status;                                                                      \
    } while (0)

/* Returns the status of a call made while the context's device is current. */
#define AW_RETURN_ON_DEVICE(context, call)                                                         \
    AW_RETURN_ENTERED(context, enter((context)->device, &device_switched), call)

/* The same for a call that uses the caller's stream. */
#define AW_RETURN_ON_STREAM(context, stream, call)                                                 \
    AW_RETURN_ENTERED(context, enter_stream((context)->device, stream, &device_switched), call)

extern const aw_backend aw_cpu_backend;
extern const aw_backend aw_gpu_backend;

#endif
