#include "records.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

static size_t record_bytes(void) {
    return sizeof(device_record) + (size_t)aw_kernel_count() * sizeof(kernel_record);
}

device_record *device_record_create(aw_device_kind kind, int index, const aw_kernel *only) {
    device_record *device =
        mmap(NULL, record_bytes(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (device == MAP_FAILED) {
        return NULL;
    }
    device->options =
        (aw_context_options){.struct_size = sizeof(aw_context_options),
                             .device = (int32_t)kind,
                             .device_index = index,
                             .vendor = AW_VENDOR_OFF, /* until its kernel is forced */
                             .tuning_file = "none",
                             .batch_invariant = AW_INVARIANCE_OFF /* until a case asks */};
    if (kind == AW_DEVICE_GPU) {
        snprintf(device->label, sizeof device->label, "gpu:%d", index);
    } else {
        snprintf(device->label, sizeof device->label, "cpu");
    }
    for (int i = 0; i < aw_kernel_count(); i++) {
        const aw_kernel *kernel = aw_kernel_at(i);
        if (kernel->device == kind && (!only || kernel == only)) {
            device->kernels[device->kernel_count++].kernel = kernel;
        }
    }
    return device;
}

void device_records_destroy(device_record *first) {
    while (first) {
        device_record *next = first->next;
        munmap(first, record_bytes());
        first = next;
    }
}

void kernel_record_fail(kernel_record *record, const char *reason, bool fatal) {
    record->result = SELFTEST_FAILED;
    if (record->running.number != 0) {
        record->cases.of[SELFTEST_NOT_RUN]--;
        record->cases.of[SELFTEST_FAILED]++;
    }
    if (record->failure_count < SELFTEST_FAILURES_KEPT + fatal) {
        failure_record *failure = &record->failures[record->failure_count++];
        failure->where = record->running;
        snprintf(failure->reason, sizeof failure->reason, "%s", reason + strspn(reason, "\n "));
    }
    record->running = (case_label){0};
}

selftest_totals selftest_add_up(const device_record *first) {
    selftest_totals totals = {0};
    for (const device_record *device = first; device; device = device->next) {
        totals.devices.of[device->result]++;
        for (int i = 0; i < device->kernel_count; i++) {
            totals.kernels.of[device->kernels[i].result]++;
            for (int result = 0; result < SELFTEST_RESULTS; result++) {
                totals.cases.of[result] += device->kernels[i].cases.of[result];
            }
        }
    }
    return totals;
}

bool selftest_passed(const selftest_totals *totals) {
    return totals->cases.of[SELFTEST_PASSED] > 0 && totals->kernels.of[SELFTEST_FAILED] == 0 &&
           totals->devices.of[SELFTEST_FAILED] == 0;
}

const char *selftest_result_name(selftest_result result) {
    static const char *const names[SELFTEST_RESULTS] = {"not run", "passed", "failed", "skipped"};
    return names[result];
}

repeat_options selftest_repeat(const device_record *device, const kernel_record *record,
                               const failure_record *failure) {
    char number[32] = "";
    if (failure && failure->where.number != 0) {
        snprintf(number, sizeof number, " --case %lld", (long long)failure->where.number);
    }
    repeat_options repeat;
    snprintf(repeat.text, sizeof repeat.text, "selftest --device %s%s%s%s", device->label,
             record ? " --kernel " : "", record ? record->kernel->name : "", number);
    return repeat;
}
