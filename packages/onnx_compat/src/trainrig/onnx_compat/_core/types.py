"""Type aliases and constants that every folder needs."""

from typing import Any, TypeAlias

import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]

FIRST_OPSET = 13
"""The oldest ONNX opset for which the handlers are written."""

ALLOWZERO_OPSET = 14
"""From this opset on, Reshape can make an empty axis. Before, a size of 0 means "as it was"."""

IMAGE_RANK = 4
"""A batch of images has this many axes."""
