#include "timing.h"

#include "core/sizes.h"
#include "core/status.h"
#include "internal.h"
#include "sets.h"
#include "timer.h"
#include "util/message.h"

#include <stdlib.h>

enum {
    CACHE_MULTIPLE = 3, /* reading this many times its size leaves nothing useful in a cache */
    MOST_INPUTS = 64,
    MOST_CALLS = 256,
    MOST_REPLAYS = 51,
    FEWEST_REPLAYS = 5,
    REPLAY_MICROSECONDS = 2000, /* long enough to hide the launch of a graph */
    ENOUGH_MICROSECONDS = 500000,
    TOO_MANY_MICROSECONDS = 2000000,
    FIRST_INPUT_SEED = 1000,
};

typedef struct rotation {
    const device_block *block;
    char *further_inputs;
    int64_t input_stride;
    int inputs;
    int calls;
} rotation;

static block_buffers input_at(const rotation *turns, int index) {
    block_buffers buffers = turns->block->buffers;
    if (index > 0) {
        buffers.x = turns->further_inputs + (index - 1) * turns->input_stride;
        buffers.router_x = NULL;
    }
    return buffers;
}

static aw_status enqueue_calls(void *user, aw_stream stream) {
    (void)stream; /* it is the block's */
    const rotation *turns = user;
    for (int call = 0; call < turns->calls; call++) {
        block_buffers buffers = input_at(turns, call % turns->inputs);
        buffers.ids = buffers.terms ? buffers.ids : NULL;
        AW_TRY(call_block(turns->block, &buffers));
    }
    return AW_OK;
}

/* Puts the routes of the rotation's next input in host_ids. The first input's are there already. */
static aw_status route_next_input(const rotation *turns, int32_t *host_ids) {
    const device_block *block = turns->block;
    if (turns->inputs == 0) {
        return AW_OK;
    }
    const block_buffers buffers = input_at(turns, turns->inputs);
    AW_TRY(aw_fill_random(block->context, buffers.x, block->layout.dtype,
                          block->tokens * block->layout.shape.hidden, 1,
                          (uint64_t)FIRST_INPUT_SEED + (uint64_t)turns->inputs, block->stream));
    AW_TRY(call_block(block, &buffers));
    return aw_copy_to_host(block->context, host_ids, buffers.ids, ids_bytes(block), block->stream);
}

/* Adds inputs until their experts outgrow the cache. last_user[e] is 0 for every expert at first,
 * and then the number, from 1, of the latest input that chose it. */
static aw_status choose_inputs(rotation *turns, int most_inputs, int32_t *host_ids, int *last_user,
                               block_timing *timing) {
    const device_block *block = turns->block;
    const block_layout *layout = &block->layout;
    const int64_t cache_bytes = aw_context_props(block->context)->cache_bytes;
    int64_t chosen = 0;
    int64_t chosen_bytes = 0;
    timing->cycled_bytes = common_bytes(layout);
    do {
        AW_TRY(route_next_input(turns, host_ids));
        turns->inputs++;
        for (int64_t i = 0; i < block->tokens * layout->shape.top_k; i++) {
            if (host_ids[i] < 0 || host_ids[i] >= layout->shape.experts) {
                return AW_FAIL(AW_DEVICE_ERROR, "the check failed: a token went to expert %d",
                               host_ids[i]);
            }
            const int64_t bytes = bytes_of_expert(layout, host_ids[i]);
            const bool is_new = last_user[host_ids[i]] != turns->inputs;
            timing->cycled_bytes += last_user[host_ids[i]] == 0 ? bytes : 0;
            chosen += is_new;
            chosen_bytes += is_new ? bytes : 0;
            last_user[host_ids[i]] = turns->inputs;
        }
        timing->cache_helps = timing->cycled_bytes < CACHE_MULTIPLE * cache_bytes;
        /* More inputs are of no use to a block that the cache would help with all its experts. */
    } while (timing->cache_helps && layout->bytes >= CACHE_MULTIPLE * cache_bytes &&
             turns->inputs < most_inputs);
    timing->inputs = turns->inputs;
    timing->experts = (double)chosen / turns->inputs;
    timing->bytes = (double)chosen_bytes / turns->inputs +
                    (double)(common_bytes(layout) + 2 * activation_bytes(block));
    return AW_OK;
}

static aw_status measure(rotation *turns, int most_replays, block_timing *timing) {
    const device_block *block = turns->block;
    const replay_limits limits = {most_replays, FEWEST_REPLAYS, ENOUGH_MICROSECONDS,
                                  TOO_MANY_MICROSECONDS};
    replay_time time;
    AW_TRY(time_work(block->context, block->stream, enqueue_calls, turns, limits, &time));
    timing->microseconds = time.median / turns->calls;
    timing->replays = (int)time.replays;
    timing->calls = turns->calls;
    return AW_OK;
}

static aw_status measure_in_long_replays(rotation *turns, block_timing *timing) {
    turns->calls = turns->inputs;
    if (!is_on_host(turns->block)) {
        AW_TRY(measure(turns, FEWEST_REPLAYS, timing));
        while (turns->calls * timing->microseconds < REPLAY_MICROSECONDS &&
               turns->calls + turns->inputs <= MOST_CALLS) {
            turns->calls += turns->inputs;
        }
    }
    return measure(turns, MOST_REPLAYS, timing);
}

bool time_block(const device_block *block, int32_t *host_ids, block_timing *timing) {
    rotation turns = {.block = block,
                      .input_stride = aw_round_up(activation_bytes(block), AW_WORKSPACE_ALIGNMENT)};
    const int further = (int)aw_min(MOST_INPUTS - 1, TIMING_INPUT_BYTES / turns.input_stride);
    int *last_user = calloc((size_t)block->layout.shape.experts, sizeof *last_user);
    if (!last_user) {
        return FAIL("not enough memory to time the block");
    }
    void *memory = NULL;
    bool ok = succeeded(aw_malloc(block->context, further * turns.input_stride, &memory));
    turns.further_inputs = memory;
    ok = ok && succeeded(choose_inputs(&turns, 1 + further, host_ids, last_user, timing)) &&
         succeeded(measure_in_long_replays(&turns, timing));
    (void)aw_free(block->context, memory);
    free(last_user);
    return ok;
}
