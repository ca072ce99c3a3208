"""The private parts of tf2onnx that we rely on: its optimizer passes, three of them mended."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype
from tf2onnx import optimizer
from tf2onnx.optimizer import back_to_back_optimizer
from tf2onnx.optimizer.reshape_optimizer import ReshapeOptimizer
from tf2onnx.optimizer.transpose_optimizer import TransposeOptimizer, invert_perm

from .._core.swap import swapped


class _Transposes(TransposeOptimizer):  # type: ignore[misc]
    def _initialize_handlers(self) -> None:
        super()._initialize_handlers()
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
        """Push each transpose, and those that it gives rise to, as far down as it goes."""
        seen, progress = set(graph.get_nodes()), False
        pending = graph.get_nodes()[::-1]
        while pending:
            node = pending.pop()
            if node.graph is None or node.type != "Transpose" or "perm" not in node.attr:
                continue
            order = node.get_attr_value("perm")
            if order == sorted(order) and node.output[0] not in graph.outputs:
                self._remove_useless_tranpose(node)
            elif self._handle_nhwc_tranpose(node):
                progress = True
                pending.append(node)
            for new in reversed(graph.get_nodes()):  # New nodes are at the end.
                if new in seen:
                    break
                seen.add(new)
                pending.append(new)
        return progress

    def _handle_nhwc_tranpose(self, trans: Any) -> Any:
        # Our check for NaN makes a second reader of a maximum's input. With a transpose for each,
        # both can be folded into the reductions; tf2onnx does that for images only.
        name = trans.output[0]
        readers = {node.type: node for node in self._g.find_output_consumers(name)}
        if set(readers) in ({"Abs", "ReduceMax"}, {"Abs", "ReduceMin"}):
            own = self._g.make_node("Transpose", trans.input[:1], attr=trans.get_onnx_attrs())
            self._g.replace_input(readers["Abs"], name, own.output[0])
        return super()._handle_nhwc_tranpose(trans)

    def _add_handler(self, trans: Any, node: Any) -> Any:
        # tf2onnx takes any constant for a convolution's bias, and crashes on a scalar.
        shape = self._g.get_shape(node.input[1])
        if node.inputs[1].is_const() and (not shape or max(shape) != shape[-1]):
            return self._handle_node_having_branches(trans, node)
        return super()._add_handler(trans, node)

    def _mul_handler(self, trans: Any, node: Any) -> Any:
        # tf2onnx moves a transpose past x * x without updating the shapes.
        is_square, shape = node.input[0] == node.input[1], self._g.get_shape(node.output[0])
        moved = super()._mul_handler(trans, node)
        if moved and is_square and shape:
            order = invert_perm(trans.get_attr_value("perm"))
            self._g.set_shape(node.output[0], [shape[axis] for axis in order])
        return moved


class _Reshapes(ReshapeOptimizer):  # type: ignore[misc]
    def _optimize_reshape(self, node: Any, graph: Any) -> Any:
        # The constant shape that this pass writes uses 0 for "as in the input".
        changed = super()._optimize_reshape(node, graph)
        if changed:
            node.attr.pop("allowzero", None)
        return changed


def _is_lossless(source: int | None, target: int) -> bool:
    if not source:
        return False
    before, after = tensor_dtype_to_np_dtype(source), tensor_dtype_to_np_dtype(target)
    # NumPy calls int64 to float64 safe, though it rounds.
    widens = after.itemsize > before.itemsize or before.kind == "b"
    return before == after or (widens and after.kind != "O" and bool(np.can_cast(before, after)))


def keeping_lossy_casts() -> AbstractContextManager[Any]:
    """Stop tf2onnx from dropping a cast that rounds, such as to int32 on the way to bool."""
    merges = back_to_back_optimizer._func_map

    def merge_casts(graph: Any, node: Any, readers: list[Any]) -> Any:
        if _is_lossless(graph.get_dtype(node.input[0]), node.get_attr_value("to")):
            return merges["Cast",](graph, node, readers)
        return [reader.output[0] for reader in readers]

    return swapped(back_to_back_optimizer, "_func_map", {**merges, ("Cast",): merge_casts})


OPTIMIZERS: dict[str, Any] = {
    **optimizer._get_optimizers(),
    "optimize_transpose": _Transposes,
    "reshape_optimizer": _Reshapes,
}


def run_pass(name: str, graph: Any, iteration: int) -> bool:
    """Run a pass in place, and tell whether it wants another round.

    Its public method would also rebuild every proto and count every node twice.
    """
    instance = OPTIMIZERS[name]()
    instance.opt_iteration = iteration
    instance._optimize(graph)
    return bool(instance.graph_been_opt)
