"""The manual: its links lead somewhere, and its first examples work as written."""

import os
import re
import subprocess
from pathlib import Path
from typing import Any

import pytest

from program import LIBRARY, has_sanitizer

ROOT = Path(__file__).parents[3]
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def prose_of(page: Path) -> str:
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page: Path) -> set[str]:
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page: Path) -> list[str]:
    return [link for link in re.findall(r"\]\(([^)]*)\)", prose_of(page)) if "://" not in link]


def broken_links(page: Path) -> list[str]:
    def resolves(link: str) -> bool:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    return [link for link in links_of(page) if not resolves(link)]


def examples_in(language: str, page: Path = README) -> list[str]:
    blocks = FENCED.findall(page.read_text(encoding="utf-8"))
    return [code for own, code in blocks if own == language]


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_links_resolve(page: Path) -> None:
    assert broken_links(page) == []


def test_a_missing_page_or_heading_is_found(tmp_path: Path) -> None:
    page = tmp_path / "page.md"
    page.write_text(
        "## `a.py`, B\n```sh\n# comment\n```\n"
        "[1](#apy-b) [2](page.md#apy-b) [3](#comment) [4](page.md#b) ![5](chart.svg)\n"
    )
    assert broken_links(page) == ["#comment", "page.md#b", "chart.svg"]


def test_the_readme_links_to_every_page() -> None:
    assert {f"docs/{page.name}" for page in PAGES} <= set(links_of(README))


def test_the_c_example(tmp_path: Path) -> None:
    if has_sanitizer():
        pytest.skip("the library needs its sanitizer's runtime")
    (source,) = examples_in("c", ROOT / "docs/api.md")
    (tmp_path / "first.c").write_text(source)
    (tmp_path / "include").symlink_to(ROOT / "include")
    (tmp_path / "build").symlink_to(LIBRARY.parent)
    command = 'cc first.c -Iinclude -Lbuild -lanywarp -Wl,-rpath,"$PWD/build" -o first && ./first'
    environment = {name: value for name, value in os.environ.items() if name != "ANYWARP_LOG"}
    result = subprocess.run(
        ["sh", "-c", command],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert f"/* {result.stdout.strip()} */" in source
    assert result.stdout == "5.28 -5.28\n"


def test_the_python_examples() -> None:
    import torch

    from tensors import assert_near, exact, experts

    torch.manual_seed(1)
    names: dict[str, Any] = {}
    for code in examples_in("python"):
        exec(code, names)
    x = names["x"]
    largest, ids = (exact(x) @ exact(names["router"]).T).topk(4)
    routes = largest.softmax(dim=1), ids
    assert_near(names["y"], experts(x, names["w1"], names["w2"], *routes))
    rounded = [names[name].dequantize(torch.float64) for name in ("q1", "q2")]
    assert_near(names["y_int4"], experts(x, *rounded, *routes))
