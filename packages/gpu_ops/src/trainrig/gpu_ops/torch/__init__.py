"""Dropout for PyTorch whose backward pass replays a seed instead of reading a stored mask."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        "trainrig.gpu_ops.torch needs PyTorch; install the extra trainrig-gpu-ops[torch]"
    ) from _error

from ._functions import drop_path, dropout, dropout1d, dropout2d, dropout3d, dropout_add
from ._modules import Dropout, Dropout1d, Dropout2d, Dropout3d, DropPath, swap

__all__ = [
    "DropPath",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "drop_path",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "dropout_add",
    "swap",
]
