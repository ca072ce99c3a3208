"""Find the steps of the loop that a trace recorded."""

import re
from dataclasses import dataclass

import numpy as np

from .._model import event_names
from .._model.columns import Array, Codes
from .._model.intervals import Intervals
from .._model.table import EventTable, Kind

# The name of the line of steps that XLA derives for each device.
DERIVED_LINE = "Steps"

# Something must repeat this often to be taken for the steps of a trace that marks none.
_LEAST_REPEATS = 3
# With more of the devices' work after the last step than this, steps time only the dispatch.
_SHARE_AFTER_DISPATCH = 0.5
_TINY_US = 1e-9  # keeps a step with no length from dividing by zero

# torch's "ProfilerStep#12", XLA's "train 12", or a bare "12". Longer numbers are no step's.
_NAME_AND_NUMBER = re.compile(r"(?:(.*?)[# ])?(\d{1,18})")
# A name that the program built from the step's number, such as "step_12".
_STEM_AND_NUMBER = re.compile(r"(.*?)[-_/:]?(\d{1,18})")
_NUMBER = re.compile(r"-?\d{1,18}")


@dataclass(frozen=True)
class Steps:
    """Steps in order of start. One lasts until `end`, and the next begins at `until`.

    A step's *period* runs from `start` to `until`. Steps of one name make up one loop.
    """

    rows: Array
    names: list[str]
    numbers: list[int]
    start: Array
    end: Array
    until: Array
    inferred: bool  # the trace marks no steps, and these are the turns of something that repeats

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def duration(self) -> Array:
        """The length of each step's own span."""
        duration: Array = self.end - self.start
        return duration

    @property
    def period(self) -> Array:
        """The length of each step with what follows it, such as the loading of the next batch."""
        period: Array = self.until - self.start
        return period

    def named(self, name: str) -> "Steps":
        """Return the steps of one loop."""
        keep = np.flatnonzero([other == name for other in self.names])
        return Steps(
            rows=self.rows[keep],
            names=[name] * len(keep),
            numbers=[self.numbers[index] for index in keep],
            start=self.start[keep],
            end=self.end[keep],
            until=self.until[keep],
            inferred=self.inferred,
        )

    def main(self) -> "Steps":
        """Return the steps of the loop that takes the most time, such as training's."""
        if not len(self):
            return self
        loops: Codes[str] = Codes()
        time_by_loop = np.bincount([loops[name] for name in self.names], self.duration)
        return self.named(list(loops)[np.argmax(time_by_loop)])

    def index(self, times: Array) -> Array:
        """Return the step in whose period each time falls, or -1."""
        last_begun = np.searchsorted(self.start, times, "right") - 1
        still_running = times < np.append(self.until, -np.inf)[last_begun]
        return np.where(still_running, last_begun, -1)

    def index_at(self, time: float) -> int:
        """Return the step in whose period one time falls, or -1."""
        return int(self.index(np.array([time]))[0])

    def covered_by(self, intervals: Intervals) -> Array:
        """Return how much of each step's period the intervals cover."""
        return intervals.within(self.start, self.until)

    def totals(self, times: Array, amounts: Array) -> Array:
        """Add up amounts by the step in which they occur."""
        # The first bin gathers those outside every step.
        return np.bincount(self.index(times) + 1, amounts, minlength=len(self) + 1)[1:]

    def median_count(self, times: Array) -> float:
        """Return how many of the times fall in the median step."""
        return float(np.median(self.totals(times, np.ones(len(times)))))

    def shares(self, amounts: Array) -> Array:
        """Given an amount of time for each step, return its share of that step's period."""
        shares: Array = amounts / np.maximum(self.period, _TINY_US)
        return shares

    def median_share(self, amounts: Array) -> float:
        """Return the median of `shares`."""
        return float(np.median(self.shares(amounts)))


def find_steps(table: EventTable) -> Steps:
    """Return the marked steps, or else one step for each turn of whatever repeats."""
    rows = _marked(table)
    inferred = not len(rows)
    if inferred:
        rows = _repeated(table)
    start, end = table.start[rows], table.end[rows]
    next_start = np.append(start[1:], end[-1:])
    names = [event_names.function_name(table.name_of(row)) for row in rows]

    if inferred:  # what repeats is only a part of the step, which lasts until it comes again
        numbers = list(range(len(rows)))
        return Steps(rows, names, numbers, start, next_start, next_start, inferred=True)

    stated_numbers = table.attribute("step_num", rows)
    numbers = []
    for index, name in enumerate(names):
        names[index], number = _name_and_number(name, stated_numbers.at(index))
        numbers.append(index if number is None else number)
    names = _without_own_numbers(names, numbers)
    return Steps(rows, names, numbers, start, end, np.maximum(next_start, end), inferred=False)


def _name_and_number(name: str, stated: object) -> tuple[str, int | None]:
    """Return a step's loop and number, given its event's name and its `step_num`.

    >>> _name_and_number("ProfilerStep#12", None), _name_and_number("train", 3)
    (('ProfilerStep', 12), ('train', 3))
    """
    number = str(stated)
    if found := _NAME_AND_NUMBER.fullmatch(name):
        name = found[1] or "step"
        if number == "None":
            number = found[2]
    return name, int(number) if _NUMBER.fullmatch(number) else None


def _without_own_numbers(names: list[str], numbers: list[int]) -> list[str]:
    """Steps that all end in their own number are one loop.

    >>> _without_own_numbers(["step_4", "step_5"], [4, 5])
    ['step', 'step']
    """
    if len(names) < 2:
        return names
    stems = []
    for name, number in zip(names, numbers, strict=True):
        found = _STEM_AND_NUMBER.fullmatch(name)
        if not found or int(found[2]) != number:
            return names
        stems.append(found[1])
    return stems


def _marked(table: EventTable) -> Array:
    """Return the rows of the events that the program or XLA marked as steps."""
    marked = table.of_kind(Kind.STEP)
    if not marked.any():
        return _longest_derived_line(table)

    # A step around several others is an epoch. One around a single other marks the same step.
    around = table.enclosing(marked, among=marked)[marked]
    outer, steps_inside = np.unique(around[around >= 0], return_counts=True)
    marked[outer[steps_inside >= 2]] = False
    rows = table.outermost(marked)

    # Two profilers or threads can each hold a copy of one step.
    earlier, later = rows[:-1], rows[1:]
    is_copy = table.name[later] == table.name[earlier]
    is_copy &= np.diff(table.attribute("step_num", rows).codes) == 0
    is_copy &= table.start[later] < table.end[earlier]
    is_copy &= table.track[later] != table.track[earlier]
    return np.append(rows[:1], later[~is_copy])


def _longest_derived_line(table: EventTable) -> Array:
    lines = []
    for code, track in enumerate(table.tracks):
        if track.thread == DERIVED_LINE:
            lines.append(np.flatnonzero(table.track == code))
    return max(lines, key=len, default=np.zeros(0, int))


def _repeated(table: EventTable) -> Array:
    """Return the rows of what best marks a loop: an optimiser, a compiled call or an annotation."""
    eager = table.where_name(lambda name: event_names.is_eager_op(event_names.function_name(name)))
    optimiser = table.named(event_names.TORCH_OPTIMIZER_STEP)
    calls = table.of_kind(Kind.CALL) & ~eager
    compiles = table.of_kind(Kind.COMPILE)

    for candidates in (optimiser, calls, table.of_kind(Kind.ANNOTATION)):
        rows = table.outermost(candidates & ~table.inside(compiles, among=candidates))
        # Group them by name and thread. Of the groups that repeat, take the one with most time.
        key = table.name[rows].astype(np.int64) * len(table.tracks) + table.track[rows]
        _, group, count = np.unique(key, return_inverse=True, return_counts=True)
        repeats = count >= _LEAST_REPEATS
        if repeats.any():
            time = np.bincount(group, table.duration(rows))
            best: Array = rows[group == np.argmax(np.where(repeats, time, -1))]
            return best
    return np.zeros(0, int)


def share_after(table: EventTable, steps: Steps) -> float:
    """Return the share of the devices' work that ran after the last step had ended."""
    after = table.busy.within(steps.until[-1:], np.array([table.end.max()]))[0]
    if not after:
        return 0.0
    return float(after / table.busy.total)


def only_dispatch(table: EventTable, steps: Steps) -> bool:
    """Whether the steps ended long before the work that they launched."""
    calls = table.start[table.of_kind(Kind.CALL)]
    if not len(steps) or not len(calls):
        return False
    launched_by_steps = calls.max() < steps.until[-1]
    return bool(launched_by_steps and share_after(table, steps) > _SHARE_AFTER_DISPATCH)
