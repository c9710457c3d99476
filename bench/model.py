#!/usr/bin/env python3
"""A whole model's greedy tokens a second in transformers' `generate`, without anywarp and with it.

The model has Qwen3.6-35B-A3B's text architecture and random weights, about 70 GB in bf16.
"""

from __future__ import annotations

import statistics
import sys
import time
from typing import Any

import torch
import transformers

import anywarp
from peers import DTYPES, whole_number
from qwen import make_parser, prepare

# Each setting's experts_implementation, and its options for `patch`. On a GPU, `generate` swaps
# transformers' default for batched_mm while it decodes.
SETTINGS: dict[str, tuple[str, dict[str, Any] | None]] = {
    "transformers' default": ("grouped_mm", None),
    'experts_implementation="anywarp"': ("anywarp", None),
    "patch(model)": ("grouped_mm", {}),
    "patch(model, linear=True)": ("grouped_mm", {"linear": True}),
}
WARM_UP_STEPS = 2
LEAST_LAYERS = 4  # every fourth has full attention, and transformers' cache needs one


class Clock:
    """A streamer. `generate` hands it the prompt, and then each token once it is on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def step_seconds(model: Any, prompt: torch.Tensor, steps: int) -> list[float]:
    clock = Clock()
    count = 1 + WARM_UP_STEPS + steps
    mask = torch.ones_like(prompt)
    model.generate(
        prompt, attention_mask=mask, max_new_tokens=count, do_sample=False, streamer=clock
    )
    times = clock.times[1 + WARM_UP_STEPS :]
    return [later - earlier for earlier, later in zip(times, times[1:])]


def apply(model: Any, setting: str) -> None:
    back_end, patch_options = SETTINGS[setting]
    anywarp.unpatch(model)
    model.set_experts_implementation(back_end)
    if patch_options is not None and (report := anywarp.patch(model, **patch_options)).left:
        sys.exit(f"model.py: {report}")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--layers", type=whole_number, default=40)
    parser.add_argument("--batch", type=whole_number, default=1)
    parser.add_argument("--prompt", type=whole_number, default=32, help="its length in tokens")
    parser.add_argument("--steps", type=whole_number, default=16, help="timed in each turn")
    parser.add_argument("--turns", type=whole_number, default=2)
    options = parser.parse_args()
    if options.layers < LEAST_LAYERS:
        parser.error(f"--layers must be {LEAST_LAYERS} or more")
    config = prepare(options, num_hidden_layers=options.layers)
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPES[options.dtype])
        prompt = torch.randint(config.vocab_size, (options.batch, options.prompt))
    model.eval()
    gigabytes = sum(weight.nbytes for weight in model.parameters()) / 1e9
    print(f"{options.layers} layers, {gigabytes:.1f} GB, batch {options.batch}", flush=True)

    seconds: dict[str, list[float]] = {setting: [] for setting in SETTINGS}
    for _ in range(options.turns):
        for setting in SETTINGS:
            apply(model, setting)
            seconds[setting] += step_seconds(model, prompt, options.steps)
    medians = {setting: statistics.median(steps) for setting, steps in seconds.items()}
    before = next(iter(medians.values()))
    print(f"{'':34}{'ms a step':>10}{'tokens/s':>10}{'ratio':>7}")
    for setting, step in medians.items():
        print(f"{setting:34}{1e3 * step:10.2f}{options.batch / step:10.1f}{before / step:7.2f}")


if __name__ == "__main__":
    main()
