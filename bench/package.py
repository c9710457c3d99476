"""Imports the checkout's Python package, with the compiled part of a chosen build."""

from __future__ import annotations

import argparse
import ctypes
import importlib
import sys
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parents[1]


def add_library_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--library", type=Path, default=ROOT / "build/libanywarp.so", help="the library to time"
    )


def import_anywarp(library: Path) -> ModuleType:
    """The extension comes from the library's build folder, or else from build/ or an install."""
    program = Path(sys.argv[0]).stem
    if not library.is_file():
        sys.exit(f"{program}: {library} is missing: run make, or give --library")
    sys.path[:0] = [str(folder / "python") for folder in (ROOT, library.parent, ROOT / "build")]
    try:
        # The loader then gives the extension this library, in place of the copy beside it.
        ctypes.CDLL(str(library.resolve()))
        return importlib.import_module("anywarp")
    except (ImportError, OSError) as error:
        sys.exit(f"{program}: {error}; make builds the package where it finds Python's headers")
