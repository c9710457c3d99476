"""The small call with which an integration compares anywarp with its host's own code."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from anywarp._moe import route
from anywarp._options import Routing

CANDIDATES = 64  # for each token with clear routes
SAMPLED_WEIGHTS = 1 << 16
CLAMP_SCALE = 8  # of a token whose products show the clamps that some models have at 7 to 10
# Relative to a token's norm. Hosts round each step, and may use TF32. A GELU in place of SiLU
# differs by 0.1.
TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 5e-3, torch.float32: 5e-3}


def _row_norm(weight: Tensor) -> float:
    columns = weight.shape[-1]
    sample = weight.detach()[(0,) * (weight.dim() - 2)][: max(1, SAMPLED_WEIGHTS // columns)]
    # A host may replace `mean`, as vLLM does in its batch-invariant mode.
    return float(sample.float().norm() / len(sample) ** 0.5)


@functools.lru_cache(4)
def _normal(count: int, columns: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False):
        return torch.randn(count, columns, generator=generator, dtype=torch.float32, device="cpu")


def probe_tokens(weight: Tensor, count: int = 4) -> Tensor:
    """Tokens [count, K] whose products with the weight [..., K] are of about unit size.

    Near zero all activations look alike, and an engine's dummy weights are tiny. The caller's
    random numbers are left alone.
    """
    tokens, size = _normal(count, weight.shape[-1]).to(weight.device), _row_norm(weight)
    return (tokens / (size if size > 0 else 1)).to(weight.dtype)


def clear_tokens(router: Tensor, top_k: int, like_weight: Tensor, count: int = 4) -> Tensor:
    """Such tokens for `like_weight`, whose routes stay the same if the logits are rounded.

    They are smaller if the router's weights are larger, or that rounding would move the result.
    """
    tokens = probe_tokens(
        max(like_weight, router.to(like_weight), key=_row_norm), CANDIDATES * count
    )
    if not 0 < top_k < router.shape[0]:
        return tokens[:count]
    logits = tokens.float() @ router.detach().to(tokens.device).float().T
    best = logits.topk(top_k + 1).values
    margins = (best[:, -2] - best[:, -1]) / best[:, -2:].abs().amax(dim=1)
    return tokens[margins.nan_to_num(0).topk(count).indices]


def steady_tokens(logits: Tensor, top_k: int, renormalize: bool, routing: Routing) -> Tensor:
    """A mask of the tokens that are in no near tie: their routes outlast a nudge either way."""
    nudge = 1e-3 * _normal(*logits.shape).to(logits.device)
    results = []
    for nudged in (logits - nudge, logits + nudge):
        weights, ids = route(nudged, top_k, renormalize=renormalize, routing=routing)
        results.append(torch.zeros_like(logits).scatter(1, ids.long(), weights))
    return torch.isclose(results[0], results[1], rtol=0.02, atol=0).all(dim=1)


def probe_routes(x: Tensor, held: Tensor, experts: int, top_k: int) -> tuple[Tensor, Tensor]:
    """Unequal weights, and ids of which each token's first is among those `held` on this rank."""
    tokens = torch.arange(len(x), device="cpu")
    ids = (held.cpu()[tokens % len(held), None] + torch.arange(top_k, device="cpu")) % experts
    weights = torch.linspace(1, 0.5, top_k, dtype=torch.float32, device=x.device)
    return weights.repeat(len(x), 1), ids.to(x.device, torch.int32)


def why_different(ours: Tensor, theirs: object, tolerance: float | None = None) -> str | None:
    """The reason not to take the host's place, or None if the two results agree."""
    if not isinstance(theirs, Tensor):
        return f"its own code gives a {type(theirs).__name__}, not a tensor"
    if (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
        return (
            f"its own code gives {theirs.dtype} {list(theirs.shape)} in a trial call, "
            f"not {ours.dtype} {list(ours.shape)}"
        )
    mine, other = ours.detach().double(), theirs.detach().double()
    sizes = other.norm(dim=-1)
    if not (sizes.isfinite().all() and sizes.any()):
        return "a trial call of its own code gives zeros, or is not finite, and so shows nothing"
    # An expert-parallel rank gives zeros for a token whose experts are all elsewhere.
    error = ((mine - other).norm(dim=-1) / sizes.clamp(min=1e-300)).max()
    if error <= (tolerance or TOLERANCES[ours.dtype]):
        return None
    return "it computes something else than anywarp does, as a trial call shows"
