"""Rewrites the complex tensors of a graph as pairs of real ones.

Most ops need no formula of their own, and are repeated on the parts:

    linear      f(p + i q) = f(p) + i f(q)
    bilinear    f(p + i q, r + i s) = f(p, r) - f(q, s) + i (f(p, s) + f(q, r))

The copies are still TensorFlow nodes, which our handlers or tf2onnx's go on to convert.
"""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from ...._errors import Unsupported
from ..builder import Builder, Op, Value
from . import fourier
from .complex_numbers import Complex, Tensor
from .elementwise import convert_elementwise

_COMPLEX_TYPES = (TensorProto.COMPLEX64, TensorProto.COMPLEX128)

# These move, select or add elements, so they act on the real and the imaginary part alike.
_LINEAR = frozenset(
    """
    Add AddN AddV2 BiasAdd BroadcastTo ConcatV2 Cumsum Diag DiagPart EnsureShape ExpandDims Fill
    GatherNd GatherV2 Identity MatrixBandPart MatrixDiagPartV3 MatrixDiagV3 Mean MirrorPad Neg
    Pack Pad PadV2 Reshape ReverseV2 Roll ScatterNd Select SelectV2 Slice Split SplitV Squeeze
    StopGradient StridedSlice Sub Sum TensorScatterAdd TensorScatterSub TensorScatterUpdate Tile
    Transpose Unpack UnsortedSegmentSum ZerosLike
    """.split()  # noqa: SIM905
)
_BILINEAR = frozenset(["Mul", "MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"])
_READS_SHAPE_ONLY = frozenset(["Shape", "Size"])


def split_complex(graph: Any, *, skip: Container[str]) -> None:
    """Replace every node that reads or writes a complex tensor.

    If the type of one of them is in `skip`, the graph is left as it is: the user's own handler for
    that op expects complex tensors.
    """
    nodes = [node for node in graph.get_nodes() if _touches_complex(graph, node)]
    if not nodes or any(node.type in skip for node in nodes):
        return

    b = Builder(graph)
    try:
        replacements = _split(b, nodes)
        # Only now do the readers change, so that a refusal leaves the graph as it was.
        for old, new in replacements:
            b.replace(old, new)
    finally:
        b.remove_replaced_nodes()


def _split(b: Builder, nodes: Sequence[Any]) -> list[tuple[Value, Value]]:
    """Write the real nodes. Return each real result of `nodes` with the tensor to replace it."""
    parts_by_name: dict[str, Complex] = {}
    replacements = []
    for node in nodes:
        with b.converting(node) as op:
            _refuse_at_boundary(b.graph, node)
            inputs = [parts_by_name.get(x.name, x) for x in op.inputs]
            results = _convert(b, op, inputs)
        for old, new in zip(op.outputs, results, strict=True):
            if isinstance(new, Complex):
                dtype = _part_dtype(old)
                parts_by_name[old.name] = Complex(
                    b.like(new.real, old, dtype), b.like(new.imag, old, dtype)
                )
            else:
                replacements.append((old, new))
    return replacements


def _touches_complex(graph: Any, node: Any) -> bool:
    return any(graph.get_dtype(name) in _COMPLEX_TYPES for name in (*node.input, *node.output))


def _refuse_at_boundary(graph: Any, node: Any) -> None:
    """Refuse a node at the edge of the graph, where one tensor cannot become two."""
    is_output = any(name in graph.outputs for name in node.output)
    if node.is_graph_input() or is_output:
        raise Unsupported(
            "passes a complex tensor into or out of the model, a loop or a branch, and "
            "onnxruntime has no complex dtype; pass the real and imaginary parts"
        )


def _part_dtype(x: Value) -> np.dtype[Any]:
    """Return float32 for complex64, float64 for complex128, and any other dtype as it is."""
    if x.dtype.kind != "c":
        return x.dtype
    return np.dtype(np.finfo(x.dtype).dtype)


def _convert(b: Builder, op: Op, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the outputs of one op, given its inputs with the complex ones split."""
    is_linear_einsum = op.type == "Einsum" and len(inputs) == 1
    if op.type in _LINEAR or is_linear_einsum:
        real_outputs = _repeat(b, op, _real_parts(inputs))
        imag_outputs = _repeat(b, op, _imaginary_parts(inputs))
        return list(map(Complex, real_outputs, imag_outputs))
    if op.type in _READS_SHAPE_ONLY:
        return _repeat(b, op, _real_parts(inputs))
    if op.type in _BILINEAR:
        return [_bilinear(b, op, inputs)]
    if op.type in fourier.OP_TYPES:
        return [fourier.transform(b, op, inputs[0])]
    return [convert_elementwise(b, op, inputs)]


def _real_parts(inputs: Sequence[Tensor]) -> list[Value]:
    """Replace each complex input by its real part. The others, such as indices, stay."""
    return [x.real if isinstance(x, Complex) else x for x in inputs]


def _imaginary_parts(inputs: Sequence[Tensor]) -> list[Value]:
    """Replace each complex input by its imaginary part. The others, such as indices, stay."""
    return [x.imag if isinstance(x, Complex) else x for x in inputs]


def _repeat(b: Builder, op: Op, real_inputs: Sequence[Value]) -> list[Value]:
    return b.copy(op, real_inputs, dtypes=[_part_dtype(y) for y in op.outputs])


def _bilinear(b: Builder, op: Op, inputs: Sequence[Tensor]) -> Complex:
    x, y = inputs
    assert isinstance(x, Complex) and isinstance(y, Complex)  # TensorFlow mixes no dtypes.
    # An adjoint is a conjugate transpose, and on real parts the copies will only transpose.
    if op.attr("adj_x"):
        x = x.conjugate()
    if op.attr("adj_y"):
        y = y.conjugate()

    def multiply(left: Value, right: Value) -> Value:
        return _repeat(b, op, [left, right])[0]

    return Complex(
        real=multiply(x.real, y.real) - multiply(x.imag, y.imag),
        imag=multiply(x.real, y.imag) + multiply(x.imag, y.real),
    )
