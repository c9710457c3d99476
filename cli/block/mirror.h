/* A block's weights where the reference can read them. A GPU's are fetched into host address space
 * of the same layout, in which only what is fetched takes memory. The CPU's are used in place. */
#ifndef CLI_BLOCK_MIRROR_H
#define CLI_BLOCK_MIRROR_H

#include "block.h"

/* All zeros holds nothing. */
typedef struct weight_mirror {
    device_weights source;
    char *host;
    bool *fetched; /* by expert, set after set; NULL on the CPU */
    int set;       /* whose experts mirror_fetch_expert is asked for */
} weight_mirror;

/* Fetches the router, the shared expert and the biases. Close the mirror whatever the result. */
aw_status mirror_open(device_weights source, weight_mirror *mirror);
void mirror_close(weight_mirror *mirror);

/* A fetch_expert of check/reference/moe_check.h for a weight_mirror. */
aw_status mirror_fetch_expert(void *mirror, int64_t expert);

#endif
