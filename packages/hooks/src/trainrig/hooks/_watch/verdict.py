"""From the first bad events to an error that names the module, the direction and the rank."""

import torch.distributed as dist

from .._core.patterns import label
from .._find_nan.locations import Phase
from .codes import INF, INPUT_GRAD, MORE, NAN, OUTPUT, OUTPUT_GRAD, OUTSIDE, WEIGHT_GRAD, Event
from .event_log import EventLog

_Verdict = tuple[str | None, Phase, str]


class NonFiniteError(FloatingPointError):
    """A watch saw NaN or Inf. `module` is None if it came from outside the model."""

    module: str | None
    phase: Phase
    rank: int | None

    def __init__(self, message: str, module: str | None, phase: Phase, rank: int | None) -> None:
        super().__init__(message, module, phase, rank)
        self.module, self.phase, self.rank = module, phase, rank

    def __str__(self) -> str:
        return str(self.args[0])


def _lineage(name: str) -> list[str]:
    """Return the name and those of the enclosing modules, the innermost first."""
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in range(len(parts), -1, -1)]


def _judge(events: list[Event], names: list[str]) -> _Verdict:
    first = events[0]
    if first.module == OUTSIDE:
        value = "NaN" if first.kind == NAN else "Inf"
        return None, "forward", f"{value} in the loss"
    name = names[first.module]
    if first.role == OUTPUT:
        value = "Inf" if first.kind == INF else "NaN"
        return name, "forward", f"{value} in the output of {label(name)}"
    if first.role == WEIGHT_GRAD:
        return name, "backward", f"NaN or Inf in the gradient of a weight of {label(name)}"

    # A tensor's gradient is made by the modules that took it in, not by the one that returned it.
    makers: list[str] = []
    takers: list[str] = []
    for event in events:
        module = names[event.module]
        same_tensor = event.tick == first.tick or module in _lineage(name)
        if event.role == OUTPUT_GRAD and not takers and same_tensor:
            makers.append(module)
        elif event.role == INPUT_GRAD and not set(makers) & set(_lineage(module)):
            takers.append(module)
        else:
            break
    innermost = [t for t in dict.fromkeys(takers) if not any(t in _lineage(o)[1:] for o in takers)]
    if innermost:
        common = next(m for m in _lineage(innermost[0]) if all(m in _lineage(t) for t in innermost))
        listed = " or ".join(map(label, sorted(innermost)))
        if len(innermost) > 1 and any(e.kind == MORE for e in events if e.tick == first.tick):
            listed += " or another module with the same input"
        return common, "backward", f"NaN or Inf in the gradient that {listed} passed back"
    text = f"NaN or Inf in the gradient of the output of {label(name)}"
    if around := min(map(_lineage, makers), key=len)[1:]:
        return around[0], "backward", f"{text}, from code in {label(around[0])}"
    return None, "backward", f"{text}, from code outside the model, such as the loss"


def _minus_inf_behind(events: list[Event], doubtful: list[Event]) -> Event | None:
    """Return the output whose -Inf led to the first bad event, and so was no harmless mask."""
    first = events[0]
    # The modules that returned or took the tensor whose gradient is bad, or that own the weight.
    involved = {e.module for e in events if e.tick == first.tick and e.role != OUTPUT}
    root = None
    for event in doubtful:
        after = root or first
        # One tick before the loss is kept for compiled code.
        just_before = after.tick - event.tick == 1 + (after.module == OUTSIDE)
        if just_before or (not root and event.module in involved and event.step == first.step):
            root = event
    return root


def _report(events: list[Event], doubtful: list[Event], names: list[str]) -> tuple[int, _Verdict]:
    verdict = _judge(events, names)
    if (root := _minus_inf_behind(events, doubtful)) is None:
        return events[0].tick, verdict
    name = names[root.module]
    text = f"-Inf in the output of {label(name)}, and then {verdict[2]}"
    return root.tick, (name, "forward", text)


def raise_if_bad(
    log: EventLog, names: list[str], group: "dist.ProcessGroup | None", *, collective: bool
) -> None:
    """Raise for the first event, and clear the log. In a collective, all ranks raise alike."""
    bad = log.any_bad()
    if collective:
        dist.all_reduce(bad, dist.ReduceOp.MAX, group)
    if not bad:
        log.clear()
        return
    events, doubtful = log.take_events()
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else None
    reports = [(*_report(events, doubtful, names), rank)] if events else []
    if collective:  # ranks need not hold the same modules, so they send names
        gathered: list[list[tuple[int, _Verdict, int | None]]] = [[]] * dist.get_world_size(group)
        dist.all_gather_object(gathered, reports, group)
        reports = [report for of_rank in gathered for report in of_rank]
    _, (module, phase, text), rank = min(reports, key=lambda report: report[0])
    where = f"{phase} pass" if rank is None else f"{phase} pass, rank {rank}"
    message = f"{text} ({where}); find_nan(model, step) names the op and its line"
    raise NonFiniteError(message, module, phase, rank)
