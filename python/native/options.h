/* anywarp.Routing, anywarp.Mlp and a weight's FP8 activations, read into their descriptors. */
#ifndef AW_PYTHON_OPTIONS_H
#define AW_PYTHON_OPTIONS_H

#include "call.h"

bool load_option_names(void);

/* These fill `room` and point `desc` at it, or for None leave both alone. */
bool read_routing(call *c, PyObject *routing, aw_router_desc *room, const aw_router_desc **desc);
bool read_mlp(call *c, PyObject *mlp, aw_mlp_desc *room, const aw_mlp_desc **desc);

/* What the weights allow, all of which have been read. The first `required` must be FP8, and any
 * other FP8 one must agree. The first gives x's scale, and with two required the second down's.
 * `mlp` may be NULL. With its weight_on_input, static scales give way to dynamic ones: checkpoints
 * and vLLM mean them for the weighted x, and the library would clip x itself. */
bool read_fp8_activations(call *c, PyObject *const *weights, int required, int count,
                          const aw_mlp_desc *mlp, aw_fp8_desc *room, const aw_fp8_desc **desc);

#endif
