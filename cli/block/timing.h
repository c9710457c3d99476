/* Times a block's call so that its weights come from memory, as they do in a whole model. */
#ifndef CLI_BLOCK_TIMING_H
#define CLI_BLOCK_TIMING_H

#include "block.h"

/* The most device memory that the timing takes, for its further inputs. */
enum { TIMING_INPUT_BYTES = 16 << 20 };

typedef struct block_timing {
    double microseconds; /* of one call: the median over the replays */
    double bytes;        /* that one call must move */
    double experts;      /* that one call chooses, on average */
    int replays;
    int calls;            /* in each replay */
    int inputs;           /* that the calls take in turn: the block's own, then random ones */
    int64_t cycled_bytes; /* the weights that all these inputs use together */
    bool cache_helps;     /* they are too few to push each other out of the cache */
} block_timing;

/* host_ids are the routes of the block's x. They are overwritten, as are y and ids. On failure
 * prints why. */
bool time_block(const device_block *block, int32_t *host_ids, block_timing *timing);

#endif
