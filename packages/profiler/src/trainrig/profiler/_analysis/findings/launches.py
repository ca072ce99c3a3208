"""Finding `launch_bound`: the ops are so short that the host cannot launch them fast enough."""

import numpy as np

from ..._model import event_names
from ..._model.columns import Array
from ..._model.intervals import Intervals
from ..._model.table import EventTable, Kind
from ..._render.wording import time_text
from ..steps import Steps
from .finding import Finding

# A shorter gap between ops is the cost of getting from one to the next. A longer one is a stall.
LONG_GAP_US = 500.0

# A step must launch this many ops. An eager torch step on a small model has a few hundred, and is
# as it should be. A CPU trace with no steps may hold many, so it must have several times more.
_MANY_ON_ACCELERATOR = 20
_MANY_ON_CPU = 100
_MANY_ON_CPU_IN_TORCH = 500
_TIMES_MORE_WITHOUT_STEPS = 10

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


def find_launch_bound(
    table: EventTable, steps: Steps, loop: Array, idle: Intervals
) -> list[Finding]:
    """A single step with an empty name stands for the whole of a trace that has none."""
    has_steps = bool(steps.names[0])
    launches, many = _launches(table, loop, has_steps=has_steps)
    count = steps.median_count(table.start[launches])
    if count < many:
        return []

    lost = steps.covered_by(idle.select(idle.lengths < LONG_GAP_US))
    share = float(np.quantile(steps.shares(lost), _UNDISTURBED_QUANTILE))
    working = float(np.median(steps.covered_by(table.busy)))
    if share < _SHARE_OF_STEP or np.median(lost) < _GAPS_OVER_WORK * working:
        return []

    each = working / count
    ops = "ops a step" if has_steps else "ops"
    message = (
        f"the host launches {count:.0f} {ops} that run for {time_text(each)} each, "
        f"and the device is idle in between for up to {share:.0%} of the time"
    )
    evidence = {"launches_per_step": count, "op_us": each, "share": share}
    return [Finding("launch_bound", message, _ADVICE, float(lost.sum()), evidence)]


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
