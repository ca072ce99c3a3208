"""Turns a traced function into graphs for tf2onnx, in one pass over its ops.

Calls are inlined, whether or not they ask for XLA. Every op whose inputs are known is run by
TensorFlow itself, which reads out variables, tables and captured tensors and folds constants
exactly. Ops that no output needs, assertions among them, are left out.

Each tensor of the trace is mapped to an `Item`: its value if that is known, or else the name of
the tensor that holds it in the graph being built.

A few of the nodes have op types of our own, which `handlers` converts: NativeRecurrence,
FrozenLookup, RoundToBfloat16, and Dense followed by the type of a TensorList op.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tf2onnx import tf_utils

from .._core.tensorflow_private import eager_mode
from .._core.types import Array
from .._errors import NodeError, summary
from .._model.graph_queries import (
    BRANCHES,
    CALLS,
    IDENTITIES,
    LOOPS,
    branch_graphs,
    called_graphs,
    is_if,
    loop_graphs,
    needed_tensors,
    origin,
    written_inputs,
)
from .._model.recurrent import marked_results
from .evaluation import RESOURCE_READS, evaluate
from .graph_builder import GraphBuilder, Item, Known, ModelState, onnx_dtype
from .handlers import HANDLERS
from .handlers.refusals import NO_HANDLER
from .tensor_lists import lists_are_sequential

# tf2onnx expects the first two inputs of a loop to be its counter and its iteration limit.
_LOOP_BOOKKEEPING_INPUTS = 2


class Frozen(NamedTuple):
    """A function as tf2onnx graphs, whose nodes still have TensorFlow's op types."""

    graph: Any
    bodies: list[Any]
    """The graphs of its loops and branches, inner ones first."""
    held_out: list[Array]
    """The weights that its `WEIGHT` ops stand for."""


def freeze(
    function: Any, input_names: Sequence[str], output_names: Sequence[str], *, hold_out: bool
) -> Frozen:
    """Freeze a concrete function, or raise NodeError. `hold_out` keeps large weights aside."""
    graph = function.graph
    state = ModelState(
        hold_out=hold_out,
        dense_lists=not lists_are_sequential(graph),
        names={*input_names, *output_names},
    )
    builder = GraphBuilder(state)

    # The inputs of the graph are the model's own, and then the variables and tensors it captured.
    arguments: list[Item] = []
    for tensor, name in zip(graph.inputs, input_names, strict=False):
        arguments.append(builder.add_input(tensor, name))
    writers = written_inputs(graph)
    for position, capture in enumerate(function.captured_inputs, start=len(arguments)):
        arguments.append(Known(capture, written_by=writers.get(position)))

    outputs = graph.outputs[: len(output_names)]
    with eager_mode(), tf.device("/cpu:0"):
        results = _inline(builder, graph, arguments, outputs, prefix="")
        for item, tensor, name in zip(results, outputs, output_names, strict=True):
            builder.add_output(item, tensor, name)
    return Frozen(builder.finish(), state.bodies, state.held_out)


def _inline(
    builder: GraphBuilder,
    graph: Any,
    arguments: Sequence[Item],
    outputs: Sequence[Any],
    prefix: str,
) -> list[Item]:
    """Add the ops of `graph` that `outputs` need, and return the item for each of those.

    `arguments` are the items for the inputs of `graph`. `prefix` goes in front of each node's name,
    which so keeps the scope of the layer that it came from.
    """
    needed = needed_tensors(outputs)
    items = {tensor.name: item for tensor, item in zip(graph.inputs, arguments, strict=True)}

    def items_for(tensors: Sequence[Any]) -> list[Item]:
        return [items[tensor.name] for tensor in tensors]

    for op in graph.get_operations():
        wanted = [y for y in op.outputs if y.name in needed and y.name not in items]
        if not wanted:
            continue
        name = prefix + op.name

        # Each case ends with one result per wanted tensor. Some cannot help computing all outputs.
        results: Sequence[Item]
        result_count = marked_results(op)
        if result_count:
            wanted = op.outputs[:result_count]
            operands = items_for(op.inputs[result_count:])
            results = builder.add("NativeRecurrence", name, operands, wanted)
        elif op.type in IDENTITIES or op.type == "IdentityN":
            results = items_for(_counterparts(wanted, op.inputs))
        elif op.type in CALLS:
            (callee,) = called_graphs(op)
            callee_outputs = _counterparts(wanted, callee.outputs)
            results = _inline(builder, callee, items_for(op.inputs), callee_outputs, f"{name}/")
        elif op.type in BRANCHES:
            results = _add_branches(builder, op, name, items_for(op.inputs), wanted)
        elif op.type in LOOPS:
            wanted = op.outputs
            results = _add_loop(builder, op, name, items_for(op.inputs))
        else:
            wanted = op.outputs
            results = _add_plain_op(builder, op, name, items_for(op.inputs))

        for tensor, item in zip(wanted, results, strict=True):
            items[tensor.name] = item
            if isinstance(item, str):
                builder.refine_shape(item, tensor)
    return items_for(outputs)


def _counterparts(outputs: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    """For some outputs of one op, pick the `tensors` in the same positions."""
    return [tensors[output.value_index] for output in outputs]


def _add_plain_op(builder: GraphBuilder, op: Any, name: str, inputs: list[Item]) -> Sequence[Item]:
    """Return an item for each output of an op that runs no other graph. Add a node if need be."""
    if op.type == "Const":
        value = tf.make_ndarray(op.get_attr("value"))
        return [Known(tf.constant(value, op.outputs[0].dtype))]
    _refuse_changing_state(op, inputs)

    evaluated = evaluate(op, inputs)
    if evaluated:
        return evaluated
    if _adds_zeros(op, inputs):
        return inputs[:1]
    if any(tensor.dtype == tf.resource for tensor in (*op.inputs, *op.outputs)):
        return _add_resource_read(builder, op, name, inputs)

    is_on_dense_list = builder.state.dense_lists and op.type.startswith("TensorList")
    if is_on_dense_list and f"Dense{op.type}" not in HANDLERS:
        raise NodeError(name, op.type, NO_HANDLER)
    try:
        attributes = _attributes(op)
        if is_on_dense_list:
            specs = _dense_list_specs(builder, op, inputs)
            return builder.add(f"Dense{op.type}", name, inputs, specs, attributes)
        results = builder.add(op.type, name, inputs, op.outputs, attributes)
    except (KeyError, TypeError, ValueError) as error:
        reason = f"has a dtype or attribute that ONNX lacks: {summary(error)}"
        raise NodeError(name, op.type, reason) from error

    # float32 stands in for bfloat16, but a cast to it must still round as the model does.
    if op.type == "Cast" and op.outputs[0].dtype == tf.bfloat16:
        return builder.add("RoundToBfloat16", name, results, op.outputs)
    return results


def _refuse_changing_state(op: Any, inputs: Sequence[Item]) -> None:
    for item in inputs:
        if isinstance(item, Known) and item.written_by:
            raise NodeError(
                item.written_by,
                op.type,
                "reads a variable that changes with every call, such as a counter or a random "
                "seed; an ONNX file keeps no state, so pass it in as an input, or "
                "draw random numbers in training only",
            )


def _attributes(op: Any) -> dict[str, Any]:
    """Return an op's attributes in the form that tf2onnx's handlers expect."""
    attributes = {}
    for key, value in tf_utils.read_tf_node_attrs(op)[0].items():
        if not key.startswith("_"):  # TensorFlow's notes to itself, such as _XlaCompile.
            attributes[key] = value
    if op.type == "Cast":
        attributes["to"] = onnx_dtype(op.outputs[0].dtype)
    return attributes


def _adds_zeros(op: Any, inputs: Sequence[Item]) -> bool:
    """Recognise a bias of zeros along the last axis, which need not cost a node."""
    if op.type != "AddV2":
        return False
    bias = inputs[1]
    if not isinstance(bias, Known):
        return False

    # Adding zeros of any other shape might broadcast the first operand.
    shape, bias_shape = op.inputs[0].shape, bias.tensor.shape
    if not shape.rank or not 1 <= bias_shape.rank <= shape.rank:
        return False
    return shape[-1] == bias_shape[-1] == bias_shape.num_elements() and not np.any(bias.tensor)


def _dense_list_specs(builder: GraphBuilder, op: Any, inputs: Sequence[Item]) -> list[Any]:
    """Describe the outputs of a TensorArray op, with the arrays as dense tensors."""
    if op.type == "TensorListResize":  # It has no attribute for the dtype of the elements.
        return [builder.spec_of(inputs[0], op.outputs[0])]
    specs = []
    for output in op.outputs:
        if output.dtype == tf.variant:
            specs.append(tf.TensorSpec(None, op.get_attr("element_dtype")))
        else:
            specs.append(output)
    return specs


def _add_resource_read(
    builder: GraphBuilder, op: Any, name: str, inputs: Sequence[Item]
) -> Sequence[Item]:
    """Convert a read of a variable or table at positions that are only known at run time.

    The whole variable or table becomes a constant, as an embedding does.
    """
    if op.type not in RESOURCE_READS or not isinstance(inputs[0], Known):
        raise NodeError(name, op.type, "uses a TensorFlow resource that has no ONNX form")
    resource, operands = inputs[0], inputs[1:]

    if op.type == "LookupTableFindV2":
        keys, values = tf.raw_ops.LookupTableExportV2(
            table_handle=resource.tensor, Tkeys=op.get_attr("Tin"), Tvalues=op.get_attr("Tout")
        )
        return builder.add(
            "FrozenLookup", name, [Known(keys), Known(values), *operands], op.outputs
        )

    if resource.contents is None:
        value = tf.raw_ops.ReadVariableOp(resource=resource.tensor, dtype=op.get_attr("dtype"))
        resource.contents = Known(value)
    if op.type == "ResourceGatherNd":
        return builder.add("GatherNd", name, [resource.contents, *operands], op.outputs)

    # A ResourceGather always gathers along the first axis after the batch axes.
    batch_dims = op.get_attr("batch_dims")
    axis = Known(tf.constant(batch_dims))
    gather_inputs = [resource.contents, *operands, axis]
    return builder.add("GatherV2", name, gather_inputs, op.outputs, {"batch_dims": batch_dims})


def _open_body(
    outer: GraphBuilder, items: Sequence[Item], tensors: Sequence[Any], moves_in: Sequence[bool]
) -> tuple[GraphBuilder, list[Item]]:
    """Start a body, and return it with its own view of `items`, which stand for `tensors`.

    Known items for which `moves_in` is true stay known in the body. The others become its inputs.
    """
    body = GraphBuilder(outer.state)
    arguments: list[Item] = []
    for item, tensor, moves in zip(items, tensors, moves_in, strict=True):
        if moves:
            arguments.append(item)
        else:
            arguments.append(body.add_input(outer.spec_of(item, tensor)))
    return body, arguments


def _close_body(body: GraphBuilder, results: Sequence[Item], tensors: Sequence[Any]) -> str:
    """Give a body its outputs, which stand for `tensors`, and return its name."""
    for item, tensor in zip(results, tensors, strict=True):
        body.add_output(item, tensor)
    return body.finish_as_body()


def _add_loop(builder: GraphBuilder, op: Any, name: str, inputs: list[Item]) -> list[Item]:
    """Convert a While, and return an item for each of its outputs.

    TensorFlow passes weights through a loop like any other value. Here, a known value that no
    step changes moves into the bodies instead, and only the others are carried from step to step.
    """
    condition, step = loop_graphs(op)
    is_invariant = []
    for position, item in enumerate(inputs):
        is_unchanged = origin(step.outputs[position]) is step.inputs[position]
        is_bookkeeping = position < _LOOP_BOOKKEEPING_INPUTS
        is_invariant.append(isinstance(item, Known) and is_unchanged and not is_bookkeeping)
    carried = [position for position in range(len(inputs)) if not is_invariant[position]]

    def add_body(graph: Any, outputs: Sequence[Any]) -> str:
        body, arguments = _open_body(builder, inputs, graph.inputs, moves_in=is_invariant)
        results = _inline(body, graph, arguments, outputs, f"{name}/")
        return _close_body(body, results, outputs)

    bodies = {
        "cond": add_body(condition, condition.outputs),
        "body": add_body(step, [step.outputs[position] for position in carried]),
    }
    starts = [inputs[position] for position in carried]
    specs = [builder.spec_of(inputs[position], op.outputs[position]) for position in carried]
    finals = builder.add("While", name, starts, specs, bodies)

    results = list(inputs)
    for position, final in zip(carried, finals, strict=True):
        results[position] = final
    return results


def _add_branches(
    builder: GraphBuilder,
    op: Any,
    name: str,
    inputs: list[Item],
    wanted: Sequence[Any],
    first: int = 0,
) -> Sequence[Item]:
    """Convert an If, or a Case from its branch `first` on, and return the `wanted` outputs.

    ONNX has no Case, so three branches become `a if i == 0 else (b if i == 1 else c)`.
    As in TensorFlow, an index that is out of range takes the last branch.
    """
    selector = inputs[0]
    graphs = branch_graphs(op)
    last = len(graphs) - 1

    def inline_branch(index: int, into: GraphBuilder, items: Sequence[Item]) -> list[Item]:
        outputs = _counterparts(wanted, graphs[index].outputs)
        return _inline(into, graphs[index], items[1:], outputs, f"{name}/")

    if isinstance(selector, Known):
        # An If has its branch for True first.
        index = int(not selector.tensor) if is_if(op) else int(selector.tensor)
        if not 0 <= index <= last:
            index = last
        return inline_branch(index, builder, inputs)
    if first == last:
        return inline_branch(last, builder, inputs)

    is_known = [isinstance(item, Known) for item in inputs]
    then_body, items = _open_body(builder, inputs, op.inputs, moves_in=is_known)
    then_name = _close_body(then_body, inline_branch(first, then_body, items), wanted)

    else_body, items = _open_body(builder, inputs, op.inputs, moves_in=is_known)
    else_results = _add_branches(else_body, op, name, items, wanted, first + 1)
    else_name = _close_body(else_body, else_results, wanted)

    condition = selector
    if not is_if(op):
        compared: list[Item] = [selector, Known(tf.constant(first))]
        (condition,) = builder.add("Equal", name, compared, [tf.TensorSpec([], tf.bool)])
    computed = [item for item in inputs if isinstance(item, str)]
    bodies = {"then_branch": then_name, "else_branch": else_name}
    return builder.add("StatelessIf", name, [condition, *computed], then_body.output_specs, bodies)
