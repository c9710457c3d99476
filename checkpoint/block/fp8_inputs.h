/* Whether, and how, a checkpoint asks for FP8 activations beside a block's FP8 weights. */
#ifndef AW_CHECKPOINT_BLOCK_FP8_INPUTS_H
#define AW_CHECKPOINT_BLOCK_FP8_INPUTS_H

#include "layout.h"
#include "names.h"

/* What an aw_fp8_desc needs. All zeros unless every FP8 matrix of the block asks. A static scale is
 * the largest of the experts'. Where one is missing, none is above 0, or a route's weight
 * multiplies x, they are dynamic. */
typedef struct fp8_request {
    bool asked;
    aw_fp8_scaling scaling;
    float x_scale, down_scale; /* with AW_STATIC. A linear layer has only the first */
} fp8_request;

/* Whether the call of this set takes the request. */
bool takes_fp8_activations(const fp8_request *request, const set_layout *set);

/* What the FP8 matrices so far ask for. */
typedef struct fp8_tally {
    bool is_linear; /* they are a layer of their own, and no block */
    bool seen, has_down;
    fp8_inputs inputs;         /* the finest */
    float x_scale, down_scale; /* the largest */
} fp8_tally;

/* On failure prints why. */
bool note_fp8_inputs(fp8_tally *tally, block_names *names, tensor_name name, block_part part,
                     fp8_inputs inputs);
fp8_request settle_fp8_inputs(const fp8_tally *tally);

#endif
