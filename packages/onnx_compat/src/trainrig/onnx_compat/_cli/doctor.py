"""`trainrig-onnx doctor`: the installed versions, and the patches that tf2onnx needs."""

import importlib.metadata
import platform
import sys
from typing import Any

from .._patch.fixes import FIXES

_DISTRIBUTIONS = (
    "trainrig-onnx-compat",
    "keras",
    "tensorflow",
    "tf2onnx",
    "onnx",
    "onnxruntime",
    "numpy",
)


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        # Such as TensorFlow installed as tensorflow-cpu.
        return str(getattr(sys.modules.get(name), "__version__", "unknown"))


def doctor() -> tuple[dict[str, Any], str]:
    versions = {"python": platform.python_version()} | {n: _version(n) for n in _DISTRIBUTIONS}
    needed = {name: fix.is_needed() for name, fix in FIXES.items()}
    lines = [f"{name:22}{version}" for name, version in versions.items()] + [""]
    for name, fix in FIXES.items():
        lines.append(f"{name:18}{'needed' if needed[name] else 'not needed':12}{fix.purpose}")
    patches = [name for name in needed if needed[name]]
    return {"versions": versions, "needed_patches": patches}, "\n".join(lines)
