#include "parts.h"

#include "check/cases/stop.h"
#include "check/reference/view.h"

#include "core/formats.h"
#include "core/sizes.h"
#include "dispatch/moe_plan.h"
#include "dispatch/product_plan.h"

#include <math.h>

/* As [matrix, row, column], from this row on. */
static aw_tensor rows_from(aw_tensor view, int64_t first) {
    aw_tensor rows = {.data = view.data, .dtype = view.dtype, .rank = 3, .shape = {1, 1, 1}};
    memcpy(rows.shape + 3 - view.rank, view.shape, (size_t)view.rank * sizeof *view.shape);
    memcpy(rows.stride + 3 - view.rank, view.stride, (size_t)view.rank * sizeof *view.stride);
    rows.data = (char *)rows.data + first * rows.stride[1] * aw_dtype_bytes(view.dtype);
    return rows;
}

/* Copies the elements that `to` has. Returns the first row in which that changed one, or -1. */
static int64_t overwrite(aw_tensor to, aw_tensor from) {
    const int64_t bytes = aw_dtype_bytes(to.dtype);
    const int64_t together = to.stride[2] == 1 && from.stride[2] == 1 ? to.shape[2] : 1;
    int64_t changed = -1;
    for (int64_t row = 0; row < to.shape[0] * to.shape[1]; row++) {
        const int64_t matrix = row / to.shape[1];
        char *own = (char *)to.data + aw_element_index(&to, matrix, row % to.shape[1], 0) * bytes;
        const char *other =
            (char *)from.data + aw_element_index(&from, matrix, row % to.shape[1], 0) * bytes;
        for (int64_t column = 0; column < to.shape[2]; column += together) {
            if (changed < 0 && memcmp(own, other, (size_t)(together * bytes)) != 0) {
                changed = row;
            }
            memcpy(own, other, (size_t)(together * bytes));
            own += to.stride[2] * bytes;
            other += from.stride[2] * bytes;
        }
    }
    return changed;
}

static void copy_inputs(trial *part, const trial *whole, int64_t first) {
    for (role which = 0; which < ROLE_COUNT; which++) {
        const aw_tensor *to = &part->operands[which].before;
        const aw_tensor *from = &whole->operands[which].before;
        if (!view_is_present(to) || part->borrowed[which]) {
            continue;
        }
        if (which == ROLE_OFFSETS) {
            for (int64_t i = 0; i < to->shape[0]; i++) {
                const int64_t end = aw_load_integer(from->data, from->dtype, i * from->stride[0]);
                aw_store_integer(to->data, to->dtype, i * to->stride[0],
                                 aw_min(aw_max(end - first, 0), part->spec.tokens));
            }
        } else if (aw_format_of(to->dtype)->packed) {
            memcpy(to->data, from->data, (size_t)to->bytes);
        } else {
            overwrite(rows_from(*to, 0), rows_from(*from, role_is_of_batch(which) ? first : 0));
        }
        operand_upload(&part->operands[which], part->device);
    }
}

/* Each operand is dense half of the time. Quantised weights must keep their rows so, and on a GPU
 * all weights must stay as they lie. */
static void scatter(trial *whole, test_case *spec) {
    static const layout layouts[] = {LAYOUT_PADDED, LAYOUT_ODD_STRIDE, LAYOUT_MISALIGNED,
                                     LAYOUT_TRANSPOSED, LAYOUT_SPREAD};
    for (role which = 0; which < ROLE_COUNT; which++) {
        const int64_t drawn = random_below(&whole->random, 2 * COUNT_OF(layouts));
        const aw_format *format = aw_format_of(whole->operands[which].view.dtype);
        const int64_t choices = format->packed ? 1 : format->decode ? 3 : COUNT_OF(layouts);
        if (whole->device->props->kind == AW_DEVICE_CPU || role_is_of_batch(which) ||
            which == ROLE_NORM_WEIGHT || which == ROLE_BIAS) {
            spec->layouts[which] =
                drawn < COUNT_OF(layouts) ? layouts[drawn % choices] : LAYOUT_DENSE;
        }
    }
}

static const char *kernel_of(const trial *call) {
    const aw_context context = trial_context(call);
    aw_problem problem = trial_problem(&call->spec);
    problem.invariant = context.invariant;
    aw_plan plan;
    OK_OR_STOP((aw_is_product(&problem) ? aw_plan_product : aw_plan_moe)(&context, &problem, false,
                                                                         &plan));
    return plan.kernel->name;
}

static void compare_outputs(trial *whole, const trial *part, int64_t first) {
    for (role which = 0; which < ROLE_COUNT && !whole->verdict[0]; which++) {
        const aw_tensor *own = &part->operands[which].after;
        if (!view_is_present(own) || !case_is_output(&part->spec, which)) {
            continue;
        }
        const int64_t row =
            overwrite(rows_from(*own, 0), rows_from(whole->operands[which].after, first));
        if (row >= 0) {
            char line[CASE_LINE_BYTES];
            trial_object(
                whole,
                "\n    on %s, token %lld has other bits in %s than on %s, as token %lld of %s",
                kernel_of(whole), (long long)first + row, role_name(which), kernel_of(part),
                (long long)row, case_describe(&part->spec, line));
        }
    }
}

static void try_part(trial *whole, int64_t tokens, bool scattered) {
    test_case spec = whole->spec;
    spec.tokens = aw_min(tokens, whole->spec.tokens);
    spec.parts = 0;
    if (scattered) {
        scatter(whole, &spec);
    }
    const int64_t first = random_below(&whole->random, whole->spec.tokens - spec.tokens + 1);
    int64_t bytes = 0;
    const bool may_refuse = whole->device->context->forced && (scattered || tokens > 1);
    if (may_refuse && trial_plan(whole->device, &spec, &bytes) == AW_UNSUPPORTED) {
        return;
    }
    trial *part = trial_create_beside(whole, &spec);
    copy_inputs(part, whole, first);
    if (trial_launch(part, whole->device->stream) == AW_OK) {
        trial_collect(part);
        compare_outputs(whole, part, first);
    } else {
        trial_object(whole, "\n    %s", aw_last_error());
    }
    trial_destroy(part);
}

/* Where kernels and tiles change. */
static const int64_t edges[] = {1, 2, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257};

static bool is_edge(int64_t tokens) {
    for (int i = 0; i < COUNT_OF(edges); i++) {
        if (edges[i] == tokens) {
            return true;
        }
    }
    return false;
}

const char *trial_verdict_of_parts(trial *whole) {
    const int64_t parts = whole->spec.parts;
    for (int64_t i = 0; i < aw_min(parts, COUNT_OF(edges)) && !whole->verdict[0]; i++) {
        /* A GPU's quickest paths want every operand aligned, which chance would seldom give. */
        if (whole->device->props->kind == AW_DEVICE_GPU) {
            try_part(whole, edges[i], false);
        }
        try_part(whole, edges[i], true);
    }
    const int64_t others = parts - COUNT_OF(edges);
    for (int64_t i = 1, tokens = 0; i <= others && !whole->verdict[0]; i++) {
        const double power = (double)i / (double)(others + 1);
        tokens = aw_max(tokens + 1, (int64_t)pow((double)whole->spec.tokens, power));
        while (is_edge(tokens)) {
            tokens++;
        }
        try_part(whole, tokens, true);
    }
    return whole->verdict[0] ? whole->verdict : NULL;
}
