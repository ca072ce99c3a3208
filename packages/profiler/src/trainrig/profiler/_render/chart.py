"""The report's bar chart of step times, as SVG. Lengths are in the units of its view box."""

import math
import statistics

from .layout import Row
from .wording import time_text

_WIDTH = 960
_LEFT = 64  # room for the labels of the time axis
_PLOT_WIDTH = 860
_PLOT_HEIGHT = 150
_BOTTOM = _PLOT_HEIGHT + 20  # above the plot is room for the times of bars that are cut off

_MOST_BARS = 600
_WIDEST_PITCH = 60
_BAR_SHARE_OF_PITCH = 0.82
_MOST_STEP_NUMBERS = 15
_TIME_LABEL_WIDTH = 60
# The axis stops at this many times the median, so that one recompile does not flatten the rest.
_CEILING_TIMES_MEDIAN = 4
# Within this share of either end of the axis, the median's label would overlap that end's.
_LABEL_CLEARANCE = 0.1


def _duration(step: Row) -> float:
    return float(step["duration_us"])


def step_chart(steps: list[Row]) -> str:
    """Draw a bar for each step, or the slowest of each few. An outlier is cut off and labelled."""
    steps_per_bar = math.ceil(len(steps) / _MOST_BARS)
    bars = []
    for first in range(0, len(steps), steps_per_bar):
        bars.append(max(steps[first : first + steps_per_bar], key=_duration))

    median = statistics.median(map(_duration, steps))
    slowest = max(map(_duration, bars))
    ceiling = min(slowest, _CEILING_TIMES_MEDIAN * median) or slowest or 1.0  # never zero
    pitch = min(_PLOT_WIDTH / len(bars), _WIDEST_PITCH)

    marks = [*_axis(ceiling, median, right=_LEFT + pitch * len(bars)), *_bars(bars, ceiling, pitch)]
    return (
        f'<svg role="img" aria-label="Time of each step" viewBox="0 0 {_WIDTH} {_BOTTOM + 22}">'
        f"{''.join(marks)}</svg>"
    )


def _axis(ceiling: float, median: float, *, right: float) -> list[str]:
    """Draw labelled lines across the plot, at zero, at the ceiling and at the median."""
    marks = []
    for time, style in ((0, "grid"), (ceiling, "grid"), (median, "median")):
        share = time / ceiling
        y = _BOTTOM - share * _PLOT_HEIGHT
        marks.append(f'<line class="{style}" x1="{_LEFT}" x2="{right}" y1="{y}" y2="{y}"/>')
        if style == "grid" or _LABEL_CLEARANCE < share < 1 - _LABEL_CLEARANCE:
            label = time_text(time) if time else "0"
            marks.append(f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{label}</text>')
    return marks


def _bars(steps: list[Row], ceiling: float, pitch: float) -> list[str]:
    """Draw the bars, `pitch` apart, with some steps' numbers below and cut-off times above."""
    width = pitch * _BAR_SHARE_OF_PITCH
    bars_per_number = math.ceil(len(steps) / _MOST_STEP_NUMBERS)
    last_time_label = -math.inf
    marks = []
    for index, step in enumerate(steps):
        x = _LEFT + index * pitch
        took = time_text(_duration(step))
        height = max(min(_duration(step) / ceiling, 1) * _PLOT_HEIGHT, 1)
        style = "outlier" if step["outlier"] else "step"
        marks.append(
            f'<rect class="{style}" x="{x:.1f}" y="{_BOTTOM - height:.1f}" width="{width:.2f}" '
            f'height="{height:.1f}"><title>step {step["number"]}: {took}</title></rect>'
        )

        centred = f'x="{x + width / 2:.1f}" text-anchor="middle"'
        if _duration(step) > ceiling and x - last_time_label > _TIME_LABEL_WIDTH:
            last_time_label = x
            marks.append(f'<text class="over" {centred} y="14">{took}</text>')
        if index % bars_per_number == 0:
            marks.append(f'<text {centred} y="{_BOTTOM + 16}">{step["number"]}</text>')
    return marks
