"""Where a finite growth began: the first place of the step that is far above its usual size."""

import inspect
import math

from torch import nn

from ..._core.patterns import label, prefix_of
from ..._core.stack import Phase
from ..._find_nan.finding import Finding, Link
from ..training import module_of
from .magnitudes import Magnitudes, Place

_LEAST_GROWTH = 2.5
# Growth compounds: ten times the input can give a thousand times the gradient. So a place counts
# if its growth is at least this power of the largest.
_LEAST_POWER = 1 / 4
# A growth that counts however large the others are.
_SURE_GROWTH = 100
_PHASES: dict[str, Phase] = {
    "input": "data",
    "output": "forward",
    "gradient": "backward",
    "weight": "optimizer",
}


def growths_of(now: Magnitudes, usual: dict[Place, float]) -> dict[Place, float]:
    """Return how many times its usual size each place is."""
    growths = {}
    for place, magnitude in now.items():
        if place.kind in _PHASES and place in usual and math.isfinite(magnitude.size):
            # Weights that start at zero multiply in any healthy run, and are small while they do.
            base = max(usual[place], 0.1) if place.kind == "weight" else usual[place]
            if base:
                growths[place] = magnitude.size / base
    return growths


def growth_origin(
    modules: dict[str, nn.Module], now: Magnitudes, usual: dict[Place, float]
) -> Finding | None:
    """Return the place at which `now` first departs from `usual`, or None if it never does."""
    growths = growths_of(now, usual)
    threshold = max(_LEAST_GROWTH, max(growths.values(), default=0) ** _LEAST_POWER)
    threshold = min(threshold, _SURE_GROWTH)
    grown = [place for place, growth in growths.items() if growth >= threshold]
    if not grown:
        return None

    place = grown[0]
    weights = [weight for weight in grown if weight.kind == "weight"]
    if place.kind == "output":
        weights = [weight for weight in weights if weight.name.startswith(prefix_of(place.name))]
    if weights and place.kind != "input":
        place = max(weights, key=growths.__getitem__)

    name, subject = _module_and_subject(place, grown, list(now))
    note = f"{subject} grew from {usual[place]:.3g} to {now[place].size:.3g}"
    filename, lineno = forward_line(modules.get(name)) if name is not None else ("", 0)
    phase = _PHASES[place.kind]
    link = Link(f"{now[place].size:.3g}", place.kind, name, phase, filename, lineno, note)
    return Finding(name, place.kind, phase, filename, lineno, (link,), "the gradient norm")


def _module_and_subject(
    place: Place, grown: list[Place], order: list[Place]
) -> tuple[str | None, str]:
    """Return the module to blame for the growth at `place`, and that place in words."""
    if place.kind == "weight":
        return module_of(place.name), f"the weight {place.name}"
    if place.kind == "output":
        return place.name, f"the output of {label(place.name)}"
    if place.kind == "input":
        outputs = [other.name for other in grown if other.kind == "output"]
        if not outputs:
            return None, "the largest value of the batch"
        return outputs[0], f"the largest value of the batch, first felt in {label(outputs[0])},"

    # The gradient of an output is made by the module that the backward pass came through last.
    gradients = [other for other in order if other.kind == "gradient"]
    position = gradients.index(place)
    if not position:
        return None, f"the gradient that the loss gave to {label(place.name)}"
    sender = gradients[position - 1].name
    return sender, f"the gradient that {label(sender)} passed back"


def forward_line(module: nn.Module | None) -> tuple[str, int]:
    """Return the file and line where the module's `forward` begins, for a cause with no op."""
    forward = inspect.unwrap(module.forward) if module is not None else None
    code = getattr(forward, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else ("", 0)
