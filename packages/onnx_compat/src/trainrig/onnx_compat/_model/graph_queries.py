"""Questions about a traced TensorFlow graph."""

from collections.abc import Iterable
from typing import Any

from .._core.tensorflow_private import called_graph
from .recurrent import marked_results

CALLS = frozenset(["PartitionedCall", "StatefulPartitionedCall"])
LOOPS = frozenset(["While", "StatelessWhile"])
BRANCHES = frozenset(["If", "StatelessIf", "Case", "StatelessCase"])
IDENTITIES = frozenset(
    ["Identity", "StopGradient", "PreventGradient", "Snapshot", "EnsureShape", "CheckNumerics"]
)
_MOVES = IDENTITIES | {"Cast", "ExpandDims", "Reshape", "Squeeze", "StridedSlice", "Unpack"}
_WRITES = (
    "Assign",
    "ResourceScatter",
    "ResourceApply",
    "ResourceStridedSliceAssign",
    "LookupTableInsert",
    "LookupTableRemove",
    "RngReadAndSkip",
)


def branch_graphs(op: Any) -> list[Any]:
    """Return the graphs of an If (then, else) or of a Case."""
    if op.type.endswith("If"):
        functions = [op.get_attr("then_branch"), op.get_attr("else_branch")]
    else:
        functions = op.get_attr("branches")
    return [called_graph(op, function) for function in functions]


def called_graphs(op: Any) -> list[Any]:
    if op.type in CALLS or op.type in LOOPS:
        return [called_graph(op, op.get_attr("f" if op.type in CALLS else "body"))]
    return branch_graphs(op) if op.type in BRANCHES else []


def needed_tensors(outputs: Iterable[Any]) -> set[str]:
    """Name the tensors that the given ones are computed from, themselves included."""
    needed: set[str] = set()
    pending = list(outputs)
    while pending:
        tensor = pending.pop()
        if tensor.name in needed:
            continue
        needed.add(tensor.name)
        op = tensor.op
        if count := marked_results(op):
            pending += op.inputs[count:]
        elif op.type == "IdentityN":
            pending.append(op.inputs[tensor.value_index])
        else:
            pending += op.inputs
    return needed


def origin(tensor: Any) -> Any:
    """Follow a tensor back through the ops that only pass it on."""
    while tensor.op.type in IDENTITIES:
        tensor = tensor.op.inputs[0]
    return tensor


def is_read_as_integer(tensor: Any) -> bool:
    """Recognise ids that arrive as floats, as they do through an Input with no dtype."""
    moved = [y for op in tensor.consumers() if op.type in _MOVES for y in op.outputs]
    return any(y.dtype.is_integer or is_read_as_integer(y) for y in moved)


def written_inputs(graph: Any) -> dict[int, str]:
    """Map the position of each variable or table that the graph changes to an op that does it."""
    positions = {tensor.name: i for i, tensor in enumerate(graph.inputs)}
    written: dict[int, str] = {}
    for op in graph.get_operations():
        if op.type.startswith(_WRITES):
            targets = [(op.inputs[0], op.name)]
        else:
            skip = int(op.type in BRANCHES)  # The selector is no argument of the branches.
            targets = [
                (op.inputs[i + skip], f"{op.name}/{name}")
                for g in called_graphs(op)
                for i, name in written_inputs(g).items()
            ]
        for target, name in targets:
            if (position := positions.get(origin(target).name)) is not None:
                written[position] = name
    return written


def computed_dtypes(graph: Any) -> set[str]:
    """Name the dtypes of the tensors in a graph and in the functions that it calls."""
    dtypes: set[str] = set()
    for op in graph.get_operations():
        dtypes.update(y.dtype.real_dtype.name for y in op.outputs)
        for inner in called_graphs(op):
            dtypes |= computed_dtypes(inner)
    return dtypes
