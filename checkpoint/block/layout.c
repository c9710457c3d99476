#include "layout.h"

#include "core/sizes.h"
#include "internal.h"

block_formats formats_of_experts(aw_dtype format, bool shared_too) {
    const aw_dtype shared = shared_too ? format : AW_DTYPE_NONE;
    const set_formats only = {.of = {[PART_GATE_UP] = format,
                                     [PART_DOWN] = format,
                                     [PART_SHARED_GATE_PROJ] = shared,
                                     [PART_SHARED_UP_PROJ] = shared,
                                     [PART_SHARED_DOWN_PROJ] = shared}};
    return (block_formats){.sets = {only}};
}

block_formats published_formats(aw_dtype format) {
    return formats_of_experts(format, !aw_format_of(format)->packed);
}

aw_dtype any_format(const block_formats *formats) {
    for (int set = 0; set <= formats->further_sets; set++) {
        for (int part = 0; part < WEIGHT_PARTS; part++) {
            if (formats->sets[set].of[part]) {
                return formats->sets[set].of[part];
            }
        }
    }
    return AW_DTYPE_NONE;
}

bool check_block_formats(const block_shape *shape, block_formats formats) {
    bool ok = true;
    for (int set = 0; ok && set <= formats.further_sets; set++) {
        const aw_dtype *of = formats.sets[set].of;
        ok = check_format_rows(of[PART_GATE_UP], shape->width) &&
             check_format_rows(of[PART_DOWN], shape->hidden) &&
             check_format_rows(of[PART_SHARED_UP_PROJ], shape->shared_width) &&
             check_format_rows(of[PART_SHARED_DOWN_PROJ], shape->hidden);
    }
    return ok;
}

block_part scales_of(block_part part) {
    static const block_part scales[WEIGHT_PARTS] = {
        [PART_GATE_UP] = PART_GATE_UP_SCALES,
        [PART_DOWN] = PART_DOWN_SCALES,
        [PART_SHARED_GATE_PROJ] = PART_SHARED_GATE_PROJ_SCALES,
        [PART_SHARED_UP_PROJ] = PART_SHARED_UP_PROJ_SCALES,
        [PART_SHARED_DOWN_PROJ] = PART_SHARED_DOWN_PROJ_SCALES};
    return scales[part];
}

static void lay_out_matrices(block_layout *layout, const block_formats *formats, int set) {
    const block_shape *shape = &layout->shape;
    const set_formats *own = &formats->sets[set];
    aw_tensor *parts = layout->sets[set].parts;
    const int64_t experts = layout->sets[set].experts;
    const int64_t hidden = shape->hidden;
    const int64_t shared = shape->shared_width;
    const struct {
        int64_t count, rows, columns;
    } sizes[WEIGHT_PARTS] = {
        [PART_GATE_UP] = {experts, widening_matrices(shape) * shape->width, hidden},
        [PART_DOWN] = {experts, hidden, shape->width},
        [PART_ROUTER] = {0, shape->experts, hidden},
        [PART_SHARED_GATE_PROJ] = {0, shape->mlp.ungated ? 0 : shared, hidden},
        [PART_SHARED_UP_PROJ] = {0, shared, hidden},
        [PART_SHARED_DOWN_PROJ] = {0, hidden, shared},
        [PART_SHARED_GATE] = {0, shared > 0 && !shape->no_shared_gate, hidden},
    };
    for (int part = 0; part < WEIGHT_PARTS; part++) {
        if (sizes[part].rows == 0 || sizes[part].columns == 0 || (set > 0 && !sizes[part].count)) {
            continue;
        }
        const aw_dtype plain = part == PART_ROUTER && formats->fp32_router ? AW_F32 : layout->dtype;
        parts[part] = weight_tensor(weight_dtype(own->of[part], plain), sizes[part].count,
                                    sizes[part].rows, sizes[part].columns);
        if (own->of[part]) {
            parts[scales_of(part)] = scales_for(&parts[part]);
        }
    }
    if (own->up_scales_apart) {
        aw_tensor half = parts[PART_GATE_UP];
        half.shape[1] = shape->width;
        parts[PART_GATE_UP_SCALES] = parts[PART_UP_SCALES] = scales_for(&half);
    }
}

static void lay_out_vectors(const block_shape *shape, aw_tensor *parts) {
    const aw_tensor none = {0};
    const int64_t experts = shape->experts;
    const aw_tensor each = aw_vector(NULL, experts * aw_dtype_bytes(AW_F32), AW_F32, experts);
    parts[PART_LOGIT_BIAS] = shape->logit_bias ? each : none;
    parts[PART_SELECTION_BIAS] = shape->selection_bias ? each : none;
    parts[PART_EXPERT_SCALES] = shape->expert_scales ? each : none;
    parts[PART_GATE_UP_BIAS] = shape->gate_up_bias
                                   ? weight_tensor(AW_F32, 0, experts, parts[PART_GATE_UP].shape[1])
                                   : none;
    parts[PART_DOWN_BIAS] =
        shape->down_bias ? weight_tensor(AW_F32, 0, experts, shape->hidden) : none;
}

block_layout lay_out_block(const block_shape *shape, aw_dtype dtype, block_formats formats) {
    block_layout layout = {.shape = *shape,
                           .dtype = dtype,
                           .element_bytes = aw_dtype_bytes(dtype),
                           .set_count = 1 + formats.further_sets,
                           .set_of = formats.further_sets ? formats.set_of : NULL,
                           .transposed = formats.transposed};
    for (int set = 0; set < layout.set_count; set++) {
        set_layout *own = &layout.sets[set];
        own->experts = layout.set_of ? formats.sets[set].experts : shape->experts;
        lay_out_matrices(&layout, &formats, set);
        if (set == 0) {
            lay_out_vectors(shape, own->parts);
        }
        if (layout.set_of) {
            own->parts[PART_EXPERT_MAP] =
                aw_vector(NULL, shape->experts * aw_dtype_bytes(AW_I32), AW_I32, shape->experts);
        }
        for (int part = 0; part < PART_COUNT; part++) {
            own->offsets[part] = aw_reserve(&layout.bytes, own->parts[part].bytes);
        }
    }
    return layout;
}

bool check_and_lay_out(const block_shape *shape, aw_dtype dtype, block_formats formats,
                       block_layout *layout) {
    if (!check_block_formats(shape, formats) || !check_format_suits(any_format(&formats), dtype)) {
        return false;
    }
    *layout = lay_out_block(shape, dtype, formats);
    return true;
}

void fill_expert_map(const block_layout *layout, int set, int32_t *map) {
    int32_t count = 0;
    for (int64_t expert = 0; expert < layout->shape.experts; expert++) {
        map[expert] = layout->set_of[expert] == set ? count++ : -1;
    }
}

static int64_t bytes_of_parts(const set_layout *set, bool routed) {
    int64_t bytes = 0;
    for (int part = 0; part < PART_COUNT; part++) {
        bytes += is_routed(set, part) == routed ? set->parts[part].bytes : 0;
    }
    return bytes;
}

static int64_t bytes_of_all_sets(const block_layout *layout, bool routed) {
    int64_t bytes = 0;
    for (int set = 0; set < layout->set_count; set++) {
        bytes += bytes_of_parts(&layout->sets[set], routed);
    }
    return bytes;
}

int64_t bytes_of_expert(const block_layout *layout, int64_t expert) {
    const set_layout *set = &layout->sets[layout->set_of ? layout->set_of[expert] : 0];
    return bytes_of_parts(set, true) / set->experts;
}

int64_t expert_bytes(const block_layout *layout) {
    return bytes_of_all_sets(layout, true) / layout->shape.experts;
}

int64_t common_bytes(const block_layout *layout) { return bytes_of_all_sets(layout, false); }

double routed_products(const block_shape *shape) {
    const int64_t rows = (widening_matrices(shape) + 1) * shape->top_k * shape->width;
    return (double)rows * (double)shape->hidden;
}

double token_products(const block_shape *shape) {
    const int64_t rows = shape->experts + (shape->shared_width > 0 && !shape->no_shared_gate) +
                         (widening_matrices(shape) + 1) * shape->shared_width;
    return routed_products(shape) + (double)rows * (double)shape->hidden;
}
