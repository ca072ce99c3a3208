"""`compare`, and the `Comparison` that it returns."""

import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import nn

from .._core import self_checks
from .._core.attachment import eager
from .._core.patterns import Pattern, can_run, label, named_modules, select
from .._core.values import floats, widened
from .compiled import compiled_error
from .measuring import Measurements, measure
from .pairing import Pair, pair_modules, unpaired_names, with_inputs, with_reference_names
from .tolerances import rounding_tolerances, whole_model_tolerance

_CHECKS = (
    self_checks.buffers,
    self_checks.views,
    self_checks.special_tensors,
    self_checks.operators,
    self_checks.compiled_calls,
)
_MOST_ROWS = 10
_MOST_SKIPPED_SHOWN = 3
_SMALLEST_DIVISOR = 1e-300  # lets layers be ranked under a tolerance of 0
_SAME_LAYERS = (
    "both models hold the very same layers; .to(), .half() and get_peft_model change a model in "
    "place, so take a copy.deepcopy of it first"
)


class Layer(NamedTuple):
    """One row of a comparison."""

    module: str
    own_error: float
    total_error: float
    tolerance: float


class Comparison:
    """What `compare` measured. Printing it gives the worst layers as a table.

    Errors are relative L2 norms, or for integers the share that differ. Positions that both models
    mask are left out.

    Attributes:
        culprit: The layer whose own error is furthest over its tolerance, or `None`. It is `""` for
            the model's own code, so test it with `is None`.
        records: A dict for each layer, in the order in which they finished, with its `module`,
            `own_error`, `total_error` and `tolerance`. The total error is that of an ordinary run,
            with all that the layer inherited.
        skipped: The modules that only one model has, or that differ in shape or in their number of
            calls. Their error counts as their caller's.
        notes: What else the verdict rests on or leaves out, in words.
    """

    notes: tuple[str, ...] = ()  # for the pickles of release 0.1.0

    def __init__(self, layers: list[Layer], skipped: list[str], notes: tuple[str, ...]) -> None:
        self.notes = notes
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
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])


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
    """Run two versions of a model forward, and find the layer in which they differ.

    A layer's own error is its error when it is given the reference's inputs and its children's
    outputs. Code between the children counts as the parent's. Modules are paired by name. If one
    model holds a model of the other's class, as a PEFT model does, that prefix is left out, and an
    adapter counts as part of the layer that it adapts. Both models get the same random state.

    Args:
        reference: The model that you trust. Patterns and results use its names.
        candidate: The model in doubt.
        *inputs: The models' positional arguments, which are cast and moved to suit each.
        pattern: The modules to compare. A copy of their inputs and outputs is kept, so a narrower
            pattern needs less memory.
        tolerance: The own error to allow. By default it is what rounding to the coarsest dtype
            explains for each layer. Pass a number for a quantised model.
        **kwargs: The models' keyword arguments, which are treated as `inputs` are.

    Returns:
        Each layer's errors, and the culprit if there is one.

    Raises:
        ValueError: If the pattern selects nothing, the tolerance is negative, or the two outputs
            have no tensor of the same place and shape.

    Warns:
        RuntimeWarning: If there is no culprit, but something could not be compared.

    Examples:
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
    candidate_modules = with_reference_names(
        named_modules(candidate, "compare"), named_modules(reference, "compare")
    )
    self_checks.require("compare", *_CHECKS)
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

    layers, unseen = [], _unseen(measured)
    for name in measured.names:
        own_error = measured.own_errors.get(name, 0)
        layers.append(Layer(name, own_error, measured.total_errors[name], tolerances[name]))

    if _share_all_layers(pairs, measured):
        unseen.append(_SAME_LAYERS)

    notes = []
    runs = [
        ("reference", reference_call, measured.record),
        ("candidate", candidate_call, measured.ordinary),
    ]
    allowed = whole_model_tolerance(tolerances) if tolerance is None else tolerance
    for role, call, run in runs:
        if not run.ran_compiled_code:
            continue
        error = compiled_error(call)
        if isinstance(error, str):
            unseen.append(f"the {role}'s compiled code ran only eagerly, since {error}")
            continue
        notes.append(f"compiled, the {role}'s output is {error:.1e} away from its eager one")
        if error > allowed:  # the model itself finishes last
            layers[-1] = layers[-1]._replace(own_error=error, tolerance=allowed)

    # A pattern speaks of the reference. Only "*" also asks for what the candidate alone has.
    asked_for = list(reference_modules)
    if pattern == "*":
        asked_for += [name for name, module in candidate_modules.items() if can_run(module)]
    skipped = unpaired_names(asked_for, pairs, measured.mismatched)
    comparison = Comparison(layers, skipped, (*notes, *unseen))
    if unseen and comparison.culprit is None:
        message = f"compare found no culprit, but {'; '.join(unseen)}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return comparison


def _unseen(measured: Measurements) -> list[str]:
    """Say which parts of the models' outputs the errors leave out."""
    unseen = []
    for path in measured.ordinary.unmatched_outputs:
        place = "".join(f"[{key!r}]" for key in path)
        unseen.append(f"output{place} has another shape in each model, and was not compared")

    # The same NaN or Inf in both models is no difference, and hides any that there would have been.
    outputs = measured.record.outputs
    root_outputs = [found for call, found in outputs.items() if not call.name]
    returns_floats = any(t.is_floating_point() for found in root_outputs for t in found.values())
    spoiled = [
        call.name for call, found in outputs.items() if any(map(_is_spoiled, found.values()))
    ]
    if "" in spoiled or (spoiled and not returns_floats):
        unseen.append(
            f"the reference has NaN or Inf, first in the output of {label(spoiled[0])}, and those "
            "values could not be compared; find_nan names their op"
        )
    return unseen


def _share_all_layers(pairs: list[Pair], measured: Measurements) -> bool:
    """Tell whether the two models have the very same layers, and get the same results of them."""
    layers = [pair for pair in pairs if pair.name] or pairs  # the model may be a single layer
    if not layers or any(pair.reference.module is not pair.candidate.module for pair in layers):
        return False
    ran_compiled_code = measured.record.ran_compiled_code or measured.ordinary.ran_compiled_code
    return not ran_compiled_code and not any(measured.total_errors.values())


def _is_spoiled(tensor: torch.Tensor) -> bool:
    """Tell a NaN or +Inf, but not the -Inf of a mask."""
    values = floats(tensor)
    return values is not None and not float(widened(values).max()) < math.inf
