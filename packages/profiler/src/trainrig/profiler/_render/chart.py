"""The report's charts, as SVG. Lengths are in the units of a view box."""

import html
import math
import operator
import statistics
from collections.abc import Callable

from .layout import Row
from .wording import bytes_text, printable, shorten_path, time_text

_WIDTH = 960
_LEFT = 64  # room for the labels of the vertical axis
_PLOT_WIDTH = 860
_TOP = 20  # above the plot is room for the times of steps that do not fit
_PLOT_HEIGHT = 150
_BOTTOM = _TOP + _PLOT_HEIGHT

_MOST_COLUMNS = 300
_WIDEST_PITCH = 60
_COLUMN_SHARE_OF_PITCH = 0.82
_MOST_STEP_NUMBERS = 15
_TIME_LABEL_WIDTH = 60
# The axis stops at this many times the median, so that one recompile does not flatten the rest.
_CEILING_TIMES_MEDIAN = 4
# Within this share of either end of the axis, the median's label would overlap that end's.
_LABEL_CLEARANCE = 0.1

_ROW_PITCH = 24
_ROW_HEIGHT = 18
_NAME_WIDTH = 190
_NAME_CHARACTERS = 28


def _svg(label: str, height: float, marks: list[str]) -> str:
    box = f"0 0 {_WIDTH} {height}"
    return f'<svg role="img" aria-label="{label}" viewBox="{box}">{"".join(marks)}</svg>'


def _box(cause: str, tip: str, x: float, y: float, width: float, height: float) -> str:
    outline = f"M{x:.2f} {y:.2f}h{width:.2f}v{height:.2f}h{-width:.2f}z"
    return f'<path class="{cause}" d="{outline}"><title>{tip}</title></path>'


def _level(share: float, label: str, right: float, *, style: str = "grid") -> list[str]:
    """Draw a labelled line across the plot, at a share of its height."""
    y = _BOTTOM - share * _PLOT_HEIGHT
    marks = [f'<line class="{style}" x1="{_LEFT}" x2="{right}" y1="{y}" y2="{y}"/>']
    if style == "grid" or _LABEL_CLEARANCE < share < 1 - _LABEL_CLEARANCE:
        marks.append(f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{label}</text>')
    return marks


def _bar(row: Row, causes: list[str], *, x: float, y: float, scale: float) -> list[str]:
    """Draw a row's causes side by side, with `scale` units to the microsecond."""
    marks = []
    for cause in causes:
        if us := row[f"{cause}_us"]:
            marks.append(_box(cause, f"{cause}: {time_text(us)}", x, y, us * scale, _ROW_HEIGHT))
            x += us * scale
    return marks


def mean_step_chart(budget: list[Row]) -> str:
    """Draw the mean step as one bar."""
    times = {f"{row['cause']}_us": row["us"] for row in budget}
    causes = [row["cause"] for row in budget]
    marks = _bar(times, causes, x=0, y=0, scale=_WIDTH / (sum(times.values()) or 1))
    return _svg("Budget of the mean step", _ROW_HEIGHT, marks)


def rank_chart(ranks: list[Row], causes: list[str]) -> str:
    """Draw a bar for each rank's mean step, all to one scale."""
    room = _WIDTH - _NAME_WIDTH - _TIME_LABEL_WIDTH
    scale = room / (max(rank["step_us"] for rank in ranks) or 1)
    marks = []
    for index, rank in enumerate(ranks):
        y = index * _ROW_PITCH
        name = html.escape(shorten_path(printable(rank["name"]), _NAME_CHARACTERS))
        marks.append(f'<text x="{_NAME_WIDTH - 8}" y="{y + 13}" text-anchor="end">{name}</text>')
        marks += _bar(rank, causes, x=_NAME_WIDTH, y=y, scale=scale)
        end = _NAME_WIDTH + rank["step_us"] * scale
        marks.append(f'<text x="{end + 6:.1f}" y="{y + 13}">{time_text(rank["step_us"])}</text>')
    return _svg("Budget of each rank", len(ranks) * _ROW_PITCH, marks)


def step_chart(steps: list[Row]) -> str:
    """Draw a bar for each step's own span. An outlier has another colour."""

    def draw(step: Row, x: float, width: float, scale: float) -> list[str]:
        height = max(step["duration_us"] * scale, 1)
        style = "outlier" if step["outlier"] else "step"
        return [
            f'<rect class="{style}" x="{x:.1f}" y="{_BOTTOM - height:.1f}" width="{width:.2f}" '
            f'height="{height:.1f}"><title>step {step["number"]}: {time_text(step["duration_us"])}'
            "</title></rect>"
        ]

    return _columns("Time of each step", steps, "duration_us", draw)


def step_budget_chart(steps: list[Row], causes: list[str]) -> str:
    """Draw a column for each step, with its causes one on top of the other."""

    def draw(step: Row, x: float, width: float, scale: float) -> list[str]:
        marks, y = [], float(_BOTTOM)
        for cause in causes:
            if us := step[f"{cause}_us"]:
                y -= us * scale
                tip = f"step {step['number']}, {cause}: {time_text(us)}"
                marks.append(_box(cause, tip, x, y, width, us * scale))
        return marks

    return _columns("Budget of each step", steps, "step_us", draw)


def _columns(
    label: str, steps: list[Row], key: str, draw: Callable[[Row, float, float, float], list[str]]
) -> str:
    """Lay out each step, or the slowest of each few. A very slow one is shrunk and labelled.

    `draw` takes a step, its left edge, its width, and the units to the microsecond.
    """
    time_of = operator.itemgetter(key)
    steps_per_column = math.ceil(len(steps) / _MOST_COLUMNS)
    columns = []
    for first in range(0, len(steps), steps_per_column):
        columns.append(max(steps[first : first + steps_per_column], key=time_of))
    slowest, median = max(map(time_of, columns)), statistics.median(map(time_of, steps))
    ceiling = min(slowest, _CEILING_TIMES_MEDIAN * median) or slowest or 1.0  # never zero
    pitch = min(_PLOT_WIDTH / len(columns), _WIDEST_PITCH)
    width = pitch * _COLUMN_SHARE_OF_PITCH

    right = _LEFT + pitch * len(columns)
    marks = [*_level(0, "0", right), *_level(1, time_text(ceiling), right)]
    marks += _level(median / ceiling, time_text(median), right, style="median")
    columns_per_number = math.ceil(len(columns) / _MOST_STEP_NUMBERS)
    last_time_label = -math.inf
    for index, step in enumerate(columns):
        x = _LEFT + index * pitch
        marks += draw(step, x, width, _PLOT_HEIGHT / max(ceiling, time_of(step)))
        centred = f'x="{x + width / 2:.1f}" text-anchor="middle"'
        if time_of(step) > ceiling and x - last_time_label > _TIME_LABEL_WIDTH:
            last_time_label = x
            marks.append(f'<text class="over" {centred} y="14">{time_text(time_of(step))}</text>')
        if index % columns_per_number == 0:
            marks.append(f'<text {centred} y="{_BOTTOM + 16}">{step["number"]}</text>')
    return _svg(label, _BOTTOM + 22, marks)


def memory_chart(pool: Row) -> str:
    """Draw a pool's level over time, with a mark at each request that failed."""
    (first, _), (last, _) = pool["timeline"][0], pool["timeline"][-1]

    def x_of(us: float) -> str:
        return f"{_LEFT + _PLOT_WIDTH * (us - first) / (last - first or 1):.1f}"

    # A level holds until the next event, so the outline goes across and then up or down.
    outline = f"M{_LEFT} {_BOTTOM}"
    for us, level in pool["timeline"]:
        outline += f"H{x_of(us)}V{_BOTTOM - _PLOT_HEIGHT * level / (pool['peak_bytes'] or 1):.1f}"
    right = _LEFT + _PLOT_WIDTH
    marks = [*_level(0, "0", right), *_level(1, bytes_text(pool["peak_bytes"]), right)]
    marks.append(f'<path class="level" d="{outline}H{right}V{_BOTTOM}z"/>')
    for failure in pool["out_of_memory"]:
        x, size = x_of(failure["at_us"]), bytes_text(failure["requested_bytes"])
        marks.append(
            f'<line class="failure" x1="{x}" x2="{x}" y1="{_TOP}" y2="{_BOTTOM}">'
            f"<title>out of memory for {size}</title></line>"
        )
    for x, anchor, us in ((str(_LEFT), "start", first), (str(right), "end", last)):
        marks.append(
            f'<text x="{x}" y="{_BOTTOM + 16}" text-anchor="{anchor}">{time_text(us)}</text>'
        )
    return _svg("Memory over time", _BOTTOM + 22, marks)
