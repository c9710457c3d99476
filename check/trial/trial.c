#include "trial.h"

#include "check/cases/fp8_case.h"
#include "check/cases/norm_case.h"
#include "check/cases/option_case.h"
#include "check/cases/product_case.h"
#include "check/cases/quantised_case.h"
#include "check/cases/stop.h"
#include "product_trial.h"

#include "check/reference/norm_check.h"
#include "check/reference/view.h"

#include "context.h"
#include "core/sizes.h"

/* Multiply-adds that the reference may spend on a trial; a GPU's host has more cores.
 * Past that it samples the tokens. */
static const int64_t cpu_reference_budget = INT64_C(60000000);
static const int64_t gpu_reference_budget = INT64_C(1500000000);

static bool has(const trial *self, role which) {
    return view_is_present(&self->operands[which].view);
}

static aw_tensor input(const trial *self, role which, trial_side side) {
    return side == ON_DEVICE ? self->operands[which].view : trial_host_input(self, which);
}

static aw_tensor output(const trial *self, role which, trial_side side) {
    const operand *source =
        &self->operands[which == ROLE_Y && self->spec.in_place ? ROLE_X : which];
    return side == ON_DEVICE ? source->view : source->after;
}

static void describe_options(trial *self) {
    for (trial_side side = ON_DEVICE; side <= ON_HOST; side++) {
        aw_router_desc *routing = &self->routing[side];
        *routing = router_desc_of(&self->spec.router);
        routing->logit_bias = input(self, ROLE_LOGIT_BIAS, side);
        routing->selection_bias = input(self, ROLE_SELECTION_BIAS, side);
        routing->expert_scales = input(self, ROLE_EXPERT_SCALES, side);
        aw_mlp_desc *mlp = &self->mlp[side];
        *mlp = mlp_desc_of(&self->spec.mlp);
        mlp->gate_up_bias = input(self, ROLE_GATE_UP_BIAS, side);
        mlp->down_bias = input(self, ROLE_DOWN_BIAS, side);
        if (case_allows_fp8(&self->spec)) {
            self->fp8[side] = (aw_fp8_desc){.struct_size = sizeof(aw_fp8_desc),
                                            .scaling = self->spec.fp8.scaling,
                                            .x_scale = input(self, ROLE_X_SCALE, side),
                                            .down_scale = input(self, ROLE_ACTIVATION_SCALE, side)};
        }
    }
}

static const aw_router_desc *routing_of(const trial *self, trial_side side) {
    return router_is_plain(&self->spec.router) ? NULL : &self->routing[side];
}

static const aw_mlp_desc *mlp_of(const trial *self, trial_side side) {
    return mlp_is_plain(&self->spec.mlp) ? NULL : &self->mlp[side];
}

aw_route_desc trial_route_desc(const trial *self, trial_side side) {
    return (aw_route_desc){.struct_size = sizeof(aw_route_desc),
                           .logits = input(self, ROLE_LOGITS, side),
                           .weights = output(self, ROLE_WEIGHTS, side),
                           .ids = output(self, ROLE_IDS, side),
                           .renormalize = self->spec.renormalize,
                           .routing = routing_of(self, side)};
}

aw_experts_desc trial_experts_desc(const trial *self, trial_side side) {
    return (aw_experts_desc){.struct_size = sizeof(aw_experts_desc),
                             .x = input(self, ROLE_X, side),
                             .gate_up = input(self, ROLE_GATE_UP, side),
                             .down = input(self, ROLE_DOWN, side),
                             .gate_up_scales = input(self, ROLE_GATE_UP_SCALES, side),
                             .up_scales = input(self, ROLE_UP_SCALES, side),
                             .down_scales = input(self, ROLE_DOWN_SCALES, side),
                             .ids = input(self, ROLE_IDS, side),
                             .weights = input(self, ROLE_WEIGHTS, side),
                             .expert_map = input(self, ROLE_EXPERT_MAP, side),
                             .y = output(self, ROLE_Y, side),
                             .constant_weights = self->spec.constant_weights,
                             .mlp = mlp_of(self, side),
                             .fp8_activations = trial_fp8_desc(self, side)};
}

aw_moe_desc trial_moe_desc(const trial *self, trial_side side) {
    return (aw_moe_desc){.struct_size = sizeof(aw_moe_desc),
                         .x = input(self, ROLE_X, side),
                         .router_x = input(self, ROLE_ROUTER_X, side),
                         .router = input(self, ROLE_ROUTER, side),
                         .gate_up = input(self, ROLE_GATE_UP, side),
                         .down = input(self, ROLE_DOWN, side),
                         .expert_map = input(self, ROLE_EXPERT_MAP, side),
                         .shared_gate_proj = input(self, ROLE_SHARED_GATE_PROJ, side),
                         .shared_up_proj = input(self, ROLE_SHARED_UP_PROJ, side),
                         .shared_down_proj = input(self, ROLE_SHARED_DOWN_PROJ, side),
                         .gate_up_scales = input(self, ROLE_GATE_UP_SCALES, side),
                         .up_scales = input(self, ROLE_UP_SCALES, side),
                         .down_scales = input(self, ROLE_DOWN_SCALES, side),
                         .shared_gate_proj_scales = input(self, ROLE_SHARED_GATE_PROJ_SCALES, side),
                         .shared_up_proj_scales = input(self, ROLE_SHARED_UP_PROJ_SCALES, side),
                         .shared_down_proj_scales = input(self, ROLE_SHARED_DOWN_PROJ_SCALES, side),
                         .shared_gate = input(self, ROLE_SHARED_GATE, side),
                         .y = output(self, ROLE_Y, side),
                         .ids = output(self, ROLE_IDS, side),
                         .weights = output(self, ROLE_WEIGHTS, side),
                         .top_k = self->spec.top_k,
                         .renormalize = self->spec.renormalize,
                         .routing = routing_of(self, side),
                         .constant_weights = self->spec.constant_weights,
                         .mlp = mlp_of(self, side),
                         .fp8_activations = trial_fp8_desc(self, side)};
}

static void plan_operands(trial *self) {
    for (role which = 0; which < ROLE_COUNT; which++) {
        const aw_tensor shape = case_tensor(&self->spec, which);
        if (view_is_present(&shape)) {
            operand *planned = &self->operands[which];
            *planned = operand_plan((aw_dtype)shape.dtype, shape.rank, shape.shape,
                                    self->spec.layouts[which], !self->spec.unguarded);
            /* Far apart, as real buffers do not overlap. */
            planned->view.data =
                (void *)((uintptr_t)planned->view.data + (((uintptr_t)which + 1) << 40));
        }
    }
    describe_options(self);
}

static aw_status read_problem(const trial *sketch, aw_problem *problem) {
    if (sketch->spec.op == AW_OP_DENSE) {
        const aw_linear_desc desc = product_linear_desc(sketch, ON_DEVICE);
        return aw_linear_problem(&desc, problem);
    }
    if (sketch->spec.op == AW_OP_GROUPED) {
        const aw_grouped_desc desc = product_grouped_desc(sketch, ON_DEVICE);
        return aw_grouped_problem(&desc, problem);
    }
    const aw_route_desc route = trial_route_desc(sketch, ON_DEVICE);
    const aw_experts_desc experts = trial_experts_desc(sketch, ON_DEVICE);
    const aw_moe_desc block = trial_moe_desc(sketch, ON_DEVICE);
    return sketch->spec.op == AW_OP_ROUTE     ? aw_route_problem(&route, problem)
           : sketch->spec.op == AW_OP_EXPERTS ? aw_experts_problem(&experts, problem)
                                              : aw_moe_problem(&block, problem);
}

aw_problem trial_problem(const test_case *spec) {
    trial sketch = {.spec = *spec};
    plan_operands(&sketch);
    aw_problem problem;
    OK_OR_STOP(read_problem(&sketch, &problem));
    return problem;
}

static aw_status ask_workspace(const trial *self, int64_t *bytes) {
    aw_context context = trial_context(self);
    if (case_is_product(&self->spec)) {
        return product_workspace_size(self, bytes);
    }
    if (self->spec.op == AW_OP_EXPERTS) {
        const aw_experts_desc desc = trial_experts_desc(self, ON_DEVICE);
        return aw_experts_workspace_size(&context, &desc, bytes);
    }
    if (self->spec.op == AW_OP_MOE) {
        aw_norm_desc norm;
        aw_moe_desc desc = trial_moe_desc(self, ON_DEVICE);
        desc.norm = trial_norm_desc(self, ON_DEVICE, &norm);
        return aw_moe_workspace_size(&context, &desc, bytes);
    }
    *bytes = 0;
    return AW_OK;
}

aw_status trial_plan(test_device *device, const test_case *spec, int64_t *workspace_bytes) {
    trial sketch = {.device = device, .spec = *spec};
    plan_operands(&sketch);
    return ask_workspace(&sketch, workspace_bytes);
}

/* The workspace is bytes, so it lies inside an operand whose spare ends count as guards. */
static void create_workspace(trial *self) {
    OK_OR_STOP(ask_workspace(self, &self->workspace_bytes));
    const int64_t offset = self->spec.workspace_offset;
    /* A vendor's library wants megabytes for any product, and copying them would take longer than
     * the rest of the test. */
    const aw_kernel *forced = self->device->context->forced;
    const int64_t hollow =
        forced && forced->vendor ? aw_max(self->workspace_bytes - 65536, 0) / 2 * 2 : 0;
    const int64_t halves = aw_ceil_div(offset + self->workspace_bytes - hollow, 2);
    self->scratch = operand_plan(AW_F16, 1, &halves, LAYOUT_DENSE, !self->spec.unguarded);
    self->scratch.hollow_bytes = hollow;
    operand_allocate(&self->scratch, self->device, 0xA5);
    memset((char *)self->scratch.before.data + offset, 0xFF,
           (size_t)(self->workspace_bytes - hollow));
    operand_upload(&self->scratch, self->device);
    self->workspace = (char *)self->scratch.view.data + offset;
}

static bool kernel_rounds_to_fp8(const trial *self) {
    const aw_context context = trial_context(self);
    const aw_kernel *kernel = NULL;
    if (self->spec.op == AW_OP_DENSE) {
        const aw_linear_desc desc = product_linear_desc(self, ON_DEVICE);
        OK_OR_STOP(aw_linear_kernel(&context, &desc, &kernel));
    } else if (self->spec.op == AW_OP_EXPERTS) {
        const aw_experts_desc desc = trial_experts_desc(self, ON_DEVICE);
        OK_OR_STOP(aw_experts_kernel(&context, &desc, &kernel));
    } else {
        const aw_moe_desc desc = trial_moe_desc(self, ON_DEVICE);
        OK_OR_STOP(aw_moe_kernel(&context, &desc, &kernel));
    }
    return kernel && kernel->caps.rounds_to_fp8;
}

/* lender may be NULL. */
static trial *allocate_trial(test_device *device, const test_case *spec, const trial *lender) {
    trial *self = allocate_or_stop(sizeof *self);
    *self = (trial){.device = device, .spec = *spec, .random = {spec->seed}};
    plan_operands(self);
    for (role which = 0; which < ROLE_COUNT; which++) {
        operand *each = &self->operands[which];
        self->borrowed[which] = lender && !role_is_of_batch(which) &&
                                spec->layouts[which] == lender->spec.layouts[which];
        if (self->borrowed[which]) {
            *each = lender->operands[which];
        } else if (has(self, which) && which != ROLE_X && which != ROLE_RESIDUAL &&
                   case_is_output(spec, which)) {
            operand_allocate(each, device, 0xA5);
            operand_fill_byte(each, 0xFF);
        } else if (has(self, which)) {
            const bool is_integer = each->view.dtype == AW_I32 || each->view.dtype == AW_I64;
            operand_allocate(each, device, is_integer ? 0 : 0xFF);
        }
    }
    describe_options(self);
    return self;
}

trial *trial_create_beside(const trial *lender, const test_case *spec) {
    trial *self = allocate_trial(lender->device, spec, lender);
    create_workspace(self);
    return self;
}

trial *trial_create(test_device *device, const test_case *spec) {
    trial *self = allocate_trial(device, spec, NULL);
    (case_is_product(spec) ? product_fill_model : case_fill_model)(spec, self->operands,
                                                                   &self->random);
    fp8_fill_scales(spec, self->operands);
    if (spec->norm.present) {
        norm_fill_model(spec, self->operands, &self->random);
    }
    for (role which = 0; which < ROLE_COUNT; which++) {
        if (has(self, which) && !role_is_of_batch(which)) {
            operand_upload(&self->operands[which], device);
        }
    }
    trial_next_batch(self);
    create_workspace(self);
    self->rounds_to_fp8 = case_allows_fp8(spec) && kernel_rounds_to_fp8(self);
    return self;
}

void trial_destroy(trial *self) {
    for (role which = 0; which < ROLE_COUNT; which++) {
        if (has(self, which) && !self->borrowed[which]) {
            operand_release(&self->operands[which], self->device);
        }
    }
    operand_release(&self->scratch, self->device);
    free(self);
}

void trial_rewind(trial *self) {
    for (role which = 0; which < ROLE_COUNT; which++) {
        if (has(self, which) && role_is_of_batch(which)) {
            operand_upload(&self->operands[which], self->device);
        }
    }
}

void trial_next_batch(trial *self) {
    (case_is_product(&self->spec) ? product_fill_batch
                                  : case_fill_batch)(&self->spec, self->operands, &self->random);
    if (self->spec.norm.present) {
        norm_fill_batch(&self->spec, self->operands, &self->random);
    }
    trial_rewind(self);
}

aw_status trial_launch(void *self, aw_stream stream) {
    const trial *call = self;
    aw_context context = trial_context(call);
    if (case_is_product(&call->spec)) {
        return product_launch(call, stream);
    }
    if (call->spec.op == AW_OP_ROUTE) {
        const aw_route_desc desc = trial_route_desc(call, ON_DEVICE);
        return aw_route(&context, &desc, stream);
    }
    if (call->spec.op == AW_OP_EXPERTS) {
        const aw_experts_desc desc = trial_experts_desc(call, ON_DEVICE);
        return aw_experts(&context, &desc, call->workspace, call->workspace_bytes, stream);
    }
    aw_norm_desc norm;
    aw_moe_desc desc = trial_moe_desc(call, ON_DEVICE);
    desc.norm = trial_norm_desc(call, ON_DEVICE, &norm);
    return aw_moe(&context, &desc, call->workspace, call->workspace_bytes, stream);
}

static uint64_t hash_bytes(uint64_t hash, const unsigned char *bytes, int64_t count) {
    for (int64_t i = 0; i < count; i += 8) {
        uint64_t word = 0;
        memcpy(&word, bytes + i, (size_t)aw_min(8, count - i));
        random_state mixer = {hash ^ word};
        hash = random_bits(&mixer);
    }
    return hash;
}

uint64_t trial_collect(trial *self) {
    uint64_t hash = 0;
    for (role which = 0; which < ROLE_COUNT; which++) {
        operand *each = &self->operands[which];
        if (has(self, which) && case_is_output(&self->spec, which)) {
            operand_download(each, self->device);
            hash = hash_bytes(hash, each->image_after, each->image_bytes);
        }
    }
    return hash;
}

static void inspect_buffers(trial *self) {
    int64_t offset = 0;
    for (role which = 0; which < ROLE_COUNT; which++) {
        operand *each = &self->operands[which];
        const bool is_output = case_is_output(&self->spec, which);
        if (has(self, which)) {
            operand_download(each, self->device);
        }
        if (has(self, which) && operand_is_damaged(each, is_output, &offset)) {
            trial_object(self, "\n    a stray write at byte %lld of %s, which has %lld",
                         (long long)offset, role_name(which), (long long)each->before.bytes);
        }
    }
    operand *scratch = &self->scratch;
    const int64_t start = self->spec.workspace_offset;
    operand_download(scratch, self->device);
    memset((char *)scratch->after.data + start, 0xFF,
           (size_t)(self->workspace_bytes - scratch->hollow_bytes));
    if (operand_is_damaged(scratch, false, &offset)) {
        offset += offset > start ? scratch->hollow_bytes : 0;
        trial_object(self, "\n    a stray write at byte %lld of the workspace, which has %lld",
                     (long long)(offset - start), (long long)self->workspace_bytes);
    }
}

static check_options reference_options(const trial *self) {
    const test_case *spec = &self->spec;
    const int64_t row_overhead = 64; /* of finding a tolerance, in multiply-adds */
    const int64_t widths = spec->top_k * spec->width + spec->shared_width;
    const int64_t routing = case_global_experts(spec) * (spec->top_k + row_overhead);
    const int64_t experts =
        3 * widths * (spec->hidden + row_overhead) + spec->top_k * spec->hidden * row_overhead;
    const int64_t token = 1 + (spec->op == AW_OP_ROUTE ? 0 : experts) +
                          (spec->op == AW_OP_EXPERTS ? 0 : routing) +
                          (spec->op == AW_OP_MOE ? case_global_experts(spec) * spec->hidden : 0);
    /* A batch with parts is there for its bits. */
    const bool ample = self->device->props->kind == AW_DEVICE_GPU && spec->parts == 0;
    const int64_t budget = ample ? gpu_reference_budget : cpu_reference_budget;
    /* Starting a thread costs about as much as a quarter of a million of them. */
    return (check_options){.max_tokens = aw_max(budget / token / (self->rounds_to_fp8 ? 2 : 1), 3),
                           .threads = 1 + token * spec->tokens / 250000,
                           .rounds_to_fp8 = self->rounds_to_fp8};
}

static void list_worst(trial *self, const check_report *report) {
    for (int i = 0; i < CHECK_WORST && report->worst[i].severity > 1; i++) {
        char line[CHECK_LINE_BYTES];
        trial_object(self, "\n    %s", check_describe(&report->worst[i], line));
    }
}

static void compare_with_reference(trial *self) {
    const check_options options = reference_options(self);
    const aw_route_desc route = trial_route_desc(self, ON_HOST);
    const aw_experts_desc experts = trial_experts_desc(self, ON_HOST);
    const aw_moe_desc block = trial_moe_desc(self, ON_HOST);
    check_report *report = &self->report;
    OK_OR_STOP(self->spec.op == AW_OP_ROUTE     ? check_route(&route, &options, report)
               : self->spec.op == AW_OP_EXPERTS ? check_experts(&experts, &options, report)
                                                : check_moe(&block, &options, report));
    if (report->passed) {
        return;
    }
    trial_object(self, "\n    %lld wrong elements in %lld of %lld tokens, relative RMS error %.3g",
                 (long long)report->wrong, (long long)report->wrong_tokens,
                 (long long)report->tokens, report->relative_rms);
    list_worst(self, report);
}

/* Covers the tokens that the reference left out. */
static void find_unwritten(trial *self) {
    const aw_tensor y = output(self, ROLE_Y, ON_HOST);
    for (int64_t t = 0; t < y.shape[0]; t++) {
        for (int64_t h = 0; h < y.shape[1]; h++) {
            if (!isfinite(view_real(&y, t, h))) {
                trial_object(self, "\n    y[%lld, %lld] is the first that is not finite",
                             (long long)t, (long long)h);
                return;
            }
        }
    }
}

/* Logits that are exact in fp32 leave a kernel no choice, which the general check cannot know. */
static void compare_exact_ties(trial *self) {
    aw_moe_desc block = trial_moe_desc(self, ON_HOST);
    block.y = (aw_tensor){0};
    check_report report;
    OK_OR_STOP(check_moe(&block, &(check_options){.threads = 1, .exact_logits = true}, &report));
    if (!report.passed) {
        trial_object(self, "\n    %lld tokens have wrong routes for their exact logits",
                     (long long)report.wrong_tokens);
        list_worst(self, &report);
    }
}

const char *trial_verdict(trial *self) {
    self->verdict[0] = '\0';
    if (aw_stream_synchronize(self->device->context, self->device->stream) != AW_OK) {
        trial_object(self, "\n    %s", aw_last_error());
        return self->verdict;
    }
    inspect_buffers(self);
    aw_norm_desc norm;
    const check_report normed =
        trial_norm_desc(self, ON_HOST, &norm) ? check_norm(&norm) : (check_report){.passed = true};
    if (!normed.passed) {
        trial_object(self, "\n    the norm has %lld wrong elements in %lld of %lld tokens",
                     (long long)normed.wrong, (long long)normed.wrong_tokens,
                     (long long)normed.tokens);
        list_worst(self, &normed);
        return self->verdict;
    }
    if (case_is_product(&self->spec)) {
        product_judge(self);
    } else {
        compare_with_reference(self);
        find_unwritten(self);
    }
    if (self->spec.op == AW_OP_MOE && self->spec.routes == LOGITS_TIED && has(self, ROLE_IDS) &&
        !self->verdict[0]) {
        compare_exact_ties(self);
    }
    check_keep_if_worst(&self->report, normed.worst[0]);
    return self->verdict[0] ? self->verdict : NULL;
}

const char *trial_run(trial *self) {
    if (trial_launch(self, self->device->stream) != AW_OK) {
        self->verdict[0] = '\0';
        trial_object(self, "\n    %s", aw_last_error());
        return self->verdict;
    }
    return trial_verdict(self);
}

bool trial_is_untouched(trial *self) {
    int64_t offset = 0;
    for (role which = 0; which <= ROLE_COUNT; which++) {
        operand *each = which < ROLE_COUNT ? &self->operands[which] : &self->scratch;
        if (view_is_present(&each->view)) {
            operand_download(each, self->device);
            if (operand_is_damaged(each, false, &offset)) {
                return false;
            }
        }
    }
    return true;
}
