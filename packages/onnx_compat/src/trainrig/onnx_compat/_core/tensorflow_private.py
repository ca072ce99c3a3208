"""The private parts of TensorFlow that we rely on. Each raises IncompatibleFramework if moved."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from .._errors import NodeError
from . import internals

_CONTEXT = "tensorflow.python.eager.context"
_EXECUTE = "tensorflow.python.eager.execute"
_LOADER = "tensorflow.python.saved_model.loader_impl"


def eager_mode() -> Any:
    """Return a context in which ops run at once. Unlike tf.init_scope, it can leave a tf.Graph."""
    return internals.member(_CONTEXT, "eager_mode")()


def is_stateful(op: Any) -> bool:
    """Tell whether an op has side effects, or may give another result for the same inputs."""
    return bool(op.op_def.is_stateful)


def is_compiled_by_xla(call: Any) -> bool:
    """Tell whether a call has the attribute that `jit_compile=True` sets."""
    attributes = call.node_def.attr
    return "_XlaMustCompile" in attributes and bool(attributes["_XlaMustCompile"].b)


def called_graph(op: Any, function: Any) -> Any:
    """Return the graph of a function that one of the op's attributes names."""
    found = internals.attribute("tensorflow", op.graph, "_get_function")(function.name)
    if not hasattr(found, "graph"):
        raise NodeError(op.name, op.type, "calls a TensorFlow 1 function, which has no ONNX form")
    return found.graph


def count_saved_graphs(folder: Path) -> int:
    """Count the graphs in a SavedModel, or raise OSError if its file does not parse."""
    return len(internals.member(_LOADER, "parse_saved_model")(str(folder)).meta_graphs)


def run_eagerly(op: Any, inputs: Sequence[Any]) -> list[Any]:
    """Run a graph op on eager tensors."""
    # TensorFlow takes the attributes as one flat tuple: name, value, name, value and so on.
    attributes: list[Any] = []
    for attribute in op.op_def.attr:
        attributes += [attribute.name, _eager_form(op.get_attr(attribute.name))]

    execute = internals.member(_EXECUTE, "quick_execute")
    context = internals.member(_CONTEXT, "context")()
    results = execute(op.type.encode(), len(op.outputs), list(inputs), tuple(attributes), context)
    return list(results)


def _eager_form(value: Any) -> Any:
    """Convert an attribute from the form that graph ops give to the one that eager ops take."""
    if isinstance(value, list):
        return list(map(_eager_form, value))
    if isinstance(value, tf.DType):
        return value.as_datatype_enum
    if hasattr(value, "unknown_rank"):  # A TensorShapeProto.
        return tf.TensorShape(value)
    return value
