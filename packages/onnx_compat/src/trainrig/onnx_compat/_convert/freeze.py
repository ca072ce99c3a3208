"""Turns a traced function into graphs for tf2onnx, in one pass over its ops.

Calls are inlined, whether or not they ask for XLA. Every op whose inputs are known is run by
TensorFlow itself, which reads out variables, tables and captured tensors and folds constants
exactly. Ops that no output needs, assertions among them, are left out.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tf2onnx import tf_utils

from .._core.tensorflow_private import called_graph, eager_mode, is_stateful, run_eagerly
from .._errors import NodeError, summary
from .._model.graph_queries import (
    BRANCHES,
    CALLS,
    IDENTITIES,
    LOOPS,
    branch_graphs,
    needed_tensors,
    origin,
    written_inputs,
)
from .._model.recurrent import marked_results
from .graph_builder import Draft, Item, Known, Shared, onnx_dtype
from .tensor_lists import lists_are_sequential

_READS = frozenset(
    [
        "ReadVariableOp",
        "ResourceGather",
        "ResourceGatherNd",
        "VariableShape",
        "LookupTableFindV2",
        "LookupTableSizeV2",
    ]
)
# Runtimes recognise these around a weight, so they must stay in the graph.
_NEVER_FOLDED = ("FakeQuant", "QuantizeAndDequantize", "Placeholder")
_FREE_BYTES = 1 << 18  # A constant up to this size is folded however small its inputs are.


def freeze(
    function: Any, input_names: Sequence[str], output_names: Sequence[str], *, hold_out: bool
) -> tuple[Any, Shared]:
    """Return the main graph of a concrete function, and the bodies and weights that go with it."""
    graph = function.graph
    shared = Shared(hold_out, not lists_are_sequential(graph), names={*input_names, *output_names})
    draft = Draft(shared)
    arguments: list[Item] = [
        draft.add_input(tensor, name)
        for tensor, name in zip(graph.inputs, input_names, strict=False)
    ]
    written = written_inputs(graph)
    for position, capture in enumerate(function.captured_inputs, len(arguments)):
        arguments.append(Known(capture, written.get(position)))
    outputs = graph.outputs[: len(output_names)]
    with eager_mode(), tf.device("/cpu:0"):
        results = _inline(draft, graph, arguments, outputs, "")
        for item, tensor, name in zip(results, outputs, output_names, strict=True):
            draft.add_output(item, tensor, name)
    return draft.finish(), shared


def _inline(
    draft: Draft, graph: Any, arguments: Sequence[Item], outputs: Sequence[Any], prefix: str
) -> list[Item]:
    needed = needed_tensors(outputs)
    items = {tensor.name: item for tensor, item in zip(graph.inputs, arguments, strict=True)}
    for op in graph.get_operations():
        wanted = [y for y in op.outputs if y.name in needed and y.name not in items]
        if not wanted:
            continue
        name = prefix + op.name
        results: Sequence[Item]
        if count := marked_results(op):
            wanted, operands = op.outputs[:count], [items[x.name] for x in op.inputs[count:]]
            results = draft.add("NativeRecurrence", name, operands, wanted)
        elif op.type in IDENTITIES or op.type == "IdentityN":
            results = [items[op.inputs[y.value_index].name] for y in wanted]
        elif op.type in CALLS:
            inner, inputs = called_graph(op, op.get_attr("f")), [items[x.name] for x in op.inputs]
            inner_outputs = [inner.outputs[y.value_index] for y in wanted]
            results = _inline(draft, inner, inputs, inner_outputs, f"{name}/")
        elif op.type in BRANCHES:
            results = _branch(draft, op, name, [items[x.name] for x in op.inputs], wanted)
        else:
            wanted = op.outputs
            results = _convert(draft, op, name, [items[x.name] for x in op.inputs])
        for tensor, item in zip(wanted, results, strict=True):
            items[tensor.name] = item
            if isinstance(item, str):
                draft.refine(item, tensor)
    return [items[tensor.name] for tensor in outputs]


def _convert(draft: Draft, op: Any, name: str, inputs: list[Item]) -> Sequence[Item]:
    if op.type in LOOPS:
        return _loop(draft, op, name, inputs)
    if op.type == "Const":
        return [Known(tf.constant(tf.make_ndarray(op.get_attr("value")), op.outputs[0].dtype))]
    for item in inputs:
        if isinstance(item, Known) and item.written_by:
            raise NodeError(
                item.written_by,
                op.type,
                "reads a variable that changes with every call, such as the state of a stateful "
                "RNN or a random seed; an ONNX file keeps no state, so pass it in as an input, or "
                "draw random numbers in training only",
            )
    if folded := _fold(op, inputs) or _static_size(op, inputs):
        return folded
    if _adds_zeros(op, inputs):
        return inputs[:1]
    if any(x.dtype == tf.resource for x in (*op.inputs, *op.outputs)):
        return _read(draft, op, name, inputs)
    try:
        attributes = tf_utils.read_tf_node_attrs(op)[0]
        attributes = {key: value for key, value in attributes.items() if not key.startswith("_")}
        if op.type == "Cast":
            attributes["to"] = onnx_dtype(op.outputs[0].dtype)
        if draft.shared.dense_lists and op.type.startswith("TensorList"):
            return draft.add(
                f"Dense{op.type}", name, inputs, _as_dense(draft, op, inputs), attributes
            )
        results = draft.add(op.type, name, inputs, op.outputs, attributes)
    except (KeyError, TypeError, ValueError) as error:
        reason = f"has a dtype or attribute that ONNX lacks: {summary(error)}"
        raise NodeError(name, op.type, reason) from error
    if op.type == "Cast" and op.outputs[0].dtype == tf.bfloat16:
        return draft.add("RoundToBfloat16", name, results, op.outputs)
    return results


def _as_dense(draft: Draft, op: Any, inputs: Sequence[Item]) -> list[Any]:
    """Describe the outputs of a TensorArray op, with the arrays as dense tensors."""
    if op.type == "TensorListResize":
        return [draft.describe(inputs[0], op.outputs[0])]
    return [
        tf.TensorSpec(None, op.get_attr("element_dtype")) if y.dtype == tf.variant else y
        for y in op.outputs
    ]


def _fold(op: Any, inputs: Sequence[Item]) -> list[Known] | None:
    if op.type in ("Shape", "Size", "Rank") and op.inputs[0].shape.is_fully_defined():
        shape = op.inputs[0].shape
        value = {"Shape": shape.as_list(), "Size": shape.num_elements(), "Rank": shape.rank}
        return [Known(tf.constant(value[op.type], op.outputs[0].dtype))]
    if op.type == "Rank" and op.inputs[0].shape.rank is not None:
        return [Known(tf.constant(op.inputs[0].shape.rank))]
    values = [item.tensor for item in inputs if isinstance(item, Known)]
    if len(values) < len(inputs) or op.type.startswith(_NEVER_FOLDED):
        return None
    if any(y.dtype in (tf.variant, tf.resource) for y in op.outputs):
        return None
    if op.type not in _READS:
        grows = sum(map(_bytes, op.outputs)) > max(_FREE_BYTES, 2 * sum(map(_bytes, values)))
        if grows or is_stateful(op):
            return None
    try:
        return [Known(result) for result in run_eagerly(op, values)]
    except (tf.errors.NotFoundError, tf.errors.UnimplementedError, tf.errors.InvalidArgumentError):
        return None  # It has no CPU kernel, or sits in a branch that is never taken.


def _adds_zeros(op: Any, inputs: Sequence[Item]) -> bool:
    """Recognise a bias of zeros along the last axis, which need not cost a node."""
    if op.type != "AddV2" or not isinstance(bias := inputs[1], Known):
        return False
    shape, sizes = op.inputs[0].shape, bias.tensor.shape
    if not shape.rank or not 1 <= sizes.rank <= shape.rank:
        return False
    return shape[-1] == sizes[-1] == sizes.num_elements() and not np.any(bias.tensor)


def _bytes(tensor: Any) -> int:
    return int((tensor.shape.num_elements() or 0) * tensor.dtype.size)


def _static_size(op: Any, inputs: Sequence[Item]) -> list[Known] | None:
    """Fold `tf.shape(x)[i]` where that axis is static though others are not."""
    if op.type != "StridedSlice" or op.inputs[0].op.type != "Shape":
        return None
    shape = op.inputs[0].op.inputs[0].shape
    if shape.rank is None:
        return None
    sizes = tf.constant([-1 if n is None else n for n in shape], op.inputs[0].dtype)
    folded = _fold(op, [Known(sizes), *inputs[1:]])
    return folded if folded and np.all(folded[0].tensor.numpy() >= 0) else None


def _read(draft: Draft, op: Any, name: str, inputs: Sequence[Item]) -> Sequence[Item]:
    """Convert a read of a variable or table at positions that are only known at run time."""
    resource, operands = inputs[0] if inputs else None, list(inputs[1:])
    if not isinstance(resource, Known) or op.type not in _READS:
        raise NodeError(name, op.type, "uses a TensorFlow resource that has no ONNX form")
    if op.type == "LookupTableFindV2":
        table = tf.raw_ops.LookupTableExportV2(
            table_handle=resource.tensor, Tkeys=op.get_attr("Tin"), Tvalues=op.get_attr("Tout")
        )
        return draft.add("FrozenLookup", name, [*map(Known, table), *operands], op.outputs)
    if resource.contents is None:
        value = tf.raw_ops.ReadVariableOp(resource=resource.tensor, dtype=op.get_attr("dtype"))
        resource.contents = Known(value)
    if op.type == "ResourceGatherNd":
        return draft.add("GatherNd", name, [resource.contents, *operands], op.outputs)
    depth = op.get_attr("batch_dims")
    operands = [resource.contents, *operands, Known(tf.constant(depth))]
    return draft.add("GatherV2", name, operands, op.outputs, {"batch_dims": depth})


def _open_body(
    draft: Draft, items: Sequence[Item], tensors: Sequence[Any], inside: Sequence[bool]
) -> tuple[Draft, list[Item]]:
    """Start a body. The items marked `inside` move into it; the others become its inputs."""
    body = Draft(draft.shared)
    return body, [
        item if moves else body.add_input(draft.describe(item, tensor))
        for item, tensor, moves in zip(items, tensors, inside, strict=True)
    ]


def _close_body(body: Draft, results: Sequence[Item], tensors: Sequence[Any]) -> str:
    for item, tensor in zip(results, tensors, strict=True):
        body.add_output(item, tensor)
    return body.finish_as_body()


def _loop(draft: Draft, op: Any, name: str, inputs: list[Item]) -> list[Item]:
    condition, step = (called_graph(op, op.get_attr(key)) for key in ("cond", "body"))
    # tf2onnx expects the counter and the iteration limit in the first two places.
    fixed = [
        i > 1 and isinstance(item, Known) and origin(step.outputs[i]) is step.inputs[i]
        for i, item in enumerate(inputs)
    ]
    carried = [i for i in range(len(inputs)) if not fixed[i]]
    bodies = {}
    for key, graph, outputs in (
        ("cond", condition, condition.outputs),
        ("body", step, [step.outputs[i] for i in carried]),
    ):
        body, arguments = _open_body(draft, inputs, graph.inputs, fixed)
        results = _inline(body, graph, arguments, outputs, f"{name}/")
        bodies[key] = _close_body(body, results, outputs)
    finals = [draft.describe(inputs[i], op.outputs[i]) for i in carried]
    names = iter(draft.add("While", name, [inputs[i] for i in carried], finals, bodies))
    return [item if is_fixed else next(names) for item, is_fixed in zip(inputs, fixed, strict=True)]


def _branch(
    draft: Draft, op: Any, name: str, inputs: list[Item], wanted: Sequence[Any], first: int = 0
) -> Sequence[Item]:
    """Convert an If, or a Case from its branch `first` on, as a chain of Ifs."""
    selector, graphs = inputs[0], branch_graphs(op)
    is_if, last = op.type.endswith("If"), len(graphs) - 1

    def take(index: int, into: Draft, items: Sequence[Item]) -> list[Item]:
        outputs = [graphs[index].outputs[y.value_index] for y in wanted]
        return _inline(into, graphs[index], items[1:], outputs, f"{name}/")

    if isinstance(selector, Known):
        index = int(not selector.tensor) if is_if else int(selector.tensor)
        return take(index if 0 <= index <= last else last, draft, inputs)
    if first == last:
        return take(last, draft, inputs)
    known = [isinstance(item, Known) for item in inputs]
    taken, items = _open_body(draft, inputs, op.inputs, known)
    bodies = {"then_branch": _close_body(taken, take(first, taken, items), wanted)}
    rest, items = _open_body(draft, inputs, op.inputs, known)
    bodies["else_branch"] = _close_body(
        rest, _branch(rest, op, name, items, wanted, first + 1), wanted
    )
    if not is_if:
        number = Known(tf.constant(first))
        (selector,) = draft.add("Equal", name, [selector, number], [tf.TensorSpec([], tf.bool)])
    operands: list[Item] = [selector, *(item for item in inputs if isinstance(item, str))]
    return draft.add("StatelessIf", name, operands, taken.results, bodies)
