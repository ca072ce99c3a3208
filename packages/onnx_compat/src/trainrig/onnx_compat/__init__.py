"""Keras to ONNX, verified or refused, never silently wrong."""

import importlib
from typing import TYPE_CHECKING, Any

from ._errors import ExportError, ExportWarning, VerificationError
from ._report import Report, TensorInfo

if TYPE_CHECKING:
    from ._export import export
    from ._patch.patch import Patch, patch_tf2onnx
    from ._verify import verify

__all__ = [
    "ExportError",
    "ExportWarning",
    "Patch",
    "Report",
    "TensorInfo",
    "VerificationError",
    "export",
    "patch_tf2onnx",
    "verify",
]

# These load TensorFlow and Keras, so they wait until they are asked for.
_LAZY = {"export": "_export", "verify": "_verify", "Patch": "_patch", "patch_tf2onnx": "_patch"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_LAZY[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
