"""Every use of TensorFlow's private API. Importing this does not load TensorFlow."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from . import _stack

F = TypeVar("F", bound=Callable[..., Any])


def no_autograph(function: F) -> F:
    """Keep TensorFlow from rewriting a function and its callees."""
    vars(function)["autograph_info__"] = None
    return function


def update_slice(operand: Any, update: Any, indices: Any) -> Any:
    from tensorflow.compiler.tf2xla.python import xla

    return xla.dynamic_update_slice(operand, update, indices)


def in_xla() -> bool:
    return sys.modules["tensorflow"].__internal__.get_enclosing_xla_context() is not None


def plain_variable(value: Any) -> Any:
    """Make a variable that no strategy distributes, and that any trace of a function may make."""
    from tensorflow.python.ops import resource_variable_ops

    return resource_variable_ops.ResourceVariable(value, trainable=False)


def recomputing() -> bool:
    """Whether `tf.recompute_grad` is running a forward pass for the second time."""
    return any(function == "inner_recompute_grad" for _, function in _stack.callers())


def vectorizing() -> bool:
    """Whether `tf.vectorized_map` is tracing its function, whose effects it runs for one row."""
    return any(function == "_pfor_impl" for _, function in _stack.callers())


def wants_xla(function: Any) -> bool:
    """Whether a `tf.function` was made with `jit_compile=True`."""
    return bool(function._jit_compile)
