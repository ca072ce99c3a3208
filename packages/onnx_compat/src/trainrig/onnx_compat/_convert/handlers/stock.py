"""Deals with tf2onnx's table of handlers: whose each one is, and what to do when one fails.

tf2onnx logs a missing or failing handler and carries on, which leaves a TensorFlow op in the ONNX
file. Here, either is an error that names the node.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from tf2onnx.constants import ONNX_DOMAIN
from tf2onnx.handler import tf_op

from ..._core import internals
from ..._errors import NodeError, summary
from .refusals import missing_handler_reason

HandlerTable: TypeAlias = dict[str, tuple[Callable[..., Any], dict[str, Any]]]
"""For each TensorFlow op type, the function that tf2onnx calls and its keyword arguments."""


class _Guard:
    """Stands in for a handler in the table, and adds its error to `failures`."""

    def __init__(
        self, handler: Callable[..., Any], op_type: str, failures: list[NodeError]
    ) -> None:
        self.handler = handler
        self.op_type = op_type  # tf2onnx renames the node's own type before it calls a handler.
        self.failures = failures

    def __call__(self, graph: Any, node: Any, **options: Any) -> None:
        if self.failures:
            return  # The graph is half converted, so further errors would only mislead.
        try:
            self.handler(graph, node, **options)
        except Exception as error:  # tf2onnx's handlers raise errors of every type.
            failure = NodeError(node.name, self.op_type, f"failed in tf2onnx: {summary(error)}")
            failure.__cause__ = error
            self.failures.append(failure)


@contextlib.contextmanager
def raising_failures(graph: Any, table: HandlerTable) -> Iterator[HandlerTable]:
    """Yield a copy of `table` for tf2onnx to convert `graph` with.

    Raises:
        NodeError: On entry if a node has no handler, and on exit if a handler failed.
    """
    failures: list[NodeError] = []
    guarded_table = dict(table)
    for node in graph.get_nodes():
        if node.need_skip():  # It is an ONNX node already.
            continue
        if node.type not in table:
            raise NodeError(node.name, node.type, missing_handler_reason(node.type, graph.opset))
        handler, options = table[node.type]
        guarded_table[node.type] = (_Guard(handler, node.type, failures), options)

    yield guarded_table

    if failures:
        raise failures[0]


def ops_with_user_handlers(table: HandlerTable) -> set[str]:
    """Return the op types whose handler the user gave to tf2onnx."""
    _check_stock_handlers_are_recognised()
    return {op_type for op_type, (handler, _) in table.items() if not _is_stock(handler)}


def _is_stock(handler: Callable[..., Any]) -> bool:
    """Tell tf2onnx's own handlers from the user's.

    `@tf_op` registers class methods, and tf2onnx defines all its handlers that way. The user's are
    class methods from another package, or come through `custom_op_handlers`, for which tf2onnx
    makes plain functions.
    """
    # The table for a loop's body is the guarded one of the graph around it.
    while isinstance(handler, _Guard):
        handler = handler.handler
    if not inspect.ismethod(handler):
        return False
    package, _, _ = handler.__module__.partition(".")
    return package == "tf2onnx"


def _check_stock_handlers_are_recognised() -> None:
    """Raise if tf2onnx has come to define its handlers in another way.

    They would all pass for the user's, and so switch off every handler of ours in silence.
    """
    for table in tf_op.get_opsets()[ONNX_DOMAIN]:
        if any(_is_stock(handler) for handler, _ in table.values()):
            return
    raise internals.missing("tf2onnx", "op handlers that are class methods of its own")
