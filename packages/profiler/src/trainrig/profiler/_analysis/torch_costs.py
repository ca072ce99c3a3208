"""The FLOPs and bytes of one call of a torch op, from the shapes that the profiler recorded.

FLOPs follow `torch.utils.flop_counter`: a multiplication and an addition for each term of a matrix
product, convolution or attention, with nothing taken off for a causal mask.
"""

import ast
import functools
import json
import math
import re
from collections.abc import Callable
from typing import Any

from .._formats.hlo import Cost
from .._labels import as_number

_Shape = list[int]

_BYTES_BY_TYPE = {
    **dict.fromkeys(("bool", "signed char", "unsigned char"), 1),
    **dict.fromkeys(("c10::Half", "c10::BFloat16", "short int", "short"), 2),
    **dict.fromkeys(("float", "int"), 4),
    **dict.fromkeys(("double", "long int", "long", "long long", "c10::complex<float>"), 8),
    "c10::complex<double>": 16,
}
_ATTENTION = r"_scaled_dot_product_(flash|efficient|cudnn|fused)_attention(_for_cpu|_overrideable)?"


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> Any:
    """An XSpace holds a list as JSON or as Python wrote it, and Kineto so holds each argument."""
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text)


def _value(recorded: Any) -> Any:
    return _parse(recorded) if isinstance(recorded, str) else recorded


def _sizes(recorded: Any) -> Any:
    """Turn sizes that are in quotes into numbers. A list of tensors nests one level deeper."""
    return list(map(_sizes, recorded)) if isinstance(recorded, list) else as_number(recorded)


def _product(left: _Shape, right: _Shape) -> int:
    columns = right[-1] if len(right) > 1 else 1
    return 2 * math.prod(left) * columns


def _convolution(shapes: list[_Shape], arguments: list[Any]) -> int:
    """The arguments are: input, weight, bias, stride, padding, dilation, transposed."""
    (batch, _, *sizes), weight = shapes[:2]
    stride, padding, dilation, transposed = map(_value, arguments[3:7])
    positions = 1
    for axis, (size, kernel) in enumerate(zip(sizes, weight[2:], strict=True)):
        # One number can stand for all the axes.
        step, pad, spread = (values[axis % len(values)] for values in (stride, padding, dilation))
        outputs = (size + 2 * pad - spread * (kernel - 1) - 1) // step + 1
        positions *= size if transposed else outputs
    return 2 * batch * positions * math.prod(weight)


def _convolution_backward(shapes: list[_Shape], arguments: list[Any]) -> int:
    """Each of the input's gradient and the weight's costs as much as the convolution."""
    output, inputs, weight = shapes[:3]
    transposed, wanted = _value(arguments[7]), _value(arguments[10])
    batch, _, *sizes = inputs if transposed else output
    return 2 * batch * math.prod(sizes) * math.prod(weight) * sum(map(bool, wanted[:2]))


def _attention(query: _Shape, key: _Shape, value: _Shape, *, backward: bool) -> int:
    scores = math.prod(query[:-1]) * key[-2]
    if backward:  # the scores are computed again, and each product has two gradients
        return 2 * scores * (3 * query[-1] + 2 * value[-1])
    return 2 * scores * (query[-1] + value[-1])


_FORMULAS: dict[str, Callable[[list[_Shape], list[Any]], int]] = {
    r"b?mm|mv|dot|_scaled_mm|_int_mm": lambda shapes, _: _product(*shapes[:2]),
    r"(add|addb|baddb)mm_?|addmv_?|_addmm_activation": lambda shapes, _: _product(*shapes[1:3]),
    r"_?convolution": _convolution,
    r"convolution_backward": _convolution_backward,
    _ATTENTION: lambda shapes, _: _attention(*shapes[:3], backward=False),
    rf"{_ATTENTION}_backward": lambda shapes, _: _attention(*shapes[1:4], backward=True),
}
HAS_FORMULA = rf"aten::({'|'.join(_FORMULAS)})\Z"


@functools.lru_cache(maxsize=4096)
def _formula(name: str) -> Callable[[list[_Shape], list[Any]], int] | None:
    matching = (f for pattern, f in _FORMULAS.items() if re.fullmatch(f"aten::(?:{pattern})", name))
    return next(matching, None)


def cost(name: str, metadata: dict[str, Any]) -> Cost:
    """Return the work of a call. Its bytes are those of the tensors that it takes.

    >>> cost("aten::mm", {"Input Dims": [[2, 3], [3, 4]], "Input type": ["float", "float"]})
    Cost(shapes='float[2, 3], float[3, 4]', flops=48.0, bytes=72.0)
    """
    formula = _formula(name)
    described, size = [], 0.0
    try:
        shapes = _sizes(_value(metadata["Input Dims"]))
        types = _value(metadata.get("Input type", []))
        for shape, kind in zip(shapes, types, strict=False):
            element_bytes = 1 if "Float8" in kind else _BYTES_BY_TYPE.get(kind, 0)
            if shape or element_bytes:
                described.append(f"{kind}{shape}")
            if element_bytes:
                size += element_bytes * math.prod(map(float, shape))
        flops = float(formula(shapes, _value(metadata.get("Concrete Inputs")))) if formula else 0.0
    # No shapes were recorded, or not the arguments that an old torch left out, or they are damaged.
    except (ArithmeticError, LookupError, SyntaxError, TypeError, ValueError):
        flops = math.nan if formula else 0.0
    return Cost(", ".join(described), flops, size)
