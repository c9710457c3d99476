"""What the probe asks of Python. Arguments: a question, then the SDK's folders of packages.

It writes [answer, text, details] as JSON, and must run on an SDK's old interpreter.
"""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import json
import os
import re
import sys
from typing import Any

NAMED = ("matmul", "linear", "gemv", "linear_allreduce")
GROUPED = re.compile("batch|group|expert|moe", re.IGNORECASE)


def ask_interpreter() -> tuple[str, str, dict[str, Any]]:
    version = sys.version.split()[0]
    return "ok", f"{version}, {sys.executable}", {"version": version, "file": sys.executable}


def ask_torch() -> tuple[str, str, dict[str, Any]]:
    if not is_installed("torch"):
        return "absent", "this interpreter has no package named torch", {}
    torch = importlib.import_module("torch")
    cuda = torch.version.cuda
    # Without a GPU the public function answers with an empty list, whatever the build holds.
    flags = getattr(getattr(torch, "_C", None), "_cuda_getArchFlags", lambda: None)()
    architectures = list(torch.cuda.get_arch_list()) or (flags or "").split()
    details = {"version": str(torch.__version__), "cuda": cuda, "architectures": architectures}
    text = f"{torch.__version__}, " + (f"CUDA {cuda}" if cuda else "built without CUDA")
    if architectures:
        text += ", built for " + " ".join(architectures)
    if not torch.cuda.is_available():
        return "ok", text + "; it sees no GPU", {**details, "device": None, "capability": None}
    index = int(os.environ["ANYWARP_PROBE_DEVICE"])
    name = torch.cuda.get_device_name(index)
    capability = ".".join(map(str, torch.cuda.get_device_capability(index)))
    text += f"; it sees {name}, capability {capability}"
    return "ok", text, {**details, "device": name, "capability": capability}


def signature_of(name: str, function: Any) -> str:
    try:
        return str(inspect.signature(function))
    except (TypeError, ValueError):
        # pybind11 writes the signature as the first line of the documentation.
        first = str(getattr(function, "__doc__", "")).strip().split("\n")[0]
        return first[len(name) :] if first.startswith(name + "(") else " has no signature"


def ask_ixformer() -> tuple[str, str, dict[str, Any]]:
    if not is_installed("ixformer"):
        return "absent", "this interpreter has no package named ixformer", {}
    package = importlib.import_module("ixformer")
    functions = {}
    for prefix, module in (("", package), ("functions.", getattr(package, "functions", None))):
        for name in dir(module):
            member = None if name.startswith("_") else getattr(module, name, None)
            if callable(member) and name not in functions:
                functions[prefix + name] = signature_of(name, member)
    grouped = [name for name in functions if GROUPED.search(name)]
    lines = []
    for name in NAMED:
        found = [key for key in (name, "functions." + name) if key in functions]
        lines.append(found[0] + functions[found[0]] if found else name + " is absent")
    lines += [name + functions[name] for name in grouped]
    version = str(getattr(package, "__version__", "no version"))
    text = (
        f"{version}; {len(functions)} functions, {len(grouped)} named batch, group, expert or moe"
    )
    return "ok", text, {"version": version, "functions": functions, "lines": lines}


def ask_cutlass() -> tuple[str, str, dict[str, Any]]:
    metadata = importlib.import_module("importlib.metadata")
    names = ((each.metadata.get("Name") or "", each) for each in metadata.distributions())
    found = {name: each.version for name, each in names if "cutlass" in name.lower()}
    if not found:
        return "absent", "no installed package has cutlass in its name", {}
    return "ok", ", ".join(f"{name} {found[name]}" for name in sorted(found)), {"packages": found}


def is_installed(name: str) -> bool:
    """A mere folder of that name would pass for a namespace package."""
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin is not None


def main() -> None:
    # Whatever an import prints goes to stderr.
    reply = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.path[:] = [folder for folder in sys.path if folder] + sys.argv[2:]
    try:
        result = globals()["ask_" + sys.argv[1]]()
    except Exception as error:
        result = "failed", f"{type(error).__name__}: {error}", {}
    reply.write(json.dumps(result, ensure_ascii=False).encode(errors="replace"))
    reply.close()
    os._exit(0)  # a GPU library's destructors may hang or crash


main()
