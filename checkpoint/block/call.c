#include "call.h"

aw_tensor part_in(const set_layout *set, block_part part, char *weights) {
    aw_tensor tensor = set->parts[part];
    tensor.data = weights && tensor.bytes > 0 ? weights + set->offsets[part] : NULL;
    return tensor;
}

static int32_t rounding_of(const block_layout *layout, router_type type) {
    const int32_t dtype =
        type == IN_INPUT_TYPE ? (int32_t)layout->dtype : layout->sets[0].parts[PART_ROUTER].dtype;
    return type == IN_FP32 || dtype == AW_F32 ? AW_DTYPE_NONE : dtype;
}

static call_rules describe_rules(const block_layout *layout, char *weights) {
    const set_layout *first = &layout->sets[0];
    call_rules rules = {layout->shape.routing, layout->shape.mlp};
    rules.routing.struct_size = sizeof rules.routing;
    rules.routing.logit_bias = part_in(first, PART_LOGIT_BIAS, weights);
    rules.routing.selection_bias = part_in(first, PART_SELECTION_BIAS, weights);
    rules.routing.expert_scales = part_in(first, PART_EXPERT_SCALES, weights);
    rules.routing.logits_dtype = rounding_of(layout, layout->shape.logits);
    rules.routing.scores_dtype = rounding_of(layout, layout->shape.scores);
    rules.mlp.struct_size = sizeof rules.mlp;
    rules.mlp.gate_up_bias = part_in(first, PART_GATE_UP_BIAS, weights);
    rules.mlp.down_bias = part_in(first, PART_DOWN_BIAS, weights);
    return rules;
}

void take_experts(const set_layout *set, char *weights, aw_moe_desc *call) {
    call->gate_up = part_in(set, PART_GATE_UP, weights);
    call->down = part_in(set, PART_DOWN, weights);
    call->gate_up_scales = part_in(set, PART_GATE_UP_SCALES, weights);
    call->up_scales = part_in(set, PART_UP_SCALES, weights);
    call->down_scales = part_in(set, PART_DOWN_SCALES, weights);
    call->expert_map = part_in(set, PART_EXPERT_MAP, weights);
}

aw_moe_desc describe_weights(const block_layout *layout, char *weights, call_rules *rules) {
    const set_layout *first = &layout->sets[0];
    aw_moe_desc call = AW_INIT(aw_moe_desc);
    *rules = describe_rules(layout, weights);
    call.routing = &rules->routing;
    call.mlp = &rules->mlp;
    call.router = part_in(first, PART_ROUTER, weights);
    take_experts(first, weights, &call);
    call.shared_gate_proj = part_in(first, PART_SHARED_GATE_PROJ, weights);
    call.shared_up_proj = part_in(first, PART_SHARED_UP_PROJ, weights);
    call.shared_down_proj = part_in(first, PART_SHARED_DOWN_PROJ, weights);
    call.shared_gate = part_in(first, PART_SHARED_GATE, weights);
    call.shared_gate_proj_scales = part_in(first, PART_SHARED_GATE_PROJ_SCALES, weights);
    call.shared_up_proj_scales = part_in(first, PART_SHARED_UP_PROJ_SCALES, weights);
    call.shared_down_proj_scales = part_in(first, PART_SHARED_DOWN_PROJ_SCALES, weights);
    call.top_k = layout->shape.top_k;
    call.renormalize = layout->shape.renormalize;
    return call;
}
