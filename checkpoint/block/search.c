#include "search.h"

#include "core/sizes.h"
#include "util/message.h"

#include <string.h>

tensor_shape squeezed(const tensor_shape *shape) {
    tensor_shape rest = {0};
    for (int i = 0; i < shape->rank; i++) {
        if (shape->size[i] != 1) {
            rest.size[rest.rank++] = shape->size[i];
        }
    }
    return rest;
}

bool are_same_shape(const tensor_shape *one, const tensor_shape *other) {
    return one->rank == other->rank && memcmp(one->size, other->size, sizeof one->size) == 0;
}

bool check_shape(const stored_tensor *tensor, const tensor_shape *expected) {
    const tensor_shape *shape = &tensor->shape;
    const tensor_shape other_way = transpose_of(*expected);
    return are_same_shape(shape, expected) ||
           FAIL("%s: %s has shape %s, but config.json calls for %s%s", tensor->file->path,
                tensor->name, format_shape(shape).text, format_shape(expected).text,
                expected->rank == 3 && are_same_shape(shape, &other_way)
                    ? "; transposed experts are not supported in this family"
                    : "");
}

bool has_type(const stored_tensor *tensor, const char *type) {
    return strcmp(tensor->type, type) == 0;
}

bool check_type(const stored_tensor *tensor, bool suits, const char *supported) {
    return suits || FAIL("%s: %s has type %s, which is not supported; it must be %s",
                         tensor->file->path, tensor->name, tensor->type, supported);
}

bool check_floats(const stored_tensor *tensor) {
    return check_type(tensor, stored_dtype(tensor) != AW_DTYPE_NONE, "BF16, F16 or F32");
}

bool begin_quantised(search *state, tensor_name name, const stored_matrix *stored) {
    static const char *const unused[] = {"input_scale",        "input_zero_point",   "output_scale",
                                         "output_zero_point",  "activation_scale",   "act_scale",
                                         "input_global_scale", "output_global_scale"};
    const block_part part = stored->slot.part;
    if (stored->values && (part == PART_ROUTER || part == PART_SHARED_GATE)) {
        return FAIL("%s: %s is %s, but a quantised %s is not supported", stored->values->file->path,
                    stored->values->name,
                    has_type(stored->values, "F8_E4M3") ? "fp8"
                    : has_type(stored->values, "I8")    ? "int8"
                                                        : "packed",
                    part == PART_ROUTER ? "router" : "shared_expert_gate");
    }
    bool ok = true;
    for (size_t i = 0; ok && i < sizeof unused / sizeof *unused; i++) {
        const tensor_name other = companion(name, unused[i]);
        const stored_tensor *tensor = NULL;
        ok = !is_stored(&state->names, other) || look_up(&state->names, other, false, &tensor);
        state->found->meant_activations |= tensor != NULL;
    }
    return ok;
}

int64_t scales_along(int64_t side, int64_t shared_by) {
    return shared_by == WHOLE_SIDE ? 1 : aw_ceil_div(side, shared_by);
}

static bool cut_alike(int64_t side, int64_t one, int64_t other) {
    return one == other || (scales_along(side, one) == 1 && scales_along(side, other) == 1);
}

static bool mean_the_same(const stored_matrix *stored, const weight_scheme *one,
                          const weight_scheme *other) {
    const int64_t *sides = &stored->shape.size[stored->shape.rank - 2];
    return one->bits == other->bits && cut_alike(sides[0], one->rows, other->rows) &&
           cut_alike(sides[1], one->columns, other->columns);
}

bool refuse_unfit(const search *state, const stored_tensor *values, const stored_tensor *scales) {
    const scheme_names refused = refused_schemes(&state->config->quantised);
    return FAIL("%s: %s is %s %s%s%s, which fits no scheme of the quantization_config%s%s",
                values->file->path, values->name, values->type, format_shape(&values->shape).text,
                scales ? " with scales " : "", scales ? format_shape(&scales->shape).text : "",
                refused.text[0] ? " that is supported; it also has " : "", refused.text);
}

const weight_scheme *choose_scheme(search *state, const stored_matrix *stored, scheme_test *fits) {
    const quantisation *method = &state->config->quantised;
    const stored_tensor *values = stored->values;
    const weight_scheme *chosen = NULL;
    for (int i = 0; i < method->count; i++) {
        const weight_scheme *scheme = &method->schemes[i];
        if (scheme->is_float != stored->is_float ||
            (method->count > 1 && !fits(state, stored, scheme))) {
            continue;
        }
        if (scheme->refused[0]) {
            print_diagnostic("%s: %s has the shapes of %s, which is not supported",
                             values->file->path, values->name, scheme->refused);
            return NULL;
        }
        if (chosen && !mean_the_same(stored, chosen, scheme)) {
            print_diagnostic("%s: %s is ambiguous: its shape fits two schemes of the "
                             "quantization_config",
                             values->file->path, stored->scales->name);
            return NULL;
        }
        /* Zero points that are stored are right for a symmetric matrix too. */
        chosen = !chosen || scheme->symmetric != stored->has_zero_points ? scheme : chosen;
    }
    if (!chosen) {
        (void)refuse_unfit(state, values, stored->scales);
        return NULL;
    }
    state->found->meant_activations |= chosen->activations;
    return chosen;
}
