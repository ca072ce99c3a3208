"""Runs a file on one probe, and decides what a difference from the model means."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from .._core.protos import all_nodes
from .._core.quiet import quietly
from .._core.types import Array
from .._errors import VerificationError, summary
from .._model.structures import to_array
from .noise import Noise, measure_noise
from .probing.probe import Kind, Notes, Probe
from .probing.probes import Probes
from .session import Aborted, Rejected, Session
from .tolerance import Tolerance, errors, outliers, outliers_despite_noise, peak, same_results

_SHARE_OF_TIES = 0.01  # Up to this share of an output, excused values are ties and not noise.


class Failure(Exception):
    """A file failed a check. Callers either try another file, or hand this to `diagnose.explain`.

    `probe` is set if the file ran but gave other results. Otherwise `node` and `op` may be set, to
    the name and type of the node at fault.
    """

    def __init__(
        self, message: str, *, probe: Probe | None = None, node: str = "", op: str | None = None
    ) -> None:
        super().__init__(message)
        self.probe = probe
        self.node = node
        self.op = op


def rejection(what: str, error: Exception, model: onnx.ModelProto) -> Failure:
    """Restate another library's error, and blame the node that it mentions, if any."""
    text = str(error)
    # The longest name wins, since a mention of "dense/Add_1" also contains "dense/Add".
    blamed = onnx.NodeProto()
    for node in all_nodes(model):
        if len(node.name) > len(blamed.name) and node.name in text:
            blamed = node
    return Failure(f"{what}: {summary(error)}", node=blamed.name, op=blamed.op_type or None)


@dataclass(frozen=True)
class Runner:
    """A loaded file, with its inputs and outputs in the order of the model's."""

    session: Session
    model: onnx.ModelProto
    input_names: Sequence[str]
    output_names: Sequence[str]

    def feeds(self, inputs: Sequence[Array]) -> Mapping[str, Array]:
        return dict(zip(self.input_names, inputs, strict=True))

    def run(self, inputs: Sequence[Array], seconds: float) -> list[Array]:
        return list(map(to_array, self.session.run(self.output_names, self.feeds(inputs), seconds)))


def run_or_fail(
    runner: Runner, probe: Probe, inputs: Sequence[Array], seconds: float
) -> list[Array]:
    """Return the file's results on `inputs`, which are those of `probe` or like them."""
    try:
        return runner.run(inputs, seconds)
    except Rejected as error:
        raise rejection(f"onnxruntime fails on {probe}", error, runner.model) from error


@dataclass
class Judge:
    """Compares one file with the model, probe by probe."""

    runner: Runner
    probes: Probes
    tolerances: list[Tolerance]
    has_own_tolerance: bool
    """Whether the user set the tolerance. It then holds as it is on ordinary inputs."""
    notes: Notes
    max_error: float = 0.0
    _are_floors_settled: bool = False

    def passes(self, probe: Probe) -> bool:
        """Tell whether the file agrees on a probe. If not, raise Failure or add to the notes."""
        actual = self.results(probe)
        return actual is not None and probe.expected is not None and self.agrees(probe, actual)

    def agrees(self, probe: Probe, actual: Sequence[Array]) -> bool:
        """The same for results that the file has given already."""
        if probe.is_derived and self._differing(probe, actual):
            # The rows of a batch may interact after all, so ask the model about just these.
            expected = self.probes.run(probe.inputs)
            if expected is None and probe.kind is not Kind.EDGE:
                return False
            if expected is not None:
                probe = dataclasses.replace(probe, expected=expected, is_derived=False)

        defined = self._defined(probe.outputs, probe)
        if any(new is not old for new, old in zip(defined, probe.outputs, strict=True)):
            self.notes.gap("inputs on which a Cholesky factorization fails", warn=False)
            actual = self._defined(actual, probe)
            probe = dataclasses.replace(probe, expected=defined)

        differing = self._differing(probe, actual)
        if differing and not self._are_excused(probe, actual, differing):
            return False
        if probe.kind in (Kind.ORDINARY, Kind.RESIZED):
            for pair in zip(probe.outputs, actual, strict=True):
                self.max_error = max(self.max_error, float(errors(*pair).max(initial=0)))
        return True

    def results(self, probe: Probe) -> list[Array] | None:
        """Return the file's outputs. If it has none, raise Failure or add to the notes."""
        try:
            return self.runner.run(probe.inputs, self.probes.seconds(probe))
        except Rejected as error:
            is_abort = isinstance(error, Aborted)
            # Where a window does not fit, TensorFlow may carry on with an empty tensor.
            is_cramped = (
                self.probes.facts.has_windows
                and self.probes.is_shortened(probe.inputs)
                and not is_abort
            )
            is_required = probe.kind is Kind.ORDINARY or probe.kind is Kind.RESIZED
            if (is_required and not is_cramped) or (probe.kind is Kind.EXTREME and is_abort):
                what = f"onnxruntime fails on {probe}"
                raise rejection(what, error, self.runner.model) from error
            if is_abort:
                self.notes.gap(f"{probe}: in onnxruntime {error}", warn=True)
            elif probe.expected is not None:
                what = f"{probe}, for which onnxruntime raises an error"
                self.notes.gap(what, warn=probe.kind is Kind.EXTREME)
            return None

    def _defined(self, results: Sequence[Array], probe: Probe) -> list[Array]:
        """Put NaN in the rows of `results` for which the model has no result on the probe."""
        defined = list(results)
        for position, expected in enumerate(probe.outputs):
            is_matrix = expected.dtype.kind == "f" and expected.ndim > 1
            if not (is_matrix and self.probes.facts.paths[position].may_be_undefined):
                continue
            failed = np.isnan(expected).any(axis=tuple(range(1, expected.ndim)), keepdims=True)
            if failed.any() and results[position].shape == expected.shape:
                defined[position] = np.where(failed, np.nan, results[position])
        return defined

    def _differing(self, probe: Probe, actual: Sequence[Array]) -> list[int]:
        """Return the positions of the outputs that are outside their tolerance."""
        return [
            position
            for position, result in enumerate(actual)
            if self._problem(probe, position, result, noise=None)
        ]

    def _problem(self, probe: Probe, position: int, actual: Array, noise: Noise | None) -> str:
        """Say what is wrong with one output, or return "" if nothing is."""
        expected, tolerance = probe.outputs[position], self.tolerances[position]
        if actual.dtype != expected.dtype:
            return f"has dtype {actual.dtype} instead of {expected.dtype}"
        if actual.shape != expected.shape:
            return f"has shape {actual.shape} instead of {expected.shape}"

        if noise is None or noise.movements[position].shape != expected.shape:
            wrong = outliers(expected, actual, tolerance)
        else:
            movement, capped = noise.movements[position], probe.kind is Kind.ORDINARY
            wrong = outliers_despite_noise(expected, actual, tolerance, movement, capped=capped)
        wrong = wrong & ~_undefined(probe.kind, expected, actual)
        if not wrong.any():
            return ""
        worst = np.argmax(np.where(wrong, errors(expected, actual), -1))
        return (
            f"differs in {wrong.sum()} of {wrong.size} values, at worst "
            f"{actual.flat[worst]} instead of {expected.flat[worst]}"
        )

    def _are_excused(self, probe: Probe, actual: Sequence[Array], differing: list[int]) -> bool:
        """Before blaming the file, see how far rounding alone moves the model's own results."""
        paths = self.probes.facts.paths
        if probe.kind is Kind.NAN and all(paths[each].is_vague_on_nan for each in differing):
            self.notes.gap(f"{probe.label}, which ONNX leaves open for this model", warn=False)
            return False

        noise = self._noise(probe, differing)
        self._settle_floors()
        is_exact = self.has_own_tolerance and probe.kind is Kind.ORDINARY
        are_excused = True
        for position in differing:
            problem = self._problem(probe, position, actual[position], None if is_exact else noise)
            if problem:
                self._blame(probe, position, actual[position], problem, noise)
                are_excused = False
            else:
                self._note_noise(probe, position, actual[position])
        return are_excused

    def _settle_floors(self) -> None:
        """Give an output its floor back if it is small only because its terms cancel."""
        small = [position for position, own in enumerate(self.tolerances) if own.floor_share < 1]
        if self._are_floors_settled or not small:
            return
        self._are_floors_settled = True
        if noise := self._noise(self.probes.first, small):
            for position in small:
                movement = peak(noise.movements[position])
                self.tolerances[position] = self.tolerances[position].with_noise(movement)

    def _noise(self, probe: Probe, differing: list[int]) -> Noise | None:
        if not all(array.size for array in probe.inputs):
            return None
        source = self.probes.source
        epsilon = max(self.tolerances[position].epsilon for position in differing)
        with quietly():
            try:
                noise = measure_noise(source, probe.inputs, epsilon)
            except Exception:  # Only a twin can refuse what the model itself has taken.
                return None
            again = source.run(probe.inputs) if source.original else noise.plain
        # Randomness would pass for rounding noise, and excuse any file.
        first, second = self._defined(probe.outputs, probe), self._defined(again, probe)
        if not same_results(first, second, self.tolerances):
            raise VerificationError(
                f"{source.name!r} gives different results for the same input, so no file can be "
                "verified against it. Remove its randomness, or export with verify=False"
            )
        return noise

    def _blame(
        self, probe: Probe, position: int, actual: Array, problem: str, noise: Noise | None
    ) -> None:
        """Raise Failure, or note a difference on inputs that the file need not get right."""
        path = self.probes.facts.paths[position]
        name = self.probes.facts.trace.outputs[position].name
        message = f"for {probe}, output {name!r} {problem}"

        is_unusual = probe.kind is Kind.EXTREME or self.probes.is_shortened(probe.inputs)
        if is_unusual and noise is not None and noise.is_degenerate:
            self.notes.gap(f"{probe}, on which a layer has no finite result", warn=False)
            return
        # Far out, one formula for an activation reaches exactly 0 where another is still at 1e-20.
        if probe.kind is Kind.EXTREME and path.equates_floats:
            self.notes.gap(f"{probe.label}, on which a test for equality flips", warn=False)
            return
        # Saturated scores are exact ties, which no rerun moves.
        may_be_tie = path.has_floats and probe.outputs[position].dtype.kind != "f"
        # NaN is how a formula says that a value is past its range. Nobody takes it for a result.
        only_gives_up = False
        if actual.dtype.kind == "f" and actual.shape == probe.outputs[position].shape:
            numbers = np.where(np.isnan(actual), probe.outputs[position], actual)
            only_gives_up = not self._problem(probe, position, numbers.astype(actual.dtype), noise)
        is_tolerated = {
            Kind.EDGE: True,
            Kind.NAN: path.is_vague_on_nan or not path.tests_for_nan,
            Kind.EXTREME: (may_be_tie and path.is_vague_on_nan) or only_gives_up,
        }
        if not is_tolerated.get(probe.kind):
            raise Failure(message, probe=probe)
        self.notes.not_covered.append(f"{probe.label}, on which the file differs")
        self.notes.warnings.append(f"the file is wrong in a rare case: {message}")

    def _note_noise(self, probe: Probe, position: int, actual: Array) -> None:
        name = self.probes.facts.trace.outputs[position].name
        self.notes.gap(
            f"the usual tolerance for {name!r} on some inputs, where rounding errors move the "
            "model's own result as much",
            warn=False,
        )
        usual = dataclasses.replace(self.tolerances[position], floor_share=1.0)
        is_widespread = outliers(probe.outputs[position], actual, usual).mean() > _SHARE_OF_TIES
        if probe.kind is Kind.ORDINARY and is_widespread:
            self.notes.warnings.append(
                f"output {name!r} is outside the usual tolerance, but the model itself varies "
                "that much when its inputs move by a rounding error"
            )


def _undefined(kind: Kind, expected: Array, actual: Array) -> Array:
    """Mark the elements for which the model has no answer that a file must share."""
    if expected.dtype.kind != "f" or kind in (Kind.ORDINARY, Kind.RESIZED):
        return np.zeros(expected.shape, bool)
    if kind is not Kind.NAN:
        return np.asarray(~np.isfinite(expected))
    # How far NaN spreads within a row is up to the kernel. What counts is that it shows.
    both_show = [
        np.isnan(np.atleast_1d(each)).any(-1, keepdims=True) for each in (expected, actual)
    ]
    is_nan = np.isnan(expected) | np.isnan(actual)
    return np.reshape(both_show[0] & both_show[1] & is_nan, expected.shape)
