"""Long streams for a stateful model. An error that no chunk shows may build up in its state."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from ..._core.quiet import quietly
from ..._core.types import Array
from ..._model.tracing import observing_layers
from ..probing.probe import Notes, Probe
from ..probing.probes import Probes
from ..probing.samples import every_batch
from ..state import file_chunks, model_chunks
from ..verdict import Runner
from .agreement import Agreement, Bar, Loss, worst_of

_STEPS = 1024
_MOST_WORK = 4_000_000_000  # In the units of `Facts.work`, which makes it some seconds.
_FEWEST_CHUNKS = 8
_FEWEST_KNOWN_STEPS = 8


class Streams:
    """The model's results on the samples in their order, and on chunks that never repeat.

    A few samples that come round again drive the state to its limits, where errors do not show.
    """

    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._streams: list[list[Probe]] = []
        if not probes.source.state:
            return
        self._chunk_steps = _steps_in_a_chunk(probes)
        affordable = _MOST_WORK // max(
            probes.facts.work(1, probes.axes.length(probes.first.inputs)), 1
        )
        count = min(math.ceil(_STEPS / self._chunk_steps), affordable)
        self._chunk_count = max(count, _FEWEST_CHUNKS)

        samples = probes.source.samples
        batches = every_batch(samples, probes.axes) if samples else [probes.first.inputs]
        known = list(itertools.islice(batches, self._chunk_count))
        if len(known) > 1:
            self._add(itertools.cycle(known))
        if samples is None or len(known) * self._chunk_steps < _FEWEST_KNOWN_STEPS:
            others = [probe.inputs for probe in probes.further_values(_FEWEST_KNOWN_STEPS)]
            known += [inputs for inputs in others if inputs[0].shape == known[0][0].shape]
        self._add(_shuffled(known, len(probes.source.state)))

    def _add(self, chunks: Iterable[Sequence[Array]]) -> None:
        wanted = itertools.islice(chunks, self._chunk_count)
        self._streams.append(list(model_chunks(self._probes, wanted)))

    def loss(self, runner: Runner, bar: Bar) -> Loss:
        """Judge each half of a stream by itself, or its good start would hide its end."""
        losses = []
        for stream in self._streams:
            results = file_chunks(self._probes, runner, stream)
            middle = len(stream) // 2
            for start, end in ((0, middle), (middle, len(stream))):
                agreement = Agreement(self._probes.facts.trace.output_names)
                for probe, actual in itertools.islice(results, end - start):
                    agreement.add(probe.outputs, actual)
                loss = agreement.worst(bar)
                where = f"in chunks {start + 1} to {end} of a stream"
                losses.append(loss._replace(problem=f"{where}, {loss.problem}"))
        return worst_of(losses)

    def add_notes(self, notes: Notes) -> None:
        if not self._streams:
            return
        count = min(map(len, self._streams))
        steps = count * self._chunk_steps
        notes.covered.append(
            f"{count} chunks in a row ({steps} steps), with the state carried over"
        )
        what = f"error that builds up in the state over more than {steps} steps"
        notes.gap(what, warn=count < self._chunk_count)


def _steps_in_a_chunk(probes: Probes) -> int:
    """Count where the state is, since layers before it may stretch or shorten the time axis."""
    counts = []

    def count(layer: Any, inputs: Any, call: Callable[[], Any]) -> Any:
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            counts.append(int(keras.tree.flatten(inputs)[0].shape[1]))
        return call()

    with quietly(), observing_layers(count):
        probes.source.run_here(probes.first.inputs)
    return max([1, *counts])


def _shuffled(known: Sequence[Sequence[Array]], state_count: int) -> Iterator[list[Array]]:
    """Yield chunks whose steps are drawn at random from all steps of the known chunks."""
    rng = np.random.default_rng(0)
    first = known[0]
    rows_and_steps = first[0].shape[:2]
    pools = {}
    for position, array in enumerate(first[:-state_count]):
        if array.ndim > 1 and array.shape[:2] == rows_and_steps:
            steps = [chunk[position].reshape(-1, *array.shape[2:]) for chunk in known]
            pools[position] = np.concatenate(steps)

    while True:
        chunk = list(first)
        drawn = rng.integers(len(known) * math.prod(rows_and_steps), size=rows_and_steps)
        for position, pool in pools.items():
            chunk[position] = _with_random_signs(pool[drawn], pool, rng)
        yield chunk


def _with_random_signs(steps: Array, pool: Array, rng: np.random.Generator) -> Array:
    """Take away the mean that a few steps have by chance, in the features that have both signs."""
    if steps.dtype.kind != "f":
        return steps
    is_signed = (pool < 0).any(axis=0) & (pool > 0).any(axis=0)
    return np.where(is_signed & (rng.random(steps.shape) < 0.5), -steps, steps)
