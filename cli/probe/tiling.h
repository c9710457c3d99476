/* Whether a warp tiling is legal. This needs no device. */
#ifndef CLI_PROBE_TILING_H
#define CLI_PROBE_TILING_H

#include <jansson.h>
#include <stdint.h>

enum { TILING_SIZES = 9 };

/* The sizes are those of aw_warp_tiling, and lanes is 0 for both 32 and 64. Gives the report's
 * "sections", of which there is one. */
json_t *judge_tiling(const int64_t sizes[TILING_SIZES], int lanes);

#endif
