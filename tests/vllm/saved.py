"""Small models with random weights, saved as transformers saves them."""

from pathlib import Path
from typing import Any

import torch
import transformers

VOCABULARY, HIDDEN, TOP_K = 512, 256, 2
WIDE = 256  # of int4 experts. vLLM orders Marlin's scales otherwise if it is one group
PROMPT = 3
BATCHES = (1, 2, 3, 16, 40)  # sequences at once: with and without padding, and past 16
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts_per_tok": TOP_K,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
QWEN = {"num_experts": 8, "moe_intermediate_size": 128}
FAMILIES: dict[str, dict[str, Any]] = {
    # Qwen3.6's layers: the delta rule, attention, norms of 1 + w, and a gated shared expert.
    "qwen3_next": QWEN
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "shared_expert_intermediate_size": 128,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
    },
    "qwen3_moe": QWEN | {"norm_topk_prob": False, "attention_bias": True},
    "llama": {"intermediate_size": 128, "tie_word_embeddings": False},
}
EIGHT = {"num_local_experts": 8, "intermediate_size": 128}
GROUPED = {
    "n_routed_experts": 16,
    "moe_intermediate_size": 64,
    "n_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 2.5,
}
DEEPSEEK = GROUPED | {
    "first_k_dense_replace": 0,
    "num_key_value_heads": 4,
    "q_lora_rank": None,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
}
# Each routes or activates in its own way. One layer shows that.
BLOCKS: dict[str, dict[str, Any]] = {
    "deepseek_v2": DEEPSEEK | {"topk_method": "group_limited_greedy", "n_shared_experts": 2},
    "deepseek_v3": DEEPSEEK | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "glm4_moe": GROUPED | {"first_k_dense_replace": 0},
    "minimax_m2": EIGHT | {"scoring_func": "sigmoid", "use_routing_bias": True, "rotary_dim": 32},
    "gpt_oss": EIGHT,
    "llama4_text": EIGHT | {"num_experts_per_tok": 1},
    "gemma4_text": QWEN
    | {
        "enable_moe_block": True,
        "top_k_experts": TOP_K,
        "intermediate_size": 64,
        "global_head_dim": 64,
        "layer_types": ["full_attention"],
        "hidden_size_per_layer_input": 0,
    },
    "ernie4_5_moe": {
        "moe_num_experts": 8,
        "moe_k": TOP_K,
        "moe_intermediate_size": 64,
        "moe_layer_start_index": 0,
    },
    "hunyuan_v1_moe": {
        "num_experts": 8,
        "moe_topk": TOP_K,
        "intermediate_size": 64,
        "moe_intermediate_size": 64,
        "use_mixed_mlp_moe": True,
        "num_shared_expert": 1,
        "use_qk_norm": True,
    },
    "nemotron_h": GROUPED
    | {"layers_block_type": ["moe"], "moe_shared_expert_intermediate_size": 128},
    "phimoe": EIGHT | {"attention_bias": True, "lm_head_bias": True},
    "lfm2_moe": QWEN
    | {"layer_types": ["full_attention"], "num_dense_layers": 0, "routed_scaling_factor": 1.5},
    "granitemoe": EIGHT,
}
# GLM-4.5 with widths of more than one group or block, for models to be quantised.
WIDE_GLM = {"moe_intermediate_size": WIDE, "n_routed_experts": 8, "num_experts_per_tok": TOP_K}
WIDE_GLM |= {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0, "attention_bias": True}


def save_model(folder: Path, family: str, seed: int = 0, **changes: Any) -> Path:
    own = FAMILIES.get(family) or BLOCKS[family] | {"num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(family, **COMMON | own | changes)
    torch.manual_seed(seed)
    _save(transformers.AutoModelForCausalLM.from_config(config), folder)
    # Under the name that its checkpoints have, vLLM runs Phi-MoE by its own code.
    file = folder / "config.json"
    file.write_text(file.read_text().replace("PhimoeForCausalLM", "PhiMoEForCausalLM"))
    return folder


def save_as_published(folder: Path) -> Path:
    """Qwen3.6 itself, whose text model lies beside a vision tower."""
    rope = {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
    text = (
        COMMON | FAMILIES["qwen3_next"] | {"rope_parameters": rope, "moe_intermediate_size": WIDE}
    )
    vision = {"depth": 1, "hidden_size": 64, "num_heads": 2, "out_hidden_size": HIDDEN}
    config = transformers.AutoConfig.for_model(
        "qwen3_5_moe", text_config=text, vision_config=vision
    )
    torch.manual_seed(0)
    return _save(transformers.AutoModelForImageTextToText.from_config(config), folder)


def _save(model: Any, folder: Path) -> Path:
    for name, parameter in model.state_dict().items():
        if "embed" in name:
            parameter.normal_()
        elif name.endswith(("e_score_correction_bias", "expert_bias")):
            parameter.normal_(0, 0.1)
        elif name.endswith("router.scale"):  # Gemma's, which then has logits of unit size
            parameter *= HIDDEN**0.5
        elif "norm" in name or name.endswith(("proj_bias", "router.bias", "per_expert_scale")):
            parameter += torch.randn_like(parameter) / 4
        elif parameter.dim() > 1:
            parameter.normal_(0, parameter.shape[-1] ** -0.5)
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def has_clear_routes(router_logits: list[torch.Tensor], margin: float) -> torch.Tensor:
    """For each token, whether rounding cannot change its experts in any layer."""
    best = torch.stack(router_logits).float().topk(TOP_K + 1).values
    return (best[..., -2] - best[..., -1] > margin).all(dim=0)


def errors(logits: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Each token's, relative to its norm."""
    assert logits.shape == expected.shape
    return (logits.double() - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1)
