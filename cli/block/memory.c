#include "memory.h"

#include "check.h"
#include "core/sizes.h"
#include "host_memory.h"
#include "internal.h"
#include "load.h"
#include "sets.h"
#include "timing.h"
#include "util/message.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* For page tables and the reference's rows. */
enum { HOST_MARGIN_BYTES = 16 << 20 };

/* Doubles, since a wild count of tokens overflows 64 bits. */
typedef struct memory_needs {
    double device, host;
} memory_needs;

static double token_buffer_bytes(const device_block *block) {
    const block_layout *layout = &block->layout;
    const int terms = layout->set_count > 1 ? layout->set_count : 0;
    const int64_t per_token =
        (2 + terms + layout->shape.router_input) * layout->shape.hidden * layout->element_bytes +
        layout->shape.top_k * (aw_dtype_bytes(AW_I32) + aw_dtype_bytes(AW_F32));
    return (double)block->tokens * (double)per_token;
}

static memory_needs find_needs(const device_block *block) {
    const double device =
        token_buffer_bytes(block) +
        (double)(block->layout.bytes + block->workspace_bytes + TIMING_INPUT_BYTES);
    const double host =
        token_buffer_bytes(block) +
        (double)(check_host_bytes(block) + load_host_bytes(&block->layout) + HOST_MARGIN_BYTES);
    return (memory_needs){device, is_on_host(block) ? host + device : host};
}

static bool too_little(const device_block *block, const char *kind, double needed,
                       const char *reason) {
    return FAIL("not enough %s: %" PRId64 " token%s and %s of weights need %s, but %s", kind,
                block->tokens, plural(block->tokens), format_size((double)block->layout.bytes).text,
                format_size(needed).text, reason);
}

static bool check_room(const device_block *block, const memory_room *room) {
    const memory_needs needs = find_needs(block);
    const double device_bytes = (double)aw_context_props(block->context)->memory_bytes;
    char reason[128];
    if (!is_on_host(block) && needs.device > device_bytes) {
        snprintf(reason, sizeof reason, "the GPU has only %s", format_size(device_bytes).text);
        return too_little(block, "memory on the GPU", needs.device, reason);
    }
    if (needs.host >= (double)room->bytes) {
        snprintf(reason, sizeof reason, "only %s %s", format_size((double)room->bytes).text,
                 room->limit);
        return too_little(block, "memory", needs.host, reason);
    }
    return true;
}

/* Does nothing once *ok is false, so that a run of allocations reports one failure. */
static void *allocate(const device_block *block, int64_t bytes, bool *ok) {
    void *memory = NULL;
    const aw_status status = *ok ? aw_malloc(block->context, bytes, &memory) : AW_OK;
    if (status == AW_OUT_OF_MEMORY) {
        *ok = too_little(block, is_on_host(block) ? "memory" : "memory on the GPU",
                         find_needs(block).device, "less than that is free");
    } else if (!succeeded(status)) {
        *ok = false;
    }
    return memory;
}

bool allocate_block(device_block *block, block_buffers *host) {
    const memory_room room = find_host_memory_room("");
    if (!check_room(block, &room)) {
        return false;
    }
    bool ok = true;
    block->buffers.weights = allocate(block, block->layout.bytes, &ok);
    block->buffers.x = allocate(block, activation_bytes(block), &ok);
    block->buffers.y = allocate(block, activation_bytes(block), &ok);
    block->buffers.router_x = allocate(block, router_x_bytes(block), &ok);
    block->buffers.ids = allocate(block, ids_bytes(block), &ok);
    block->buffers.terms = allocate(block, terms_bytes(block), &ok);
    if (!ok) {
        return false;
    }
    /* The workspace depends on the buffers' addresses. Nothing has touched their pages yet. */
    ok = succeeded(size_workspace(block, &block->workspace_bytes)) && check_room(block, &room);
    block->workspace = allocate(block, block->workspace_bytes, &ok);
    if (!ok) {
        return false;
    }
    /* A little more, since malloc may answer 0 bytes with NULL. */
    host->x = malloc((size_t)activation_bytes(block) + 1);
    host->y = malloc((size_t)activation_bytes(block) + 1);
    host->router_x = malloc((size_t)router_x_bytes(block) + 1);
    host->ids = malloc((size_t)ids_bytes(block) + sizeof *host->ids);
    host->terms = malloc((size_t)terms_bytes(block) + 1);
    return (host->x && host->y && host->router_x && host->ids && host->terms) ||
           too_little(block, "memory", find_needs(block).host, "less than that is free");
}

void free_block(device_block *block, block_buffers *host) {
    void *const on_device[] = {block->buffers.weights,  block->buffers.x,   block->buffers.y,
                               block->buffers.router_x, block->buffers.ids, block->buffers.terms,
                               block->workspace};
    for (size_t i = 0; i < sizeof on_device / sizeof *on_device; i++) {
        if (on_device[i]) {
            (void)aw_free(block->context, on_device[i]);
        }
    }
    free(host->x);
    free(host->y);
    free(host->router_x);
    free(host->ids);
    free(host->terms);
}
