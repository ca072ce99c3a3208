"""Takes a bad step again with probes, and works out where its first NaN or infinity came from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core import delivery, rows
from .._core.patching import patched
from .._keras import parts, support
from .._keras.guard import LOWEST_LOSS_SCALE, Guard
from .._keras.runners.base import Execution
from . import probes
from .probes import Event, Probes
from .report import Stage

# What a note says of an optimizer's variable.
_SPOILT_BEFORE = "was non-finite before the step, so this batch is not at fault."
_SPOILT_BY_UPDATE = "overflowed in this step, as the square of a huge gradient does."


class Diagnosis(NamedTuple):
    """The last fields of a `NaNReport`."""

    stage: Stage
    layer: str | None
    rows: list[Any] | None
    batch_rows: list[Any] | None
    note: str


class _Cause(NamedTuple):
    stage: Stage
    layer: str | None = None
    evidence: Event | None = None
    """The event whose flags point to the examples."""
    note: str = ""


def diagnose(model: Any, execution: Execution) -> Diagnosis:
    """Explain the step that ended an execution. The model is left as it is."""
    watching = Probes(model)
    spoilt: list[Any] = []
    failure = None
    try:
        with patched(watching.patches()), delivery.repeating():
            spoilt = execution.runner.rehearse(execution.undone_batch, watching.open_batch)
    # The user's step runs here in a way that it may never have before. If it cannot, the report
    # says so, and `fit` still ends with the weights that were saved.
    except Exception as error:
        failure = error

    guard = execution.runner.guard
    assert guard is not None
    events = watching.events()
    cause = (
        _in_variables(model, guard.non_finite(guard.weights()), "weights", _SPOILT_BEFORE)
        or _in_step(events)
        or _in_variables(model, spoilt, "update", _SPOILT_BY_UPDATE)
    )
    if cause is None:
        cause = _Cause("unknown", note=_why_unknown(failure))
    at_fault, batch_rows = _rows(events, cause.evidence)
    note = f"{cause.note} {_about_the_loss_scale(guard)}".strip()
    return Diagnosis(cause.stage, cause.layer, at_fault, batch_rows, note)


def _about_the_loss_scale(guard: Guard) -> str:
    to_numpy = support.load().ops.convert_to_numpy
    scales = guard.loss_scales(guard.weights())
    if all(to_numpy(scale) >= 2 * LOWEST_LOSS_SCALE for scale in scales):
        return ""
    return (
        "Loss scaling has skipped so many steps that its scale is used up; before you go on, "
        "compile the model with a new optimizer."
    )


def _why_unknown(failure: Exception | None) -> str:
    if failure is None:
        return (
            "Taken again uncompiled, the step was finite in all that was probed: it may draw "
            "random numbers outside Keras, round differently, or compute its loss by itself."
        )
    return f"Taking the step again uncompiled raised {type(failure).__name__}: {failure}"


def _in_variables(
    model: Any, spoilt: Sequence[Any], stage: Stage, optimizer_note: str
) -> _Cause | None:
    """Blame a layer's weight as `stage`, or else an optimizer's variable, which the note names."""
    if (layer := _first_owner(model, spoilt)) is not None:
        return _Cause(stage, layer)
    if (path := _first_of_an_optimizer(model, spoilt)) is not None:
        return _Cause("optimizer", note=f"{path!r} {optimizer_note}")
    return None


def _first_of_an_optimizer(model: Any, variables: Sequence[Any]) -> str | None:
    optimizers = parts.optimizers(model).values()
    ids = {id(variable) for optimizer in optimizers for variable in optimizer.variables}
    return next((variable.path for variable in variables if id(variable) in ids), None)


def _first_owner(model: Any, variables: Sequence[Any]) -> str | None:
    ids = set(map(id, variables))
    return next((layer for key, layer in parts.owners(model).items() if key in ids), None)


def _in_step(events: Sequence[Event]) -> _Cause | None:
    """Look through the forward pass, the loss and the backward pass, in that order."""
    lasting, healed = _in_forward_pass(events)
    if lasting is not None:
        return lasting

    labels = _first_bad(events, probes.LABELS)
    loss = _first_bad(events, probes.LOSS)
    if loss is not None or labels is not None:
        note = "" if labels is None else "A label or a sample weight was non-finite."
        return _Cause("loss", evidence=labels or loss, note=note)
    backward = _in_backward_pass(events)
    # A NaN that a later layer hides, as `where` does, still spoils the gradients.
    return healed if healed is not None and backward is not None else backward


def _first_bad(events: Sequence[Event], what: str) -> Event | None:
    return next((event for event in events if event.what == what and event.is_bad), None)


def _in_forward_pass(events: Sequence[Event]) -> tuple[_Cause | None, _Cause | None]:
    """Return the first bad layer since any that made finite output from bad input, and before it.

    Say one layer masks scores with -inf, a softmax turns that into zeros, and a later layer takes
    their logarithm. The blame is on the logarithm, as the -inf had done no harm.
    """
    bad_input = _first_bad(events, probes.INPUT)
    lasting = healed = None
    previous = None
    for event in events:
        if event.what == probes.LAYER_OUTPUT:
            # A layer whose inputs are all integers has no event for them.
            has_input = previous is not None and previous[:2] == (probes.LAYER_INPUT, event.layer)
            got_bad = has_input and previous is not None and previous.is_bad
            if event.is_bad and lasting is None:
                lasting = _blame_layer(event, got_bad=got_bad, bad_input=bad_input)
            elif got_bad and not event.is_bad:
                healed, lasting = healed or lasting, None
        previous = event
    return lasting, healed


def _blame_layer(output: Event, *, got_bad: bool, bad_input: Event | None) -> _Cause:
    if not got_bad:
        return _Cause("forward", output.layer, output)
    if bad_input is not None:
        return _Cause("input", output.layer, bad_input)
    note = "It came from an operation between layers, or from a cast to float16."
    return _Cause("input", output.layer, output, note)


def _in_backward_pass(events: Sequence[Event]) -> _Cause | None:
    """Blame the first layer to pass back a bad gradient, unless it was handed one."""
    is_first = True
    for event in events:
        if event.what not in (probes.INPUT_GRADIENT, probes.OUTPUT_GRADIENT):
            continue
        if event.is_bad and event.what == probes.INPUT_GRADIENT:
            return _Cause("backward", event.layer, event)
        if event.is_bad and is_first:
            return _Cause("loss", evidence=event)
        if event.is_bad:
            note = "It came from an operation on that layer's output."
            return _Cause("backward", event.layer, event, note)
        is_first = False

    # The first layer has no gradient by its input. Of the others, the last is nearest the cause.
    bad = [event for event in events if event.what == probes.WEIGHT_GRADIENT and event.is_bad]
    return _Cause("backward", bad[-1].layer) if bad else None


def _rows(events: Sequence[Event], evidence: Event | None) -> tuple[Any, Any]:
    """Return the rows at fault and those of the whole batch, or None twice."""
    numbers = next((event for event in events if event.what == probes.ROWS), None)
    if numbers is None:
        return None, None
    batch_rows = rows.decode(numbers.flags[0][None])[0]
    at_fault = np.zeros(len(batch_rows), bool)
    for flags in evidence.flags if evidence is not None else ():
        if flags.shape == at_fault.shape:  # or else its first axis is not that of the examples
            at_fault |= flags
    suspects = batch_rows[at_fault] if at_fault.any() else batch_rows
    return suspects.tolist(), batch_rows.tolist()
