"""Collects nodes into the graphs that tf2onnx converts."""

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
_HOLD_OUT_FROM = 1024  # elements


@dataclass(eq=False)
class Known:
    """A tensor whose value is fixed at export time: a weight, a table, or a result of them."""

    tensor: Any
    written_by: str | None = None
    contents: "Known | None" = None  # Of a variable, so that all its readers share one copy.


Item: TypeAlias = Known | str
"""A known value, or the name of a tensor that is computed at run time."""


@dataclass
class Shared:
    """What a model's main graph has in common with the bodies of its loops and branches.

    tf2onnx copies every constant several times in each pass. So with `hold_out`, large weights
    stay in `weights`, and the graphs get a placeholder op of type `WEIGHT` for them.
    """

    hold_out: bool
    dense_lists: bool
    weights: list[Array] = field(default_factory=list)
    keys: dict[Known, int] = field(default_factory=dict)
    bodies: list[Any] = field(default_factory=list)
    names: set[str] = field(default_factory=set)

    def unique(self, name: str) -> str:
        while name in self.names:
            name = str(utils.make_name(name))
        self.names.add(name)
        return name


def onnx_dtype(dtype: Any) -> int:
    """onnxruntime cannot compute in bfloat16 on CPUs, so float32 stands in for it."""
    return int(tf_utils.map_tf_dtype(tf.float32 if dtype == tf.bfloat16 else dtype))


def _array(tensor: Any) -> Array:
    if tensor.dtype == tf.string:
        return np.array(tensor.numpy(), dtype=object)
    # np.asarray shares the tensor's memory, where .numpy() copies it.
    return np.asarray(tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor)


class Draft:
    """One graph in the making. Anything with `dtype` and `shape` can describe a tensor."""

    def __init__(self, shared: Shared) -> None:
        self.shared = shared
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        self.results: list[Any] = []
        self.dtypes: dict[str, int] = {}
        self.shapes: dict[str, list[int | None] | None] = {}
        self._large: dict[Known, str] = {}

    def add(
        self,
        kind: str,
        name: str,
        inputs: Sequence[Item],
        outputs: Sequence[Any],
        attributes: dict[str, Any] | None = None,
        *,
        output_name: str | None = None,
    ) -> list[str]:
        name = self.shared.unique(name)
        names = [output_name or f"{name}:{i}" for i in range(len(outputs))]
        sources = [x if isinstance(x, str) else self._constant(x, f"{name}/const") for x in inputs]
        self.nodes.append(
            utils.make_onnx_node_with_attr(kind, sources, names, name=name, **(attributes or {}))
        )
        for output, like in zip(names, outputs, strict=True):
            self.dtypes[output] = onnx_dtype(like.dtype)
            self.shapes[output] = None if like.shape.rank is None else like.shape.as_list()
        return names

    def describe(self, item: Item, tensor: Any) -> Any:
        """Return `tensor`, unless it is a TensorArray that `item` holds as a dense tensor."""
        if tensor.dtype != tf.variant or not self.shared.dense_lists or isinstance(item, Known):
            return tensor
        return tf.TensorSpec(None, onnx.helper.tensor_dtype_to_np_dtype(self.dtypes[item]))

    def add_input(self, like: Any, name: str | None = None) -> str:
        self.inputs += self.add("Placeholder", "input", [], [like], output_name=name)
        return self.inputs[-1]

    def add_output(self, item: Item, tensor: Any, name: str | None = None) -> None:
        self.results.append(self.describe(item, tensor))
        self.outputs += self.add("Identity", "output", [item], self.results[-1:], output_name=name)

    def refine(self, name: str, like: Any) -> None:
        """Take over the sizes that a later view of the same tensor knows."""
        shape = tf.TensorShape(self.shapes[name])
        if like.dtype == tf.variant:
            return
        if like.shape.rank is not None and shape.is_compatible_with(like.shape):
            self.shapes[name] = shape.merge_with(like.shape).as_list()

    def _constant(self, known: Known, name: str) -> str:
        if known in self._large:
            return self._large[known]
        shared, array = self.shared, _array(known.tensor)
        is_large = array.size >= _HOLD_OUT_FROM
        if shared.hold_out and is_large and array.ndim > 1 and array.dtype.kind in "fiu":
            if known not in shared.keys:
                shared.keys[known] = len(shared.weights)
                shared.weights.append(array)
            (output,) = self.add(WEIGHT, name, [], [known.tensor], {"key": shared.keys[known]})
        else:
            value = onnx.numpy_helper.from_array(array)
            (output,) = self.add("Const", name, [], [known.tensor], {"value": value})
            self.nodes[-1].attribute[0].t.name = output
        # Each reader gets its own copy of a small constant: tf2onnx's handlers edit them in place.
        if is_large:
            self._large[known] = output
        return output

    def finish(self, **options: Any) -> Any:
        graph = Graph(
            self.nodes,
            self.shapes,
            self.dtypes,
            input_names=self.inputs,
            output_names=self.outputs,
            **options,
        )
        for node in graph.get_nodes():
            if node.type == WEIGHT:
                node.domain, node.skip_conversion = WEIGHT, True
        return graph

    def finish_as_body(self) -> str:
        """Register this as a loop's or branch's body, and return the name to refer to it by."""
        name = self.shared.unique("body")
        self.shared.bodies.append(self.finish(is_subgraph=True, graph_name=name))
        return name
