"""Runs our handlers just ahead of tf2onnx's.

tf2onnx converts a graph in one function, `tensorflow_onnx_mapping`, which it also calls for the
body of each loop and branch. `with_handlers` wraps that function.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Container, Iterator
from typing import Any

from ..._core.types import FIRST_OPSET
from ..._errors import NodeError
from .builder import Builder, Value
from .kernels import cast_for_kernels
from .registry import HANDLERS
from .signal.splitting import split_complex
from .stock import HandlerTable, ops_with_user_handlers, raising_failures


def with_handlers(
    stock_mapping: Callable[..., Any], *, falls_back: bool = False
) -> Callable[..., Any]:
    """Wrap `tf2onnx.tfonnx.tensorflow_onnx_mapping`.

    In the wrapped function, a handler of the user's goes before ours, and ours before tf2onnx's.
    A node that none of them converts raises `NodeError`. Below `FIRST_OPSET` ours stay out, and
    only that error is added.

    With `falls_back`, a node that our handler refuses goes to tf2onnx's, if it has one. That is for
    code which tf2onnx may have served well so far.
    """

    @functools.wraps(stock_mapping)
    def mapping(graph: Any, table: HandlerTable, *args: Any, **options: Any) -> Any:
        if options.get("is_tflite"):
            # This call turns TFLite ops into TensorFlow ops. A second one converts those.
            return stock_mapping(graph, table, *args, **options)

        if graph.opset >= FIRST_OPSET:
            left_to_user = ops_with_user_handlers(table)
            spare = table if falls_back else ()
            with _unless_stock_can(spare):
                split_complex(graph, skip=left_to_user)
            _lower(graph, skip=left_to_user, spare=spare)

        with raising_failures(graph, table) as guarded_table:
            result = stock_mapping(graph, guarded_table, *args, **options)
        _drop_extra_identity_inputs(graph)

        if graph.opset >= FIRST_OPSET:
            cast_for_kernels(graph)
        return result

    return mapping


@contextlib.contextmanager
def _unless_stock_can(spare: Container[str]) -> Iterator[None]:
    """Turn the refusal of an op into a line in tf2onnx's log, if its type is among `spare`."""
    try:
        yield
    except NodeError as error:
        if error.op not in spare:
            raise
        logging.getLogger("tf2onnx").warning(
            "trainrig leaves the node %r to tf2onnx, as its own handler of %s %s",
            *(error.node, error.op, error.reason),
        )


def _lower(graph: Any, *, skip: Container[str], spare: Container[str]) -> None:
    """Run our handlers on every node, except those of the op types in `skip`.

    The walk goes from the outputs backward, so that each handler sees its producers as TensorFlow
    made them, with TensorFlow's shapes. A handler can thus replace a pattern of several nodes.
    """
    b = Builder(graph)
    b.used.update(graph.outputs)
    size_before = len(graph.get_nodes())
    for node in reversed(list(graph.get_nodes())):
        if b.used.isdisjoint(node.output):
            # Nothing reads it any more, as with a Bitcast inside a pattern that was replaced.
            # Its handler might refuse it, and fail the export for nothing.
            continue
        is_ours = node.type in HANDLERS and node.type not in skip and not node.need_skip()
        is_lowered = False
        if is_ours:
            with _unless_stock_can(spare):
                is_lowered = _lower_node(b, node)
        if not is_lowered:
            b.used.update(node.input, node.get_implicit_inputs())
    # A handler that declined or refused may have left nodes behind too.
    if len(graph.get_nodes()) != size_before:
        b.remove_replaced_nodes()


def _lower_node(b: Builder, node: Any) -> bool:
    """Replace a node by what its handler writes. Return False if the handler declines."""
    with b.converting(node) as op:
        results = HANDLERS[op.type](b, op)
        if results is None:
            return False
        if isinstance(results, Value):
            results = [results]
        for old, new in zip(op.outputs, results, strict=True):
            b.replace(old, new)
    return True


def _drop_extra_identity_inputs(graph: Any) -> None:
    """Mend the Identity nodes with several inputs that tf2onnx leaves in front of loops.

    It counts on an optimizer pass to remove them, but an export may have to skip that pass.
    """
    for node in graph.get_nodes():
        if node.type == "Identity" and len(node.input) > 1:
            graph.replace_inputs(node, node.input[:1])
