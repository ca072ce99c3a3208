"""The child process that calls onnxruntime's quantizers.

They configure the root logger, print progress bars, and hold several copies of the model. None of
that should happen in the user's process.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from .._core.child import channel_to_parent
from .._core.protos import (
    FINGERPRINT_KEY,
    PRECISION_KEY,
    attributes_of,
    names_read_by,
    remove_unused,
)
from .._core.types import Array
from . import half, rows, stored

_INT4_BLOCK = 32  # This many weights share a scale.
_INT8_ARITHMETIC = 4  # The "accuracy level" at which a 4-bit product runs in 8-bit integers.

# One scale for each output channel. The weights use 7 bits, since on CPUs without VNNI, sums of
# products of 8 bits saturate, and the file would then be worse than where it was judged.
_WEIGHT_OPTIONS = {"per_channel": True, "reduce_range": True}

# Between convolutions these stay in integers too, which saves a round trip through floats.
_BETWEEN_CONVOLUTIONS = ("Relu", "Clip", "MaxPool", "Add")


class Setup(NamedTuple):
    """The first message. The answer names the nodes whose values are too large for the type."""

    path: Path
    precision: str
    feeds: Sequence[Mapping[str, Array]]
    are_real: bool
    fingerprint: str


class Order(NamedTuple):
    """Every later message: reduce these nodes, and write the result."""

    nodes: Collection[str]
    path: Path
    data_name: str | None
    all_by_row: bool
    """Whether every 8-bit layer scales each row by itself, and not just those that have to."""


class _Feeds:
    """What onnxruntime's calibration reads its inputs from."""

    def __init__(self, feeds: Sequence[Mapping[str, Array]]) -> None:
        self._remaining = iter(feeds)

    def get_next(self) -> Mapping[str, Array] | None:
        return next(self._remaining, None)


def main() -> None:
    channel = channel_to_parent()
    setup = request = channel.receive()
    while True:
        result: Collection[str] = ()
        try:
            if request is not setup:
                _save(_reduced(setup, request), setup, request)
            elif setup.precision == "float16":
                result = half.nodes_out_of_range(setup.path, setup.feeds)
            channel.send((result, None))
        except Exception as error:  # The quantizers raise errors of every type.
            channel.send(((), f"{type(error).__name__}: {error}"))
        try:
            request = channel.receive()
        except EOFError:
            return


def _reduced(setup: Setup, order: Order) -> onnx.ModelProto:
    chosen = order.nodes
    model = onnx.load(setup.path, format="protobuf")
    if setup.precision == "float16":
        half.convert(model, half.tensor_dtypes(setup.path), chosen)
        return model

    _split_gemms(model.graph)
    _keep_residuals_apart(model.graph)
    unbounded = rows.unbounded_tensors(model)
    kinds = {node.name: node.op_type for node in model.graph.node if node.name in chosen}
    exposed = {node.name for node in model.graph.node if unbounded.intersection(node.input[:1])}
    # An LSTM's input cannot be scaled by row, so one that an extreme value can reach computes in
    # float, and only stores its weights in 8 bits.
    lstms = {name for name, kind in kinds.items() if kind == "LSTM" and name in exposed}
    stored.compress_tables(model.graph, chosen)
    stored.compress_lstms(model.graph, lstms)
    kinds = {name: kind for name, kind in kinds.items() if kind != "Gather" and name not in lstms}
    static = [name for name, kind in kinds.items() if kind == "Conv" and setup.are_real]
    four_bit = [
        name for name, kind in kinds.items() if (kind, setup.precision) == ("MatMul", "int4")
    ]
    dynamic = {name: kind for name, kind in kinds.items() if name not in {*static, *four_bit}}

    with tempfile.TemporaryDirectory(dir=setup.path.parent) as folder:
        if static:
            model = _with_fixed_ranges(model, static, setup.feeds, Path(folder, "static.onnx"))
        if dynamic:
            linear = {name for name, kind in dynamic.items() if kind in ("MatMul", "Conv")}
            rows.scale_by_row(model, linear if order.all_by_row else linear & exposed)
            model = _with_dynamic_ranges(model, dynamic, Path(folder, "dynamic.onnx"))
    return _with_four_bits(model, four_bit) if four_bit else model


def _split_gemms(graph: onnx.GraphProto) -> None:
    """Write a plain Gemm as a MatMul of the same name and an Add, which the quantizers know."""
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        options = attributes_of(node) if node.op_type == "Gemm" else {}
        is_plain = all(value == (key in ("alpha", "beta")) for key, value in options.items())
        if node.op_type == "Gemm" and is_plain and len(node.input) == 3:
            product, result, bias = f"{node.name}/product", node.output[0], node.input[2]
            node.CopyFrom(onnx.helper.make_node("MatMul", node.input[:2], [product], node.name))
            total = onnx.helper.make_node("Add", [product, bias], [result], f"{node.name}/Add")
            graph.node.insert(index + 1, total)


def _keep_residuals_apart(graph: onnx.GraphProto) -> None:
    """Spell the addition before a layer normalization as a Sum, which onnxruntime leaves alone.

    Version 1.32 fuses an Add there into SkipLayerNormalization. On a CPU, which is what integer
    files are for, that takes several times as long as the two nodes.
    """
    weights = {tensor.name for tensor in graph.initializer}
    normalized = {node.input[0] for node in graph.node if node.op_type == "LayerNormalization"}
    for node in graph.node:
        if (
            node.op_type == "Add"
            and node.output[0] in normalized
            and weights.isdisjoint(node.input)
        ):
            node.op_type = "Sum"


def _with_dynamic_ranges(
    model: onnx.ModelProto, kinds: Mapping[str, str], scratch: Path
) -> onnx.ModelProto:
    """Quantize weights now, and each node's input as it arrives, by its own range."""
    from onnxruntime import quantization

    quantization.quantize_dynamic(
        model,
        scratch,
        op_types_to_quantize=sorted(set(kinds.values())),
        nodes_to_quantize=list(kinds),
        use_external_data_format=True,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        **_WEIGHT_OPTIONS,
    )
    quantized = onnx.load(scratch)
    rows.fix_ranges(quantized.graph)
    return _in_order(quantized)


def _with_fixed_ranges(
    model: onnx.ModelProto, convolutions: list[str], feeds: Sequence[Any], scratch: Path
) -> onnx.ModelProto:
    """Quantize convolutions by the ranges that `feeds` give. Only so do they beat floats."""
    from onnxruntime import quantization

    names = set(convolutions)
    quantized: set[str] = set()
    for node in model.graph.node:
        operands = node.input if node.op_type == "Add" else node.input[:1]
        if node.op_type in _BETWEEN_CONVOLUTIONS and quantized.issuperset(operands):
            names.add(node.name)
        if node.name in names:
            quantized.update(node.output)

    quantization.quantize_static(
        model,
        scratch,
        _Feeds(feeds),
        op_types_to_quantize=["Conv", *_BETWEEN_CONVOLUTIONS],
        nodes_to_quantize=sorted(names),
        activation_type=quantization.QuantType.QUInt8,
        use_external_data_format=True,
        **_WEIGHT_OPTIONS,
    )
    return _in_order(onnx.load(scratch))


def _with_four_bits(model: onnx.ModelProto, products: list[str]) -> onnx.ModelProto:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    others = {node.name for node in model.graph.node}.difference(products)
    quantizer = MatMulNBitsQuantizer(
        model, block_size=_INT4_BLOCK, accuracy_level=_INT8_ARITHMETIC, nodes_to_exclude=others
    )
    quantizer.process()
    return _in_order(quantizer.model.model)


def _in_order(model: onnx.ModelProto) -> onnx.ModelProto:
    """Sort the nodes again. The quantizers' order overlooks what the body of a loop reads."""
    nodes = list(model.graph.node)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = {
        index: {producers[name] for name in names_read_by(node) if name in producers}
        for index, node in enumerate(nodes)
    }
    del model.graph.node[:]
    model.graph.node.extend(nodes[index] for index in TopologicalSorter(needs).static_order())
    return model


def _save(model: onnx.ModelProto, setup: Setup, order: Order) -> None:
    remove_unused(model.graph)
    del model.graph.value_info[:]
    model.metadata_props.add(key=PRECISION_KEY, value=setup.precision)
    model.metadata_props.add(key=FINGERPRINT_KEY, value=setup.fingerprint)
    if order.data_name is None:
        onnx.save(model, order.path, format="protobuf")
        return
    data = order.path.with_name(order.data_name)
    data.unlink(missing_ok=True)  # onnx would append to it.
    # onnx refuses a name that exists in the working folder, as that of an earlier export may.
    with contextlib.chdir(order.path.parent):
        options: dict[str, Any] = {"save_as_external_data": True, "location": order.data_name}
        onnx.save(model, order.path.name, "protobuf", **options)
    data.touch()  # There is none yet if every weight is small.
    shutil.copymode(order.path, data)
