"""Find the steps of the loop that a trace recorded."""

import re
from dataclasses import dataclass

import numpy as np

from ._classify import function_name, is_eager_op
from ._raw import Array, Codes
from ._trace import Kind, Trace


@dataclass(frozen=True)
class Steps:
    """Steps in order of start. One lasts until `end`, and the next begins at `until`."""

    rows: Array
    names: list[str]
    numbers: list[int]
    start: Array
    end: Array
    until: Array
    inferred: bool

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def duration(self) -> Array:
        duration: Array = self.end - self.start
        return duration

    @property
    def period(self) -> Array:
        """Each step with what follows it, such as the loading of the next batch."""
        period: Array = self.until - self.start
        return period

    def named(self, name: str) -> "Steps":
        keep = np.flatnonzero([other == name for other in self.names])
        numbers = [self.numbers[index] for index in keep]
        times = self.start[keep], self.end[keep], self.until[keep]
        return Steps(self.rows[keep], [name] * len(keep), numbers, *times, self.inferred)

    def main(self) -> "Steps":
        """Return the steps of the loop that takes the most time, such as training's."""
        if not len(self):
            return self
        codes: Codes[str] = Codes()
        time = np.bincount([codes[name] for name in self.names], self.duration)
        return self.named(list(codes)[np.argmax(time)])

    def index(self, time: Array) -> Array:
        """Return the step in whose period each time falls, or -1."""
        index = np.searchsorted(self.start, time, "right") - 1
        return np.where(time < np.append(self.until, -np.inf)[index], index, -1)

    def share(self, time: Array) -> float:
        """Return the median share of its period that a time in each step takes."""
        return float(np.median(time / np.maximum(self.period, 1e-9)))

    def totals(self, time: Array, amount: Array) -> Array:
        """Add up amounts by the step in which they occur."""
        return np.bincount(self.index(time) + 1, amount, len(self) + 1)[1:]


def find_steps(trace: Trace) -> Steps:
    """Return the marked steps, or else one step for each turn of whatever repeats."""
    rows = _marked(trace)
    inferred = not len(rows)
    rows = _repeated(trace) if inferred else rows
    start, end = trace._start[rows], trace._end[rows]
    until = np.append(start[1:], end[-1:])
    names = [function_name(trace._text(row)) for row in rows]
    numbers = list(range(len(rows)))
    if inferred:
        return Steps(rows, names, numbers, start, until, until, inferred)
    codes, values = trace._attribute("step_num", rows)
    for index, name in enumerate(names):
        stated = str(values[codes[index]])
        if found := re.fullmatch(r"(?:(.*?)[# ])?(\d{1,18})", name):
            names[index], stated = found[1] or "step", found[2] if stated == "None" else stated
        numbers[index] = int(stated) if re.fullmatch(r"-?\d{1,18}", stated) else index
    # Names such as f"step_{number}" are those of one loop.
    parts = [re.fullmatch(r"(.*?)[-_/:]?(\d{1,18})", name) for name in names]
    stems = [p[1] for p, number in zip(parts, numbers, strict=True) if p and int(p[2]) == number]
    names = stems if len(stems) == len(names) > 1 else names
    return Steps(rows, names, numbers, start, end, np.maximum(until, end), inferred)


def share_after(trace: Trace, steps: Steps) -> float:
    """Return the share of the devices' work that ran after the last step had ended."""
    after = trace._busy.within(steps.until[-1:], np.array([trace._end.max()]))[0]
    return float(after / trace._busy.total) if after else 0.0


def only_dispatch(trace: Trace, steps: Steps) -> bool:
    """Whether the steps ended long before the work that they launched."""
    calls = trace._start[trace._of(Kind.CALL)]
    if not (len(steps) and len(calls)):
        return False
    return bool(calls.max() < steps.until[-1] and share_after(trace, steps) > 0.5)


def _marked(trace: Trace) -> Array:
    marked = trace._of(Kind.STEP)
    if not marked.any():
        # XLA may have derived a line of steps for each device.
        tracks = [i for i, track in enumerate(trace._raw.tracks) if track.thread == "Steps"]
        lines = (np.flatnonzero(trace._track == track) for track in tracks)
        return max(lines, key=len, default=np.zeros(0, int))
    # A step around several others is an epoch. One around a single other marks the same step.
    inner = trace._inside(marked, marked)[marked]
    outer, count = np.unique(inner[inner >= 0], return_counts=True)
    marked[outer[count >= 2]] = False
    rows = trace._outermost(marked)
    # Two profilers or threads can each hold a copy of one step.
    same = trace._name[rows[1:]] == trace._name[rows[:-1]]
    same &= np.diff(trace._attribute("step_num", rows)[0]) == 0
    same &= (trace._start[rows[1:]] < trace._end[rows[:-1]]) & (np.diff(trace._track[rows]) != 0)
    distinct: Array = rows[np.append(True, ~same)]
    return distinct


def _repeated(trace: Trace) -> Array:
    eager = np.array([is_eager_op(function_name(name)) for name in trace._names], bool)
    calls = trace._of(Kind.CALL) & ~eager[trace._name]
    for chosen in (trace._named(r"Optimizer\.step#"), calls, trace._of(Kind.ANNOTATION)):
        rows = trace._outermost(chosen & (trace._inside(trace._of(Kind.COMPILE), chosen) < 0))
        key = trace._name[rows].astype(np.int64) * len(trace._raw.tracks) + trace._track[rows]
        _, group, count = np.unique(key, return_inverse=True, return_counts=True)
        if (count >= 3).any():
            time = np.bincount(group, trace._end[rows] - trace._start[rows])
            best: Array = rows[group == np.argmax(np.where(count >= 3, time, -1))]
            return best
    return np.zeros(0, int)
