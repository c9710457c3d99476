"""The models of the real engines, each with texts and what transformers makes of them in fp32."""

import contextlib
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fp4_models
import fp8_models
import quantised
import torch
import transformers
from safetensors.torch import save_file
from saved import (
    BATCHES,
    BLOCKS,
    COMMON,
    HIDDEN,
    PROMPT,
    TOP_K,
    VOCABULARY,
    WIDE,
    WIDE_GLM,
    errors,
    has_clear_routes,
    save_model,
)

STEPS, RANK = 3, 8
MARGIN = 0.08  # between router logits of about unit size, which bf16 moves by 0.01
JUMP = 0.03  # of a token's logits
# The experts of Qwen3.6-35B-A3B and of gpt-oss-20b.
QWEN = {
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "moe_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
GPT_OSS = {"hidden_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8}
GPT_OSS |= {"num_local_experts": 32, "num_experts_per_tok": 4, "intermediate_size": 2880}
LAYERS = 4
UNQUANTISED = ["lm_head", *(f"model.layers.{layer}.mlp.gate" for layer in range(LAYERS))]
FULL_SIZE = {
    "full-int4": ("qwen3_moe", quantised.GPTQ | {"modules_in_block_to_quantize": ["mlp.experts"]}),
    "full-nvfp4": ("qwen3_moe", fp4_models.CONFIGS["modelopt"] | {"ignore": UNQUANTISED}),
    "full-fp8": ("qwen3_moe", fp8_models.FP8 | {"ignored_layers": UNQUANTISED}),
    "full-mxfp4": ("gpt_oss", fp4_models.CONFIGS["mxfp4"]),
}
QUANTISED: dict[str, Callable[[Path, Path], Path]] = {
    "gptq": functools.partial(quantised.quantise, format="gptq", linears=("shared_expert",)),
    "gptq8": functools.partial(quantised.quantise, format="gptq8", linears=("shared_expert",)),
    "nvfp4": functools.partial(fp4_models.quantise, format="modelopt", linears=True),
    "fp8-block": functools.partial(fp8_models.quantise, format="block"),
    "fp8-channel": functools.partial(fp8_models.quantise, format="dynamic"),
    # Beside an FP8 shared expert, its static scales would go unused.
    "fp8-tensor": functools.partial(fp8_models.quantise, format="modelopt", shared=False),
}


def draw_texts(count: int) -> torch.Tensor:
    texts = torch.randint(3, VOCABULARY, (count, PROMPT + STEPS))
    texts[:, PROMPT:] = texts[:, -1:]
    return texts


def logits_and_ranks(model: Any, texts: torch.Tensor) -> tuple[Any, list[torch.Tensor]]:
    """Each layer's router chooses by its ranks, which change no faster than its logits."""
    ranks = []

    def note(router: Any, arguments: tuple[Any, ...]) -> None:
        logits = arguments[0].flatten(0, -2) @ router.weight.T
        bias = getattr(router, "e_score_correction_bias", None)
        ranks.append(logits if bias is None else 4 * (logits.sigmoid() + bias))

    with contextlib.ExitStack() as hooks:
        for layer in model.model.layers:
            hooks.enter_context(layer.mlp.gate.register_forward_pre_hook(note))
        return model(texts, use_cache=False).logits, ranks


def add_reference(folder: Path, model: Any) -> None:
    """Finds texts in which no token's route is a near tie, and notes what they should give."""
    found: list[tuple[torch.Tensor, ...]] = []
    while len(found) < max(BATCHES):
        texts = draw_texts(32)
        logits, ranks = logits_and_ranks(model, texts)
        clear = has_clear_routes(ranks, MARGIN).view(texts.shape).all(dim=1)
        routes = torch.stack(ranks, dim=1).topk(TOP_K).indices.unflatten(0, texts.shape)
        found += zip(texts[clear], logits[clear, PROMPT - 1 :], routes[clear])
    folder.mkdir(exist_ok=True)
    parts = zip(("texts", "logits", "routes"), map(torch.stack, zip(*found)))
    torch.save(dict(parts), folder / "reference.pt")


def add_clear_tokens(folder: Path, model: Any) -> None:
    """Notes the tokens whose logits do not jump when the router's move by more than bf16 moves
    them. With one layer, a token's routes bear on no other token."""
    texts = draw_texts(max(BATCHES))
    names = ("gate.weight", "router.weight", "router.proj.weight")
    (router,) = (weight for name, weight in model.named_parameters() if name.endswith(names))
    exact, loaded = model(texts, use_cache=False).logits, router.clone()
    clear = torch.ones(texts.shape, dtype=torch.bool)
    for step in torch.randn(8, *router.shape) * loaded.std() * MARGIN / 4:
        for sign in (1, -1):
            router.copy_(loaded + sign * step)
            clear &= errors(model(texts, use_cache=False).logits, exact) < JUMP
    reference = {"texts": texts, "logits": exact[:, PROMPT - 1 :], "clear": clear[:, PROMPT - 1 :]}
    torch.save(reference, folder / "reference.pt")


def add_adapter(folder: Path, model: Any) -> None:
    """Saves it as PEFT does, and merges it into the model."""
    targets, tensors = ["q_proj", "o_proj"], {}
    for name, layer in model.named_modules():
        if name.rpartition(".")[2] in targets:
            a, b = torch.randn(RANK, HIDDEN).bfloat16(), torch.randn(HIDDEN, RANK).bfloat16()
            tensors[f"base_model.model.{name}.lora_A.weight"] = a / 16
            tensors[f"base_model.model.{name}.lora_B.weight"] = b / 4
            layer.weight += b.float() @ a.float() / 64
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def _exact(folder: Path) -> Any:
    place = folder / "exact" if (folder / "exact").exists() else folder
    return transformers.AutoModelForCausalLM.from_pretrained(place, dtype=torch.float32)


def _save_config(folder: Path, family: str, quantization: dict[str, Any]) -> None:
    """For dummy weights."""
    sizes, name = (GPT_OSS, "GptOss") if family == "gpt_oss" else (QWEN, "Qwen3Moe")
    own = {
        "num_hidden_layers": LAYERS,
        "architectures": [f"{name}ForCausalLM"],
        "dtype": "bfloat16",
    }
    config = transformers.AutoConfig.for_model(family, **COMMON | sizes | own)
    config.quantization_config = quantization
    config.save_pretrained(folder)
    torch.save({"texts": draw_texts(max(BATCHES))}, folder / "reference.pt")


@torch.no_grad()
def save(name: str, folder: Path, seed: int = 0) -> None:
    """The same in every process."""
    source = folder / "source"
    if name in FULL_SIZE:
        _save_config(folder, *FULL_SIZE[name])
    elif name in BLOCKS:
        add_clear_tokens(folder, _exact(save_model(folder, name)))
    elif name == "mxfp4":  # as in gpt-oss, the widths are no multiples of 128
        save_model(source, "gpt_oss", hidden_size=320, intermediate_size=192)
        add_clear_tokens(folder, _exact(fp4_models.quantise(source, folder, name)))
    elif name in QUANTISED:
        save_model(source, "glm4_moe", **WIDE_GLM, num_hidden_layers=2)
        add_reference(folder, _exact(QUANTISED[name](source, folder)))
    elif name == "int4":
        save_model(source, "qwen3_next", seed, moe_intermediate_size=WIDE)
        add_reference(folder, _exact(quantised.quantise(source, folder, "gptq", seed)))
    else:
        model = _exact(save_model(folder, name, seed))
        add_reference(folder, model)
        if name == "qwen3_moe":
            add_adapter(folder / "adapter", model)
            add_reference(folder / "adapted", model)
