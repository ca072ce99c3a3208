"""Runs our handlers just ahead of tf2onnx's, and turns whatever is left over into an error.

Ours go first and from the outputs backward, so each sees its producers as TensorFlow made them,
with TensorFlow's shapes.
"""

import functools
from collections.abc import Callable, Container
from typing import Any

from ..._core.types import FIRST_OPSET
from ..._errors import NodeError, summary
from .builder import Builder, Value
from .complex_numbers import split_complex
from .kernels import widen_for_kernels
from .registry import HANDLERS

NO_HANDLER = "has no ONNX handler"
_ITERATIVE = "is an iterative decomposition, which ONNX has no operator for"
_HASH = "hashes bytes, which ONNX has no operator for; hash before the model, or use a lookup"
_TEXT = "processes text, which ONNX has no operator for; tokenize before the model"
_PYTHON = "calls back into Python; write it with Keras or TensorFlow ops"
_REASONS = {
    ("Svd", "SelfAdjointEig", "Eig", "MatrixSquareRoot", "MatrixLogarithm"): _ITERATIVE,
    ("StringToHash", "SparseCross", "Fingerprint"): _HASH,
    ("String", "Regex", "StaticRegex", "Unicode", "Substr"): _TEXT,
    ("PyFunc", "EagerPyFunc"): _PYTHON,
    ("StatelessRandom", "StatelessTruncated"): "draws random numbers at inference",
}


def with_handlers(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `tf2onnx.tfonnx.tensorflow_onnx_mapping`."""

    @functools.wraps(stock)
    def mapping(graph: Any, table: dict[str, Any], *args: Any, **options: Any) -> Any:
        if options.get("is_tflite"):
            return stock(graph, table, *args, **options)
        if graph.opset >= FIRST_OPSET:
            users = {kind for kind, (handler, _) in table.items() if _is_users(handler)}
            split_complex(graph, users)
            _lower(graph, users)
        failures: list[NodeError] = []
        guarded = dict(table)
        for node in graph.get_nodes():
            if node.need_skip():
                continue
            if node.type not in table:
                if graph.opset < FIRST_OPSET and node.type in HANDLERS:
                    reason = f"needs opset {FIRST_OPSET} or later, not {graph.opset}"
                    raise NodeError(node.name, node.type, reason)
                reasons = (why for kinds, why in _REASONS.items() if node.type.startswith(kinds))
                raise NodeError(node.name, node.type, next(reasons, NO_HANDLER))
            handler, settings = table[node.type]
            guarded[node.type] = (_Guard(handler, node.type, failures), settings)
        result = stock(graph, guarded, *args, **options)
        if failures:
            raise failures[0]
        for node in graph.get_nodes():
            # tf2onnx leaves these in front of loops, counting on an optimizer pass to remove them.
            if node.type == "Identity" and len(node.input) > 1:
                graph.replace_inputs(node, node.input[:1])
        if graph.opset >= FIRST_OPSET:
            widen_for_kernels(graph)
        return result

    return mapping


class _Guard:
    """Keeps a handler's first error with its node; tf2onnx would log it and carry on."""

    def __init__(self, handler: Callable[..., Any], kind: str, failures: list[NodeError]) -> None:
        self.handler, self.kind, self.failures = handler, kind, failures

    def __call__(self, graph: Any, node: Any, **options: Any) -> None:
        if self.failures:
            return
        try:
            self.handler(graph, node, **options)
        except Exception as error:  # tf2onnx's handlers raise errors of every type.
            failure = NodeError(node.name, self.kind, f"failed in tf2onnx: {summary(error)}")
            failure.__cause__ = error
            self.failures.append(failure)


def _is_users(handler: Any) -> bool:
    if isinstance(handler, _Guard):
        return _is_users(handler.handler)
    # tf2onnx wraps `custom_op_handlers` in a function of this name.
    return handler.__name__ == "compat_handler" or not handler.__module__.startswith("tf2onnx.")


def _lower(graph: Any, skip: Container[str]) -> None:
    b = Builder(graph)
    b.used.update(graph.outputs)
    changed = False
    for node in reversed(list(graph.get_nodes())):
        if b.used.isdisjoint(node.output):
            continue
        if node.type in HANDLERS and node.type not in skip and not node.need_skip():
            with b.converting(node) as op:
                results = HANDLERS[op.type](b, op)
                if results is not None:
                    results = [results] if isinstance(results, Value) else results
                    for old, new in zip(op.outputs, results, strict=True):
                        b.replace(old, new)
                    changed = True
                    continue
        b.used.update(node.input, node.get_implicit_inputs())
    if changed:
        graph.delete_unused_nodes(graph.outputs)
        graph.topological_sort(graph.get_nodes())
