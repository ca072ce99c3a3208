"""The picture of a run's history. It needs matplotlib, so it is imported only when asked for."""

import math
from typing import Any

try:
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("plot() needs matplotlib; install trainrig-hooks[plot]") from error

_COLOURS = {"nonfinite": "firebrick", "spike": "darkorange", "drift": "purple"}


def plot_history(records: list[dict[str, Any]], marks: list[tuple[int, str]]) -> Figure:
    """Draw the loss above the gradient norm, with a line at each `(step, kind)` of `marks`."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    panels = figure.subplots(2, sharex=True)
    steps = [record["step"] for record in records]
    for panel, key, title in zip(
        panels, ("loss", "grad_norm"), ("loss", "gradient norm"), strict=True
    ):
        values = [math.nan if record[key] is None else record[key] for record in records]
        panel.plot(steps, values, linewidth=0.8)
        panel.set_ylabel(title)
        finite = list(filter(math.isfinite, values))
        # One spike would flatten all the rest on a linear scale.
        if finite and min(finite) > 0 and max(finite) > 20 * min(finite):
            panel.set_yscale("log")
        for kind, colour in _COLOURS.items():
            marked = [step for step, marked_kind in marks if marked_kind == kind]
            if marked:
                height = panel.get_xaxis_transform()
                panel.vlines(
                    marked, 0, 1, color=colour, linestyle="--", label=kind, transform=height
                )
    panels[1].set_xlabel("step")
    if marks:
        panels[0].legend(loc="best")
    return figure
