"""Finding `host_sync`: the device runs dry because the host waits for its results."""

import re

import numpy as np

from . import _labels
from ._classify import INPUT
from ._finding import Finding, time_text
from ._intervals import Intervals
from ._planes import HOST
from ._raw import Array
from ._steps import Steps
from ._trace import Kind, Trace

# All that torch's .numpy(), .tolist() and np.asarray leave of themselves on a CPU.
_TO_NUMPY = r"aten::resolve_neg\Z"
_NOT_JAX = rf"aten::|{re.escape(_labels.READ)}\.numpy"
_CALLS = {"aten::resolve_neg": ".numpy()"}


def _syncs(trace: Trace, loop: Array, *, queued: bool) -> Array:
    syncs = trace._of(Kind.READ, Kind.WAIT) & loop
    if not queued:
        syncs = (trace._of(Kind.READ) | trace._named(_TO_NUMPY)) & loop
    elif trace._devices == [HOST]:
        syncs &= ~trace._named(_NOT_JAX)  # beside JAX, the others only load its data
    torch_reads = syncs & trace._named("aten::")
    # Reading a tensor that is on the host, such as Adam's step count, waits for nothing.
    if trace._devices == [HOST]:
        internal = (trace._device >= 0) | trace._named(r"Optimizer\.") | trace._named(INPUT)
        syncs &= ~torch_reads | (trace._inside(internal, torch_reads) < 0)
    else:
        waits = trace._cover(syncs & ~torch_reads)
        syncs[torch_reads] = waits.within(trace._start[torch_reads], trace._end[torch_reads]) > 0
    deliberate = trace._named(re.escape(_labels.WAIT))
    excused = deliberate | (trace._inside(deliberate | trace._of(Kind.COMPILE), syncs) >= 0)
    rows = trace._outermost(syncs & ~excused)
    return rows if queued else rows[~_formatting(trace, rows)]


def _formatting(trace: Trace, rows: Array) -> Array:
    """To print a tensor, torch selects its finite values and tests them, which is all one read."""
    start, tests = trace._start[rows], trace._named(r"aten::is_nonzero\Z")[rows]
    last_read = np.maximum.accumulate(np.where(tests, -np.inf, start))
    selects, finite = (
        np.sort(trace._start[trace._rows(rf"aten::{op}\Z")]) for op in ("masked_select", "isfinite")
    )
    # The program's own selections do not come straight after a search for finite values.
    read_before = np.append(-np.inf, start)[np.searchsorted(start, selects)]
    selects = selects[np.searchsorted(finite, selects) > np.searchsorted(finite, read_before)]
    found: Array = np.searchsorted(selects, start) > np.searchsorted(selects, last_read)
    return found


def _conversions(trace: Trace, rows: Array) -> Array:
    """Where JAX's plain waits are marked, any other in the user's code is NumPy reading a value."""
    if not len(trace._rows(re.escape(_labels.BLOCK))):
        return np.zeros(len(rows), bool)
    waits = trace._named(r"\w+Buffer::Await")
    found: Array = waits[rows] & (
        trace._inside(trace._of(Kind.RUNTIME, Kind.CALL), waits)[rows] < 0
    )
    return found


def _matters(count: float, reads: float, share: float, *, on_cpu: bool, queued: bool) -> bool:
    """Judge a step's syncs. One plain wait is how a loop is paced or timed.

    A CPU computes so slowly that a sync costs it little, so there their number is enough.
    """
    if on_cpu and count >= 5:
        return True
    several, read = count >= 3 and share >= 0.02, reads >= 1 and share >= (0.02 if on_cpu else 0.05)
    return queued and (several or read)


def find_host_syncs(trace: Trace, steps: Steps, loop: Array, stalled: Intervals) -> list[Finding]:
    """`stalled` is the time that another finding already accounts for."""
    on_cpu = trace._devices == [HOST]
    # On a CPU, torch and TensorFlow finish each call before they return.
    queued = not on_cpu or bool(len(trace._rows(r"PjitFunction\(")))
    rows, busy = _syncs(trace, loop, queued=queued), trace._busy
    # A sync matters if the device has run dry by its end; later syncs in that gap add nothing.
    gap = np.searchsorted(busy.start, trace._end[rows], "right")
    dry = (gap > 0) & (busy.end[gap - 1] <= trace._end[rows])
    rows, gap = rows[dry], gap[dry]
    if not len(rows):
        return []
    gap, first, which = np.unique(gap, return_index=True, return_inverse=True)
    converts = _conversions(trace, rows)
    is_read = np.bincount(which, converts | (trace._kind[rows] != Kind.WAIT)) > 0
    # Without it, the gap could be hidden behind the work before it, but no more than that.
    ended = trace._end[rows[first]]
    hidable = busy.within(np.append(steps.start[0], ended[:-1]), ended)
    hidable += np.bincount(which, trace._end[rows] - trace._start[rows])
    start, end = busy.end[gap - 1], np.append(busy.start, busy.end[-1])[gap]
    at, stall = trace._start[rows[first]], stalled.within(start, end)
    # Where the host goes on to stall, that is the news, and what the sync costs is unknown.
    lost = steps.totals(at, np.where(stall > 0, 0, np.minimum(end - start, hidable)))
    count = float(np.median(steps.totals(at, np.ones(len(gap)))))
    reads = float(np.median(steps.totals(at, is_read)))
    share = steps.share(lost)
    if not _matters(count, reads, share, on_cpu=on_cpu, queued=queued):
        return []
    name = trace._names[int(np.argmax(np.bincount(trace._name[rows])))]
    name = (
        "np.asarray" if converts.mean() > 0.5 else _CALLS.get(name, name).removeprefix(_labels.READ)
    )
    around = trace._inside(trace._of(Kind.ANNOTATION))[rows]
    places = np.bincount(np.where(around >= 0, trace._name[around] + 1, 0))
    place = trace._names[int(np.argmax(places)) - 1] if np.argmax(places) else None
    how_often = (
        f"{'once' if count < 1.5 else f'{count:.0f} times'} a step "
        f"(`{name}`{f' in `{place}`' if place else ''})"
    )
    cost = f"{time_text(float(np.median(lost)))} a step, {share:.{int(share < 0.01)}%} of the loop"
    message = (
        f"the host waits for the device {how_often}, and the queue runs dry each time: {cost}"
        if queued
        else f"the host reads a result {how_often}: {cost} on this CPU, "
        "and on an accelerator each read would drain the queue"
    )
    advice = (
        "Keep values on the device, and read them (float, .item(), np.asarray, print) together "
        "every few steps."
    )
    evidence = {"call": name, "annotation": place, "per_step": count, "share": share}
    return [Finding("host_sync", message, advice, float(lost.sum()), evidence)]
