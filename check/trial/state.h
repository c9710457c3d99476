/* What a trial holds, whatever its operation. */
#ifndef AW_CHECK_TRIAL_STATE_H
#define AW_CHECK_TRIAL_STATE_H

#include "check/cases/case.h"
#include "check/reference/check_report.h"

#include "context.h"

enum { TRIAL_VERDICT_BYTES = 1536 };

typedef struct trial {
    test_device *device;
    test_case spec;
    random_state random;
    operand operands[ROLE_COUNT];
    bool borrowed[ROLE_COUNT]; /* from another trial */
    aw_router_desc routing[2]; /* this and the next two: by trial_side */
    aw_mlp_desc mlp[2];
    aw_fp8_desc fp8[2];
    bool rounds_to_fp8; /* the kernel that runs it */
    operand scratch;
    void *workspace; /* in scratch, unless a test points it elsewhere */
    int64_t workspace_bytes;
    check_report report;
    char verdict[TRIAL_VERDICT_BYTES];
} trial;

typedef enum trial_side { ON_DEVICE, ON_HOST } trial_side;

/* An input of the operation itself: as uploaded, but for an x that the norm has written. */
static inline aw_tensor trial_host_input(const trial *self, role which) {
    const operand *source = &self->operands[which];
    return which == ROLE_X && self->spec.norm.present ? source->after : source->before;
}

/* Fills in and returns `desc`, or returns NULL if the case has no norm. */
const aw_norm_desc *trial_norm_desc(const trial *self, trial_side side, aw_norm_desc *desc);

static inline const aw_fp8_desc *trial_fp8_desc(const trial *self, trial_side side) {
    return self->fp8[side].struct_size > 0 ? &self->fp8[side] : NULL;
}

/* The device's context, in the case's mode. On a GPU a batch that has parts goes to the library's
 * choice among the forced kernel's order, so that all kernels of an order meet the same one. */
aw_context trial_context(const trial *self);

/* Adds to the verdict. */
void trial_object(trial *self, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
