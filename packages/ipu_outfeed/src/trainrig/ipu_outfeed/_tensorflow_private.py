"""Every use of TensorFlow's private API."""

from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.ops import resource_variable_ops

from . import _staging

update_slice = xla.dynamic_update_slice


def in_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def plain_variable(value: Any) -> Any:
    """Make a variable that no strategy distributes, and that any trace of a function may make."""
    return resource_variable_ops.ResourceVariable(value, trainable=False)


def recomputing() -> bool:
    """Whether `tf.recompute_grad` is running a forward pass for the second time."""
    return any(function == "inner_recompute_grad" for _, function in _staging.callers())


def wants_xla(function: Any) -> bool:
    """Whether a `tf.function` was made with `jit_compile=True`."""
    return bool(function._jit_compile)
