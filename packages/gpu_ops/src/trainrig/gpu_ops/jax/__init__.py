"""Dropout for JAX whose transpose replays a seed instead of reading a stored mask."""

try:
    import jax as _jax  # noqa: F401
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        "trainrig.gpu_ops.jax needs JAX; install the extra trainrig-gpu-ops[jax]"
    ) from _error

from ._functions import drop_path, dropout, dropout1d, dropout2d, dropout3d, dropout_add

__all__ = ["drop_path", "dropout", "dropout1d", "dropout2d", "dropout3d", "dropout_add"]
