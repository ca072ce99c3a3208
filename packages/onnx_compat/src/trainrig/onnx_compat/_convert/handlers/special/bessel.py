"""The modified Bessel functions of the first kind, of orders 0 and 1.

Both grow like exp(|x|) / sqrt(|x|). The ops whose names end in "e" leave out the exponential:
BesselI0e(x) = I0(x) exp(-|x|). I0 is even, and I1 is odd.
"""

import math

import numpy as np

from ..builder import Builder, Op, Value
from ..registry import handles
from .polynomials import fitted

_DEGREE = 30
_INTEGRATION_POINTS = 8192


def _scaled_bessel(order: int, x: float) -> float:
    """Return I(x) exp(-x) sqrt(x + 1).

    I(x) exp(-x) is the mean over a circle of exp(x (cos t - 1)) cos(order t). The mean of evenly
    spaced samples converges exponentially, as it does for any smooth periodic integrand.
    """
    angles = np.linspace(0, 2 * np.pi, _INTEGRATION_POINTS, endpoint=False)
    # cos t - 1 = -2 sin(t / 2)^2, which does not cancel near t = 0.
    integrand = np.exp(-2 * x * np.sin(angles / 2) ** 2) * np.cos(order * angles)
    return float(integrand.mean()) * math.sqrt(x + 1)


def _scaled_i0(x: float) -> float:
    return _scaled_bessel(0, x)


def _scaled_i1(x: float) -> float:
    # I1 is 0 at 0. Dividing that root out keeps the fit's relative error small beside it.
    return _scaled_bessel(1, x) * (x + 1) / x


@handles("BesselI0", "BesselI0e", "BesselI1", "BesselI1e")
def bessel(b: Builder, op: Op) -> Value:
    """Evaluate the fit at |x|, and undo its scaling."""
    x = op.inputs[0].cast(np.float64)
    magnitude = abs(x)
    root = b.op("Sqrt", magnitude + 1)
    if op.type.startswith("BesselI0"):
        result = fitted(_scaled_i0, magnitude, degree=_DEGREE) / root
    else:
        # The factor x also gives the result its sign.
        result = fitted(_scaled_i1, magnitude, degree=_DEGREE) / root * x / (magnitude + 1)
    if op.type.endswith("e"):
        return result
    return result * b.op("Exp", magnitude)
