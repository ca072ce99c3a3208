"""Every use of TensorFlow's private API. Importing this does not load TensorFlow."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from ..._core import frameworks, stack
from ..._core.frameworks import TENSORFLOW
from ..._core.stack import Functions

F = TypeVar("F", bound=Callable[..., Any])

# AutoGraph leaves alone a function that has this attribute.
_AUTOGRAPH_MARK = "autograph_info__"
_IN_A_GRAPH = "enqueue in a tf.function"
_IN_XLA = "enqueue in XLA code without attach"


def no_autograph(function: F) -> F:
    """Keep AutoGraph from rewriting a function and its callees.

    This is `tf.autograph.experimental.do_not_convert` for code that must not import TensorFlow.
    """
    vars(function)[_AUTOGRAPH_MARK] = None
    return function


@functools.cache
def check_autograph_mark() -> None:
    """Raise unless TensorFlow still marks a function in the way that `no_autograph` does."""
    do_not_convert = sys.modules["tensorflow"].autograph.experimental.do_not_convert
    if not hasattr(do_not_convert(lambda: None), _AUTOGRAPH_MARK):
        raise TENSORFLOW.lacks(_AUTOGRAPH_MARK, tool=_IN_A_GRAPH)


def graphcore() -> Any:
    """Return the IPU module of Graphcore's build of TensorFlow, or None if it is not in use."""
    return sys.modules.get("tensorflow.python.ipu")


def in_xla() -> bool:
    """Whether the graph that is being traced will be compiled by XLA."""
    path = "tensorflow:__internal__.get_enclosing_xla_context"
    return TENSORFLOW.require(path, tool=_IN_A_GRAPH)() is not None


def wants_xla(function: Any) -> bool:
    """Whether a `tf.function` was made with `jit_compile=True`."""
    if not hasattr(function, "_jit_compile"):
        tool = "attach and Recorder on a step that is a tf.function"
        raise TENSORFLOW.lacks("Function._jit_compile", tool=tool)
    return bool(function._jit_compile)


def update_slice(operand: Any, update: Any, indices: Any) -> Any:
    """Return `operand` with `update` written at `indices`. XLA does this in place."""
    path = "tensorflow.compiler.tf2xla.python.xla:dynamic_update_slice"
    return TENSORFLOW.require(path, tool=_IN_XLA)(operand, update, indices)


def barrier(tensors: list[Any]) -> list[Any]:
    """In XLA code, return the same tensors, none of which can be used until all are computed."""
    path = "tensorflow.compiler.tf2xla.python.xla:optimization_barrier"
    return list(TENSORFLOW.require(path, tool="StopOnNaN with jit_compile")(*tensors))


def plain_variable(value: Any) -> Any:
    """Make a variable that no strategy distributes, and that any trace of a function may make."""
    path = "tensorflow.python.ops.resource_variable_ops:ResourceVariable"
    return TENSORFLOW.require(path, tool=_IN_XLA)(value, trainable=False)


def recomputing() -> bool:
    """Whether `tf.recompute_grad` is running a forward pass for the second time."""
    gradient_functions = _recompute_grad_gradients()
    if gradient_functions:
        return gradient_functions.running()

    # The two passes cannot be told apart, which matters only if `recompute_grad` is in use.
    its_module = sys.modules["tensorflow"].recompute_grad.__globals__
    if any(frame.f_globals is its_module for frame in stack.frames()):
        name = "gradient function inside tf.recompute_grad"
        raise TENSORFLOW.lacks(name, tool="enqueue under tf.recompute_grad")
    return False


@functools.cache
def _recompute_grad_gradients() -> Functions:
    """Return the functions that `tf.recompute_grad` runs in the backward pass alone.

    It defines a forward function for `tf.custom_gradient`, and inside that, as every user of
    `custom_gradient` does, the gradient function. They are found by this nesting.
    """
    recompute_grad = stack.code_of(sys.modules["tensorflow"].recompute_grad)
    gradients = []
    if recompute_grad is not None:
        for forward in stack.nested_code(recompute_grad):
            gradients += stack.nested_code(forward)
    return Functions(gradients)


def vectorizing() -> bool:
    """Whether `tf.vectorized_map` is tracing its function, whose effects it runs for one row."""
    tracer = frameworks.lookup("tensorflow.python.ops.parallel_for.control_flow_ops:_pfor_impl")
    if tracer is not None:
        return Functions.of(tracer).running()

    # Jacobians are vectorised in the same way. Outside these three, the answer is no regardless.
    tf = sys.modules["tensorflow"]
    tape = tf.GradientTape
    if Functions.of(tf.vectorized_map, tape.jacobian, tape.batch_jacobian).running():
        raise TENSORFLOW.lacks("_pfor_impl", tool="enqueue under tf.vectorized_map or a Jacobian")
    return False
