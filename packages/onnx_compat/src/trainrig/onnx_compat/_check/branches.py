"""Reads a file's comparisons, and finds out which sides of its branches the probes take."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from .._core.protos import all_graphs, all_nodes
from .._core.types import Array
from .facts import MOST_THRESHOLD
from .session import Rejected, Session

_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "Min", "Max", "Clip")


class Side(NamedTuple):
    """One of the two graphs of an If."""

    node: str
    name: str
    """Either "then" or "else"."""


def branch_count(model: onnx.ModelProto) -> int:
    return sum(node.op_type == "If" for node in all_nodes(model))


def file_thresholds(model: onnx.ModelProto) -> dict[float, bool]:
    """Return the numbers that a file compares with or clips to, which the model may not know of.

    Each maps to whether it is an input itself that is compared.
    """
    inputs = {info.name for info in model.graph.input}
    compared: set[str] = set()
    compared_directly: set[str] = set()
    constants = {}
    for graph in all_graphs(model.graph):
        constants.update({tensor.name: tensor for tensor in graph.initializer})
        for node in graph.node:
            if node.op_type in _COMPARISONS:
                compared.update(node.input)
                if not inputs.isdisjoint(node.input):
                    compared_directly.update(node.input)
            elif node.op_type == "Constant" and node.attribute[0].HasField("t"):
                constants[node.output[0]] = node.attribute[0].t

    numbers: dict[float, bool] = {}
    for name in sorted(compared.intersection(constants)):
        tensor = constants[name]
        if np.prod(tensor.dims) == 1 and not tensor.external_data:
            value = onnx.numpy_helper.to_array(tensor)
            if value.dtype.kind in "fiu" and abs(value.item()) <= MOST_THRESHOLD:
                number = float(value.item())
                numbers[number] = name in compared_directly or numbers.get(number, False)
    return numbers


def sides_not_taken(path: Path, runs: Iterable[Mapping[str, Array]]) -> list[Side]:
    """Run a copy of the file that counts, and return the sides that none of the runs took."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    counter = _Counter(side_count=2 * branch_count(model))
    counter.add_to(model.graph)

    counts = np.zeros(len(counter.sides))
    with Session(model.SerializeToString(), path.parent) as session:
        for feeds in runs:
            try:
                (taken,) = session.run([model.graph.output[-1].name], feeds)
            except Rejected:  # The check has dealt with this input already.
                continue
            counts += taken[: len(counts)]
            if counts.all():
                break
    return [side for side, count in zip(counter.sides, counts, strict=True) if not count]


class _Counter:
    """Gives graphs one more output: a vector with the number of times that each side ran."""

    def __init__(self, side_count: int) -> None:
        self.side_count = side_count
        self.sides: list[Side] = []
        self._name_count = 0

    def add_to(self, graph: onnx.GraphProto, side: Side | None = None) -> None:
        own = np.zeros(self.side_count, np.float32)
        if side is not None:
            own[len(self.sides)] = 1
            self.sides.append(side)

        terms = [self._constant(graph, own)]
        for node in list(graph.node):
            if node.op_type == "If":
                for branch in node.attribute:
                    self.add_to(branch.g, Side(node.name, branch.name.removesuffix("_branch")))
                node.output.append(self._name())
                terms.append(node.output[-1])
            elif node.op_type == "Loop":
                terms.append(self._add_to_loop(graph, node))

        total = self._name()
        graph.node.append(helper.make_node("Sum", terms, [total]))
        graph.output.append(
            helper.make_tensor_value_info(total, TensorProto.FLOAT, [self.side_count])
        )

    def _add_to_loop(self, graph: onnx.GraphProto, loop: onnx.NodeProto) -> str:
        # A further output of the body is stacked, with one row for each step.
        self.add_to(loop.attribute[0].g)
        loop.output.append(self._name())
        total = self._name()
        graph.node.append(helper.make_node("Einsum", loop.output[-1:], [total], equation="ij->j"))
        return total

    def _constant(self, graph: onnx.GraphProto, array: Array) -> str:
        name = self._name()
        value = onnx.numpy_helper.from_array(array)
        graph.node.append(helper.make_node("Constant", [], [name], value=value))
        return name

    def _name(self) -> str:
        self._name_count += 1
        return f"trainrig/sides_taken_{self._name_count}"
