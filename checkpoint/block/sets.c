/* Sorts a block's routed experts into sets by their formats. */
#include "search.h"

#include "util/message.h"

/* With repeated scales the smallest groups hold all others. Hopper's kernels need one size. */
static aw_dtype in_finest_groups(const search *state, aw_dtype format) {
    return AW_IS_INT4(format) ? state->finest_int4 : is_int8(format) ? state->finest_int8 : format;
}

static void keep_finer(aw_dtype *finest, aw_dtype format) {
    const int held = aw_format_of(*finest)->block_columns; /* 0 for none, and for a whole row */
    const int own = aw_format_of(format)->block_columns;
    *finest = held == 0 || (own > 0 && own < held) ? format : *finest;
}

static bool are_alike(const search *state, aw_dtype one, aw_dtype other) {
    return in_finest_groups(state, one) == in_finest_groups(state, other);
}

static const char *format_name(aw_dtype format) {
    return format ? aw_dtype_name(format) : "not quantised";
}

bool settle_format(search *state, const stored_tensor *tensor, block_part part, aw_dtype format) {
    if (AW_IS_INT4(format) || is_int8(format)) {
        keep_finer(is_int8(format) ? &state->finest_int8 : &state->finest_int4, format);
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

static bool is_gate_or_up(const search *state, block_slot slot) {
    return slot.part == PART_GATE_UP && !state->config->shape.mlp.ungated;
}

static block_slot slot_beside(const search *state, block_slot slot) {
    return is_gate_or_up(state, slot)
               ? (block_slot){slot.index % 2 ? PART_UP_SCALES : PART_GATE_UP_SCALES, slot.index / 2,
                              slot.count / 2}
               : (block_slot){scales_of(slot.part), slot.index, slot.count};
}

block_slot slot_of_scales(search *state, block_slot slot) {
    state->formats.up_scales_apart |= is_gate_or_up(state, slot);
    return slot_beside(state, slot);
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

static void give_order(set_formats *set, block_part part) {
    set->of[part] = with_order(set->of[part]);
}

/* If one matrix is in activation order, all of its part take an order. Gate and up share theirs
 * unless some expert's differ. */
static bool settle_orders(search *state) {
    block_tensors *found = state->found;
    const block_piece *end = found->pieces + found->count;
    for (const block_piece *piece = found->pieces; piece < end; piece++) {
        set_formats *set = &found->formats.sets[piece->set];
        const block_part part = piece->slot.part;
        if (!piece->words.reordered) {
            continue;
        }
        give_order(set, part);
        if (part == PART_SHARED_GATE_PROJ || part == PART_SHARED_UP_PROJ) {
            give_order(set,
                       part == PART_SHARED_UP_PROJ ? PART_SHARED_GATE_PROJ : PART_SHARED_UP_PROJ);
        }
        bool same = true;
        /* An up follows its gate. */
        if (is_gate_or_up(state, piece->slot) &&
            !compare_orders(groups_of(&piece->words),
                            groups_of(&piece[piece->slot.index % 2 ? -1 : 1].words), &same)) {
            return false;
        }
        set->up_scales_apart |= !same;
    }
    for (const block_piece *piece = found->pieces; piece < end; piece++) {
        const set_formats *set = &found->formats.sets[piece->set];
        if (piece->words.qweight && aw_format_of(set->of[piece->slot.part])->ordered) {
            block_piece order = *piece;
            order.slot = slot_beside(state, piece->slot);
            if (order.slot.part != PART_UP_SCALES || set->up_scales_apart) {
                add_piece(state, order);
            }
        }
    }
    return true;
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
        piece->int8.format = in_finest_groups(state, piece->int8.format);
    }
    return settle_orders(state);
}
