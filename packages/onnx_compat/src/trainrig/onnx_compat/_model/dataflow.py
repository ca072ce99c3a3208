"""A flat view of a trace: every tensor with its operands, through calls, loops and branches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from .._core.tensorflow_private import is_compiled_by_xla, is_stateful, run_eagerly
from .graph_queries import BRANCHES, CALLS, IDENTITIES, LOOPS, called_graphs, loop_graphs
from .recurrent import marked_results

# The types of the nodes that are no TensorFlow op.
INPUT = "Input"
CAPTURED = "Captured"
RECURRENCE = "Recurrence"

SHAPE_OPS = frozenset(["Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"])
"""The ops whose result depends on the shape of their operand, and not on its values."""


@dataclass(eq=False, repr=False)
class Node:
    """One tensor. Identities and calls have none, as they only pass a tensor on.

    The first operand of a branch's result is the selector, and that of a loop's its condition.
    """

    type: str
    name: str
    """The name of the op, after those of the calls around it."""
    tensor: Any
    operands: Sequence["Node"] = ()
    reads: frozenset[int] = frozenset()
    """The positions of the model's inputs on whose values it depends."""
    is_constant: bool = False
    """Whether it depends on no input at all, not even on a size."""
    captured: Any = None
    """The eager tensor of a CAPTURED node. For a variable or a table, it is the handle."""


class Dataflow:
    """The nodes that the outputs of a concrete function are computed from, operands first."""

    def __init__(self, function: Any) -> None:
        graph, captures = function.graph, function.captured_inputs
        input_count = len(graph.inputs) - len(captures)
        self.inputs = []
        for position, tensor in enumerate(graph.inputs[:input_count]):
            self.inputs.append(Node(INPUT, tensor.op.name, tensor, reads=frozenset([position])))
        stored = []
        for tensor, capture in zip(graph.inputs[input_count:], captures, strict=True):
            stored.append(Node(CAPTURED, "", tensor, is_constant=True, captured=capture))

        self.uses_xla = False
        """Whether XLA compiles a part of it, with rules of its own for NaN."""
        self._made = [*self.inputs, *stored]
        self.outputs = self._inline(graph, [*self.inputs, *stored], prefix="")
        needed = set(upstream(self.outputs))
        self.nodes = [node for node in self._made if node in needed]

    def _inline(self, graph: Any, arguments: Sequence[Node], prefix: str) -> list[Node]:
        nodes = {tensor.name: node for tensor, node in zip(graph.inputs, arguments, strict=True)}
        for op in graph.get_operations():
            if op.outputs and op.outputs[0].name not in nodes:
                operands = [nodes[tensor.name] for tensor in op.inputs]
                results = self._results(op, prefix + op.name, operands)
                nodes.update(zip((tensor.name for tensor in op.outputs), results, strict=True))
        return [nodes[tensor.name] for tensor in graph.outputs]

    def _results(self, op: Any, name: str, operands: list[Node]) -> list[Node]:
        """Return the node of each output of an op."""
        kind = op.type
        if result_count := marked_results(op):
            rest = operands[result_count:]
            marked = op.outputs[:result_count]
            return [self._add(RECURRENCE, name, tensor, rest) for tensor in marked] + rest
        if kind in IDENTITIES or kind == "IdentityN":
            return operands[: len(op.outputs)]
        if kind in CALLS:
            self.uses_xla |= is_compiled_by_xla(op)
            return self._inline(called_graphs(op)[0], operands, f"{name}/")

        sources: list[Sequence[Node]] = [operands] * len(op.outputs)
        if kind in BRANCHES:
            sides = [self._inline(side, operands[1:], f"{name}/") for side in called_graphs(op)]
            sources = [[operands[0], *results] for results in zip(*sides, strict=True)]
        elif kind in LOOPS:
            sources = self._loop_sources(op, name, operands)
        pairs = zip(op.outputs, sources, strict=True)
        return [self._add(kind, name, tensor, own) for tensor, own in pairs]

    def _loop_sources(self, op: Any, name: str, starts: list[Node]) -> list[Sequence[Node]]:
        """Return the operands of each result of a loop. Two steps stand for all of them."""
        condition, body = loop_graphs(op)
        after_one = self._inline(body, starts, f"{name}/")
        carried = []
        for tensor, start, stepped in zip(body.inputs, starts, after_one, strict=True):
            if stepped is not start:
                start = self._add("Carried", name, tensor, [start, stepped])
                start.is_constant = False  # A counter starts as a constant, and does not stay one.
            carried.append(start)
        (goes_on,) = self._inline(condition, carried, f"{name}/")
        after_two = self._inline(body, carried, f"{name}/")
        return [[goes_on, *pair] for pair in zip(carried, after_two, strict=True)]

    def _add(self, kind: str, name: str, tensor: Any, operands: Sequence[Node]) -> Node:
        node = Node(kind, name, tensor, operands)
        node.is_constant = all(operand.is_constant for operand in operands)
        if kind not in SHAPE_OPS:
            node.reads = frozenset().union(*(operand.reads for operand in operands))
        self._made.append(node)
        return node


def upstream(
    nodes: Sequence[Node], follows: Callable[[Node], Sequence[Node]] = lambda node: node.operands
) -> Iterator[Node]:
    """Yield `nodes` and those that they are computed from, along the operands that it `follows`."""
    seen = set(nodes)
    pending = list(dict.fromkeys(nodes))
    while pending:
        node = pending.pop()
        yield node
        for operand in follows(node):
            if operand not in seen:
                seen.add(operand)
                pending.append(operand)


def value_operands(node: Node) -> Sequence[Node]:
    """Return the operands whose values, and not just whose shapes, a node reads."""
    return () if node.type in SHAPE_OPS else node.operands


def constant_value(node: Node) -> Any:
    """Have TensorFlow compute a constant node. Return an eager tensor, or None if it cannot."""
    values: dict[Node, Any] = {}

    def compute(node: Node) -> Any:
        if node not in values:
            values[node] = _evaluated(node, list(map(compute, node.operands)))
        return values[node]

    return compute(node) if node.is_constant else None


def _evaluated(node: Node, operands: Sequence[Any]) -> Any:
    if node.type == CAPTURED:
        return node.captured
    op = node.tensor.op
    if node.type == "Const":
        return tf.constant(tf.make_ndarray(op.get_attr("value")), node.tensor.dtype)

    is_plain_op = node.type == op.type and node.type not in BRANCHES | LOOPS
    if not is_plain_op or any(operand is None for operand in operands):
        return None
    if is_stateful(op) and node.type != "ReadVariableOp":
        return None
    try:
        return run_eagerly(op, operands)[node.tensor.value_index]
    except tf.errors.OpError:  # It has no CPU kernel, or sits in a branch that is never taken.
        return None
