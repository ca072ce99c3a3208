"""A graph that is built anew from the nodes of a model, with rules applied to each."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import TensorProto, helper

from ..._core.protos import opset_of
from ..._core.types import Array
from .inference import Shapes
from .sizes import Formula, Size

Rule: TypeAlias = Callable[["Graph", onnx.NodeProto], str | None]

# Two such nodes with the same inputs need not give the same result, or are costly to compare.
_NEVER_MERGED = ("Random", "Multinomial", "Bernoulli", "If", "Loop", "Scan", "LabelEncoder")


class Graph:
    """Takes nodes in the order in which they run. `weights` are the initializers without data."""

    def __init__(
        self, model: onnx.ModelProto, weights: Mapping[str, Array], rules: Mapping[str, Rule]
    ) -> None:
        self.opset = opset_of(model)
        self.known = Shapes(model)
        self.nodes: list[onnx.NodeProto] = []
        self.scope = ""
        """The start of each new node's name. Errors find their Keras layer through it."""

        self._model = model
        self._weights = weights
        self._rules = rules
        self._initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self._producers: dict[str, onnx.NodeProto] = {}
        self._results: dict[object, str] = {}  # By what a node or a constant computes.
        self._name_count = 0

    def producer(self, name: str, *kinds: str) -> onnx.NodeProto | None:
        """Return the node that computes a tensor, if it is of one of these types."""
        node = self._producers.get(name)
        return node if node is not None and node.op_type in kinds else None

    def shape(self, name: str) -> list[Size]:
        """Return a tensor's shape, which is empty if even its rank is unknown."""
        return self.known.shapes.get(name, [])

    def constant(self, name: str) -> Array | None:
        if name in self._weights:
            return self._weights[name]
        if name in self._initializers:
            return onnx.numpy_helper.to_array(self._initializers[name])
        return None

    def is_constant(self, name: str) -> bool:
        return name in self._initializers

    def scalar(self, name: str) -> float | None:
        """Return the number in a constant of one element."""
        is_single = self.is_constant(name) and all(size == 1 for size in self.shape(name))
        value = self.constant(name) if is_single else None
        return None if value is None else float(value.item())

    def add_constant(self, array: Array) -> str:
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._results:
            tensor = onnx.numpy_helper.from_array(array, self._new_name("constant"))
            self._model.graph.initializer.append(tensor)
            self._initializers[tensor.name] = tensor
            self.known.add_constant(tensor)
            self._results[key] = tensor.name
        return self._results[key]

    def add(self, kind: str, *inputs: str, **attributes: Any) -> str:
        """Add a node with one output, or whatever the rules make of it. Return that output."""
        name = self._new_name(kind)
        return self.take(helper.make_node(kind, inputs, [f"{name}:0"], name, **attributes))

    def add_as_it_is(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = self._new_name(kind)
        return self.keep(helper.make_node(kind, inputs, [f"{name}:0"], name, **attributes))

    def take(self, node: onnx.NodeProto) -> str:
        """Add a node or what its rule returns, and name the tensor for its first output."""
        self.known.add_node(node)
        rule = None if node.domain else self._rules.get(node.op_type)
        replacement = rule(self, node) if rule else None
        if replacement is not None:
            return replacement

        # Sizes are read from the earliest tensor that has them, so that later ones can go.
        if node.output[0] not in self.known.contents:
            for position, name in enumerate(node.input):
                node.input[position] = self._rebuilt_sizes(name) or name
        return self._append(node)

    def keep(self, node: onnx.NodeProto) -> str:
        """Add a node without asking its rule."""
        self.known.add_node(node)
        return self._append(node)

    def _append(self, node: onnx.NodeProto) -> str:
        if len(node.output) == 1 and not node.op_type.startswith(_NEVER_MERGED):
            options = tuple(attribute.SerializeToString() for attribute in node.attribute)
            key = (node.domain, node.op_type, tuple(node.input), options)
            if key in self._results:
                return self._results[key]
            self._results[key] = node.output[0]
        self.nodes.append(node)
        self._producers.update(dict.fromkeys(node.output, node))
        return str(node.output[0])

    def can_compute(self, sizes: Sequence[Size | None]) -> bool:
        """Tell whether `vector` can make these sizes."""
        symbols = [name for size in sizes if isinstance(size, Formula) for name in size.symbols]
        holders = [self.known.holders.get(name, ("", 0))[0] for name in symbols]
        inputs = {info.name for info in self._model.graph.input}
        return None not in sizes and all(
            name in self._producers or name in inputs for name in holders
        )

    def vector(self, sizes: Sequence[Size]) -> str:
        """Return an int64 tensor that holds these sizes."""
        numbers = [size for size in sizes if isinstance(size, int)]
        if len(numbers) == len(sizes):
            return self.add_constant(np.array(numbers, np.int64))
        parts = [self._single(size) for size in sizes]
        return parts[0] if len(parts) == 1 else self.add_as_it_is("Concat", *parts, axis=0)

    def _single(self, size: Size) -> str:
        if isinstance(size, int):
            return self.vector([size])
        factors = [] if size.factor == 1 else [self.vector([size.factor])]
        for symbol in size.symbols:
            holder, axis = self.known.holders[symbol]
            shape = self.add_as_it_is("Shape", holder)
            factors.append(self.add_as_it_is("Gather", shape, self.vector([axis])))
        result = factors[0]
        for factor in factors[1:]:
            result = self.add_as_it_is("Mul", result, factor)
        return (
            self.add_as_it_is("Add", result, self.vector([size.offset])) if size.offset else result
        )

    def _rebuilt_sizes(self, name: str) -> str | None:
        contents = self.known.contents.get(name)
        if contents is None or self.is_constant(name) or contents.ndim > 1:
            return None
        sizes, dtype = list(contents.ravel()), self.known.dtypes[name]
        if self.known.static(name) is not None:
            return self.add_constant(contents.astype(helper.tensor_dtype_to_np_dtype(dtype)))
        if not self.can_compute(sizes):
            return None
        rebuilt = self.vector(sizes)
        if not contents.ndim:
            rebuilt = self.add_as_it_is("Squeeze", rebuilt, self.vector([0]))
        return (
            rebuilt if dtype == TensorProto.INT64 else self.add_as_it_is("Cast", rebuilt, to=dtype)
        )

    def _new_name(self, kind: str) -> str:
        self._name_count += 1
        return f"{self.scope}/{kind}__r{self._name_count}"
