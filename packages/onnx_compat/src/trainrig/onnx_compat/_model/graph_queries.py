"""Questions about a traced TensorFlow graph."""

from collections.abc import Iterable, Iterator
from typing import Any

from .._core.tensorflow_private import called_graph
from .recurrent import marked_results

# The types of the ops that run other graphs.
CALLS = frozenset(["PartitionedCall", "StatefulPartitionedCall"])
LOOPS = frozenset(["While", "StatelessWhile"])
BRANCHES = frozenset(["If", "StatelessIf", "Case", "StatelessCase"])

# The ops whose result is their first input.
IDENTITIES = frozenset(
    ["Identity", "StopGradient", "PreventGradient", "Snapshot", "EnsureShape", "CheckNumerics"]
)

# The ops that rearrange or cast values without computing on them.
MOVES = IDENTITIES | {"Cast", "ExpandDims", "Reshape", "Squeeze", "StridedSlice", "Unpack"}

# An op whose type starts with one of these changes the variable or table that is its first input.
_WRITES = (
    "Assign",
    "ResourceScatter",
    "ResourceApply",
    "ResourceStridedSliceAssign",
    "LookupTableInsert",
    "LookupTableRemove",
    "RngReadAndSkip",
)


def is_if(op: Any) -> bool:
    """Tell an If, which selects by a boolean, from a Case, which selects by an index."""
    return bool(op.type.endswith("If"))


def branch_graphs(op: Any) -> list[Any]:
    """Return the graphs of an If (then, else) or of a Case."""
    if is_if(op):
        functions = [op.get_attr("then_branch"), op.get_attr("else_branch")]
    else:
        functions = op.get_attr("branches")
    return [called_graph(op, function) for function in functions]


def loop_graphs(op: Any) -> tuple[Any, Any]:
    """Return the graphs of a While: its condition, and its body."""
    return called_graph(op, op.get_attr("cond")), called_graph(op, op.get_attr("body"))


def called_graphs(op: Any) -> list[Any]:
    """Return the graph of a call, the body of a loop, or all branches; nothing for other ops."""
    if op.type in CALLS:
        return [called_graph(op, op.get_attr("f"))]
    if op.type in LOOPS:
        return [called_graph(op, op.get_attr("body"))]
    if op.type in BRANCHES:
        return branch_graphs(op)
    return []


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
        result_count = marked_results(op)
        if result_count:  # A native node will replace the loop, so only its operands are needed.
            pending += op.inputs[result_count:]
        elif op.type == "IdentityN":  # Each output depends on the input in the same place only.
            pending.append(op.inputs[tensor.value_index])
        else:
            pending += op.inputs
    return needed


def origin(tensor: Any) -> Any:
    """Follow a tensor back through the ops that only pass it on."""
    while tensor.op.type in IDENTITIES:
        tensor = tensor.op.inputs[0]
    return tensor


def written_inputs(graph: Any) -> dict[int, str]:
    """Find the variables and tables among a graph's inputs that it changes.

    Map the position of each to the full name of an op that changes it.
    """
    positions = {tensor.name: position for position, tensor in enumerate(graph.inputs)}
    written: dict[int, str] = {}
    for op in graph.get_operations():
        for resource, writer in _writes(op):
            name = origin(resource).name
            if name in positions:
                written[positions[name]] = writer
    return written


def _writes(op: Any) -> Iterator[tuple[Any, str]]:
    """Yield each input that an op or a graph inside it changes, with the name of the writer."""
    if op.type.startswith(_WRITES):
        yield op.inputs[0], op.name
        return
    # The first input of an If or a Case selects the branch, and is no argument of it.
    offset = int(op.type in BRANCHES)
    for inner in called_graphs(op):
        for position, writer in written_inputs(inner).items():
            yield op.inputs[offset + position], f"{op.name}/{writer}"


def computed_dtypes(graph: Any) -> set[str]:
    """Name the dtypes of the tensors in a graph and in the functions that it calls.

    A complex dtype counts as that of its parts.
    """
    dtypes: set[str] = set()
    for op in graph.get_operations():
        for output in op.outputs:
            dtypes.add(output.dtype.real_dtype.name)
        for inner in called_graphs(op):
            dtypes |= computed_dtypes(inner)
    return dtypes
