"""Decides which nodes of a float32 file can be reduced, and has files written for sets of them."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Self

import onnx

from .._core.child import Child, ChildDied
from .._core.protos import attributes_of
from .._core.types import Array
from .._errors import ExportError, summary
from . import worker
from .half import WEIGHTED_OPS

# The ops that onnxruntime has integer kernels for, each with the position of its weight. Attention
# must never be among them: the quantizers take it for onnxruntime's own op of that name, whose
# second input is a weight, and corrupt it without a word.
_INTEGER_OPS = {"MatMul": 1, "Gemm": 1, "Conv": 1, "LSTM": 1, "Gather": 0}


class Quantizer:
    """Works on the file at `path`, whose content without weights is `model`.

    `layer_of` names the layer of a node. `feeds` are typical inputs. If `are_real`, they are fit to
    fix the range of a convolution's inputs by. Each file records the model's `fingerprint`.
    """

    def __init__(
        self,
        path: Path,
        model: onnx.ModelProto,
        precision: str,
        *,
        layer_of: Callable[[onnx.NodeProto], str],
        feeds: Sequence[Mapping[str, Array]],
        are_real: bool,
        fingerprint: str,
    ) -> None:
        self._setup = worker.Setup(path, precision, feeds, are_real, fingerprint)
        self._weight_sizes = {
            tensor.name: math.prod(tensor.dims)
            for tensor in model.graph.initializer
            if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) > 1
        }
        self._model = model
        self._layer_of = layer_of
        self._nodes: dict[str, list[str]] = defaultdict(list)
        self._last_order: worker.Order | None = None
        self.layers: list[str] = []
        """The layers that can be reduced, in the order in which they run."""
        self.out_of_range: list[str] = []
        """Those that cannot, because their values do not fit the type."""

    def __enter__(self) -> Self:
        self._child = Child(worker.__name__)
        try:
            too_large = self._ask(self._setup)
        except BaseException:
            self._child.close()
            raise
        for node in self._model.graph.node:
            layer = self._layer_of(node)
            if node.name in too_large:
                if self._weights_of(node) and layer not in self.out_of_range:
                    self.out_of_range.append(layer)
            elif self._setup.precision == "float16" or self._has_integer_kernel(node):
                self._nodes[layer].append(node.name)

        weighted = [node for node in self._model.graph.node if self._weights_of(node)]
        names = (self._layer_of(node) for node in weighted if self._is_chosen(node))
        self.layers = list(dict.fromkeys(names))
        return self

    def __exit__(self, *_: object) -> None:
        self._child.close()

    @property
    def integer_weight_count(self) -> int:
        """How many weights have 8 bits already, as those of a model that Keras quantized do."""
        tensors = self._model.graph.initializer
        eight_bits = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
        matrices = [each for each in tensors if each.data_type in eight_bits and len(each.dims) > 1]
        return sum(math.prod(matrix.dims) for matrix in matrices)

    @property
    def unsupported_share(self) -> float:
        """The share of the weights that no kernel of this precision can take."""
        layers = {*self.layers, *self.out_of_range}
        nodes = [node for node in self._model.graph.node if self._layer_of(node) in layers]
        supported = {name for node in nodes for name in self._weights_of(node)}
        total = sum(self._weight_sizes.values()) + self.integer_weight_count
        others = sum(size for name, size in self._weight_sizes.items() if name not in supported)
        return others / total if total else 1.0

    def write(
        self, layers: Collection[str], path: Path, data_name: str | None, *, all_by_row: bool
    ) -> None:
        """Write a file in which these layers are reduced, with its weights inside or beside it.

        `all_by_row` makes 8-bit layers slower and more precise; see `rows`.
        """
        left_out = set(self.layers) - set(layers)
        # Layers without weights, such as activations, go along with their inputs.
        nodes = [
            name for layer, own in self._nodes.items() if layer not in left_out for name in own
        ]
        order = worker.Order(frozenset(nodes), path, data_name, all_by_row)
        if order != self._last_order:
            self._ask(order)
        self._last_order = order

    def _weights_of(self, node: onnx.NodeProto) -> list[str]:
        names = node.input if node.op_type in WEIGHTED_OPS else ()
        return [name for name in names if name in self._weight_sizes]

    def _is_chosen(self, node: onnx.NodeProto) -> bool:
        return node.name in self._nodes.get(self._layer_of(node), ())

    def _has_integer_kernel(self, node: onnx.NodeProto) -> bool:
        if node.op_type == "Gather" and attributes_of(node).get("axis", 0) != 0:
            return False
        position = _INTEGER_OPS.get(node.op_type)
        return position is not None and node.input[position] in self._weight_sizes

    def _ask(self, request: worker.Setup | worker.Order) -> Collection[str]:
        try:
            result, error = self._child.ask(request)
        except ChildDied as death:
            result, error = (), f"its process ended ({death})"
        if error is not None:
            problem = summary(RuntimeError(error))
            raise ExportError(f"cannot convert the file to {self._setup.precision}: {problem}")
        return set(result)
