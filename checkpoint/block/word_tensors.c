/* The tensors of an int4 or int8 matrix in words, in the layouts of GPTQ, AWQ and
 * compressed-tensors. */
#include "search.h"

#include "core/sizes.h"
#include "util/message.h"

enum { WORD_BITS = 32 };

typedef struct endings {
    const char *qweight, *scales, *qzeros, *g_idx;
} endings;

static endings endings_of(const search *state) {
    return state->config->quantised.compressed
               ? (endings){"weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"}
               : (endings){"qweight", "scales", "qzeros", "g_idx"};
}

/* By its other tensors too, so that a matrix whose numbers are missing is reported as that. */
bool has_words(const search *state, tensor_name name) {
    const block_names *names = &state->names;
    const endings own = endings_of(state);
    const char *witness = has_bytes(state) ? "weight_shape" : own.scales;
    return state->config->quantised.layout &&
           (is_stored(names, companion(name, own.qweight)) ||
            (!is_stored(names, name) && is_stored(names, companion(name, witness))));
}

/* From GPTQ's order, which has a column for each of the matrix's rows. */
static tensor_shape as_stored(const search *state, int64_t along_k, int64_t along_n) {
    const int compressed = state->config->quantised.compressed;
    const int64_t sides[] = {along_k, along_n};
    return matrix(sides[compressed], sides[!compressed]);
}

static tensor_shape words_shape(const search *state, tensor_shape shape, int64_t bits) {
    const int64_t n = shape.size[0];
    const int64_t k = shape.size[1];
    return state->config->quantised.layout == AW_AWQ
               ? matrix(k, n * bits / WORD_BITS)
               : as_stored(state, aw_ceil_div(k * bits, WORD_BITS), n);
}

static bool fits(const search *state, const stored_matrix *stored, const weight_scheme *scheme) {
    const int64_t *sides = stored->shape.size;
    const tensor_shape words = words_shape(state, stored->shape, scheme->bits);
    const tensor_shape scales = as_stored(state, scales_along(sides[1], scheme->columns),
                                          scales_along(sides[0], scheme->rows));
    return are_same_shape(&stored->values->shape, &words) &&
           (are_same_shape(&stored->scales->shape, &scales) ||
            (scheme->rows == WHOLE_SIDE && stored->scales->elements == 1));
}

static bool check_words(const stored_tensor *tensor, tensor_shape shape) {
    return !tensor ||
           (check_type(tensor, has_type(tensor, "I32"), "I32") && check_shape(tensor, &shape));
}

static bool check_halves(const stored_tensor *tensor, tensor_shape shape) {
    return !tensor || (check_type(tensor, has_type(tensor, "F16") || has_type(tensor, "BF16"),
                                  "F16 or BF16") &&
                       check_shape(tensor, &shape));
}

static bool check_scales(const search *state, const word_tensors *own,
                         const weight_scheme *scheme) {
    const tensor_shape shape = as_stored(state, scales_along(own->columns, scheme->columns),
                                         scales_along(own->rows, scheme->rows));
    if (own->bits == 4) {
        return check_halves(own->scales, shape);
    }
    return check_floats(own->scales) &&
           ((scheme->rows == WHOLE_SIDE && own->scales->elements == 1) ||
            check_shape(own->scales, &shape));
}

static bool check_tensors(const search *state, const word_tensors *own,
                          const weight_scheme *scheme) {
    const int64_t n = own->rows;
    const int64_t groups = scales_along(own->columns, own->group);
    const stored_tensor *sides = own->shape;
    return check_words(own->qweight, words_shape(state, matrix(n, own->columns), own->bits)) &&
           check_scales(state, own, scheme) &&
           check_words(own->qzeros, as_stored(state, groups, n * own->bits / WORD_BITS)) &&
           check_words(own->g_idx, (tensor_shape){1, {own->columns}}) &&
           check_halves(own->bias, (tensor_shape){1, {n}}) &&
           (!sides ||
            (check_type(sides, has_type(sides, "I64") || has_type(sides, "I32"), "I64 or I32") &&
             check_shape(sides, &(tensor_shape){1, {2}})));
}

/* Without a scheme, none is required. */
static bool look_up_rest(search *state, tensor_name name, const weight_scheme *scheme,
                         word_tensors *own) {
    block_names *names = &state->names;
    const endings ending = endings_of(state);
    /* A symmetric GPTQ matrix has zero points all the same. */
    const bool takes_zeros = !scheme || !scheme->symmetric || !own->compressed;
    return (!takes_zeros || look_up(names, companion(name, ending.qzeros),
                                    scheme && !scheme->symmetric, &own->qzeros)) &&
           look_up(names, companion(name, ending.g_idx), scheme && scheme->activation_order,
                   &own->g_idx) &&
           look_up(names, companion(name, "bias"), false, &own->bias) &&
           (!own->compressed ||
            look_up(names, companion(name, "weight_shape"), false, &own->shape));
}

/* Where the config has both kinds, a matrix that lost its zero points would pass for symmetric. */
static bool check_zeros_alike(search *state, const stored_matrix *stored) {
    const stored_tensor **last = state->last_int4[stored->slot.part];
    last[stored->has_zero_points] = stored->values;
    return !last[false] || !last[true] ||
           FAIL("%s: %s has zero points and %s has none, but mixed formats are not supported",
                stored->values->file->path, last[true]->name, last[false]->name);
}

static bool find_order(word_tensors *own) {
    bool plain = true;
    if (own->g_idx &&
        !compare_orders(groups_of(own), (column_groups){.columns = own->columns}, &plain)) {
        return false;
    }
    own->reordered = !plain;
    return plain || (own->bits == 4 && own->layout != AW_AWQ) ||
           FAIL("%s: %s shows activation order (desc_act, or actorder), which is not supported in "
                "%s",
                own->g_idx->file->path, own->g_idx->name, own->bits == 4 ? "AWQ's layout" : "int8");
}

/* int8 does not hold its own. */
static void add_scales(search *state, block_slot slot, const word_tensors *own,
                       const weight_scheme *scheme) {
    const int64_t groups = scales_along(own->columns, own->group);
    const int8_scales form = {scheme_format(scheme),
                              own->rows,
                              own->columns,
                              own->group,
                              .row_stride = scheme->rows == WHOLE_SIDE ? 0
                                            : own->compressed          ? groups
                                                                       : 1,
                              .group_stride = own->compressed ? 1 : own->rows};
    add_piece(state, (block_piece){slot_of_scales(state, slot), own->scales, .int8 = form});
}

bool want_words(search *state, tensor_name name, tensor_shape shape, block_slot slot) {
    const quantisation *method = &state->config->quantised;
    const endings ending = endings_of(state);
    stored_matrix stored = {
        slot, shape, .has_zero_points = is_stored(&state->names, companion(name, ending.qzeros))};
    if (!look_up(&state->names, companion(name, ending.qweight), true, &stored.values) ||
        !look_up(&state->names, companion(name, ending.scales), true, &stored.scales) ||
        !begin_quantised(state, name, &stored)) {
        return false;
    }
    word_tensors own = {stored.values,
                        stored.scales,
                        .rows = shape.size[0],
                        .columns = shape.size[1],
                        .layout = method->layout,
                        .wrap = method->wrap,
                        .compressed = method->compressed};
    if (!stored.values || !stored.scales) {
        return look_up_rest(state, name, NULL, &own);
    }
    const weight_scheme *scheme = choose_scheme(state, &stored, fits);
    if (!scheme || !look_up_rest(state, name, scheme, &own)) {
        return false;
    }
    own.bits = scheme->bits;
    own.group = scheme->columns;
    own.symmetric = scheme->symmetric;
    weight_scheme twin = *scheme;
    twin.symmetric = true;
    own.maybe_symmetric = own.symmetric || (!own.compressed && has_scheme(method, &twin));
    const bool has_choice = method->count > 1 && own.bits == 4;
    if ((has_choice && !check_zeros_alike(state, &stored)) ||
        !settle_format(state, stored.values, slot.part, scheme_format(scheme)) ||
        !check_format_rows(scheme_format(scheme), own.rows) ||
        !check_tensors(state, &own, scheme) || !find_order(&own)) {
        return false;
    }
    add_piece(state, (block_piece){slot, stored.values, .words = own});
    if (own.bits == 8) {
        add_scales(state, slot, &own, scheme);
    }
    return true;
}
