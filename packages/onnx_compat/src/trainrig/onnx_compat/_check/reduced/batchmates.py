"""Finds out whether one extreme row spoils the other rows of its batch.

It does where an 8-bit layer takes one scale for its whole input. A server batches the requests of
different users, so one 9999 for "missing" would then give all of them wrong answers.
"""

import numpy as np

from ..._core.types import Array
from ..probing.probe import Notes, Probe
from ..probing.probes import Probes
from ..session import Rejected
from ..verdict import Runner
from .agreement import Agreement, Bar

_FACTOR = 10_000
_SLACK = 2  # These are fewer rows than the bar was set for.


def add_notes(probes: Probes, runner: Runner, typical: Probe, bar: Bar, notes: Notes) -> None:
    """Spoil the last row of a typical batch, and say what that does to the others."""
    inputs = typical.inputs
    if probes.axes.row_count(inputs) == 1:
        inputs = probes.axes.with_rows(inputs, 2)
    rows = len(inputs[0]) if inputs and inputs[0].ndim else 0
    data_count = len(inputs) - len(probes.source.state)
    floats = [
        position
        for position in probes.free_floats(inputs)
        if position < data_count and inputs[position].shape[:1] == (rows,)
    ]
    if rows < 2 or not floats:
        return

    usual = _loss(probes, runner, inputs, bar)
    for factor, what in ((_FACTOR, f"a row {_FACTOR} times as large"), (np.nan, "a row of NaN")):
        spoiled = [array.copy() for array in inputs]
        with np.errstate(over="ignore"):
            for position in floats:
                spoiled[position][-1] *= factor
        loss = _loss(probes, runner, spoiled, bar)
        if loss is None or usual is None:
            notes.gap(f"what {what} does to the other rows of its batch", warn=False)
        elif loss <= _SLACK * max(usual, 1):
            notes.covered.append(f"the other rows of a batch that has {what}")
        else:
            notes.gap(
                f"batches that have {what}, which spoils their other rows in this file; remove "
                "such values first, or send one row at a time",
                warn=factor == _FACTOR,  # NaN is no measurement, and most servers refuse it.
            )


def _loss(probes: Probes, runner: Runner, inputs: list[Array], bar: Bar) -> float | None:
    """Return the loss in all rows but the last, or None if there is no result for each row."""
    expected = probes.run(inputs)
    if expected is None or any(output.shape[:1] != inputs[0].shape[:1] for output in expected):
        return None
    try:
        actual = runner.run(inputs, probes.seconds(Probe(inputs, expected)))
    except Rejected:
        return None
    agreement = Agreement(probes.facts.trace.output_names)
    agreement.add([output[:-1] for output in expected], [output[:-1] for output in actual])
    return agreement.worst(bar).share
