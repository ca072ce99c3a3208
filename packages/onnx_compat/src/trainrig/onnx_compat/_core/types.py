"""Type aliases and constants that every folder needs."""

from typing import Any, TypeAlias

import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]

FIRST_OPSET = 13
"""The oldest ONNX opset for which the handlers are written."""
