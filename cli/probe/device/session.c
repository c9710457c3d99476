#include "session.h"

#include "child/jobs.h"
#include "devices.h"
#include "steps.h"

#include "context.h"
#include "gpu_backend.h"

#include <string.h>

const gpu_session *open_gpu_session(const probe_options *options) {
    static gpu_session session;
    static bool tried;
    if (tried) {
        return &session;
    }
    tried = true;
    aw_context_options wanted = AW_INIT(aw_context_options);
    wanted.device = AW_DEVICE_GPU;
    wanted.device_index = options->device_index;
    wanted.batch_invariant = AW_INVARIANCE_OFF; /* it tries every kernel */
    session.status = bench_open(&wanted, &session.device);
    if (session.status == AW_OK) {
        session.gpu = session.device.context->device;
    } else {
        (void)snprintf(session.reason, sizeof session.reason, "%s", aw_last_error());
    }
    if (!session.gpu && session.status != AW_NO_DEVICE) {
        aw_gpu_open_unchecked(options->device_index, &session.gpu);
    }
    bool switched = false;
    if (session.gpu && aw_gpu_enter(session.gpu, &switched) != AW_OK) {
        session.gpu = NULL;
    }
    return &session;
}

static void report_no_context(const probe_step *step) {
    report_finding(step->id, ANSWER_NOT_TRIED, NULL, "no GPU context: see device.context");
}

const bench_device *need_context(const probe_options *options, const probe_step *step) {
    const gpu_session *session = open_gpu_session(options);
    if (session->status != AW_OK) {
        report_no_context(step);
        return NULL;
    }
    return &session->device;
}

aw_gpu *need_gpu(const probe_options *options, const probe_step *step) {
    aw_gpu *gpu = open_gpu_session(options)->gpu;
    if (!gpu) {
        report_no_context(step);
    }
    return gpu;
}

const bench_device *need_cpu(const probe_step *step) {
    static bench_device cpu;
    if (cpu.context) {
        return &cpu;
    }
    aw_context_options wanted = AW_INIT(aw_context_options);
    wanted.device = AW_DEVICE_CPU;
    if (bench_open(&wanted, &cpu) != AW_OK) {
        report_finding(step->id, ANSWER_FAILED, NULL, "%s", aw_last_error());
        return NULL;
    }
    return &cpu;
}

bool step_survives(const probe_step *step, aw_status status) {
    if (status != AW_OK) {
        report_finding(step->id, ANSWER_FAILED, NULL, "%s", aw_last_error());
        child_retire();
    }
    return status == AW_OK;
}

void report_context(const probe_options *options, const probe_step *step) {
    const gpu_session *session = open_gpu_session(options);
    if (session->status != AW_OK) {
        const bool has_card = options->device_index < count_gpus();
        report_finding(step->id, has_card ? ANSWER_FAILED : ANSWER_NOT_TRIED, NULL, "%s",
                       has_card ? session->reason : "there is no such GPU to open");
        return;
    }
    const aw_gpu *gpu = session->device.context->device;
    report_finding(step->id, ANSWER_OK,
                   json_pack("{si sb sb}", "index", gpu->props.index, "launcher", !!gpu->launcher,
                             "hopper", gpu->props.hopper),
                   "gpu:%d has loaded the portable %skernels%s", gpu->props.index,
                   gpu->props.hopper ? "and the Hopper " : "",
                   gpu->launcher ? ", through the launcher" : "");
}

aw_status run_trial_kernel(aw_gpu *gpu, const aw_launch *launch, void *args, size_t args_bytes,
                           void *data, int64_t data_bytes) {
    void *memory = NULL;
    AW_TRY(aw_gpu_backend.allocate(gpu, data_bytes, &memory));
    memcpy(args, (const void *)&memory, sizeof memory);
    /* After a failure the process ends, and the memory with it. */
    AW_TRY(aw_gpu_backend.upload(gpu, memory, data, data_bytes, NULL));
    AW_TRY(aw_gpu_launch_sized(gpu, launch, args, args_bytes, NULL));
    AW_TRY(aw_gpu_backend.download(gpu, data, memory, data_bytes, NULL));
    return aw_gpu_backend.release(gpu, memory);
}
