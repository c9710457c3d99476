"""Fits the cost model's numbers in src/dispatch/cards.c to an NVIDIA card's times, and prints them.

It times every kernel on a grid of shapes with `anywarp bench`, or reads saved reports of that
command, and minimises the squared error of the logarithm of time. The costs come from the library's
own functions, through the program that this builds:

    cmake --build build --target anywarp cost_model

It changes no file. It does not fit the pacing, cuBLAS's bounds, or a number that no timed call
depends on. Nearer times need not rank the kernels better, so it also shows what their choice loses.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]
Report = dict[str, Any]

TOKENS = "--tokens 1,2,4,8,16,32,64,256,1024,4096"
LAYERS = "--shape 256,2048 --shape 2048,4096 --shape 12288,2048 --shape 4096,14336"
GRID = [
    *(f"gemm --no-vendor {TOKENS} {LAYERS} --format {name}" for name in ("16bit", "fp8", "int4")),
    "gemm --no-vendor --class unaligned,transposed,fp32,fp32-rest,batched",
    f"moe {TOKENS} --format 16bit,fp8,int4",
    f"moe {TOKENS} --format 16bit,fp8,int4 --shape mixtral-8x7b --shape qwen3-30b-a3b",
]
# Of a result, in the order in which cost_model.c reads them.
SIZES = {
    "gemm": ["m", "n", "k", "batch"],
    "moe": ["tokens", "hidden", "width", "experts", "top_k", "shared_width"],
}

# Moving a number by a factor counts as one time that is off by this power of the factor. That keeps
# numbers which the times cannot tell apart near their old values.
ANCHOR = 0.02
PROBE = 1e-4  # the step of a derivative, in a number's logarithm
MOST_STEPS = 100


class Refused(Exception):
    """What is wrong with the input, for the user."""


class Timing(NamedTuple):
    kernel: str
    call: str
    us: float


class Model(NamedTuple):
    names: list[str]
    values: Vector
    costs: Callable[[Vector], Vector]


def measure(anywarp: Path, device: str, folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for number, options in enumerate(GRID):
        words = f"bench {options} --kernel all --tuning none --json --device".split()
        print("anywarp", *words, device, file=sys.stderr)
        result = subprocess.run([anywarp, *words, device], stdout=subprocess.PIPE, check=False)
        if result.returncode != 0:
            raise Refused(f"anywarp bench ended with status {result.returncode}")
        paths.append(folder / f"{number}.json")
        paths[-1].write_bytes(result.stdout)
    return paths


def timings_in(report: Report) -> list[Timing]:
    if report["schema"] != 1 or report["suite"] not in SIZES:
        raise Refused("it is not from anywarp bench moe or gemm, in schema 1")
    if not report["device"]["name"].startswith("NVIDIA"):
        raise Refused(f"the table is for NVIDIA's cards, not for {report['device']['name']}")
    if report.get("routing", "uniform") != "uniform":
        raise Refused("the cost model assumes uniform routes")
    timings = []
    for result in report["results"]:
        if result["us"] and result["correct"] is not False:
            words = [result["op"], (report | result)["dtype"], result["format"]]
            words += [str(int(result[size])) for size in SIZES[report["suite"]]]
            timings.append(Timing(result["kernel"], " ".join(words), float(result["us"])))
    return timings


def read_reports(paths: Sequence[Path]) -> tuple[str, int, list[Timing]]:
    """The card's name, its multiprocessors, and the times that were not of wrong results."""
    cards = set()
    timings = []
    for path in paths:
        try:
            report = json.loads(path.read_text())
            timings += timings_in(report)
            cards.add((report["device"]["name"], report["device"]["processors"]))
        except (KeyError, TypeError, ValueError) as error:
            raise Refused(f"{path} is no report of kernels' times: {error!r}") from None
        except Refused as error:
            raise Refused(f"{path}: {error}") from None
    if len(cards) > 1:
        raise Refused(f"the reports are from several cards: {sorted(cards)}")
    name, processors = cards.pop()
    return name, processors, timings


@contextmanager
def open_model(program: Path, processors: int, timings: Sequence[Timing]) -> Iterator[Model]:
    pipe = subprocess.PIPE
    child = subprocess.Popen([program], stdin=pipe, stdout=pipe, text=True)

    def ask(text: str) -> list[str]:
        assert child.stdin
        assert child.stdout
        with suppress(BrokenPipeError):
            child.stdin.write(text)
            child.stdin.flush()
        line: str = child.stdout.readline()
        if not line:
            raise Refused(f"{program} gave no costs")
        return line.split()

    unsent = [f"{processors} {len(timings)}", *(f"{t.kernel} {t.call}" for t in timings)]

    def costs(values: Vector) -> Vector:
        lines = [*unsent, " ".join(map(repr, values.tolist()))]
        unsent.clear()
        return np.array(ask("\n".join(lines) + "\n"), dtype=np.float64)

    try:
        yield Model(ask(""), np.array(ask(""), dtype=np.float64), costs)
    finally:
        child.communicate()


def least_squares(errors: Callable[[Vector], Vector], count: int) -> Vector:
    """Levenberg-Marquardt from zero. What no error depends on stays exactly zero."""

    def loss(at: Vector, found: Vector) -> float:
        return float(found @ found + ANCHOR**2 * (at @ at))

    at, identity, damping = np.zeros(count), np.eye(count), 1.0
    now = errors(at)
    for _ in range(MOST_STEPS):
        slopes = np.array([(errors(at + PROBE * unit) - now) / PROBE for unit in identity])
        gradient = slopes @ now + ANCHOR**2 * at
        while damping < 1e6:
            curvature = slopes @ slopes.T + (ANCHOR**2 + damping) * identity
            # A long step could put a term below a maximum, from where no slope leads back.
            tried = at - np.clip(np.linalg.solve(curvature, gradient), -0.25, 0.25)
            then = errors(tried)
            if loss(tried, then) < loss(at, now):
                break
            damping *= 4
        else:
            break
        settled = loss(tried, then) > 0.9999 * loss(at, now)
        at, now, damping = tried, then, damping / 4
        if settled:
            break
    return at


def choices_over_best(timings: Sequence[Timing], costs: Vector) -> Vector:
    """For each call, the time of the cheapest kernel over that of the fastest."""
    calls: dict[str, list[tuple[float, float]]] = {}
    for timing, cost in zip(timings, costs):
        if np.isfinite(cost) and timing.us > 0:
            calls.setdefault(timing.call, []).append((cost, timing.us))
    return np.array([min(own)[1] / min(us for _, us in own) for own in calls.values()])


def fit(model: Model, timings: Sequence[Timing], only: str) -> list[str]:
    """The lines to print."""
    free = np.array([only in name for name in model.names])
    if not free.any():
        raise Refused(f"--only: no number's name has {only!r} in it")
    times = np.array([timing.us for timing in timings])
    kept = np.isfinite(model.costs(model.values)) & (times > 0)
    if not kept.any():
        raise Refused("the reports hold no time of one of our GPU kernels")

    def costs(shifts: Vector) -> Vector:
        return model.costs(model.values * np.exp(shifts * free))

    def errors(shifts: Vector) -> Vector:
        found: Vector = np.log(costs(shifts)[kept] / times[kept])
        return found

    shifts = least_squares(errors, len(model.names))
    before, after = errors(0 * shifts), errors(shifts)
    kernels = np.array([timing.kernel for timing in timings])[kept]
    lines = [f"{kept.sum()} times, and {(~kept).sum()} left out: the vendor's, or refused here", ""]
    lines.append(f"{'RMS of log(cost / time)':<28}{'times':>6}{'before':>8}{'after':>8}")
    for kernel in [*sorted(set(kernels)), "all"]:
        own = (kernels == kernel) | (kernel == "all")
        figures = "".join(f"{np.sqrt(np.mean(e[own] ** 2)):8.3f}" for e in (before, after))
        lines.append(f"{kernel:<28}{own.sum():6}{figures}")
    losses = [choices_over_best(timings, costs(own)) for own in (0 * shifts, shifts)]
    lines += ["", f"{'Chosen over fastest':<34}{'before':>8}{'after':>8}"]
    for name, summary in (("mean", np.mean), ("worst", np.max)):
        lines.append(f"{name:<34}" + "".join(f"{summary(own):8.3f}" for own in losses))
    lines += ["", f"{'In AW_H100_COSTS':<50}{'old':>11}{'new':>11}"]
    for name, old, shift in zip(model.names, model.values, shifts):
        new = f"{old * np.exp(shift):.4g}" if shift else "-"
        lines.append(f"{name:<50}{old:11.4g}{new:>11}")
    return [*lines, "", "A dash marks a number that is held, or that these times say nothing of."]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("reports", nargs="*", type=Path, help="of anywarp bench --json; or none")
    parser.add_argument("--build", type=Path, default=Path("build"), help="default: build")
    parser.add_argument("--device", default="gpu", help="to time without reports; default: gpu")
    parser.add_argument("--only", default="", help="fit only the numbers with this in their names")
    options = parser.parse_args()
    build = options.build.resolve()
    try:
        if not (build / "cost_model").is_file():
            raise Refused(f"first run: cmake --build {options.build} --target anywarp cost_model")
        paths = options.reports or measure(build / "anywarp", options.device, build / "fit_costs")
        card, processors, timings = read_reports(paths)
        with open_model(build / "cost_model", processors, timings) as model:
            print(card, *fit(model, timings, options.only), sep="\n")
    except (OSError, Refused) as error:
        sys.exit(f"fit_costs: {error}")


if __name__ == "__main__":
    main()
