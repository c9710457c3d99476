#include "state.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

const aw_norm_desc *trial_norm_desc(const trial *self, trial_side side, aw_norm_desc *desc) {
    const norm_spec *norm = &self->spec.norm;
    const operand *x = &self->operands[norm->x_in_place ? ROLE_X : ROLE_NORM_X];
    const operand *residual = &self->operands[ROLE_RESIDUAL];
    const operand *weight = &self->operands[ROLE_NORM_WEIGHT];
    const operand *sum = norm->sum_in_place ? residual : &self->operands[ROLE_SUM];
    const operand *y = &self->operands[ROLE_X];
    const bool on_host = side == ON_HOST;
    *desc = (aw_norm_desc){.struct_size = sizeof *desc,
                           .x = on_host ? x->before : x->view,
                           .residual = on_host ? residual->before : residual->view,
                           .weight = on_host ? weight->before : weight->view,
                           .sum = on_host ? sum->after : sum->view,
                           .y = on_host ? y->after : y->view,
                           .epsilon = norm->epsilon,
                           .zero_centered = norm->zero_centered};
    return norm->present ? desc : NULL;
}

aw_context trial_context(const trial *self) {
    aw_context context = *self->device->context;
    context.invariant |= self->spec.invariant;
    if (self->spec.parts > 0 && context.forced && context.props.kind == AW_DEVICE_GPU) {
        context.props.hopper &= context.forced->caps.order == AW_HOPPER_ORDER;
        context.forced = NULL;
    }
    return context;
}

void trial_object(trial *self, const char *format, ...) {
    const size_t used = strlen(self->verdict);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(self->verdict + used, sizeof self->verdict - used, format, arguments);
    va_end(arguments);
}
