"""Changes of case, the one thing that ONNX can do to text."""

from ..._errors import Unsupported
from .builder import Builder, Op, Value
from .registry import handles


@handles("StringLower", "StringUpper")
def change_case(b: Builder, op: Op) -> Value:
    """TensorFlow changes ASCII letters only. tf2onnx leaves the choice to the runtime's locale."""
    if op.attr("encoding"):
        raise Unsupported("follows Unicode's rules of case, which ONNX has no operator for")
    (x,) = op.inputs
    action = op.type.removeprefix("String").upper()
    changed = b.op("StringNormalizer", x.reshape([-1]), case_change_action=action, locale="C")
    return b.op("Reshape", changed, b.op("Shape", x))
