"""Chooses among the faults of all ranks, and raises the error."""

from typing import NamedTuple

import torch
import torch.distributed as dist

from .._core.errors import NonFiniteError
from .events import (
    BUFFER,
    FINAL_GRAD,
    GRADIENT_ROLES,
    INPUT_GRAD,
    MODEL_INPUT,
    OPTIMIZER_STATE,
    OUTPUT,
    OUTPUT_GRAD,
    WEIGHT,
    WEIGHT_GRAD,
)
from .history import Fault, History
from .verdict import Verdict, judge

# The order in which a step meets its tensors.
_STAGES = {
    MODEL_INPUT: 0,
    OUTPUT: 0,
    OUTPUT_GRAD: 1,
    INPUT_GRAD: 1,
    WEIGHT_GRAD: 2,
    FINAL_GRAD: 3,
    WEIGHT: 4,
    OPTIMIZER_STATE: 4,
    BUFFER: 4,
}
_PHASE_WORDS = {"forward": "forward pass", "backward": "backward pass"}


class _RankFault(NamedTuple):
    """One rank's fault. It goes by names, since ranks need not number their modules alike."""

    # The step, the call, the stage and the time into the stage. In training the call is 0 for all,
    # since a rank may run evaluations alone.
    order: tuple[int, int, int, int]
    last_step: int
    role: int  # of the first bad tensor
    verdict: Verdict
    step: int | None  # for the user
    rank: int | None

    def __str__(self) -> str:
        where = [_PHASE_WORDS.get(self.verdict.phase, self.verdict.phase)]
        if self.step is not None:
            where.append(f"step {self.step}")
        if self.rank is not None:
            where.append(f"rank {self.rank}")
        return f"{self.verdict.text} ({', '.join(where)})"


def raise_if_bad(
    history: History,
    names: list[str],
    device: torch.device,
    group: "dist.ProcessGroup | None",
    *,
    local: bool,
) -> None:
    """Raise for the fault that matters most, and clear the history.

    In a distributed run this is a collective on `device`, unless `local`, and all ranks raise.
    """
    distributed = dist.is_available() and dist.is_initialized()
    rank = dist.get_rank() if distributed else None
    has_peers = distributed and dist.get_world_size() > 1
    faults = [
        _judged(fault, names, rank, has_peers=has_peers, has_trained=history.has_trained)
        for fault in history.take()
    ]
    if distributed and not local:
        faults = _gather(faults, device, group)
    if not faults:
        return

    faults.sort(key=lambda fault: fault.order)
    chosen = _choose(faults)
    message = str(chosen)
    if chosen.verdict.phase in _PHASE_WORDS or chosen.verdict.phase == "optimizer":
        message += "; find_nan(model, step) names the op and its line"
    if faults[0] is not chosen and faults[0].role in GRADIENT_ROLES:
        message += f". An earlier fault did not reach the weights: {faults[0]}"
    module, phase, _ = chosen.verdict
    raise NonFiniteError(message, module, phase, chosen.rank, step=chosen.step)


def _judged(
    fault: Fault, names: list[str], rank: int | None, *, has_peers: bool, has_trained: bool
) -> _RankFault:
    cause, verdict = judge(fault, names, has_peers=has_peers)
    moment = cause.moment
    stage = _STAGES[cause.subject.role]
    # A run that trains nothing has only its calls to count.
    number = moment.step if has_trained else moment.call
    step = max(number, 0) if moment.is_counted else None
    order = moment.step, 0 if has_trained else moment.call, stage, cause.time - moment.start
    role = fault.events[0].subject.role
    return _RankFault(order, fault.last_step, role, verdict, step, rank)


def _gather(
    own: list[_RankFault], device: torch.device, group: "dist.ProcessGroup | None"
) -> list[_RankFault]:
    """Return the faults of all ranks. If there are none, this takes one small all-reduce."""
    count = torch.full((), len(own), device=device)
    dist.all_reduce(count, group=group)
    if not count:
        return []
    by_rank: list[list[_RankFault]] = [[]] * dist.get_world_size(group)
    dist.all_gather_object(by_rank, own, group)
    return [fault for of_rank in by_rank for fault in of_rank]


def _choose(faults: list[_RankFault]) -> _RankFault:
    """Return the first lasting fault, or the bad gradients that ruined the update before it.

    If there is no lasting fault, return the start of the latest run of bad gradients: the run may
    have recovered from the others. `faults` are sorted.
    """
    run_start, run_end = faults[0], faults[0].last_step
    for fault in faults:
        step, *_ = fault.order
        if fault.role not in GRADIENT_ROLES:
            follows_bad_gradients = fault.role in (WEIGHT, OPTIMIZER_STATE) and step <= run_end
            return run_start if follows_bad_gradients else fault
        if step > run_end + 1:
            run_start = fault
        run_end = max(run_end, fault.last_step)
    return run_start
