/* What the launchers of the two families of decode kernels share. */
#ifndef AW_HOPPER_COMMON_DECODE_H
#define AW_HOPPER_COMMON_DECODE_H

#include "dispatch/cards.h"
#include "hopper/common/tma.h"

/* NULL if they can stream the weights of a product of at most this many rows. */
const char *aw_decode_product_refusal(const aw_device_props *props, const aw_problem *problem,
                                      int64_t most_rows);

/* The same for the experts. */
const char *aw_decode_moe_refusal(const aw_device_props *props, const aw_problem *problem);

/* With boxes of 8 rows by this many chunks, or records. */
aw_status aw_encode_chunks(aw_gpu *gpu, aw_weight weights, int box_chunks,
                           aw_weight_source *source);

/* As few as need no more rounds than `most` would, so that they end together. */
int64_t aw_even_blocks(int64_t tiles, int64_t most);

/* aw_cost_of_tiles, and what down loses where its tiles, one for each 16 columns, leave SMs idle.
 */
double aw_decode_moe_cost(const aw_device_props *props, const aw_problem *problem,
                          const aw_rates *rates, int tile_m);

/* What gate-up has time to bring into L2 before its routes are known. */
void aw_choose_prefetch(const aw_mlp *shared, bool self_routed, aw_span spans[AW_PREFETCHED_SPANS]);

#endif
