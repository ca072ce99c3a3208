"""The rule for each op that works on one complex number at a time.

Most need only their operands, and are listed in `_FORMULAS`. The ops that make a complex tensor or
change its type also need the node, and are in `_CONSTRUCTORS`.
"""

from collections.abc import Callable, Sequence

from ...._errors import Unsupported
from ..builder import Builder, Op, Value
from .complex_numbers import Complex, Tensor


def convert_elementwise(b: Builder, op: Op, inputs: Sequence[Tensor]) -> Tensor:
    """Return the op's one output, or refuse an op that has no rule."""
    if op.type in _FORMULAS:
        return _FORMULAS[op.type](*inputs)
    if op.type in _CONSTRUCTORS:
        return _CONSTRUCTORS[op.type](b, op, *inputs)
    raise Unsupported("has no ONNX handler for complex numbers")


def _sign(z: Complex) -> Complex:
    """z / |z|, and 0 for 0."""
    modulus = z.modulus()
    return Complex(z.real / modulus, z.imag / modulus).zero_where(z.is_zero())


def _divide_no_nan(z: Complex, divisor: Complex) -> Complex:
    return z.over(divisor).zero_where(divisor.is_zero())


def _power(base: Complex, exponent: Complex) -> Complex:
    """exp(exponent log(base)). That is NaN for a base of 0, whose positive powers are 0."""
    power = exponent.times(base.log()).exp()
    return power.zero_where(base.is_zero() & (exponent.real > 0))


_FORMULAS: dict[str, Callable[..., Tensor]] = {
    # From complex to real.
    "Real": lambda z: z.real,
    "Imag": lambda z: z.imag,
    "ComplexAbs": Complex.modulus,
    "Angle": Complex.angle,
    "Equal": Complex.equals,
    "NotEqual": lambda z, w: ~z.equals(w),
    # From complex to complex.
    "Conj": Complex.conjugate,
    "Sign": _sign,
    "Square": lambda z: z.times(z),
    "Reciprocal": Complex.reciprocal,
    "Inv": Complex.reciprocal,
    "RealDiv": Complex.over,
    "Div": Complex.over,
    "DivNoNan": _divide_no_nan,
    "Exp": Complex.exp,
    "Log": Complex.log,
    "Sqrt": lambda z: z.real_power(0.5),
    "Rsqrt": lambda z: z.real_power(-0.5),
    "Pow": _power,
}


def _filled_like(b: Builder, x: Value, number: float) -> Value:
    return b.const(number, x.dtype).expand_like(x)


def _constant(b: Builder, op: Op) -> Complex:
    contents = op.outputs[0].static("value")
    return Complex(b.const(contents.real), b.const(contents.imag))


def _from_parts(b: Builder, op: Op, real: Value, imag: Value) -> Complex:
    """tf.complex, whose two arguments broadcast against each other."""
    return Complex(real.expand_like(imag), imag.expand_like(real))


def _ones_like(b: Builder, op: Op, z: Complex) -> Complex:
    return Complex(_filled_like(b, z.real, 1), _filled_like(b, z.real, 0))


def _cast(b: Builder, op: Op, x: Tensor) -> Tensor:
    """Choose the parts that a cast keeps. The caller then casts those to the output's dtype."""
    if isinstance(x, Value):
        return Complex(x, _filled_like(b, x, 0))
    target = op.outputs[0].dtype
    if target.kind == "c":
        return x
    return x.real  # Also for a cast to bool: unlike NumPy, TensorFlow makes False of 1j.


def _conjugate_transpose(b: Builder, op: Op, z: Complex, permutation: Value) -> Complex:
    order = permutation.static("permutation").tolist()
    return Complex(z.real.transpose(order), z.imag.transpose(order)).conjugate()


_CONSTRUCTORS: dict[str, Callable[..., Tensor]] = {
    "Const": _constant,
    "Complex": _from_parts,
    "OnesLike": _ones_like,
    "Cast": _cast,
    "ConjugateTranspose": _conjugate_transpose,
}
