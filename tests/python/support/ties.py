"""Ties in a model's own routing, which `torch.topk` may break in any way."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class LowestIdWins(TorchFunctionMode):
    """Breaks them as anywarp does, and notes how near each token came to one."""

    def __init__(self) -> None:
        super().__init__()
        self._margins: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in (torch.topk, torch.Tensor.topk):
            return func(*args, **kwargs)
        k = kwargs["k"] if "k" in kwargs else args[1]
        values, ids = args[0].sort(dim=-1, descending=True, stable=True)
        if values.dim() == 2 and k < values.shape[1]:  # or else it ranks within groups
            self._margins.append((values[:, k - 1].float() - values[:, k].float()).cpu())
        return torch.return_types.topk((values[..., :k], ids[..., :k]))

    def margins(self, tokens: int) -> torch.Tensor:
        """For each token, the least gap between what was chosen and what was not."""
        return torch.stack([torch.full((tokens,), torch.inf), *self._margins]).amin(dim=0)


class RoundedLogits(TorchFunctionMode):
    """Makes a wider copy of a block round its router's logits as the narrow one does."""

    def __init__(self, weight: torch.Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self._weight, self._dtype = weight, dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_logits = func is torch.nn.functional.linear and args[1] is self._weight
        return result.to(self._dtype).to(result.dtype) if is_logits else result
