"""`trainrig-onnx doctor`: the installed versions, and the patches that tf2onnx needs."""

import importlib.metadata
import platform
import sys

from .._core.internals import naming_tool
from .._patch.fixes import FIXES
from .console import Output

_DISTRIBUTIONS = (
    "trainrig-onnx-compat",
    "keras",
    "tensorflow",
    "tf2onnx",
    "onnx",
    "onnxruntime",
    "numpy",
)


def doctor() -> Output:
    """Run the check of each fix, without applying any."""
    versions = {"python": platform.python_version()}
    for name in _DISTRIBUTIONS:
        versions[name] = _version(name)
    with naming_tool("doctor"):
        needed = [name for name, fix in FIXES.items() if fix.is_needed()]

    lines = [f"{name:22}{version}" for name, version in versions.items()]
    lines.append("")
    for name, fix in FIXES.items():
        verdict = "needed" if name in needed else "not needed"
        lines.append(f"{name:18}{verdict:12}{fix.purpose}")
    return Output(fields={"versions": versions, "needed_patches": needed}, text="\n".join(lines))


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        # Such as TensorFlow installed as tensorflow-cpu.
        return str(getattr(sys.modules.get(name), "__version__", "unknown"))
