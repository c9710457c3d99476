#include "load.h"

#include "core/sizes.h"
#include "timer.h"
#include "util/message.h"

#include <stdio.h>
#include <stdlib.h>

/* A load of this size is announced at once; any load reports itself when it has been slow. */
enum { LONG_LOAD_BYTES = 256 << 20, SECONDS_BETWEEN_REPORTS = 2 };

typedef struct progress {
    int64_t done, total;
    double last_report;
} progress;

static void report(progress *load) {
    print_diagnostic("loading %s of weights: %.0f%%", format_size((double)load->total).text,
                     100 * (double)load->done / (double)load->total);
    load->last_report = seconds_now();
}

static void advance(progress *load, int64_t bytes) {
    load->done += bytes;
    if (seconds_now() - load->last_report >= SECONDS_BETWEEN_REPORTS) {
        report(load);
    }
}

/* Packed, int8 and transposed weights are converted a matrix at a time, and the rest in steps. */
static int64_t largest_repacked_bytes(const block_layout *layout) {
    int64_t most = 0;
    for (const set_layout *set = layout->sets; set < layout->sets + layout->set_count; set++) {
        for (int part = 0; part < WEIGHT_PARTS; part++) {
            const aw_tensor *weights = &set->parts[part];
            const bool routed = is_routed(set, part);
            if (aw_format_of(weights->dtype)->packed || is_int8(weights->dtype) ||
                (layout->transposed && routed)) {
                most = aw_max(most, weights->bytes / (routed ? set->experts : 1));
            }
        }
    }
    return most;
}

static int64_t staging_bytes(const block_layout *layout) {
    return aw_max(STEP_BYTES, largest_repacked_bytes(layout));
}

int64_t load_host_bytes(const block_layout *layout) {
    return staging_bytes(layout) + largest_repacked_bytes(layout);
}

/* Without a staging buffer the bytes are read straight into place. */
static bool load_piece(const block_piece *piece, const device_block *block, void *staging,
                       progress *load) {
    const aw_tensor part =
        part_in(&block->layout.sets[piece->set], piece->slot.part, block->buffers.weights);
    for (piece_step step = {0}; next_step(piece, &part, &step);) {
        char *place = (char *)part.data + step.offset;
        if (!read_step(piece, &part, step, staging ? staging : place)) {
            return false;
        }
        if (staging && !succeeded(aw_copy_to_device(block->context, place, staging, step.bytes,
                                                    block->stream))) {
            return false;
        }
        advance(load, step.bytes);
    }
    return true;
}

static bool load_expert_maps(const device_block *block) {
    const block_layout *layout = &block->layout;
    int32_t *map = malloc((size_t)layout->shape.experts * sizeof *map);
    bool ok = map || FAIL("not enough memory to map the experts");
    for (int set = 0; ok && layout->set_of && set < layout->set_count; set++) {
        const aw_tensor part = part_in(&layout->sets[set], PART_EXPERT_MAP, block->buffers.weights);
        fill_expert_map(layout, set, map);
        ok =
            succeeded(aw_copy_to_device(block->context, part.data, map, part.bytes, block->stream));
    }
    free(map);
    return ok;
}

bool load_weights(block_tensors *tensors, const device_block *block) {
    void *staging = NULL;
    if (!is_on_host(block)) {
        staging = malloc((size_t)staging_bytes(&block->layout));
        if (!staging) {
            return FAIL("not enough memory to stage the weights");
        }
    }
    sort_by_place_in_files(tensors);
    progress load = {.total = block->layout.bytes, .last_report = seconds_now()};
    if (load.total >= LONG_LOAD_BYTES) {
        report(&load);
    }
    bool ok = load_expert_maps(block);
    for (int64_t i = 0; ok && i < tensors->count; i++) {
        ok = load_piece(&tensors->pieces[i], block, staging, &load);
    }
    free(staging);
    return ok;
}
