"""Special functions. ONNX has only Erf, and tf2onnx has a handler for no other.

error_function  `erf`, `erfc` and their inverses
gamma           `lgamma`, `digamma` and the incomplete gamma functions
bessel          the modified Bessel functions I0 and I1
polynomials     evaluates and fits the polynomials that the others are made of

Each is built from a series or from a *fit*: a polynomial that is fitted, at conversion time, to a
plain Python version of the function. So there are no tables of coefficients to check. A function
is *scaled* before it is fitted, which means that its growth or decay is divided out, and the graph
multiplies that back in. The graphs compute in float64, except for `erfc` of narrower floats.
"""

from . import bessel, error_function, gamma

__all__ = ["bessel", "error_function", "gamma"]
