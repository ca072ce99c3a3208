"""From one fault's events to the module and the phase to name, and to words."""

from typing import NamedTuple

from .._core.patterns import label
from .._core.stack import Phase
from .events import (
    BUFFER,
    FINAL_GRAD,
    INF,
    INPUT_GRAD,
    MORE_CONSUMERS,
    NAN,
    OPTIMIZER_STATE,
    OUTPUT,
    OUTPUT_GRAD,
    OUTSIDE,
    TICK,
    WEIGHT,
    WEIGHT_GRAD,
    Event,
)
from .history import Fault


class Verdict(NamedTuple):
    """The module to name, and what happened there in words."""

    module: str | None
    phase: Phase
    text: str


def judge(fault: Fault, names: list[str], *, has_peers: bool) -> tuple[Event, Verdict]:
    """Return the event that began a fault, and the verdict. `names` has each module's, by number.

    `has_peers` tells whether other ranks take part in the run.
    """
    # Of the events on one tensor, those of the innermost module that returned it come first.
    events = sorted(fault.events, key=lambda e: (e.order, e.subject.role, -e.subject.module))
    verdict = _judge_first_event(events, names, has_peers=has_peers)

    if fault.bad_input is not None:
        what = _describe_input(fault.bad_input)
        if not fault.input_is_usual:
            return fault.bad_input, Verdict(None, "data", f"{what}, and then {verdict.text}")
        note = f"after {what}, which did no harm in earlier calls"
        verdict = verdict._replace(text=f"{verdict.text}, {note}")

    cause = _minus_inf_behind(events, fault.doubtful)
    if cause is None:
        return events[0], verdict
    name = names[cause.subject.module]
    text = f"-Inf in the output of {label(name)}, and then {verdict.text}"
    return cause, Verdict(name, "forward", text)


def _value(event: Event) -> str:
    return {NAN: "NaN", INF: "Inf"}.get(event.kind, "-Inf")


def _describe_input(event: Event) -> str:
    name = event.subject.name
    return f"{_value(event)} in the input {name}" if name else f"{_value(event)} in an input"


def _judge_first_event(events: list[Event], names: list[str], *, has_peers: bool) -> Verdict:
    first = events[0]
    module, role, tensor_name, _ = first.subject
    if module == OUTSIDE:
        return Verdict(None, "forward", f"{_value(first)} in the loss")
    name = names[module]
    of_module = f"of {label(name)}"

    if role == OUTPUT:
        return Verdict(name, "forward", f"{_value(first)} in the output {of_module}")
    if role == WEIGHT_GRAD:
        return Verdict(name, "backward", f"NaN or Inf in the gradient of a weight {of_module}")
    if role == FINAL_GRAD:
        text = f"NaN or Inf got into the gradient of a weight {of_module} after its backward pass"
        if has_peers:
            return Verdict(name, "communication", f"{text}, as when ranks add or compress theirs")
        return Verdict(name, "optimizer", f"{text}, as in clipping or unscaling")
    if role == WEIGHT:
        text = f"{_value(first)} in the parameter {tensor_name!r} {of_module}"
        if first.moment.step < 0:
            return Verdict(name, "forward", f"{text}, before any training")
        return Verdict(name, "optimizer", f"{text}, after the update")
    if role == OPTIMIZER_STATE:
        return Verdict(name, "optimizer", f"{_value(first)} in {tensor_name} {of_module}")
    if role == BUFFER:
        text = f"{_value(first)} in the buffer {tensor_name!r} {of_module}"
        return Verdict(name, "forward", text)
    return _judge_activation_gradient(events, names)


def _judge_activation_gradient(events: list[Event], names: list[str]) -> Verdict:
    """Name the code that made the first bad gradient.

    That is not the module that returned the tensor. In `b(a(x))`, the gradient of `a`'s output is
    computed by `b`. In `b(a(x).sqrt())` no module takes that output, and the parent is to blame.
    """
    producers, consumers = _producers_and_consumers(events, names)
    first = events[0]

    suspects = _innermost(consumers)
    if suspects:
        listed = " or ".join(map(label, sorted(suspects)))
        some_unlisted = any(e.kind == MORE_CONSUMERS and e.time == first.time for e in events)
        if len(suspects) > 1 and some_unlisted:
            listed += " or another module with the same input"
        text = f"NaN or Inf in the gradient that {listed} passed back"
        return Verdict(_common_ancestor(suspects), "backward", text)

    text = f"NaN or Inf in the gradient of the output of {label(names[first.subject.module])}"
    _, *around_outermost = min(map(_lineage, producers), key=len)
    if not around_outermost:
        return Verdict(None, "backward", f"{text}, from code outside the model, such as the loss")
    parent = around_outermost[0]
    return Verdict(parent, "backward", f"{text}, from code in {label(parent)}")


def _producers_and_consumers(events: list[Event], names: list[str]) -> tuple[list[str], list[str]]:
    """Return the modules that returned, and those that took, the tensor with the bad gradient."""
    first = events[0]
    first_lineage = _lineage(names[first.subject.module])
    producers: list[str] = []
    consumers: list[str] = []
    for event in events:
        module = names[event.subject.module]
        # A parent's event may have a time of its own, as where compiled and eager code meet.
        same_tensor = event.time == first.time or module in first_lineage
        inside_producer = not set(producers).isdisjoint(_lineage(module))
        if event.subject.role == OUTPUT_GRAD and same_tensor and not consumers:
            producers.append(module)
        elif event.subject.role == INPUT_GRAD and not inside_producer:
            consumers.append(module)
        else:
            break  # the bad gradient has moved on
    return producers, consumers


def _lineage(name: str) -> list[str]:
    """Return the name and those of the enclosing modules, the innermost first.

    >>> _lineage("block.mlp")
    ['block.mlp', 'block', '']
    """
    names = [name]
    while name:
        name, _, _ = name.rpartition(".")
        names.append(name)
    return names


def _innermost(names: list[str]) -> list[str]:
    """Leave out repeats, and the modules that enclose another of these."""
    enclosing = set()
    for name in names:
        enclosing.update(_lineage(name)[1:])
    return [name for name in dict.fromkeys(names) if name not in enclosing]


def _common_ancestor(names: list[str]) -> str:
    """Return the innermost module that is, or encloses, each of these."""
    common = set(_lineage(names[0]))
    for name in names[1:]:
        common.intersection_update(_lineage(name))
    return max(common, key=len)


def _minus_inf_behind(events: list[Event], doubtful: list[Event]) -> Event | None:
    """Return the output whose -Inf led to the first bad event, and so was no harmless mask.

    Say `log` returns a -Inf for a 0. It is blamed if the very next tensor is bad, or if the first
    bad gradient of that step is one of `log`'s own. An unbroken run of such outputs is followed
    back to its start.
    """
    first = events[0]
    # The modules that returned or took the tensor whose gradient is bad, or that own the weight.
    involved = set()
    for event in events:
        if event.time == first.time and event.subject.role != OUTPUT:
            involved.add(event.subject.module)

    cause = None
    for event in doubtful:
        effect = cause or first
        comes_just_before = effect.time - event.time == TICK
        if comes_just_before or (cause is None and event.subject.module in involved):
            cause = event
    return cause
