"""Find the steps of the loop that a trace recorded."""

import dataclasses
import functools
import re

import numpy as np

from .._model import event_names
from .._model.columns import Array, Codes
from .._model.intervals import Intervals
from .._model.table import EventTable, Kind

# The name of the line of steps that XLA derives for each device.
DERIVED_LINE = "Steps"

# Something must repeat this often to be taken for the steps of a trace that marks none.
_LEAST_REPEATS = 3
# A turn at either end of the trace is only part of a step if it is below this share of the shortest
# whole one, and short of it by more than the usual jitter.
_FRAGMENT_SHARE = 0.9
_JITTER_US = 500
# The last turn has no next one to end it. It lasts at most as long as this quantile of the others.
_LAST_TURN_QUANTILE = 0.75
_TINY_US = 1e-9  # keeps a step with no length from dividing by zero

# torch's "ProfilerStep#12", XLA's "train 12", or a bare "12". Longer numbers are no step's.
_NAME_AND_NUMBER = re.compile(r"(?:(.*?)[# ])?(\d{1,18})")
# Any number in a name, with the separator before it.
_NUMBER_IN_NAME = re.compile(r"[-_/:# ]?(\d{1,18})")
_NUMBER = re.compile(r"-?\d{1,18}")


@dataclasses.dataclass(frozen=True)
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

    def select(self, keep: Array) -> "Steps":
        """Return the steps that a mask picks."""
        indices = np.flatnonzero(keep).tolist()
        return Steps(
            rows=self.rows[keep],
            names=[self.names[index] for index in indices],
            numbers=[self.numbers[index] for index in indices],
            start=self.start[keep],
            end=self.end[keep],
            until=self.until[keep],
            inferred=self.inferred,
        )

    def named(self, name: str) -> "Steps":
        """Return the steps of one loop."""
        return self.select(np.array([other == name for other in self.names], bool))

    @functools.cached_property
    def loop_codes(self) -> Array:
        """For each step, a code for its loop, counted from 0 in order of first step."""
        loops: Codes[str] = Codes()
        return np.array([loops[name] for name in self.names], int)

    @functools.cached_property
    def loop_medians(self) -> Array:
        """For each step, the median duration in its loop."""
        return medians_by_group(self.duration, self.loop_codes)

    @property
    def window(self) -> Intervals:
        """The time that the periods cover."""
        return Intervals.union(self.start, self.until)

    def main(self) -> "Steps":
        """Return the steps of the loop that takes the most time, such as training's."""
        if not len(self):
            return self
        time_by_loop = np.bincount(self.loop_codes, self.duration)
        return self.select(self.loop_codes == np.argmax(time_by_loop))

    def index(self, times: Array) -> Array:
        """Return the step in whose period each time falls, or -1."""
        if not len(self):
            return np.full(len(times), -1)
        last_begun = np.searchsorted(self.start, times, "right") - 1
        return np.where(times < self.until[last_begun], last_begun, -1)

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


def medians_by_group(values: Array, groups: Array) -> Array:
    """Return for each value the median of its group. Groups are numbered from 0, with no gaps.

    >>> medians_by_group(np.array([1.0, 8, 2, 6]), np.array([0, 1, 0, 0])).tolist()
    [2.0, 8.0, 2.0, 2.0]
    """
    ordered = values[np.lexsort((values, groups))]
    count = np.bincount(groups)
    first = np.cumsum(count) - count
    medians: Array = (ordered[first + (count - 1) // 2] + ordered[first + count // 2]) / 2
    return medians[groups]


def common_steps(loops: list[Steps]) -> list[Array] | None:
    """Return for each rank's loop the indices of the steps whose numbers all the loops have."""
    if all(steps.numbers == loops[0].numbers for steps in loops):
        return [np.arange(len(steps)) for steps in loops]
    indices = [{number: index for index, number in enumerate(steps.numbers)} for steps in loops]
    shared = sorted(set(indices[0]).intersection(*indices[1:]))
    if not shared:
        return None
    return [np.array([index[number] for number in shared]) for index in indices]


def whole_trace(table: EventTable) -> Steps:
    """Return one step with an empty name, from the first op to the last, to stand in for none."""
    if table.devices:
        start, end = table.busy.start[:1], table.busy.end[-1:]
    else:
        start, end = table.start.min(keepdims=True), table.end.max(keepdims=True)
    return Steps(np.zeros(1, int), [""], [0], start, end, end, inferred=True)


def find_steps(table: EventTable) -> Steps:
    """Return the marked steps, or else one step for each turn of whatever repeats."""
    rows = _marked(table)
    if not len(rows):
        return _inferred(table, _repeated(table))
    start, end = table.start[rows], table.end[rows]
    next_start = np.append(start[1:], end[-1:])

    stated_numbers = table.attribute("step_num", rows)
    names, numbers = [], []
    for index, (code, stated) in enumerate(
        zip(table.name[rows].tolist(), stated_numbers.codes.tolist(), strict=True)
    ):
        name = event_names.function_name(table.names[code])
        name, number = _name_and_number(name, stated_numbers.values[stated])
        names.append(name)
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
    """Steps that each have their own number in their name are one loop.

    >>> _without_own_numbers(["step_4", "step_5", "train 6/90", "train 7/90"], [4, 5, 6, 7])
    ['step', 'step', 'train/90', 'train/90']
    """
    if len(names) < 2:
        return names
    # Programs often show a step's number counted from 1.
    for offset in (0, 1):
        stems = []
        for name, number in zip(names, numbers, strict=True):
            own = (at for at in _NUMBER_IN_NAME.finditer(name) if int(at[1]) == number + offset)
            if not (found := next(own, None)):
                break
            stems.append(name[: found.start()] + name[found.end() :])
        else:
            return stems
    return names


def _inferred(table: EventTable, rows: Array) -> Steps:
    """What repeats is only a part of the step, which lasts until it comes again.

    So n of them bound n - 1 whole turns. An optimiser closes its step, which leaves a turn before
    the first, and anything else opens one, which leaves a turn after the last. That turn is a step
    only if the trace holds all of it.
    """
    if not len(rows):
        return Steps(rows, [], [], np.zeros(0), np.zeros(0), np.zeros(0), inferred=True)
    work = table.is_op() | table.of_kind(Kind.ANNOTATION, Kind.CALL, Kind.READ, Kind.WAIT)
    if re.match(event_names.TORCH_OPTIMIZER_STEP, table.name_of(rows[0])):
        work |= table.named(event_names.TORCH_OP)
        bounds = np.append(table.start[work].min(), table.end[rows])
        first, whole = bounds[1] - bounds[0], np.diff(bounds[1:])
        # A longer one holds whatever the program did before its loop.
        if _is_fragment(first, whole.min()) or _is_fragment(whole.max(), first):
            rows, bounds = rows[1:], bounds[1:]
    else:
        bounds = table.start[rows]
        whole = np.diff(bounds)
        end = min(table.end[work].max(), bounds[-1] + np.quantile(whole, _LAST_TURN_QUANTILE))
        end = max(end, table.end[rows[-1]])
        if _is_fragment(end - bounds[-1], whole.min()):
            rows = rows[:-1]
        else:
            bounds = np.append(bounds, end)
    names = [event_names.function_name(table.name_of(rows[0]))] * len(rows)
    numbers = list(range(len(rows)))
    return Steps(rows, names, numbers, bounds[:-1], bounds[1:], bounds[1:], inferred=True)


def _is_fragment(part: float, whole: float) -> bool:
    return part < min(_FRAGMENT_SHARE * whole, whole - _JITTER_US)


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
    rows = np.flatnonzero(table.where_track(lambda track: track.thread == DERIVED_LINE))
    if not len(rows):
        return rows
    longest: Array = rows[table.track[rows] == np.argmax(np.bincount(table.track[rows]))]
    return longest


def _repeated(table: EventTable) -> Array:
    """Return the rows of what best marks a loop: an optimiser, a compiled call or an annotation."""
    eager = table.where_name(event_names.is_eager_call)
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
