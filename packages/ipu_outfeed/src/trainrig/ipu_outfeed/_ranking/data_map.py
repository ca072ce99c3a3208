"""Draws the examples by how the model took to them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._core import extras
from .._core.arrays import Array

# Two colours that readers with any kind of colour blindness can tell apart.
_OTHERS, _SUSPECTS = "#0072b2", "#d55e00"


def draw(scores: Mapping[str, Array], is_suspect: Array, axes: Any) -> Any:
    """Draw confidence against variability; or for regression, the sorted losses."""
    if axes is None:
        pyplot = extras.require("matplotlib.pyplot", extra="plot", tool="ExampleRanking.plot")
        _, axes = pyplot.subplots(layout="constrained")

    if np.isnan(scores["confidence"]).all():
        y = scores["mean_loss"]
        x = 1 + np.argsort(np.argsort(-y))
        axes.set(xlabel="rank", ylabel="mean loss", xscale="log", title="Examples by loss")
        if (y > 0).any():
            axes.set_yscale("log")
    else:
        x, y = scores["variability"], scores["confidence"]
        axes.set(xlabel="variability", ylabel="confidence", ylim=(-0.02, 1.02), title="Data map")

    groups = (("others", ~is_suspect, _OTHERS, "."), ("suspects", is_suspect, _SUSPECTS, "x"))
    for name, chosen, colour, marker in groups:
        # As pixels, since a million points would make a vector file that nothing opens.
        style = {"c": colour, "marker": marker, "s": 16, "alpha": 0.6, "rasterized": True}
        axes.scatter(x[chosen], y[chosen], label=f"{name} ({chosen.sum():,})", **style)
    axes.legend(loc="upper right")
    return axes
