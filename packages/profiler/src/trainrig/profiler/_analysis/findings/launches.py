"""Finding `launch_bound`: the ops are so short that the host cannot launch them fast enough."""

import numpy as np

from ..._model import event_names
from ..._model.columns import Array
from ..._model.intervals import Intervals
from ..._model.table import EventTable, Kind
from ..._render.wording import time_text
from ..host import LONG_GAP_US, Host
from .finding import Finding
from .intermittent import recurs

# A step must launch this many ops. An eager torch step on a small model has a few hundred, and is
# as it should be. A CPU trace with no steps may hold many, so it must have several times more.
_MANY_ON_ACCELERATOR = 20
_MANY_ON_CPU = 100
_MANY_ON_CPU_IN_TORCH = 500
_TIMES_MORE_WITHOUT_STEPS = 10
# Some steps are judged on their own if they launch this many times as much as others.
_TIMES_MORE_IN_SOME_STEPS = 2

# Short gaps must take this share of an undisturbed step. A step in which the host was descheduled
# has a lower share, so the undisturbed ones are those at this quantile.
_SHARE_OF_STEP = 0.35
_UNDISTURBED_QUANTILE = 0.9
# In the median step, they must also be this long compared with the ops themselves.
_GAPS_OVER_WORK = 0.7

_ADVICE = (
    "Launch fewer, larger ops: compile the whole step (jax.jit, tf.function, torch.compile), "
    "use CUDA graphs, or raise the batch size."
)


def find_launch_bound(host: Host, idle: Intervals) -> list[Finding]:
    """Judge the median step, or else the steps with many launches, if they come often."""
    table, steps = host.table, host.steps
    launches, many = _launches(table, host.loop, has_steps=host.has_steps)
    counts = steps.totals(table.start[launches], np.ones(len(launches)))
    if counts.max() < many:
        return []
    lost = steps.covered_by(idle.select(idle.lengths < LONG_GAP_US))
    working, shares = steps.covered_by(table.busy), steps.shares(lost)

    def are_bound(judged: Array) -> bool:
        if np.median(counts[judged]) < many:
            return False
        if np.quantile(shares[judged], _UNDISTURBED_QUANTILE) < _SHARE_OF_STEP:
            return False
        return bool(np.median(lost[judged]) >= _GAPS_OVER_WORK * np.median(working[judged]))

    judged = np.ones(len(steps), bool)
    ops = "ops a step" if host.has_steps else "ops"
    if not are_bound(judged):
        judged = counts >= max(many, _TIMES_MORE_IN_SOME_STEPS * counts.min())
        if not (recurs(lost[judged], steps.period.sum()) and are_bound(judged)):
            return []
        ops = f"ops in {judged.sum()} of {len(steps)} steps"

    count = float(np.median(counts[judged]))
    share = float(np.quantile(shares[judged], _UNDISTURBED_QUANTILE))
    each = float(np.median(working[judged])) / count
    message = (
        f"the host launches {count:.0f} {ops} that run for {time_text(each)} each, "
        f"and the device is idle in between for up to {share:.0%} of the time"
    )
    evidence = {"launches_per_step": count, "op_us": each, "share": share}
    return [Finding("launch_bound", message, _ADVICE, float(lost[judged].sum()), evidence)]


def _launches(table: EventTable, loop: Array, *, has_steps: bool) -> tuple[Array, int]:
    """Return a row for each launch, and how many of them in a step are too many."""
    ops = table.is_op()
    if not table.on_cpu:
        busiest = np.argmax(np.bincount(table.device[ops]))
        return np.flatnonzero(table.device == busiest), _MANY_ON_ACCELERATOR

    # On a CPU, one call of a compiled function is one launch, however many ops it runs.
    calls = table.of_kind(Kind.CALL) | table.named(event_names.TENSORFLOW_EAGER_CALL)
    rows = table.outermost(loop & (ops | calls))
    from_torch = table.has("cat")[rows].any()
    many = _MANY_ON_CPU_IN_TORCH if from_torch else _MANY_ON_CPU
    if not has_steps:
        many *= _TIMES_MORE_WITHOUT_STEPS
    return rows, many
