"""Keras to ONNX, verified or refused, never silently wrong.

`export` converts a model, runs the file against it, and only then puts the file in place. `verify`
checks a file from any exporter in the same way. Both return a `Report`. `patch_tf2onnx` lends the
conversion to code that calls tf2onnx itself, and the command `trainrig-onnx` serves saved models.

Progress goes to the logger `trainrig.onnx_compat`, at level INFO. Threads may export at once, but
take turns to convert. Errors, warnings and reports can be pickled.
"""

# `export` takes a model through these folders:
#
# 1. `_model` loads it, settles its inputs and traces it to a TensorFlow graph.
# 2. `_convert` freezes that graph, and drives tf2onnx with this package's op handlers.
# 3. `_check` runs the file in onnxruntime against the model, and names the layer that differs.
# 4. With a `precision`, `_quantize` reduces that file, and `_check` judges the result.
#
# `verify` is steps 1 and 3, and `_patch` is step 2. `_core` is what all of them share.

import importlib
from typing import TYPE_CHECKING, Any

from ._errors import ExportError, ExportWarning, VerificationError

# Users catch these three by their base classes. They are here because pickle looks for them here.
from ._errors import IncompatibleFramework as IncompatibleFramework
from ._errors import NodeError as NodeError
from ._errors import UnknownObject as UnknownObject
from ._report import Report, State, TensorInfo

if TYPE_CHECKING:
    from ._export import export
    from ._patch import Patch, patch_tf2onnx
    from ._verify import verify

__version__ = "0.2.0"

__all__ = [
    "ExportError",
    "ExportWarning",
    "Patch",
    "Report",
    "State",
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
    module = importlib.import_module(f".{_LAZY[name]}", __name__)
    return getattr(module, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
