"""Dropout for JAX whose gradient replays a seed instead of reading a stored mask.

It needs the extra `jax`. The functions work under `jit`, `grad`, `jvp`, `vmap` and `remat`. Under
`vmap`, examples share a mask unless the seed or the offset is mapped too. A sharded array gets the
mask of the whole. Inside `shard_map` each shard is an array of its own, so pass `offset` there.
"""

# `_functions` check the arguments, and `_keys` packs the seed and the offset into a *key*: four
# uint32 words, since JAX has no 64-bit integers by default. The array and the key go to one
# primitive (`_primitive`). It is linear in the array, so its derivatives of any order are the same
# primitive with the same key.
#
# When JAX compiles it for a single CPU device, the primitive becomes a call of the C kernel.
# Everywhere else it becomes plain JAX operations (`_pure`). `_private` holds all that we use of
# JAX's unstable API.

try:
    import jax as _jax  # noqa: F401
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        "trainrig.gpu_ops.jax needs JAX; install the extra trainrig-gpu-ops[jax]"
    ) from _error

from ._functions import drop_path, dropout, dropout1d, dropout2d, dropout3d, dropout_add

__all__ = ["drop_path", "dropout", "dropout1d", "dropout2d", "dropout3d", "dropout_add"]


def __dir__() -> list[str]:
    return list(__all__)
