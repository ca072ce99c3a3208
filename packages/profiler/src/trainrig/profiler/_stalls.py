"""Findings about a device that waits for the host: `input_stall` and `launch_bound`.

Each must hold for the median step, so a pause of the whole machine does not produce one.
"""

import numpy as np

from ._classify import INPUT
from ._finding import Finding, time_text
from ._intervals import Intervals
from ._planes import HOST
from ._raw import Array
from ._steps import Steps
from ._syncs import find_host_syncs
from ._trace import Kind, Trace

# Shorter gaps are the cost of getting from one op to the next.
_LONG_GAP_US = 500.0
_NEVER = Intervals(np.zeros(0), np.zeros(0))
_HOST_WORK = r"aten::|\[memory\]|(cuda|cu|hip)(?!\w*Launch)[A-Z]"
_PUT = r"(Batched)?DevicePut|batched_device_put|shard_args?\Z"


def find_stalls(trace: Trace, steps: Steps) -> list[Finding]:
    if not trace._devices:
        return []
    if not len(steps):
        # Only many tiny launches can be told from a stretch of work that has no steps.
        start, end = trace._busy.start[:1], trace._busy.end[-1:]
        whole = Steps(np.zeros(1, int), [""], [0], start, end, end, inferred=True)
        everywhere = trace._on_tracks(lambda track: not track.thread.startswith("tf_"))
        return _launch_bound(trace, whole, everywhere, Intervals(start, end) - trace._busy)
    # The threads that drive the device. On a GPU, torch runs the backward pass on one of its own.
    drivers = np.append(steps.rows, trace._rows("autograd::engine"))
    if trace._raw.tracks[trace._track[steps.rows[0]]].thread == "Steps":
        drivers = np.flatnonzero(trace._of(Kind.CALL, Kind.ANNOTATION))
    loop = np.isin(trace._track, np.unique(trace._track[drivers]))
    idle = Intervals.union(steps.start, steps.until) - trace._busy
    stalled = _stalled(trace, steps, loop, idle)
    inputs = _input_stalls(trace, steps, loop, stalled) if len(stalled.start) else []
    syncs = find_host_syncs(trace, steps, loop, stalled if inputs else _NEVER)
    # Syncs leave many short gaps too, and are then the better explanation of them.
    explained = sum(finding.cost_us for finding in syncs)
    launches = [f for f in _launch_bound(trace, steps, loop, idle) if f.cost_us > 2 * explained]
    return [*inputs, *syncs, *launches]


def _habitual(lost: Array, steps: Steps, share: float, least_us: float) -> bool:
    """Whether most steps lose this much, or every few steps lose a lot, as with loader workers."""
    if min(np.median(lost), np.sort(lost)[-2]) >= least_us and steps.share(lost) >= share:
        return True
    rest = np.argsort(lost)[:-2]
    often = np.count_nonzero(lost >= 10 * least_us) >= max(4, len(lost) / 10)
    return bool(often and lost[rest].sum() >= 0.4 * steps.period[rest].sum())


def _preparing(trace: Trace, loop: Array, framework: Array) -> Intervals:
    """The time in annotations that launch nothing, and only make or copy tensors on the host.

    A loader's framework calls chop its time into pieces too short to count on their own.
    """
    rows = np.flatnonzero(trace._of(Kind.ANNOTATION) & loop)
    rows = rows[trace._end[rows] - trace._start[rows] >= _LONG_GAP_US]
    start, end = trace._start[rows], trace._end[rows]
    if not len(rows):
        return _NEVER
    syncs, puts = trace._of(Kind.READ, Kind.WAIT), trace._named(_PUT)
    harmless = syncs | puts | trace._named(_HOST_WORK) | (trace._inside(puts, loop) >= 0)
    launching = trace._cover(loop & framework & ~harmless).within(start, end) > 0
    # On a CPU the loader's own ops count as the device's, so it may have a few.
    computing = trace._cover(loop & (trace._device >= 0)).within(start, end) > 0.15 * (end - start)
    return trace._cover(rows[~launching & ~computing]) - trace._cover(loop & syncs)


def _recurring(trace: Trace, steps: Steps, events: Array, gaps: Intervals) -> Intervals:
    """The gaps that come at the same point in many steps, going by the event after them.

    A busy machine also pauses a program in most of its steps, but at a new point each time.
    """
    rows = np.flatnonzero(events)
    rows = rows[np.argsort(trace._start[rows], kind="stable")]
    following = np.searchsorted(trace._start[rows], gaps.end)
    point = np.append(trace._name[rows] + 1, 0)[following]
    often = min(len(steps) // 2, max(4, len(steps) // 10))
    keep = (np.bincount(point)[point] >= often) | (point == 0)
    return Intervals(gaps.start[keep], gaps.end[keep])


def _stalled(trace: Trace, steps: Steps, loop: Array, idle: Intervals) -> Intervals:
    """The time in which no device runs and the host is in its own code, if that is habitual."""
    if len(steps) < 2:
        return _NEVER
    framework = trace._of(Kind.RUNTIME, Kind.CALL, Kind.COMPILE, Kind.READ, Kind.WAIT)
    free = idle - trace._cover(loop & framework)
    long = free.end - free.start >= _LONG_GAP_US
    gaps = Intervals(free.start[long], free.end[long])
    loading = idle & (trace._cover(trace._named(INPUT)) | _preparing(trace, loop, framework))
    if not _habitual((gaps | loading).within(steps.start, steps.until), steps, 0.25, 1000):
        return _NEVER
    return _recurring(trace, steps, loop & (framework | (trace._device >= 0)), gaps) | loading


def _input_stalls(trace: Trace, steps: Steps, loop: Array, stalled: Intervals) -> list[Finding]:
    def culprits(chosen: Array) -> list[tuple[str, Intervals]]:
        rows = np.flatnonzero(chosen)
        time = np.bincount(trace._name[rows], stalled.within(trace._start[rows], trace._end[rows]))
        found = []
        for code in np.argsort(-time, kind="stable")[:10].tolist():
            part = stalled & trace._cover(rows[trace._name[rows] == code])
            if _habitual(part.within(steps.start, steps.until), steps, 0.25, 1000):
                found.append((trace._names[code], part))
        # Of nested annotations, name the innermost that accounts for most of the time.
        return [
            (name, part)
            for index, (name, part) in enumerate(found)
            if not any((part & other).total >= 0.7 * part.total for _, other in found[index + 1 :])
        ]

    annotations, inputs = trace._of(Kind.ANNOTATION), trace._named(INPUT)
    if named := culprits(annotations & loop & ~inputs) or culprits(inputs):
        return [_input_stall(steps, part, name, f"`{name}`") for name, part in named]
    if not _habitual(stalled.within(steps.start, steps.until), steps, 0.35, 2000):
        return []
    for name, part in culprits(annotations & ~loop):
        return [_input_stall(steps, part, name, f"host code while another thread is in `{name}`")]
    spread = (stalled & trace._cover(annotations & loop)).total > stalled.total / 2
    where = "spread over several annotations" if spread else "outside any annotation"
    return [_input_stall(steps, stalled, None, f"host code {where}")]


def _input_stall(steps: Steps, stalled: Intervals, name: str | None, what: str) -> Finding:
    lost = stalled.within(steps.start, steps.until)
    count = int(np.count_nonzero(lost >= 0.1 * steps.period))
    share = float(lost.sum() / steps.period.sum())
    message = (
        f"compute waits on {what} in {count} of {len(steps)} steps: "
        f"{time_text(lost.mean())} a step, {share:.0%} of the loop"
    )
    advice = "Prepare the next batch while this one runs: prefetch in a thread or worker processes."
    if name is None:
        advice = f"Put the loop's parts in TraceContext to see which are slow. {advice}"
    evidence = {"annotation": name, "steps_affected": count, "share": share}
    return Finding("input_stall", message, advice, float(lost.sum()), evidence)


def _launch_bound(trace: Trace, steps: Steps, loop: Array, idle: Intervals) -> list[Finding]:
    ops = trace._device >= 0
    if trace._devices == [HOST]:
        rows = trace._outermost(loop & (ops | trace._of(Kind.CALL) | trace._named("EagerExecute")))
        # An eager torch step on a small model has a few hundred ops and is as it should be.
        many = 500 if trace._has("cat")[rows].any() else 100
        many *= 1 if steps.names[0] else 10
    else:
        rows = np.flatnonzero(trace._device == np.argmax(np.bincount(trace._device[ops])))
        many = 20
    count = float(np.median(steps.totals(trace._start[rows], np.ones(len(rows)))))
    short = idle.end - idle.start < _LONG_GAP_US
    lost = Intervals(idle.start[short], idle.end[short]).within(steps.start, steps.until)
    working = trace._busy.within(steps.start, steps.until)
    # A step in which the host was descheduled has a lower share, so go by the undisturbed ones.
    share = float(np.quantile(lost / np.maximum(steps.period, 1e-9), 0.9))
    if count < many or share < 0.35 or np.median(lost) < 0.7 * np.median(working):
        return []
    each = float(np.median(working)) / count
    message = (
        f"the host launches {count:.0f} ops{' a step' if steps.names[0] else ''} that run for "
        f"{time_text(each)} each, and the device is idle in between for up to {share:.0%} "
        "of the time"
    )
    advice = (
        "Launch fewer, larger ops: compile the whole step (jax.jit, tf.function, torch.compile), "
        "use CUDA graphs, or raise the batch size."
    )
    evidence = {"launches_per_step": count, "op_us": each, "share": share}
    return [Finding("launch_bound", message, advice, float(lost.sum()), evidence)]
