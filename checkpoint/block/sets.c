/* Sorts a block's routed experts into sets by their formats. */
#include "search.h"

#include "util/message.h"

/* With repeated scales the smallest groups hold all others. Hopper's kernels need one size. */
static aw_dtype in_finest_groups(const search *state, aw_dtype format) {
    return AW_IS_INT4(format) ? state->finest_int4 : format;
}

static bool are_alike(const search *state, aw_dtype one, aw_dtype other) {
    return in_finest_groups(state, one) == in_finest_groups(state, other);
}

static const char *format_name(aw_dtype format) {
    return format ? aw_dtype_name(format) : "not quantised";
}

bool settle_format(search *state, const stored_tensor *tensor, block_part part, aw_dtype format) {
    if (AW_IS_INT4(format) && (!state->finest_int4 || format < state->finest_int4)) {
        state->finest_int4 = format;
    }
    aw_dtype *formats = state->formats.of;
    const block_part leader = part == PART_SHARED_UP_PROJ ? PART_SHARED_GATE_PROJ : part;
    const stored_tensor *gate = state->gate_of[leader];
    if (gate && !are_alike(state, formats[leader], format)) {
        return FAIL("%s: %s is %s and %s is %s, but mixed formats are not supported between an "
                    "expert's gate and up",
                    tensor->file->path, gate->name, format_name(formats[leader]), tensor->name,
                    format_name(format));
    }
    state->gate_of[leader] = tensor;
    formats[leader] = formats[part] = format;
    return true;
}

static bool belongs_in(const search *state, const set_formats *set) {
    return are_alike(state, set->of[PART_GATE_UP], state->formats.of[PART_GATE_UP]) &&
           are_alike(state, set->of[PART_DOWN], state->formats.of[PART_DOWN]);
}

bool end_expert(search *state, int64_t expert, int64_t first_piece) {
    block_tensors *found = state->found;
    set_formats *sets = found->formats.sets;
    int set = 0;
    while (set < MOST_EXPERT_SETS && sets[set].experts > 0 && !belongs_in(state, &sets[set])) {
        set++;
    }
    if (set == MOST_EXPERT_SETS) {
        return FAIL("%s: experts in more than %d pairs of formats are not supported",
                    state->names.model->folder, MOST_EXPERT_SETS);
    }
    const int64_t place = sets[set].experts;
    for (block_piece *piece = &found->pieces[first_piece]; piece < &found->pieces[found->count];
         piece++) {
        piece->set = set;
        piece->slot.index -= (expert - place) * (piece->slot.count / state->config->shape.experts);
    }
    sets[set] = state->formats;
    sets[set].experts = place + 1;
    found->set_of[expert] = (uint8_t)set;
    found->formats.further_sets += set > found->formats.further_sets;
    state->formats = (set_formats){0};
    state->gate_of[PART_GATE_UP] = state->gate_of[PART_DOWN] = NULL;
    return true;
}

static bool is_of_routed_expert(block_part part) {
    return part == PART_GATE_UP || part == PART_DOWN || part == PART_GATE_UP_SCALES ||
           part == PART_UP_SCALES || part == PART_DOWN_SCALES;
}

bool settle_sets(search *state) {
    const block_shape *shape = &state->config->shape;
    block_tensors *found = state->found;
    set_formats *sets = found->formats.sets;
    if (found->formats.further_sets > 0 && (shape->gate_up_bias || shape->down_bias)) {
        return FAIL("%s: mixed formats are not supported among experts that have biases",
                    state->names.model->folder);
    }
    if (sets[0].experts == 0) { /* they are stacked */
        sets[0] = state->formats;
        sets[0].experts = shape->experts;
    }
    for (int part = 0; part < WEIGHT_PARTS; part++) {
        if (!is_of_routed_expert(part)) {
            sets[0].of[part] = state->formats.of[part];
        }
        for (int set = 0; set <= found->formats.further_sets; set++) {
            sets[set].of[part] = in_finest_groups(state, sets[set].of[part]);
        }
    }
    for (int64_t i = 0; i < found->count; i++) {
        block_piece *piece = &found->pieces[i];
        if (is_of_routed_expert(piece->slot.part)) {
            piece->slot.count = piece->slot.count * sets[piece->set].experts / shape->experts;
        }
    }
    return true;
}
