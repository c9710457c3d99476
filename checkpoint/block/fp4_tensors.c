/* The tensors of an MXFP4 or NVFP4 matrix from ModelOpt or compressed-tensors, and of gpt-oss's
 * stacks. */
#include "search.h"

#include "util/message.h"

#include <inttypes.h>

typedef struct fp4_names {
    tensor_name numbers, scales, global_scale;
} fp4_names;

static fp4_names names_of(const search *state, tensor_name name) {
    const quantisation *method = &state->config->quantised;
    if (method->stacked_blocks) {
        return (fp4_names){companion(name, "blocks"), .scales = companion(name, "scales")};
    }
    return (fp4_names){
        method->compressed ? companion(name, "weight_packed") : name,
        companion(name, "weight_scale"),
        companion(name, method->compressed ? "weight_global_scale" : "weight_scale_2")};
}

static bool has_fp4(const quantisation *method) {
    bool found = false;
    for (int i = 0; i < method->count; i++) {
        const aw_dtype format = scheme_format(&method->schemes[i]);
        found |= AW_IS_FP4(format);
    }
    return found;
}

bool test_for_fp4(search *state, tensor_name name, bool stacked, bool *fp4) {
    const quantisation *method = &state->config->quantised;
    block_names *names = &state->names;
    *fp4 = false;
    if (!has_fp4(method)) {
        return true;
    }
    const fp4_names own = names_of(state, name);
    if (method->stacked_blocks) {
        *fp4 = stacked && (is_stored(names, own.numbers) || !is_stored(names, name));
        return true;
    }
    const stored_tensor *numbers = NULL;
    if (!look_up(names, own.numbers, false, &numbers)) {
        return false;
    }
    if (!numbers) { /* so that a matrix whose numbers are missing is reported as that */
        *fp4 = !is_stored(names, name) && (is_stored(names, own.global_scale) ||
                                           (!method->compressed && is_stored(names, own.scales)));
        return true;
    }
    *fp4 = has_type(numbers, "U8");
    return !stacked || !(*fp4 || method->compressed) ||
           FAIL("%s: %s is not supported: packed experts must be stored one by one, but for those "
                "of the quant_method mxfp4",
                numbers->file->path, numbers->name);
}

static tensor_shape with_columns(tensor_shape shape, int64_t columns) {
    shape.size[shape.rank - 1] = columns;
    return shape;
}

static int64_t columns_of(const stored_matrix *stored) {
    return stored->shape.size[stored->shape.rank - 1];
}

static tensor_shape scales_shape(const stored_matrix *stored, const weight_scheme *scheme) {
    return with_columns(stored->shape, scales_along(columns_of(stored), scheme->columns));
}

/* A stack has a dimension for each block's bytes. */
static tensor_shape numbers_shape(const stored_matrix *stored, const weight_scheme *scheme) {
    if (stored->shape.rank == 2) {
        return with_columns(stored->shape, scales_along(columns_of(stored), 2));
    }
    tensor_shape shape = scales_shape(stored, scheme);
    shape.size[shape.rank++] = scheme->columns / 2;
    return shape;
}

static const char *scales_type(const weight_scheme *scheme) {
    return scheme_format(scheme) == AW_NVFP4 ? "F8_E4M3" : "U8";
}

static bool fits(const search *state, const stored_matrix *stored, const weight_scheme *scheme) {
    (void)state;
    const tensor_shape numbers = numbers_shape(stored, scheme);
    const tensor_shape scales = scales_shape(stored, scheme);
    return scheme->bits == 4 && are_same_shape(&stored->values->shape, &numbers) &&
           are_same_shape(&stored->scales->shape, &scales) &&
           (scheme->refused[0] || has_type(stored->scales, scales_type(scheme)));
}

static bool check_bytes(const stored_tensor *tensor, const char *type, tensor_shape shape) {
    return check_type(tensor, has_type(tensor, type), type) && check_shape(tensor, &shape);
}

static bool check_tensors(const stored_matrix *stored, const weight_scheme *scheme,
                          const stored_tensor *global_scale) {
    const int64_t unit = stored->shape.rank == 2 ? 2 : scheme->columns;
    return (columns_of(stored) % unit == 0 ||
            FAIL("%s: %s holds a multiple of %" PRId64
                 " columns, but config.json calls for %" PRId64,
                 stored->values->file->path, stored->values->name, unit, columns_of(stored))) &&
           check_bytes(stored->values, "U8", numbers_shape(stored, scheme)) &&
           check_bytes(stored->scales, scales_type(scheme), scales_shape(stored, scheme)) &&
           (!global_scale ||
            (check_floats(global_scale) &&
             (global_scale->elements == 1 || check_shape(global_scale, &(tensor_shape){1, {1}}))));
}

/* One for each matrix. */
static void add_pieces(search *state, const stored_matrix *stored, fp4_tensors own) {
    const bool stacked = stored->shape.rank == 3;
    const int64_t count = stacked ? stored->shape.size[0] : 1;
    for (own.index = 0; own.index < count; own.index++) {
        const block_slot of_stack = {stored->slot.part, own.index, count};
        add_piece(state, (block_piece){stacked ? of_stack : stored->slot, own.numbers, .fp4 = own});
    }
}

bool want_fp4(search *state, tensor_name name, tensor_shape shape, block_slot slot) {
    block_names *names = &state->names;
    const fp4_names own = names_of(state, name);
    stored_matrix stored = {slot, shape, .is_float = true};
    const stored_tensor *global_scale = NULL;
    if (!look_up(names, own.numbers, true, &stored.values) ||
        !look_up(names, own.scales, true, &stored.scales) ||
        !begin_quantised(state, name, &stored)) {
        return false;
    }
    if (!stored.values || !stored.scales) {
        return look_up(names, own.global_scale, false, &global_scale);
    }
    const weight_scheme *scheme = choose_scheme(state, &stored, fits);
    const aw_dtype format = scheme ? scheme_format(scheme) : AW_DTYPE_NONE;
    if (!scheme || (format == AW_NVFP4 && !look_up(names, own.global_scale, true, &global_scale))) {
        return false;
    }
    const bool interleaved =
        shape.rank == 3 && slot.part == PART_GATE_UP && state->config->storage.interleaved;
    add_pieces(state, &stored,
               (fp4_tensors){stored.values, stored.scales, global_scale,
                             .rows = shape.size[shape.rank - 2], .columns = columns_of(&stored),
                             .divides = state->config->quantised.compressed,
                             .interleaved = interleaved});
    return check_tensors(&stored, scheme, global_scale) &&
           settle_format(state, stored.values, slot.part, format);
}
