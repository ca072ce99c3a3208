"""Rewrites complex tensors as pairs of real ones, since onnxruntime has no complex dtype."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from ..._errors import Unsupported
from . import fourier
from .arithmetic import atan2
from .builder import Builder, Op, Value, onnx_type
from .fourier import Pair

_COMPLEX = (TensorProto.COMPLEX64, TensorProto.COMPLEX128)
# These act on the real and the imaginary part alike.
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


def split_complex(graph: Any, skip: Container[str]) -> None:
    def is_complex(name: str) -> bool:
        return graph.get_dtype(name) in _COMPLEX

    nodes = [n for n in graph.get_nodes() if any(map(is_complex, n.input + n.output))]
    if not nodes or any(node.type in skip for node in nodes):
        return
    b = Builder(graph)
    pairs: dict[str, Pair] = {}
    for node in nodes:
        with b.converting(node) as op:
            if node.is_graph_input() or any(name in graph.outputs for name in node.output):
                raise Unsupported(
                    "passes a complex tensor into or out of the model, a loop or a branch, and "
                    "onnxruntime has no complex dtype; pass the real and imaginary parts"
                )
            results = _split(b, op, [pairs.get(x.name, x) for x in op.inputs])
        for old, new in zip(op.outputs, results, strict=True):
            if isinstance(new, Value):
                b.replace(old, new)
                continue
            dtype, shape = np.finfo(old.dtype).dtype, graph.get_shape(old.name)
            real, imag = (
                b.node("Identity", [part.cast(dtype)], dtypes=[onnx_type(dtype)], shapes=[shape])[0]
                for part in new
            )
            pairs[old.name] = real, imag
    graph.delete_unused_nodes(graph.outputs)
    graph.topological_sort(graph.get_nodes())


def _split(b: Builder, op: Op, inputs: Sequence[Any]) -> Sequence[Value | Pair]:
    """Convert one op. Each complex input comes as a pair."""
    dtypes = [np.finfo(y.dtype).dtype if y.dtype.kind == "c" else y.dtype for y in op.outputs]

    def on_part(part: int) -> list[Value]:
        return b.copy(op, [x[part] if isinstance(x, tuple) else x for x in inputs], dtypes)

    if op.type in _LINEAR or (op.type == "Einsum" and len(inputs) == 1):
        return list(zip(on_part(0), on_part(1), strict=True))
    if op.type in ("Shape", "Size"):
        return on_part(0)
    if op.type in _BILINEAR:
        (p, q), (r, s) = inputs
        q, s = -q if op.attr("adj_x") else q, -s if op.attr("adj_y") else s
        pr, qs, ps, qr = (b.copy(op, xy, dtypes)[0] for xy in ((p, r), (q, s), (p, s), (q, r)))
        return [(pr - qs, ps + qr)]
    if op.type in fourier.TYPES:
        real, imag = inputs[0] if isinstance(inputs[0], tuple) else (inputs[0], None)
        result = fourier.transform(b, op, real, imag)
        return [result[0] if op.type.startswith("IRFFT") else result]
    return [_elementwise(b, op, inputs)]


def _elementwise(b: Builder, op: Op, inputs: Sequence[Any]) -> Value | Pair:
    match op.type, inputs:
        case "Const", []:
            value = op.outputs[0].static("value")
            return b.const(value.real), b.const(value.imag)
        case "Complex", [real, imag]:
            return _spread(b, real, imag), _spread(b, imag, real)
        case "Cast", [Value() as real]:
            return real, _spread(b, b.const(0, real.dtype), real)
        case "Cast", [z] if op.outputs[0].dtype.kind == "c":
            return z[0], z[1]
        case "Cast", [z] if op.outputs[0].dtype == bool:
            return ~_is_zero(z)
        case (("Cast" | "Real"), [(Value() as part, _)]) | ("Imag", [(_, Value() as part)]):
            return part
        case "OnesLike", [(real, _)]:
            one, zero = (_spread(b, b.const(n, real.dtype), real) for n in (1, 0))
            return one, zero
        case "Conj", [(real, imag)]:
            return real, -imag
        case "ConjugateTranspose", [(real, imag), order]:
            axes = order.static("permutation").tolist()
            return real.transpose(axes), -imag.transpose(axes)
        case "ComplexAbs", [z]:
            return _modulus(b, z)
        case "Angle", [(real, imag)]:
            return atan2(b, imag, real)
        case "Square", [z]:
            return _times(z, z)
        case (("RealDiv" | "Div"), [z, w]):
            return _times(z, _reciprocal(w))
        case "DivNoNan", [z, w]:
            return _zero_where(b, _is_zero(w), _times(z, _reciprocal(w)))
        case (("Reciprocal" | "Inv"), [z]):
            return _reciprocal(z)
        case "Sign", [z]:
            size = _modulus(b, z)
            return _zero_where(b, _is_zero(z), (z[0] / size, z[1] / size))
        case "Exp", [z]:
            return _exp(b, z)
        case "Log", [z]:
            return _log(b, z)
        case (("Sqrt" | "Rsqrt"), [z]):
            power = 0.5 if op.type == "Sqrt" else -0.5
            size, angle = _log(b, z)
            return _exp(b, (size * power, angle * power))
        case "Pow", [z, w]:
            return _zero_where(b, _is_zero(z) & (w[0] > 0), _exp(b, _times(w, _log(b, z))))
        case (("Equal" | "NotEqual"), [z, w]):
            same: Value = z[0].eq(w[0]) & z[1].eq(w[1])
            return same if op.type == "Equal" else ~same
    raise Unsupported("has no ONNX handler for complex numbers")


def _spread(b: Builder, x: Value, like: Value) -> Value:
    return b.op("Expand", x, b.op("Shape", like))


def _is_zero(z: Pair) -> Value:
    return z[0].eq(0) & z[1].eq(0)


def _zero_where(b: Builder, condition: Value, z: Pair) -> Pair:
    return b.where(condition, 0, z[0]), b.where(condition, 0, z[1])


def _times(z: Pair, w: Pair) -> Pair:
    return z[0] * w[0] - z[1] * w[1], z[0] * w[1] + z[1] * w[0]


def _reciprocal(z: Pair) -> Pair:
    square = z[0] * z[0] + z[1] * z[1]
    return z[0] / square, -z[1] / square


def _modulus(b: Builder, z: Pair) -> Value:
    return b.op("Sqrt", z[0] * z[0] + z[1] * z[1])


def _exp(b: Builder, z: Pair) -> Pair:
    size = b.op("Exp", z[0])
    return size * b.op("Cos", z[1]), size * b.op("Sin", z[1])


def _log(b: Builder, z: Pair) -> Pair:
    return b.op("Log", _modulus(b, z)), atan2(b, z[1], z[0])
