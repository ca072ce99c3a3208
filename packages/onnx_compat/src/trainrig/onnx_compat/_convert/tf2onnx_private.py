"""The private parts of tf2onnx that we rely on: its optimizer passes, three of them mended.

The faults are those of tf2onnx 1.16.1 and 1.17.0. An override of a method that tf2onnx has renamed
would never be called, so each name is checked before the first conversion.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from .._core import internals
from .._core.swap import assigned, swapped, wrapped

# The mixins below go in front of tf2onnx's classes, which a type checker cannot see.
_StockPass: Any = object


class _TransposeFixes(_StockPass):  # type: ignore[misc]
    """Mends the pass that pushes transposes down the graph until they cancel.

    Each convolution is wrapped in two, as TensorFlow has the channels last and ONNX has them first.
    """

    STOCK_NAMES = (
        "_add_handler",
        "_g",
        "_handle_nhwc_tranpose",
        "_handle_node_having_branches",
        "_handler_map",
        "_initialize_handlers",
        "_mul_handler",
        "_optimize_at_current_graph_level",
        "_output_names",
        "_remove_useless_tranpose",
        "_simple_through_handler",
        "merge_duplicated_transposes",
    )

    def _initialize_handlers(self) -> None:
        super()._initialize_handlers()
        # A transpose stops at any op that has no entry here.
        self._handler_map.setdefault("Div", self._handle_node_having_branches)
        self._handler_map.setdefault("HardSigmoid", self._simple_through_handler)

    def _optimize_at_current_graph_level(self, graph: Any) -> Any:
        """Sweep the graph, where tf2onnx starts over after each move and takes quadratic time.

        This also leaves out its last step, which turns transposes into reshapes on the strength
        of recorded shapes, and so turns any stale shape into a wrong result.
        """
        self._g = graph
        self._output_names = [graph.get_node_by_output(name).name for name in graph.outputs]
        while self._sweep(graph):
            self.graph_been_opt = True
        self.merge_duplicated_transposes()
        return graph

    def _sweep(self, graph: Any) -> bool:
        """Push each transpose, and those that it gives rise to, as far down as it goes.

        Return whether any moved.
        """
        seen = set(graph.get_nodes())
        pending = graph.get_nodes()[::-1]
        any_moved = False
        while pending:
            node = pending.pop()
            was_removed = node.graph is None
            if was_removed or node.type != "Transpose" or "perm" not in node.attr:
                continue

            order = node.get_attr_value("perm")
            if order == sorted(order) and node.output[0] not in graph.outputs:
                self._remove_useless_tranpose(node)
            elif self._handle_nhwc_tranpose(node):
                any_moved = True
                pending.append(node)

            # The nodes that this step made are at the end of the list.
            for new in reversed(graph.get_nodes()):
                if new in seen:
                    break
                seen.add(new)
                pending.append(new)
        return any_moved

    def _handle_nhwc_tranpose(self, trans: Any) -> Any:
        # Our handlers of max and min look for NaN with an Abs, which makes a second reader of the
        # input. With a transpose for each reader, both can be folded into the reductions; tf2onnx
        # does that for images only.
        name = trans.output[0]
        readers = {node.type: node for node in self._g.find_output_consumers(name)}
        if set(readers) in ({"Abs", "ReduceMax"}, {"Abs", "ReduceMin"}):
            copy = self._g.make_node("Transpose", trans.input[:1], attr=trans.get_onnx_attrs())
            self._g.replace_input(readers["Abs"], name, copy.output[0])
        return super()._handle_nhwc_tranpose(trans)

    def _add_handler(self, trans: Any, node: Any) -> Any:
        # tf2onnx takes any constant for a convolution's bias, and crashes on a scalar.
        shape = self._g.get_shape(node.input[1])
        could_be_bias = bool(shape) and max(shape) == shape[-1]
        if node.inputs[1].is_const() and not could_be_bias:
            return self._handle_node_having_branches(trans, node)
        return super()._add_handler(trans, node)

    def _mul_handler(self, trans: Any, node: Any) -> Any:
        return _with_shape_of_square(super()._mul_handler, self._g, trans, node)


def _with_shape_of_square(handler: Callable[..., Any], graph: Any, trans: Any, node: Any) -> Any:
    """tf2onnx moves a transpose past x * x without updating the shape of the product."""
    is_square = node.input[0] == node.input[1]
    shape = graph.get_shape(node.output[0])
    moved = handler(trans, node)
    if moved and is_square and shape:
        inverse_order = np.argsort(trans.get_attr_value("perm"))
        graph.set_shape(node.output[0], [shape[axis] for axis in inverse_order])
    return moved


_FIXES: dict[str, Any] = {"optimize_transpose": _TransposeFixes}


@functools.cache
def optimizers() -> dict[str, Any]:
    """Return the class of each pass by its name, in the order in which they are to run."""
    passes = dict(internals.member("tf2onnx.optimizer", "_get_optimizers")())
    for stock in passes.values():
        _require(stock, ["_optimize", "graph_been_opt", "opt_iteration"])
    for name, fixes in _FIXES.items():
        if name not in passes:
            raise internals.missing("tf2onnx", f"optimizer pass {name!r}")
        stock = passes[name]
        _require(stock, fixes.STOCK_NAMES)
        passes[name] = type(stock.__name__, (fixes, stock), {})
    return passes


def _require(stock: Any, names: Sequence[str]) -> None:
    """Raise IncompatibleFramework unless the instances of a pass have all these attributes."""
    instance = stock()
    for name in names:
        internals.attribute("tf2onnx", instance, name)


def run_pass(name: str, graph: Any, iteration: int) -> bool:
    """Run a pass in place, and tell whether it wants another round.

    Its public method would also rebuild every proto and count every node twice.
    """
    instance = optimizers()[name]()
    instance.opt_iteration = iteration
    instance._optimize(graph)
    return bool(instance.graph_been_opt)


def tracking_shapes_of_squares() -> AbstractContextManager[Any]:
    """Mend tf2onnx's own transpose pass for the squares that our handlers write."""

    def mended(stock: Callable[..., Any]) -> Callable[..., Any]:
        def mul_handler(self: Any, trans: Any, node: Any) -> Any:
            return _with_shape_of_square(functools.partial(stock, self), self._g, trans, node)

        return mul_handler

    stock_pass = internals.member("tf2onnx.optimizer.transpose_optimizer", "TransposeOptimizer")
    return wrapped(stock_pass, "_mul_handler", mended)


def minding_allowzero() -> AbstractContextManager[Any]:
    """Mend the pass that replaces the computed shape of a Reshape by a constant.

    Our handlers write Reshapes in which a size of 0 is meant literally, and tf2onnx never does.
    """

    def mended(stock: Callable[..., Any]) -> Callable[..., Any]:
        def optimize_reshape(self: Any, node: Any, graph: Any) -> Any:
            changed = stock(self, node, graph)
            if changed:
                # The constant uses 0 for "as in the input".
                node.attr.pop("allowzero", None)
            return changed

        return optimize_reshape

    stock_pass = internals.member("tf2onnx.optimizer.reshape_optimizer", "ReshapeOptimizer")
    return wrapped(stock_pass, "_optimize_reshape", mended)


def keeping_lossy_casts() -> AbstractContextManager[Any]:
    """Stop tf2onnx from dropping a cast that rounds, when another cast follows it.

    It would turn float to int32 to bool into float to bool, and so 0.5 into True.
    """
    module = internals.module("tf2onnx.optimizer.back_to_back_optimizer")
    # The function that merges a node with its readers, by the op types that it applies to.
    mergers: dict[Any, Callable[..., Any]] = internals.attribute("tf2onnx", module, "_func_map")
    key = ("Cast",)
    if key not in mergers:
        raise internals.missing("tf2onnx", f"entry for Cast in {module.__name__}._func_map")

    def merge_casts(graph: Any, node: Any, readers: list[Any]) -> Any:
        if _is_lossless(graph.get_dtype(node.input[0]), node.get_attr_value("to")):
            return mergers[key](graph, node, readers)
        # The pass goes on from the tensors that are returned.
        return [reader.output[0] for reader in readers]

    return swapped(module, "_func_map", {**mergers, key: merge_casts})


def _is_lossless(source: int | None, target: int) -> bool:
    """Tell whether a cast between two ONNX dtypes keeps every value. `source` may be unknown."""
    if not source:
        return False
    before = tensor_dtype_to_np_dtype(source)
    after = tensor_dtype_to_np_dtype(target)
    if before == after:
        return True
    # NumPy calls int64 to float64 safe, though it rounds, and so too any cast to text.
    widens = after.itemsize > before.itemsize or before.kind == "b"
    return widens and after.kind != "O" and bool(np.can_cast(before, after))


def logging_gemm_warnings_to(logger: logging.Logger) -> AbstractContextManager[Any]:
    """This rewriter calls `logging.warning`, which would install a handler on the root logger."""
    return assigned(internals.module("tf2onnx.rewriter.gemm_rewriter"), "logging", logger)
