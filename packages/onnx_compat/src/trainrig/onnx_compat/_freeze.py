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

from ._analysis import (
    BRANCHES,
    CALLS,
    IDENTITIES,
    LOOPS,
    branch_graphs,
    needed_tensors,
    origin,
    written_inputs,
)
from ._draft import Draft, Item, Known, Shared, onnx_dtype
from ._errors import NodeError, summary
from ._lists import lists_are_sequential
from ._recurrent import marked_results
from ._tensorflow_api import called_graph, eager_mode, is_stateful, run_eagerly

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
                "RNN or a random seed; an ONNX file keeps no state, so pass it in as an input",
            )
    if folded := _fold(op, inputs) or _static_size(op, inputs):
        return folded
    if any(x.dtype == tf.resource for x in (*op.inputs, *op.outputs)):
        return _read(draft, op, name, inputs)
    try:
        attributes = tf_utils.read_tf_node_attrs(op)[0]
        attributes = {key: value for key, value in attributes.items() if not key.startswith("_")}
        if op.type == "Cast":
            attributes["to"] = onnx_dtype(op.outputs[0].dtype)
        is_dense = draft.shared.dense_lists and op.type.startswith("TensorList")
        results = draft.add("Dense" * is_dense + op.type, name, inputs, op.outputs, attributes)
    except (KeyError, TypeError, ValueError) as error:
        reason = f"has a dtype or attribute that ONNX lacks: {summary(error)}"
        raise NodeError(name, op.type, reason) from error
    if op.type == "Cast" and op.outputs[0].dtype == tf.bfloat16:
        return draft.add("RoundToBfloat16", name, results, op.outputs)
    return results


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
    resource, *rest = inputs or [None]
    if not isinstance(resource, Known) or op.type not in _READS:
        raise NodeError(name, op.type, "uses a TensorFlow resource that has no ONNX form")
    operands = [item for item in rest if item is not None]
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


def _body(
    draft: Draft,
    graph: Any,
    fixed: Sequence[Item | None],
    outputs: Sequence[Any],
    name: str,
    unused: Sequence[Any] = (),
) -> str:
    """Convert a function. Its known arguments move inside; the others become its inputs."""
    body = Draft(draft.shared)
    arguments = [
        item if isinstance(item, Known) else body.add_input(tensor)
        for tensor, item in zip(graph.inputs, fixed, strict=True)
    ]
    for tensor in unused:
        body.add_input(tensor)
    for item, tensor in zip(
        _inline(body, graph, arguments, outputs, f"{name}/"), outputs, strict=True
    ):
        body.add_output(item, tensor)
    return body.finish_as_body()


def _loop(draft: Draft, op: Any, name: str, inputs: list[Item]) -> list[Item]:
    condition, body = (called_graph(op, op.get_attr(key)) for key in ("cond", "body"))
    # tf2onnx expects the counter and the iteration limit in the first two places.
    fixed = [
        item if i > 1 and isinstance(item, Known) and origin(after) is before else None
        for i, (item, before, after) in enumerate(
            zip(inputs, body.inputs, body.outputs, strict=True)
        )
    ]
    carried = [i for i, item in enumerate(fixed) if item is None]
    bodies = {
        "cond": _body(draft, condition, fixed, condition.outputs, name),
        "body": _body(draft, body, fixed, [body.outputs[i] for i in carried], name),
    }
    outputs = [op.outputs[i] for i in carried]
    results = iter(draft.add("While", name, [inputs[i] for i in carried], outputs, bodies))
    return [item or next(results) for item in fixed]


def _branch(
    draft: Draft, op: Any, name: str, inputs: list[Item], wanted: Sequence[Any], first: int = 0
) -> Sequence[Item]:
    """Convert an If, or a Case from its branch `first` on, as a chain of Ifs."""
    (selector, *arguments), graphs = inputs, branch_graphs(op)
    is_if, last = op.type.endswith("If"), len(graphs) - 1

    def outputs(index: int) -> list[Any]:
        return [graphs[index].outputs[y.value_index] for y in wanted]

    if isinstance(selector, Known) or first == last:
        index = last
        if isinstance(selector, Known):
            index = int(not selector.tensor) if is_if else int(selector.tensor)
            index = index if 0 <= index <= last else last
        return _inline(draft, graphs[index], arguments, outputs(index), f"{name}/")
    # Both branches take the same inputs, and the rest of a Case needs the selector.
    unused = [] if is_if else [op.inputs[0]]
    bodies = {"then_branch": _body(draft, graphs[first], arguments, outputs(first), name, unused)}
    if is_if:
        condition, passed = selector, arguments
        bodies["else_branch"] = _body(draft, graphs[1], arguments, outputs(1), name)
    else:
        operands = [selector, Known(tf.constant(first))]
        (condition,) = draft.add("Equal", name, operands, [tf.TensorSpec([], tf.bool)])
        rest, passed = Draft(draft.shared), [*arguments, selector]
        *inner, again = (
            item if isinstance(item, Known) else rest.add_input(tensor)
            for item, tensor in zip(passed, [*op.inputs[1:], op.inputs[0]], strict=True)
        )
        for item, y in zip(
            _branch(rest, op, name, [again, *inner], wanted, first + 1), wanted, strict=True
        ):
            rest.add_output(item, y)
        bodies["else_branch"] = rest.finish_as_body()
    operands = [condition, *(item for item in passed if isinstance(item, str))]
    return draft.add("StatelessIf", name, operands, wanted, bodies)
