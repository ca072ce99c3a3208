"""Runs a stateful model and its file over several chunks, as a server would.

Both start from zeros, and each then goes on from its own state. So an error that is too small to
see in one chunk, or a state that comes back in the wrong place, shows in a later one.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from .._core.types import Array
from .probing.probe import Kind, Notes, Probe
from .probing.probes import Probes
from .verdict import Runner, run_or_fail

_CHUNK_COUNT = 4


def chunks(probes: Probes, runner: Runner, notes: Notes) -> Iterator[tuple[Probe, list[Array]]]:
    """Yield a probe for each of a few chunks, and the file's results on it."""
    if not probes.source.state:
        return
    usual = [probe.inputs for probe in probes.kept if probe.kind in (Kind.ORDINARY, Kind.RESIZED)]
    stream = list(model_chunks(probes, itertools.islice(itertools.cycle(usual), _CHUNK_COUNT)))
    yield from file_chunks(probes, runner, stream)
    if len(stream) < _CHUNK_COUNT:
        notes.gap(f"the state from chunk {len(stream) + 1} on, where the model fails", warn=True)
    else:
        notes.covered.append(f"{_CHUNK_COUNT} chunks in a row, with the state carried over")


def model_chunks(probes: Probes, stream: Iterable[Sequence[Array]]) -> Iterator[Probe]:
    """Run the model on one set of inputs after another, until it fails. Their state is ignored."""
    count = len(probes.source.state)
    state = _zero_state(probes)
    for number, given in enumerate(stream, start=1):
        inputs = [*given[:-count], *state]
        expected = probes.run(inputs)
        if expected is None:
            return
        yield Probe(inputs, expected, Kind.RESIZED, f"chunk {number}")
        state = expected[-count:]


def file_chunks(
    probes: Probes, runner: Runner, stream: Iterable[Probe]
) -> Iterator[tuple[Probe, list[Array]]]:
    """Yield each probe of `model_chunks` with the file's results, or raise Failure."""
    count = len(probes.source.state)
    state = _zero_state(probes)
    for probe in stream:
        inputs = [*probe.inputs[:-count], *state]
        results = run_or_fail(runner, probe, inputs, probes.seconds(probe))
        yield probe, results
        state = results[-count:]


def _zero_state(probes: Probes) -> list[Array]:
    return [np.zeros_like(array) for array in probes.first.inputs[-len(probes.source.state) :]]
