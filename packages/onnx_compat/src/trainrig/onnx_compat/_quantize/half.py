"""Converts a model to float16 as mixed precision does. Its inputs and outputs stay float32.

A node with a weight computes in float16. So does a simple node whose input already is. All else
stays float32: sums, exponentials and divisions, which overflow; arithmetic on sizes, which has to
be exact; and the bodies of loops and branches.
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from .._core.protos import names_read_by
from .._core.types import Array

WEIGHTED_OPS = frozenset(
    ["Conv", "ConvTranspose", "GRU", "Gather", "Gemm", "LSTM", "MatMul", "RNN"]
)

_FOLLOWING_OPS = WEIGHTED_OPS | frozenset(
    """
    Add Attention AveragePool Clip Concat DepthToSpace Elu Expand Flatten Gelu GlobalAveragePool
    GlobalMaxPool HardSigmoid LayerNormalization LeakyRelu MaxPool Mul Pad PRelu Relu Reshape
    RMSNormalization Sigmoid Slice Split Squeeze Sub Tanh Tile Transpose Unsqueeze
    """.split()  # noqa: SIM905
)

_MASK_OPS = ("Add", "Expand", "Mul", "Reshape", "Slice", "Transpose", "Unsqueeze", "Where")

# float16 ends at 65504. Real inputs may give somewhat more than those that were tried.
_LARGEST = 2**15
_SMALLEST_PEAK = 2**-10  # Most values of a tensor with a lower peak would lose their digits.


def tensor_dtypes(path: Path) -> dict[str, int]:
    """Return the dtype of each tensor in the main graph of a file, as far as ONNX can infer it."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    graph = onnx.shape_inference.infer_shapes(model).graph
    infos = [*graph.input, *graph.value_info, *graph.output]
    dtypes = {info.name: info.type.tensor_type.elem_type for info in infos}
    return dtypes | {tensor.name: tensor.data_type for tensor in graph.initializer}


def nodes_out_of_range(path: Path, feeds: Sequence[Mapping[str, Array]]) -> list[str]:
    """Name the nodes that read or write a tensor which does not fit float16 on these inputs.

    Running the result on a CPU would not show them: onnxruntime computes most of it in float32.
    """
    import onnxruntime

    model = onnx.load(path, format="protobuf", load_external_data=False)
    nodes, dtypes = list(model.graph.node), tensor_dtypes(path)
    touched = {name for node in nodes for name in (*node.input, *node.output)}
    floats = sorted(name for name in touched if dtypes.get(name) == TensorProto.FLOAT)
    for name in floats:
        model.graph.node.append(helper.make_node("Abs", [name], [f"{name}/size"]))
        model.graph.node.append(helper.make_node("ReduceMax", [f"{name}/size"], [f"{name}/peak"]))
        model.graph.output.add(name=f"{name}/peak")

    measuring = path.with_name(f"{path.name}.peaks")  # Beside it, to find the same weights.
    measuring.write_bytes(model.SerializeToString())
    session = onnxruntime.InferenceSession(measuring, providers=["CPUExecutionProvider"])
    peaks = np.zeros(len(floats))
    for inputs in feeds if floats else ():
        results = session.run([f"{name}/peak" for name in floats], inputs)
        peaks = np.fmax(peaks, [result.item() for result in results])

    # A small bias is harmless, unlike a small factor or result.
    biases = {node.input[-1] for node in nodes if node.op_type in ("Add", "Conv", "Gemm", "LSTM")}
    biases &= {tensor.name for tensor in model.graph.initializer if len(tensor.dims) == 1}
    unfit = set()
    for name, peak in zip(floats, peaks, strict=True):
        if peak > _LARGEST or (0 < peak < _SMALLEST_PEAK and name not in biases):
            unfit.add(name)
    # A mask that hid nothing in these inputs will hold its huge number in others.
    scalars = {tensor.name for tensor in model.graph.initializer if np.prod(tensor.dims) == 1}
    masks = {name for name, peak in zip(floats, peaks, strict=True) if peak > _LARGEST} & scalars
    for node in nodes:
        if node.op_type in _MASK_OPS and not masks.isdisjoint(node.input):
            masks.update(node.output)
    unfit |= masks
    return [node.name for node in nodes if unfit.intersection([*node.input, *node.output])]


def convert(model: onnx.ModelProto, dtypes: Mapping[str, int], allowed: Collection[str]) -> None:
    """Convert a model in place, but for the nodes whose names are not `allowed`."""
    converter = _Converter(model, dtypes)
    for node in model.graph.node:
        if node.name in allowed and converter.wants_half(node):
            converter.add_in_half(node)
        else:
            converter.restore(list(names_read_by(node)))
            converter.nodes.append(node)
    converter.restore([info.name for info in model.graph.output])
    del model.graph.node[:]
    model.graph.node.extend(converter.nodes)


class _Converter:
    """A float tensor may exist in both types. The float32 one keeps the name."""

    def __init__(self, model: onnx.ModelProto, dtypes: Mapping[str, int]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._graph = model.graph
        self._floats = {name for name, dtype in dtypes.items() if dtype == TensorProto.FLOAT}
        self._initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self._halves: dict[str, str] = {}
        self._only_in_half: set[str] = set()

    def wants_half(self, node: onnx.NodeProto) -> bool:
        if node.domain or node.op_type not in _FOLLOWING_OPS or node.output[0] not in self._floats:
            return False
        weights = [self._initializers[name] for name in node.input if name in self._initializers]
        has_weight = node.op_type in WEIGHTED_OPS and any(
            tensor.name in self._floats and len(tensor.dims) > 1 for tensor in weights
        )
        return has_weight or not self._only_in_half.isdisjoint(node.input)

    def add_in_half(self, node: onnx.NodeProto) -> None:
        """In these ops, all float operands and results have one type."""
        node.input[:] = [self._half(name) if name in self._floats else name for name in node.input]
        for position, name in enumerate(node.output):
            if name in self._floats:
                node.output[position] = self._halves[name] = f"{name}/float16"
                self._only_in_half.add(name)
        self.nodes.append(node)

    def restore(self, names: Sequence[str]) -> None:
        for name in names:
            if name in self._only_in_half:
                self._only_in_half.remove(name)
                self._cast(self._halves[name], name, TensorProto.FLOAT)

    def _half(self, name: str) -> str:
        if name not in self._halves:
            self._halves[name] = half = f"{name}/float16"
            if name in self._initializers:
                values = onnx.numpy_helper.to_array(self._initializers[name]).astype(np.float16)
                self._graph.initializer.append(onnx.numpy_helper.from_array(values, half))
            else:
                self._cast(name, half, TensorProto.FLOAT16)
        return self._halves[name]

    def _cast(self, source: str, result: str, to: int) -> None:
        self.nodes.append(helper.make_node("Cast", [source], [result], f"{result}/Cast", to=to))
