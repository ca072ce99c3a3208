"""Puts into words what the probes that a file passed did cover, and what they did not."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from .._core.types import Array
from .._model.tracing import describe
from .branches import branch_count, sides_not_taken
from .probing.probe import Kind, Notes, Probe
from .probing.probes import Probes
from .session import Rejected
from .tolerance import Tolerance, same_result, same_results
from .verdict import Runner

_MOST_LISTED_SIZES = 8


class Coverage:
    """Keeps count for one file."""

    def __init__(self, probes: Probes, runner: Runner) -> None:
        self.shapes: list[tuple[tuple[int, ...], ...]] = []
        self._probes = probes
        self._runner = runner
        self._labels: list[str] = []
        self._branch_count = branch_count(runner.model)
        self._feeds: list[Mapping[str, Array]] = []

    def count(self, probe: Probe) -> None:
        """Note a probe on which the file agreed with the model."""
        self.shapes.append(probe.shapes)
        self._probes.sweep.count(probe)
        if probe.label and all(array.size for array in probe.inputs):
            self._labels.append(probe.label)
        if self._branch_count:
            self._feeds.append(self._runner.feeds(probe.inputs))

    def add_notes(self, notes: Notes, path: Path) -> None:
        self._add_sizes(notes)
        if self._labels:
            notes.covered.append(", ".join(dict.fromkeys(self._labels)))
        self._probes.sweep.add_notes(notes)
        if self._branch_count:
            self._add_branches(notes, path)

    def _add_sizes(self, notes: Notes) -> None:
        axes_by_sizes = defaultdict(list)
        for position, axis in self._probes.axes.dynamic:
            what = f"axis {axis} of {self._probes.source.inputs[position].name!r}"
            sizes = sorted({shapes[position][axis] for shapes in self.shapes})
            axes_by_sizes[tuple(sizes)].append(what)
            if len(set(sizes) - {0}) == 1:
                notes.warnings.append(
                    f"{what} was checked at size {sizes[-1]} only, as the model refused the "
                    "others that were tried"
                )

        for own_sizes, axes in axes_by_sizes.items():
            listed = list(map(str, own_sizes))
            if len(listed) > _MOST_LISTED_SIZES:
                listed[_MOST_LISTED_SIZES - 2 : -1] = ["..."]
            notes.covered.append(f"{' and '.join(axes)} at sizes {', '.join(listed)}")

    def _add_branches(self, notes: Notes, path: Path) -> None:
        try:
            missed = sides_not_taken(path, self._feeds)
        except Rejected:  # Counting makes a graph that this runtime does not load.
            notes.gap("which sides of its branches the file took", warn=True)
            return
        for side in missed:
            layer = self._probes.facts.trace.layer_of(side.node)
            place = f"node {side.node!r}" if layer is None else describe(layer)
            what = f"the {side.name} side of a branch in {place}; pass sample_inputs that take it"
            notes.gap(what, warn=True)
        if not missed:
            notes.covered.append(f"both sides of every branch ({self._branch_count})")


def weakness(probes: Probes, tolerances: Sequence[Tolerance]) -> list[str]:
    """Warn if a file that ignores its inputs would have passed.

    A deep model with untrained batch normalization is the usual case.
    """
    first = probes.first
    if not first.inputs:
        return []
    usual = [probe for probe in probes.kept if probe.kind in (Kind.ORDINARY, Kind.RESIZED)]
    if not first.is_finite and probes.source.samples is None:
        return ["the model gives NaN or infinity on generated inputs; pass sample_inputs"]

    # Rows that differ show a dependence too, where two probes of an argmax may agree by chance.
    for probe in usual:
        for output, spec, tolerance in zip(
            probe.outputs, probes.facts.trace.outputs, tolerances, strict=True
        ):
            has_batch_axis = spec.shape.rank and spec.shape[0] is None and output.ndim
            if has_batch_axis and not same_result(output[:-1], output[1:], tolerance):
                return []

    others = [probe for probe in probes.kept[1:] if probe.kind in (Kind.ORDINARY, Kind.EXTREME)]
    for probe in others:
        own, usual_outputs = probe.outputs, first.outputs
        if probe.is_derived:  # It has its own number of rows.
            own, usual_outputs = [y[:1] for y in own], [y[:1] for y in usual_outputs]
        if not same_results(usual_outputs, own, tolerances):
            return []
    if not others:
        return ["the model accepted no other values than the sample's, so the check is weak"]
    return [
        "the outputs do not depend on the inputs that were tried, so the check says little; "
        "export a trained model, and pass realistic sample_inputs"
    ]
