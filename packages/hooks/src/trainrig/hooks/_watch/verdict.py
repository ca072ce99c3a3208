"""From the first bad events to an error that names the module, the direction and the rank."""

from typing import NamedTuple

import torch.distributed as dist

from .._core.errors import NonFiniteError
from .._core.patterns import label
from .._core.stack import Phase
from .codes import (
    INF,
    INPUT_GRAD,
    MORE_CONSUMERS,
    NAN,
    OUTPUT,
    OUTPUT_GRAD,
    OUTSIDE,
    WEIGHT_GRAD,
    Event,
)
from .event_log import EventLog, Events


class _Verdict(NamedTuple):
    """The module to name, and what happened there in words."""

    module: str | None
    phase: Phase
    text: str


class _RankVerdict(NamedTuple):
    """One rank's verdict. It goes by name, since ranks need not number their modules alike."""

    tick: int
    verdict: _Verdict
    rank: int | None


def raise_if_bad(
    log: EventLog, names: list[str], group: "dist.ProcessGroup | None", *, local: bool
) -> None:
    """Raise for the first bad event, and clear the log. `names` has each module's, by its number.

    In a distributed run this is a collective, unless `local`, and all ranks raise for the earliest.
    """
    distributed = dist.is_available() and dist.is_initialized()
    collective = distributed and not local
    bad = log.any_bad()
    if collective:
        dist.all_reduce(bad, dist.ReduceOp.MAX, group)
    if not bad:
        log.clear()
        return

    events = log.take_events()
    verdicts = []  # stays empty if only another rank saw something
    if events.bad:
        verdicts.append(_judge_rank(events, names, dist.get_rank() if distributed else None))
    if collective:
        verdicts = _gather(verdicts, group)

    _, (module, phase, text), rank = min(verdicts, key=lambda verdict: verdict.tick)
    where = f"{phase} pass"
    if rank is not None:
        where += f", rank {rank}"
    message = f"{text} ({where}); find_nan(model, step) names the op and its line"
    raise NonFiniteError(message, module, phase, rank)


def _gather(own: list[_RankVerdict], group: "dist.ProcessGroup | None") -> list[_RankVerdict]:
    by_rank: list[list[_RankVerdict]] = [[]] * dist.get_world_size(group)
    dist.all_gather_object(by_rank, own, group)
    verdicts = []
    for of_rank in by_rank:
        verdicts += of_rank
    return verdicts


def _judge_rank(events: Events, names: list[str], rank: int | None) -> _RankVerdict:
    verdict = _judge_first_event(events.bad, names)
    cause = _minus_inf_behind(events)
    if cause is None:
        return _RankVerdict(events.bad[0].tick, verdict, rank)
    name = names[cause.module]
    text = f"-Inf in the output of {label(name)}, and then {verdict.text}"
    return _RankVerdict(cause.tick, _Verdict(name, "forward", text), rank)


def _judge_first_event(events: list[Event], names: list[str]) -> _Verdict:
    first = events[0]
    if first.module == OUTSIDE:
        value = "NaN" if first.kind == NAN else "Inf"
        return _Verdict(None, "forward", f"{value} in the loss")
    name = names[first.module]
    if first.role == OUTPUT:
        value = "Inf" if first.kind == INF else "NaN"
        return _Verdict(name, "forward", f"{value} in the output of {label(name)}")
    if first.role == WEIGHT_GRAD:
        text = f"NaN or Inf in the gradient of a weight of {label(name)}"
        return _Verdict(name, "backward", text)
    return _judge_activation_gradient(events, names)


def _judge_activation_gradient(events: list[Event], names: list[str]) -> _Verdict:
    """Name the code that made the first bad gradient.

    That is not the module that returned the tensor. In `b(a(x))`, the gradient of `a`'s output is
    computed by `b`. In `b(a(x).sqrt())` no module takes that output, and the parent is to blame.
    """
    producers, consumers = _producers_and_consumers(events, names)
    first = events[0]

    suspects = _innermost(consumers)
    if suspects:
        listed = " or ".join(map(label, sorted(suspects)))
        some_unlisted = any(e.kind == MORE_CONSUMERS and e.tick == first.tick for e in events)
        if len(suspects) > 1 and some_unlisted:
            listed += " or another module with the same input"
        text = f"NaN or Inf in the gradient that {listed} passed back"
        return _Verdict(_common_ancestor(suspects), "backward", text)

    text = f"NaN or Inf in the gradient of the output of {label(names[first.module])}"
    _, *around_outermost = min(map(_lineage, producers), key=len)
    if not around_outermost:
        return _Verdict(None, "backward", f"{text}, from code outside the model, such as the loss")
    parent = around_outermost[0]
    return _Verdict(parent, "backward", f"{text}, from code in {label(parent)}")


def _producers_and_consumers(events: list[Event], names: list[str]) -> tuple[list[str], list[str]]:
    """Return the modules that returned, and those that took, the tensor with the bad gradient."""
    first = events[0]
    first_lineage = _lineage(names[first.module])
    producers: list[str] = []
    consumers: list[str] = []
    for event in events:
        module = names[event.module]
        # A parent's event may have a tick of its own, as where compiled and eager code meet.
        same_tensor = event.tick == first.tick or module in first_lineage
        inside_producer = not set(producers).isdisjoint(_lineage(module))
        if event.role == OUTPUT_GRAD and same_tensor and not consumers:
            producers.append(module)
        elif event.role == INPUT_GRAD and not inside_producer:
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


def _minus_inf_behind(events: Events) -> Event | None:
    """Return the output whose -Inf led to the first bad event, and so was no harmless mask.

    Say `log` returns a -Inf for a 0. It is blamed if the very next tensor is bad, or if the first
    bad gradient of that step is one of `log`'s own. An unbroken run of such outputs is followed
    back to its start.
    """
    first = events.bad[0]
    # The modules that returned or took the tensor whose gradient is bad, or that own the weight.
    involved = set()
    for event in events.bad:
        if event.tick == first.tick and event.role != OUTPUT:
            involved.add(event.module)

    cause = None
    for event in events.doubtful:
        effect = cause or first
        # One tick before the loss is kept for compiled code.
        distance = 2 if effect.module == OUTSIDE else 1
        comes_just_before = effect.tick - event.tick == distance
        has_the_bad_gradient = event.module in involved and event.step == first.step
        if comes_just_before or (cause is None and has_the_bad_gradient):
            cause = event
    return cause
