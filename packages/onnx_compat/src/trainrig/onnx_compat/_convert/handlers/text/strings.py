"""Comparing strings, and changing their case."""

import onnx

from ...._errors import Unsupported
from ..builder import Builder, Op, Value
from ..registry import handles
from .lookup import position_among


@handles("Equal", "NotEqual")
def compare_strings(b: Builder, op: Op) -> Value | None:
    """x == y or x != y, where one side is constant.

    ONNX's Equal takes no strings before opset 19. So both sides are looked up among the constant's
    strings, and their positions are compared. Any other string gets a position that none of those
    has.
    """
    x, y = op.inputs
    if x.onnx_dtype != onnx.TensorProto.STRING:
        return None
    known = x.constant
    if known is None:
        known = y.constant
    if known is None:
        raise Unsupported("compares strings, which needs one side to be constant")

    keys = sorted(set(known.ravel().tolist()))
    is_equal = position_among(b, keys, x).eq(position_among(b, keys, y))
    if op.type == "NotEqual":
        return ~is_equal
    return is_equal


@handles("StringLower", "StringUpper")
def change_case(b: Builder, op: Op) -> Value:
    """Change the case of ASCII letters, and of no others.

    tf2onnx leaves the choice of letters to the runtime's locale. The locale "C" has just these.
    """
    if op.attr("encoding"):
        raise Unsupported("follows Unicode's rules of case, which ONNX has no operator for")
    (x,) = op.inputs
    action = "LOWER" if op.type == "StringLower" else "UPPER"
    # StringNormalizer takes one row of strings, and not a tensor of any shape.
    changed = b.op("StringNormalizer", x.reshape([-1]), case_change_action=action, locale="C")
    return b.op("Reshape", changed, b.op("Shape", x))
