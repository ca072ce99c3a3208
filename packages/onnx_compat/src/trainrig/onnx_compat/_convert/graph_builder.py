"""Collects nodes into the graphs that tf2onnx converts.

The nodes are ONNX protos already, but they still have TensorFlow's op types and attributes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx
import tensorflow as tf
from tf2onnx import tf_utils, utils
from tf2onnx.graph import Graph

from .._core.types import Array

WEIGHT = "HeldOutWeight"
"""The type of the op that stands in for a held-out weight. Its one attribute is an index."""

_LARGE_CONSTANT = 1024  # elements


@dataclass(eq=False)
class Known:
    """A tensor whose value is fixed at export time: a weight, a table, or a result of them."""

    tensor: Any
    """An eager tensor. For a variable or a table, it is the handle."""
    written_by: str | None = None
    """For a variable or table that the model changes as it runs, the op that does so."""
    contents: "Known | None" = None
    """The value of a variable, once it was read, so that all its readers share one copy."""


Item: TypeAlias = Known | str
"""A known value, or the name of a tensor that is computed at run time."""


@dataclass(kw_only=True)
class ModelState:
    """What a model's main graph has in common with the bodies of its loops and branches."""

    hold_out: bool
    """Whether large weights go to `held_out`, leaving an op of type `WEIGHT` in the graph."""
    dense_lists: bool
    """Whether each TensorArray is one dense tensor; see `tensor_lists`."""
    names: set[str]
    """The names in use. A body sees those of the graphs around it, so none may repeat."""
    bodies: list[Any] = field(default_factory=list)
    held_out: list[Array] = field(default_factory=list)
    _held_out_indices: dict[Known, int] = field(default_factory=dict)

    def unique(self, name: str) -> str:
        """Reserve `name`, or a variant of it if it is taken."""
        while name in self.names:
            name = str(utils.make_name(name))
        self.names.add(name)
        return name

    def hold(self, weight: Known, array: Array) -> int:
        """Return the index of a weight in `held_out`. One that several graphs use is held once."""
        if weight not in self._held_out_indices:
            self._held_out_indices[weight] = len(self.held_out)
            self.held_out.append(array)
        return self._held_out_indices[weight]


def onnx_dtype(dtype: Any) -> int:
    """Return ONNX's number for a TensorFlow dtype.

    onnxruntime cannot compute in bfloat16 on CPUs, so float32 stands in for it.
    """
    if dtype == tf.bfloat16:
        dtype = tf.float32
    return int(tf_utils.map_tf_dtype(dtype))


def _as_array(tensor: Any) -> Array:
    if tensor.dtype == tf.string:
        return np.array(tensor.numpy(), dtype=object)
    if tensor.dtype == tf.bfloat16:
        tensor = tf.cast(tensor, tf.float32)
    # np.asarray shares the tensor's memory, where .numpy() copies it.
    return np.asarray(tensor)


class GraphBuilder:
    """One graph in the making: a model's main graph, or a body.

    Where a method wants a spec, anything with `dtype` and `shape` will do, such as a tensor.
    """

    def __init__(self, state: ModelState) -> None:
        self.state = state
        self.output_specs: list[Any] = []
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[str] = []
        self._outputs: list[str] = []
        self._dtypes: dict[str, int] = {}
        self._shapes: dict[str, list[int | None] | None] = {}
        self._large_constants: dict[Known, str] = {}

    def add(
        self,
        op_type: str,
        name: str,
        inputs: Sequence[Item],
        output_specs: Sequence[Any],
        attributes: dict[str, Any] | None = None,
        *,
        output_name: str | None = None,
    ) -> list[str]:
        """Add a node, and constants for its known inputs. Return the names of its outputs.

        `output_name` is for a node with one output that must have exactly that name.
        """
        name = self.state.unique(name)
        input_names = []
        for item in inputs:
            if isinstance(item, Known):
                item = self._add_constant(item, f"{name}/const")
            input_names.append(item)

        output_names = []
        for position, spec in enumerate(output_specs):
            output = output_name or f"{name}:{position}"
            output_names.append(output)
            self._dtypes[output] = onnx_dtype(spec.dtype)
            self._shapes[output] = None if spec.shape.rank is None else spec.shape.as_list()

        node = utils.make_onnx_node_with_attr(
            op_type, input_names, output_names, name=name, **(attributes or {})
        )
        self._nodes.append(node)
        return output_names

    def add_input(self, spec: Any, name: str | None = None) -> str:
        """Add an input of the graph, and return its name."""
        (added,) = self.add("Placeholder", "input", [], [spec], output_name=name)
        self._inputs.append(added)
        return added

    def add_output(self, item: Item, tensor: Any, name: str | None = None) -> None:
        """Make an output of `item`, which stands for `tensor` of the trace."""
        spec = self.spec_of(item, tensor)
        # With a node of its own, an output can also be a constant, an input, or another output.
        (added,) = self.add("Identity", "output", [item], [spec], output_name=name)
        self._outputs.append(added)
        self.output_specs.append(spec)

    def spec_of(self, item: Item, tensor: Any) -> Any:
        """Return the spec of `item`, which stands for `tensor` of the trace.

        That is `tensor` itself, unless it is a TensorArray that `item` holds as a dense tensor.
        """
        if tensor.dtype != tf.variant or not self.state.dense_lists or isinstance(item, Known):
            return tensor
        return tf.TensorSpec(None, onnx.helper.tensor_dtype_to_np_dtype(self._dtypes[item]))

    def refine_shape(self, name: str, spec: Any) -> None:
        """Take over the sizes that a later view of the same tensor knows, as after EnsureShape."""
        if spec.dtype == tf.variant or spec.shape.rank is None:
            return
        shape = tf.TensorShape(self._shapes[name])
        if shape.is_compatible_with(spec.shape):
            self._shapes[name] = shape.merge_with(spec.shape).as_list()

    def finish(self, **options: Any) -> Any:
        """Return the tf2onnx graph. The options are those of its constructor."""
        graph = Graph(
            self._nodes,
            self._shapes,
            self._dtypes,
            input_names=self._inputs,
            output_names=self._outputs,
            **options,
        )
        for node in graph.get_nodes():
            if node.type == WEIGHT:  # Make tf2onnx take it for a custom op, already converted.
                node.domain = WEIGHT
                node.skip_conversion = True
        return graph

    def finish_as_body(self) -> str:
        """Register this as a loop's or branch's body, and return the name to refer to it by."""
        name = self.state.unique("body")
        self.state.bodies.append(self.finish(is_subgraph=True, graph_name=name))
        return name

    def _add_constant(self, known: Known, name: str) -> str:
        if known in self._large_constants:
            return self._large_constants[known]

        array = _as_array(known.tensor)
        is_large = array.size >= _LARGE_CONSTANT
        # A vector stays in the graph, where the passes can fold it into a bias or a scale.
        if self.state.hold_out and is_large and array.ndim > 1 and array.dtype.kind in "fiu":
            attributes = {"key": self.state.hold(known, array)}
            (output,) = self.add(WEIGHT, name, [], [known.tensor], attributes)
        else:
            value = onnx.numpy_helper.from_array(array)
            (output,) = self.add("Const", name, [], [known.tensor], {"value": value})
            self._nodes[-1].attribute[0].t.name = output

        # Each reader gets its own copy of a small constant: tf2onnx's handlers edit them in place.
        if is_large:
            self._large_constants[known] = output
        return output
