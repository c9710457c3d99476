#!/usr/bin/env python3
"""Draws the README's chart of one decoded token, from the JSON of `anywarp bench step` and of
bench/step.py. Exit status: 0 success, 1 figures that cannot be drawn, 2 wrong usage.
"""

from __future__ import annotations

import argparse
import json
import sys
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

DOCS = Path(__file__).parents[1] / "docs"
Json = dict[str, Any]

ONE_TOKEN = {"work": "decode", "tokens": 1}
OUR_RUN = {**ONE_TOKEN, "shards": 1, "constant_weights": True, "launch": "graph", "chain": "all"}
PEERS = {
    "torch": ("PyTorch", "cuBLAS and _grouped_mm"),
    "vllm": ("vLLM", "cuBLAS and fused_experts"),
}

WIDTH, MARGIN = 760, 20
BARS_LEFT, BARS_TOP, LONGEST_BAR = 220, 76, 350
ROW_HEIGHT, BAR_HEIGHT, FOOT_HEIGHT = 46, 24, 58
# The chart has its own background, since a page's theme need not be the browser's.
STYLE = """
text { font: 14px system-ui, Helvetica, Arial, sans-serif; fill: #1f2328 }
.title { font-size: 17px }
.title, .strong { font-weight: 600 }
.note { font-size: 12px; fill: #59636e }
.page { fill: #ffffff; stroke: #d1d9e0 }
.ours { fill: #4493f8 }
.peer { fill: #afb8c1 }
.floor { fill: #1f2328 }
@media (prefers-color-scheme: dark) {
  text, .floor { fill: #f0f6fc }
  .note { fill: #9198a1 }
  .page { fill: #0d1117; stroke: #3d444d }
  .peer { fill: #656c76 }
}
"""


class Bar(NamedTuple):
    kind: str  # its class in STYLE
    name: str
    note: str
    us: float
    floor_us: float


def only_row(document: Json, wanted: Json) -> Json:
    rows: list[Json] = [row for row in document["results"] if wanted.items() <= row.items()]
    if len(rows) != 1:
        raise ValueError(f"{len(rows)} rows have {wanted}, but one must")
    return rows[0]


def check_comparable(step: Json, peers: Json) -> None:
    ours = {**step, "device": step["device"]["name"], "shards": 1}
    for key in "device", "model", "layers", "dtype", "shards":
        if peers[key] != ours[key]:
            raise ValueError(f"{key} is {peers[key]} for the peers, but {ours[key]} for anywarp")


def our_bars(step: Json) -> list[Bar]:
    most = "all but routers and head"
    formats = {
        step["dtype"]: (step["dtype"], "unquantised"),
        "fp8": ("FP8", most),
        "int4-g128": ("int4", most if step["quantise"] == "all" else "routed experts only"),
    }
    bars = []
    for key, (name, note) in formats.items():
        row = only_row(step, {**OUR_RUN, "format": key})
        if not row["correct"]:
            raise ValueError(f"anywarp's result in {key} was wrong")
        bars.append(Bar("ours", f"anywarp, {name}", note, row["us"], row["floor_us"]))
    return bars


def peer_bars(peers: Json, floor_us: float) -> list[Bar]:
    entries = only_row(peers, ONE_TOKEN)["layers"]
    bars = []
    for key, (name, note) in PEERS.items():
        if entry := entries.get(key):
            if not entry["agrees"]:
                raise ValueError(f"{name}'s result differed from anywarp's")
            if not entry["captured"]:
                raise ValueError(f"{name} was not timed in a graph, as anywarp was")
            bars.append(Bar("peer", f"{name}, {peers['dtype']}", note, entry["us"], floor_us))
    if not bars:
        raise ValueError("no peer was timed")
    return bars


def text(kind: str, x: float, y: float, words: str) -> str:
    return f'<text class="{kind}" x="{x:.1f}" y="{y:.1f}">{escape(words)}</text>'


def box(kind: str, x: float, y: float, width: float, height: float, radius: float = 0) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect class="{kind}" {place} rx="{radius}"/>'


def draw_bar(bar: Bar, top: float, pixels_per_us: float) -> list[str]:
    length, floor = bar.us * pixels_per_us, bar.floor_us * pixels_per_us
    right = BARS_LEFT + max(length, floor) + 10
    weight = "strong" if bar.kind == "ours" else "plain"
    ratio = f"{bar.us / bar.floor_us:.2f} times its floor of {bar.floor_us / 1000:.2f}"
    return [
        text(weight, MARGIN, top + 10, bar.name),
        text("note", MARGIN, top + 25, bar.note),
        box(bar.kind, BARS_LEFT, top, length, BAR_HEIGHT, radius=2),
        box("floor", BARS_LEFT + floor - 1, top - 4, 2, BAR_HEIGHT + 8),
        text(weight, right, top + 10, f"{bar.us / 1000:.2f} ms"),
        text("note", right, top + 25, ratio),
    ]


def draw(step: Json, peers: Json) -> str:
    check_comparable(step, peers)
    ours = our_bars(step)
    bars = peer_bars(peers, floor_us=ours[0].floor_us) + ours
    pixels_per_us = LONGEST_BAR / max(max(bar.us, bar.floor_us) for bar in bars)
    foot = BARS_TOP + len(bars) * ROW_HEIGHT
    height = foot + FOOT_HEIGHT
    title = f"The matrix work of one decoded token on {step['device']['name']}"
    setting = f"{step['model']}, {step['layers']} layers, one sequence, in a CUDA graph."
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"'
        f' viewBox="0 0 {WIDTH} {height}" role="img">',
        f"<title>{escape(title)}</title>",
        f"<style>{STYLE}</style>",
        box("page", 0.5, 0.5, WIDTH - 1, height - 1, radius=6),
        text("title", MARGIN, 32, title),
        text("note", MARGIN, 51, f"{setting} Shorter is better."),
    ]
    for index, bar in enumerate(bars):
        lines += draw_bar(bar, BARS_TOP + index * ROW_HEIGHT, pixels_per_us)
    lines += [
        box("floor", MARGIN, foot + 6, 2, 16),
        text("note", MARGIN + 10, foot + 18, "The floor: the time to just read as many bytes."),
        text(
            "note",
            MARGIN,
            foot + 38,
            "Attention, norms and the delta rule are left out. Our weights are marked constant.",
        ),
        "</svg>\n",
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", type=Path, default=DOCS / "figures/step.json")
    parser.add_argument("--peers", type=Path, default=DOCS / "figures/step-peers.json")
    parser.add_argument("--output", type=Path, default=DOCS / "step.svg")
    options = parser.parse_args()
    try:
        step, peers = (json.loads(path.read_bytes()) for path in (options.step, options.peers))
        options.output.write_text(draw(step, peers), encoding="utf-8")
    except (OSError, ValueError) as error:
        sys.exit(f"chart: {error}")
    except (KeyError, TypeError) as error:
        sys.exit(f"chart: the files are not the JSON of the two step benchmarks ({error!r})")


if __name__ == "__main__":
    main()
