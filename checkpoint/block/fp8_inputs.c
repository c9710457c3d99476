#include "fp8_inputs.h"

#include "core/formats.h"

#include <math.h>

bool takes_fp8_activations(const fp8_request *request, const set_layout *set) {
    return request->asked && aw_is_fp8(set->parts[PART_GATE_UP].dtype) &&
           aw_is_fp8(set->parts[PART_DOWN].dtype);
}

/* Of a matrix, or one for each of a stack's. NaN stands for a scale that is unusable. */
static bool read_largest(block_names *names, tensor_name name, float *largest) {
    static const char *const endings[] = {"input_scale", "activation_scale", "act_scale"};
    const stored_tensor *scales = NULL;
    for (size_t i = 0; !scales && i < sizeof endings / sizeof *endings; i++) {
        if (!look_up(names, companion(name, endings[i]), false, &scales)) {
            return false;
        }
    }
    if (!scales || !stored_dtype(scales) || scales->elements == 0 ||
        scales->elements > 2 * (names->config->shape.experts + 1)) {
        *largest = NAN;
        return true;
    }
    for (int64_t i = 0; i < scales->elements; i++) {
        float scale = 0;
        if (!read_floats(scales, i, 1, AW_F32, &scale)) {
            return false;
        }
        *largest = scale > *largest || isnan(scale) ? scale : *largest;
    }
    return true;
}

bool note_fp8_inputs(fp8_tally *tally, block_names *names, tensor_name name, block_part part,
                     fp8_inputs inputs) {
    /* Such scales were measured on x times a route's weight, and would clip x itself. */
    if (inputs == STATIC_INPUTS && !tally->is_linear && names->config->shape.mlp.weight_on_input) {
        inputs = PER_128_INPUTS;
    }
    tally->inputs = tally->seen ? finer_inputs(tally->inputs, inputs) : inputs;
    tally->seen = true;
    /* The shared expert's activations always have dynamic scales. */
    if (inputs != STATIC_INPUTS || (part == PART_SHARED_DOWN_PROJ && !tally->is_linear)) {
        return true;
    }
    tally->has_down |= part == PART_DOWN;
    return read_largest(names, name, part == PART_DOWN ? &tally->down_scale : &tally->x_scale);
}

static bool is_usable(float scale) { return isnormal(scale) && scale > 0; }

fp8_request settle_fp8_inputs(const fp8_tally *tally) {
    const float x_scale = tally->x_scale;
    const float down_scale = tally->down_scale;
    switch (tally->inputs) {
    case WIDE_INPUTS:
        return (fp8_request){0};
    case PER_TOKEN_INPUTS:
        return (fp8_request){.asked = true, .scaling = AW_PER_TOKEN};
    case STATIC_INPUTS:
        if (is_usable(x_scale) && (!tally->has_down || is_usable(down_scale))) {
            return (fp8_request){true, AW_STATIC, x_scale, down_scale};
        }
        break;
    case PER_128_INPUTS:
        break;
    }
    return (fp8_request){.asked = true, .scaling = AW_PER_128};
}
