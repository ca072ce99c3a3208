"""How much of a layer's own error rounding explains.

That depends on the layer. A subtraction of two near numbers magnifies the rounding of its inputs a
hundredfold, and a ReLU not at all. So the reference runs once more, with each layer's inputs
rounded to the coarsest dtype. The error that this gives a layer is its *sensitivity*.
"""

import math

import torch

from .measuring import Measurements
from .pairing import ModelCall
from .passes import MeasuringPass

# Rounding explains an error up to this many times the larger of a layer's sensitivity and the error
# of a single rounding. Healthy pretrained models in 16 bits reach about half of that.
_MARGIN = 4
_LEAST_TOLERANCE = 1e-5  # float32 kernels that sum in another order differ by less
_MOST_FOR_SENSITIVITY = 0.5  # or a very sensitive layer could never be blamed


def rounding_tolerances(reference: ModelCall, measured: Measurements) -> dict[str, float]:
    """Return the own error to allow each of `measured.names`."""
    sites = [pair.reference for pair in measured.pairs]
    rounded = MeasuringPass(sites, measured.record, feed_as=measured.coarsest, rounded=True)
    rounded.run(reference)

    single_rounding = torch.finfo(measured.coarsest).eps / 2
    least = max(_MARGIN * single_rounding, _LEAST_TOLERANCE)
    tolerances = {}
    for name in measured.names:
        sensitivity = rounded.errors.get(name, 0)
        tolerances[name] = max(least, min(_MARGIN * sensitivity, _MOST_FOR_SENSITIVITY))
    return tolerances


def whole_model_tolerance(tolerances: dict[str, float]) -> float:
    """Return the error to allow the model's output if every layer rounds in its own way."""
    return min(math.hypot(*tolerances.values()), _MOST_FOR_SENSITIVITY)
