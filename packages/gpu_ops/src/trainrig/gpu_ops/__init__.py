"""Dropout that replays a seed instead of storing a mask, on NumPy and CuPy arrays.

The same masks come from `trainrig.gpu_ops.torch`, `trainrig.gpu_ops.jax` and, in Hetu's graph
interface, `trainrig.gpu_ops.graph`.
"""

from ._arrays import (
    drop_path,
    dropout,
    dropout1d,
    dropout2d,
    dropout3d,
    dropout_add,
    keep_mask,
    kernel,
)

__all__ = [
    "drop_path",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "dropout_add",
    "keep_mask",
    "kernel",
]
