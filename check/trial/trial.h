/* A case made real on a device: its buffers, its call, and the judgement of what the call did.
 *
 * The padding and guards of a float or quantised input hold NaN, and those of ids hold a valid id.
 * Outputs start as NaN or -1. The workspace starts as 0xFF and has exactly the reported size. */
#ifndef AW_CHECK_TRIAL_TRIAL_H
#define AW_CHECK_TRIAL_TRIAL_H

#include "state.h"

#include "check/reference/moe_check.h"

/* A case as a kernel would see it. Its tensors point nowhere. A dense product is one that
 * aw_linear could be given. */
aw_problem trial_problem(const test_case *spec);

/* What the library says to the case, without any memory being allocated. */
aw_status trial_plan(test_device *device, const test_case *spec, int64_t *workspace_bytes);

/* The case is one that trial_plan accepts. Everything is uploaded on return. */
trial *trial_create(test_device *device, const test_case *spec);
/* The same model with another batch. It borrows each of the model's operands that has the same
 * layout, so the lender must outlive it. The caller fills and uploads the others. */
trial *trial_create_beside(const trial *lender, const test_case *spec);
void trial_destroy(trial *self);

/* On the host, inputs are as trial_host_input gives them and outputs as downloaded. None has the
 * case's norm. */
aw_route_desc trial_route_desc(const trial *self, trial_side side);
aw_experts_desc trial_experts_desc(const trial *self, trial_side side);
aw_moe_desc trial_moe_desc(const trial *self, trial_side side);

/* Uploads the host's batch (x or the logits, and the routes) and puts the outputs back as they
 * started. The workspace stays as the last call left it. */
void trial_rewind(trial *self);

/* The same, with a new random batch. */
void trial_next_batch(trial *self);

/* An aw_work: enqueues the trial's call. It may be used from any thread. */
aw_status trial_launch(void *self, aw_stream stream);

/* Waits for the device's stream and downloads the outputs. Returns a hash of their bytes. */
uint64_t trial_collect(trial *self);

/* Collects, and then returns NULL if the outputs are right and nothing else has changed, or else
 * what is wrong. */
const char *trial_verdict(trial *self);

/* Launches on the device's stream, and then as above. */
const char *trial_run(trial *self);

/* Whether every buffer on the device is still as it was uploaded. */
bool trial_is_untouched(trial *self);

#endif
