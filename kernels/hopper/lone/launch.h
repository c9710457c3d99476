/* Launches of a lone token's kernels, which the GEMV and the MoE block share. */
#ifndef AW_HOPPER_LONE_LAUNCH_H
#define AW_HOPPER_LONE_LAUNCH_H

#include "dispatch/cards.h"
#include "hopper/common/decode.h"
#include "hopper/lone/args.h"

/* The most inputs that a launch keeps in shared memory, each row counted in whole groups. */
enum { AW_LONE_MOST_INPUTS = 40960 };

/* NULL if the kernels can read these weights' scales, or there are none. */
const char *aw_lone_scales_refusal(aw_weight weights);

/* Fills args->weights[source], and the product that it belongs to, whose tiles have tile_n of the
 * weights' rows. Absent weights leave zeros. */
aw_status aw_lone_describe(aw_gpu *gpu, const char *input, aw_weight weights, int tile_n,
                           int source, aw_lone_args *args);

/* Whether the linear kernel or the router can begin with this norm. */
bool aw_lone_fuses_norm(const aw_norm_desc *norm);

/* What those two take from their problem: its norm, and when they may read their weights. */
void aw_lone_begin_call(const aw_problem *problem, bool constant_weights, aw_lone_args *args);

/* Lays out shared memory, sets the pace and launches, once the products are described. `routes` is
 * how many matrices of the first product are expected to be read. */
aw_status aw_lone_launch(aw_gpu *gpu, aw_lone_kind kind, aw_dtype dtype, double routes,
                         aw_lone_args *args, aw_stream stream);

#endif
