"""The operations that run on every weight in every step, in each framework's quickest form.

`backend` is the name of the framework that runs the step, which the caller has already loaded.
"""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

from .._backends.torch.private import foreach
from .._core import arrays

# Beside a sum of squares above this, those too small for float32 would not have counted anyway.
_SMALLEST_SAFE_SUM = 1e-24


def current(backend: str, value: Any) -> Any:
    """Return the tensor in a Keras variable, or of any other value, with no gradient on torch."""
    value = arrays.unwrap(value)
    if backend == "torch":
        return sys.modules["torch"].as_tensor(value).detach()
    if backend == "tensorflow":  # Keras's own function would leave a tf.Variable unread
        return sys.modules["tensorflow"].convert_to_tensor(value)
    return sys.modules["jax"].numpy.asarray(value)


def snapshot(backend: str, value: Any) -> Any:
    """The same, but as a copy that later writes do not change."""
    tensor = current(backend, value)
    if backend == "torch":
        return tensor.clone()
    return tensor  # in TensorFlow and JAX, a tensor never changes


def densify(backend: str, gradient: Any) -> Any:
    """A sparse gradient may name a row twice, and those parts add up before being squared."""
    if backend == "torch":
        gradient = gradient.detach()
        return gradient.to_dense() if gradient.is_sparse else gradient
    if backend == "tensorflow":
        return sys.modules["tensorflow"].convert_to_tensor(gradient)
    return gradient


def is_float(value: Any) -> bool:
    """Whether a tensor or variable can hold NaN."""
    return "float" in str(getattr(value, "dtype", ""))


def all_finite(backend: str, tensors: Sequence[Any]) -> Any:
    """Return whether there is no NaN or infinity: as a bool on torch, and else as a tensor."""
    if backend == "torch":
        with sys.modules["torch"].no_grad():
            each_norm = foreach("norm")(list(tensors))
        # A finite norm settles it in one pass. One that is not may only have overflowed.
        if math.isfinite(_stack_in_torch(each_norm).sum()):
            return True
        return all(tensor.isfinite().all() for tensor in tensors)
    if backend == "tensorflow":
        tf = sys.modules["tensorflow"]
        return tf.reduce_all([tf.reduce_all(tf.math.is_finite(tensor)) for tensor in tensors])
    jnp = sys.modules["jax"].numpy
    return jnp.stack([jnp.isfinite(tensor).all() for tensor in tensors]).all()


def _stack_in_torch(scalars: Sequence[Any]) -> Any:
    device = scalars[0].device
    return sys.modules["torch"].stack([x if x.device == device else x.to(device) for x in scalars])


def norms(backend: str, groups: Sequence[Sequence[Any]]) -> Any:
    """Return a vector with the L2 norm of each group of tensors, in float32 or else float64.

    Just where gradients explode or vanish, their squares leave the range of float32: 1e20 squared
    is infinite, and 1e-25 squared is 0. So this computes in float64, or scales them first.
    """
    ops = sys.modules["keras"].ops
    wide = any("float64" in str(tensor.dtype) for group in groups for tensor in group)
    dtype = "float64" if wide else "float32"
    if backend == "jax":
        return _norms_in_jax(groups, dtype)
    if backend == "tensorflow":
        return ops.cast(_norms_in_tensorflow(groups), dtype)
    if groups[0][0].device.type == "mps":  # Apple's GPUs have no float64
        return _scaled_norms(groups, dtype)
    return _norms_in_torch(groups).to(getattr(sys.modules["torch"], dtype))


def _norms_in_tensorflow(groups: Sequence[Sequence[Any]]) -> Any:
    tf = sys.modules["tensorflow"]
    half_sums = []
    for group in groups:
        half_sums.append(tf.add_n([tf.nn.l2_loss(tf.cast(x, tf.float64)) for x in group]))
    return tf.sqrt(2 * tf.stack(half_sums))


def _norms_in_torch(groups: Sequence[Sequence[Any]]) -> Any:
    torch = sys.modules["torch"]
    device = groups[0][0].device
    found = []
    for group in groups:
        parts = [torch.linalg.vector_norm(x, dtype=torch.float64) for x in group]
        parts = [part if part.device == device else part.to(device) for part in parts]
        found.append(functools.reduce(torch.hypot, parts))
    return torch.stack(found)


def _norms_in_jax(groups: Sequence[Sequence[Any]], dtype: str) -> Any:
    """JAX has float64 only if the user turns it on, so scale, but only where that is needed."""
    jax = sys.modules["jax"]
    sums = []
    for group in groups:
        sums.append(sum(jax.numpy.square(x.astype(dtype)).sum() for x in group))
    squares = jax.numpy.stack(sums)
    in_range = ((squares > _SMALLEST_SAFE_SUM) & (squares < float("inf"))).all()
    return jax.lax.cond(
        in_range, lambda: jax.numpy.sqrt(squares), lambda: _scaled_norms(groups, dtype)
    )


def _scaled_norms(groups: Sequence[Sequence[Any]], dtype: str) -> Any:
    ops = sys.modules["keras"].ops
    found = []
    for group in groups:
        tensors = [ops.cast(tensor, dtype) for tensor in group]
        largest = ops.max(ops.stack([ops.max(ops.abs(x), initial=0) for x in tensors]))
        scale = ops.where(ops.isfinite(largest) & (largest > 0), largest, 1)
        squares = [ops.sum(ops.square(x / scale)) for x in tensors]
        found.append(scale * ops.sqrt(sum(squares)))
    return ops.stack(found)
