"""The batch-invariant switch. tests/kernels/invariance_test.c has the kernels' own cases."""

import os
import subprocess
import sys

import pytest
import torch

import anywarp
from anywarp.integrations import fused


def test_only_a_bool_sets_the_mode() -> None:
    with pytest.raises(TypeError, match="mode must be a bool, not str"):
        anywarp.set_batch_invariant("no")  # type: ignore[arg-type]
    assert not anywarp.is_batch_invariant()


def test_the_variable_is_the_default() -> None:
    script = """
import os, pytest, anywarp
with pytest.raises(ValueError, match="ANYWARP_BATCH_INVARIANT is 'yes'"):
    anywarp.is_batch_invariant()
os.environ["ANYWARP_BATCH_INVARIANT"] = "1"
assert anywarp.is_batch_invariant()
anywarp.set_batch_invariant(False)
assert not anywarp.is_batch_invariant()
"""
    env = os.environ | {"ANYWARP_BATCH_INVARIANT": "yes"}
    assert subprocess.run([sys.executable, "-c", script], env=env, check=False).returncode == 0


@pytest.mark.usefixtures("invariant")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_token_has_the_same_bits_in_any_batch(device: str, dtype: torch.dtype) -> None:
    def drawn(*shape: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(sum(shape))
        values = torch.randn(shape, generator=generator) / shape[-1] ** 0.5
        return values.to("cpu" if device == "cpu" else "cuda", dtype)

    x, weight = 32 * drawn(100, 1024), drawn(2048, 1024)
    block = anywarp.MoE(drawn(4, 1024), drawn(4, 256, 1024), drawn(4, 1024, 128), 2)
    with torch.no_grad():
        # The integrations' product would otherwise give many tokens to cuBLAS.
        for call in (block, lambda tokens: fused.linears(tokens, [weight])[0]):
            whole = call(x)
            for size in (1, 16, 20):
                assert torch.equal(torch.cat([call(part) for part in x.split(size)]), whole)
