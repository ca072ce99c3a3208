"""Runs a stateful model and its file over several chunks, as a server would."""

import itertools
from collections.abc import Iterator

import numpy as np

from .._core.types import Array
from .probing.probe import Kind, Notes, Probe
from .probing.probes import Probes
from .session import Rejected
from .verdict import Runner, rejection

_CHUNK_COUNT = 4


def chunks(probes: Probes, runner: Runner, notes: Notes) -> Iterator[tuple[Probe, list[Array]]]:
    """Yield a probe for each chunk, and the file's results on it.

    Both start from zeros, and each then goes on from its own state. So an error that is too small
    to see in one chunk, or a state that comes back in the wrong place, shows in a later one.
    """
    count = len(probes.source.state)
    if not count:
        return
    usual = [probe for probe in probes.kept if probe.kind in (Kind.ORDINARY, Kind.RESIZED)]
    model_state = file_state = [np.zeros_like(array) for array in probes.first.inputs[-count:]]

    for number, other in enumerate(itertools.islice(itertools.cycle(usual), _CHUNK_COUNT), start=1):
        data = other.inputs[:-count]
        expected = probes.run([*data, *model_state])
        if expected is None:
            notes.gap(f"the state from chunk {number} on, where the model fails", warn=True)
            return
        probe = Probe([*data, *model_state], expected, Kind.RESIZED, f"chunk {number}")
        try:
            results = runner.run([*data, *file_state], probes.seconds(probe))
        except Rejected as error:
            raise rejection(f"onnxruntime fails on {probe}", error, runner.model) from error
        yield probe, results
        model_state, file_state = expected[-count:], results[-count:]
    notes.covered.append(f"{_CHUNK_COUNT} chunks in a row, with the state carried over")
