"""`compare`, and the `Comparison` that it returns."""

from typing import Any, NamedTuple

import torch
from torch import nn

from .._core import self_checks
from .._core.attachment import eager
from .._core.patterns import Pattern, can_run, label, named_modules, select
from .measuring import measure
from .pairing import pair_modules, unpaired_names, with_inputs
from .tolerances import rounding_tolerances

_MOST_ROWS = 10
_MOST_SKIPPED_SHOWN = 3
_SMALLEST_DIVISOR = 1e-300  # lets layers be ranked under a tolerance of 0


class Layer(NamedTuple):
    """One row of a comparison."""

    module: str
    own_error: float
    total_error: float
    tolerance: float


class Comparison:
    """`records` has a dict per layer, in the order they finished. `culprit` is the worst one.

    `skipped` names the modules that could not be paired. Their error counts as their caller's.
    """

    def __init__(self, layers: list[Layer], skipped: list[str]) -> None:
        self.records: list[dict[str, Any]] = [layer._asdict() for layer in layers]
        self.skipped = skipped
        self._ranked = sorted(layers, key=_times_over_tolerance, reverse=True)
        worst = self._ranked[0]
        self.culprit = worst.module if worst.own_error > worst.tolerance else None

    def __repr__(self) -> str:
        shown = self._ranked[:_MOST_ROWS]
        width = max(len(label(layer.module)) for layer in shown)
        verdict = "No culprit"
        if self.culprit is not None:
            verdict = f"Culprit: {label(self.culprit)}"
        lines = [
            f"{verdict} (the worst {len(shown)} of {len(self._ranked)} layers)",
            f"{'module':<{width}}  own error  tolerance  total error",
        ]
        for name, own, total, tolerance in shown:
            lines.append(f"{label(name):<{width}}  {own:9.1e}  {tolerance:9.1e}  {total:11.1e}")
        if self.skipped:
            examples = ", ".join(self.skipped[:_MOST_SKIPPED_SHOWN])
            lines.append(f"Not paired: {len(self.skipped)}, such as {examples}")
        return "\n".join(lines)


def _times_over_tolerance(layer: Layer) -> float:
    return layer.own_error / max(layer.tolerance, _SMALLEST_DIVISOR)


def compare(
    reference: nn.Module,
    candidate: nn.Module,
    /,
    *inputs: Any,
    pattern: Pattern = "*",
    tolerance: float | None = None,
    **kwargs: Any,
) -> Comparison:
    """Run two versions of a model on `inputs` and `kwargs`, and find the layer that differs.

    Modules are paired by name. A layer's own error is its relative L2 error when it is given the
    reference's inputs and its children's outputs. `tolerance` is the own error to allow; by
    default, what rounding to the coarsest dtype explains for that layer.

    >>> import copy
    >>> _ = torch.manual_seed(0)
    >>> reference = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    >>> candidate = copy.deepcopy(reference)
    >>> candidate[1] = nn.Hardtanh()
    >>> compare(reference, candidate, torch.randn(4, 8)).culprit
    '1'
    """
    if tolerance is not None and not tolerance >= 0:  # written so that NaN is refused too
        raise ValueError(f"expected a tolerance of 0 or more, got {tolerance!r}")
    reference_modules = select(reference, pattern, "compare")
    candidate_modules = named_modules(candidate, "compare")
    self_checks.require("compare", self_checks.buffers, self_checks.views, self_checks.operators)
    pairs = pair_modules(reference_modules, candidate_modules)

    # The passes notice in-place writes by version counters, which inference tensors lack.
    with eager, torch.inference_mode(mode=False), torch.no_grad():
        reference_call = with_inputs(reference, inputs, kwargs, other=candidate)
        candidate_call = with_inputs(candidate, inputs, kwargs, other=reference)
        measured = measure(reference_call, candidate_call, pairs)
        if tolerance is None:
            tolerances = rounding_tolerances(reference_call, measured)
        else:
            tolerances = dict.fromkeys(measured.names, tolerance)

    layers = []
    for name in measured.names:
        own_error = measured.own_errors.get(name, 0)
        layers.append(Layer(name, own_error, measured.total_errors[name], tolerances[name]))

    # A pattern speaks of the reference. Only "*" also asks for what the candidate alone has.
    asked_for = list(reference_modules)
    if pattern == "*":
        asked_for += [name for name, module in candidate_modules.items() if can_run(module)]
    return Comparison(layers, unpaired_names(asked_for, pairs, measured.mismatched))
