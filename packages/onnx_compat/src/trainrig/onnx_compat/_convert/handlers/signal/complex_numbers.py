"""A complex tensor as a pair of real ones, and the textbook formulas for it."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from ..builder import Builder, Value
from ..elementwise.floats import atan2


class Complex(NamedTuple):
    """real + i imag. The two parts have the same shape and dtype."""

    real: Value
    imag: Value

    @property
    def b(self) -> Builder:
        return self.real.b

    def equals(self, other: Complex) -> Value:
        return self.real.eq(other.real) & self.imag.eq(other.imag)

    def is_zero(self) -> Value:
        return self.real.eq(0) & self.imag.eq(0)

    def zero_where(self, condition: Value) -> Complex:
        return Complex(self.b.where(condition, 0, self.real), self.b.where(condition, 0, self.imag))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def _squared_modulus(self) -> Value:
        return self.real * self.real + self.imag * self.imag

    def modulus(self) -> Value:
        return self.b.op("Sqrt", self._squared_modulus())

    def angle(self) -> Value:
        """Return the argument, in [-pi, pi]."""
        return atan2(self.b, self.imag, self.real)

    def times(self, other: Complex) -> Complex:
        return Complex(
            real=self.real * other.real - self.imag * other.imag,
            imag=self.real * other.imag + self.imag * other.real,
        )

    def reciprocal(self) -> Complex:
        """1 / z = conj(z) / |z|^2."""
        squared_modulus = self._squared_modulus()
        return Complex(self.real / squared_modulus, -self.imag / squared_modulus)

    def over(self, divisor: Complex) -> Complex:
        return self.times(divisor.reciprocal())

    def exp(self) -> Complex:
        """exp(x + i y) = exp(x) (cos y + i sin y)."""
        modulus = self.b.op("Exp", self.real)
        return Complex(modulus * self.b.op("Cos", self.imag), modulus * self.b.op("Sin", self.imag))

    def log(self) -> Complex:
        """The principal logarithm, log |z| + i angle(z)."""
        return Complex(self.b.op("Log", self.modulus()), self.angle())

    def real_power(self, exponent: float) -> Complex:
        """z^p = exp(p log z)."""
        logarithm = self.log()
        return Complex(logarithm.real * exponent, logarithm.imag * exponent).exp()


Tensor: TypeAlias = Value | Complex
"""An input or output of an op that touches complex numbers. Some of those are real."""
