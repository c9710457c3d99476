#include "mirror.h"

#include "core/status.h"
#include "internal.h"
#include "util/message.h"

#include <stdlib.h>
#include <sys/mman.h>

static aw_status fetch(const weight_mirror *mirror, int64_t offset, int64_t bytes) {
    const device_weights *source = &mirror->source;
    return aw_copy_to_host(source->context, mirror->host + offset, source->data + offset, bytes,
                           source->stream);
}

/* Only the experts' matrices are large enough to wait until the check asks for them. */
static bool is_fetched_by_expert(const set_layout *set, block_part part) {
    return part < MATRIX_PARTS && is_routed(set, part);
}

aw_status mirror_open(device_weights source, weight_mirror *mirror) {
    const block_layout *layout = source.layout;
    *mirror = (weight_mirror){.source = source};
    if (aw_context_props(source.context)->kind == AW_DEVICE_CPU) {
        mirror->host = source.data;
        return AW_OK;
    }
    void *space = mmap(NULL, (size_t)layout->bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    mirror->host = space == MAP_FAILED ? NULL : space;
    mirror->fetched = calloc((size_t)layout->shape.experts, sizeof *mirror->fetched);
    if (!mirror->host || !mirror->fetched) {
        return AW_FAIL(AW_OUT_OF_MEMORY, "not enough memory: the check needs %s of address space",
                       format_size((double)layout->bytes).text);
    }
    for (const set_layout *set = layout->sets; set < layout->sets + layout->set_count; set++) {
        for (int part = 0; part < PART_COUNT; part++) {
            if (!is_fetched_by_expert(set, part) && set->parts[part].bytes > 0) {
                AW_TRY(fetch(mirror, set->offsets[part], set->parts[part].bytes));
            }
        }
    }
    return AW_OK;
}

void mirror_close(weight_mirror *mirror) {
    if (mirror->host && mirror->host != mirror->source.data) {
        munmap(mirror->host, (size_t)mirror->source.layout->bytes);
    }
    free(mirror->fetched);
}

aw_status mirror_fetch_expert(void *mirror, int64_t expert) {
    const weight_mirror *self = mirror;
    const int64_t place = experts_before(self->source.layout, self->set) + expert;
    if (!self->fetched || self->fetched[place]) {
        return AW_OK;
    }
    const set_layout *set = &self->source.layout->sets[self->set];
    for (int part = 0; part < PART_COUNT; part++) {
        const int64_t bytes = set->parts[part].bytes / set->experts;
        if (is_fetched_by_expert(set, part)) {
            AW_TRY(fetch(self, set->offsets[part] + expert * bytes, bytes));
        }
    }
    self->fetched[place] = true;
    return AW_OK;
}
