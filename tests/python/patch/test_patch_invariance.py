"""A patched model in the batch-invariant mode."""

import pytest
import torch

import anywarp
import replayed
from families import PATCHED_FAMILIES
from patched import model_and_reference

pytestmark = pytest.mark.filterwarnings("error:anywarp")
graphs = replayed.graphs


def test_a_graph_of_the_other_mode_is_not_replayed(graphs, request):
    pair = graphs.pair(PATCHED_FAMILIES[0])
    anywarp.patch(pair[0], graph=True)
    graphs.assert_alike(*pair, 4)
    graphs.assert_alike(*pair, 4)
    assert graphs.captures == 1
    request.getfixturevalue("invariant")
    graphs.assert_alike(*pair, 4)
    assert graphs.captures == 2


@pytest.mark.usefixtures("invariant")
def test_a_block_keeps_its_bits_or_says_why_not():
    model, _ = model_and_reference("qwen2_moe")
    anywarp.patch(model, linear=True)
    block = model.model.layers[0].mlp.requires_grad_(True)
    x = torch.randn(33, 1, model.config.hidden_size, dtype=model.dtype)
    with torch.no_grad():
        assert torch.equal(block(x[:1]), block(x)[:1])
    with torch.enable_grad(), pytest.warns(UserWarning, match="is not batch-invariant"):
        assert block(x).requires_grad
