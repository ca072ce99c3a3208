"""Measures how close a file's outputs are to the model's, and holds that against a bar."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._core.types import Array
from ..tolerance import errors
from .columns import Columns


class Bar(NamedTuple):
    """What a file has to reach in every output."""

    cosine: float
    top1: float
    """The agreement on the best class, among all rows."""
    clear_top1: float
    """The same among the rows in which the model has a clear best class."""

    def with_cosine(self, cosine: float) -> "Bar":
        """Close calls then do not count. A forecast's steps look like classes that all tie."""
        return self._replace(cosine=cosine, top1=0)


BARS = {
    "float16": Bar(cosine=0.9999, top1=0.99, clear_top1=0.999),
    "int8": Bar(cosine=0.99, top1=0.9, clear_top1=0.99),
    "int4": Bar(cosine=0.98, top1=0.8, clear_top1=0.97),
}


class Loss(NamedTuple):
    """How far a file is from the model, as a share of what the bar allows, and in what."""

    share: float
    problem: str
    smooth_share: float
    """The same without counts of rows, which jump by chance as the error grows."""


def worst_of(losses: Iterable[Loss]) -> Loss:
    worst = Loss(0.0, "", 0.0)
    for loss in losses:
        smooth_share = max(worst.smooth_share, loss.smooth_share)
        worst = max(worst, loss)._replace(smooth_share=smooth_share)
    return worst


_CLEAR_LEAD = 0.5  # Over the second best, in standard deviations of the whole output.
# A cosine is flattered by a common offset, and by one large row or column. So the output around
# its mean, the rows and each column count too, and may fall short by this many times as much.
_SLACK_OF_PARTS = 5
# An integer output has no scores that would tell a close call from a clear one.
_LABEL_SLACK = 5
# Which of an embedding's many values is the largest is nearly always a close call, and of no use.
_FEATURE_SLACK = 3


class Agreement:
    """How close a file's outputs are to the model's, over any number of runs.

    The outputs named in `in_detail` are also judged by row, by column and by best class. That
    takes inputs like real ones, and outputs that a user reads, which the state of an RNN is not.
    `features` are those of them that hold no scores of classes.
    """

    def __init__(
        self, names: Sequence[str], in_detail: Collection[str] = (), features: Collection[str] = ()
    ) -> None:
        self._outputs = {
            name: _Output(in_detail=name in in_detail, has_features=name in features)
            for name in names
        }

    def add(self, expected: Sequence[Array], actual: Sequence[Array]) -> None:
        for output, want, got in zip(self._outputs.values(), expected, actual, strict=True):
            output.add(want, got)

    @property
    def max_error(self) -> float:
        return max(output.max_error for output in self._outputs.values())

    @property
    def cosine(self) -> float | None:
        """The lowest among the float outputs, or None if there is none."""
        cosines = [output.cosine() for output in self._outputs.values()]
        return min((cosine for cosine in cosines if cosine is not None), default=None)

    @property
    def top1(self) -> float | None:
        """The lowest share of rows with the same best class, or None if no output has classes."""
        tallies = [each for output in self._outputs.values() for each in output.tallies]
        return min((1 - each.missed / each.rows for each in tallies if each.rows), default=None)

    def column_counts(self) -> Iterator[tuple[str, int, int]]:
        """Yield each output's name, and how many of its last axis's columns are judged and not."""
        for name, output in self._outputs.items():
            if output.columns:
                judged = output.columns[max(output.columns)].are_judged
                yield name, int(judged.sum()), int((~judged).sum())

    def worst(self, bar: Bar) -> Loss:
        losses = []
        for name, output in self._outputs.items():
            for share, problem in output.losses_in_values(bar):
                losses.append(Loss(share, f"output {name!r} {problem}", smooth_share=share))
            for share, problem in output.losses_in_choices(bar):
                losses.append(Loss(share, f"output {name!r} {problem}", smooth_share=0.0))
        return worst_of(losses)


class _Tally:
    """Counts rows, and those in which the file chose otherwise."""

    def __init__(self) -> None:
        self.rows = 0
        self.missed = 0

    def add(self, is_equal: Array) -> None:
        self.rows += is_equal.size
        self.missed += int((~is_equal).sum())


class _Output:
    """Sums over all runs, for one output."""

    def __init__(self, *, in_detail: bool, has_features: bool) -> None:
        self.max_error = 0.0
        self.columns: dict[tuple[int, int], Columns] = {}
        """By the axis and its size."""
        self._in_detail = in_detail
        self._has_features = has_features
        self._is_broken = False
        # For the rows (1, expected, actual), the sum of the products of each two.
        self._products = np.zeros((3, 3))
        self._row_errors: list[Array] = []
        self._labels, self._classes, self._clear_classes = _Tally(), _Tally(), _Tally()

    @property
    def tallies(self) -> tuple[_Tally, _Tally]:
        return self._labels, self._classes

    def add(self, want: Array, got: Array) -> None:
        if (want.shape, want.dtype) != (got.shape, got.dtype):
            self._is_broken = True
            return
        if want.dtype.kind != "f":
            self._labels.add(np.asarray(want == got))
            return
        is_finite = np.isfinite(want)
        if not np.isfinite(got[is_finite]).all():
            self._is_broken = True
            return

        rows = np.stack([np.ones(is_finite.sum()), want[is_finite], got[is_finite]])
        self._products += rows @ rows.T
        self.max_error = max(self.max_error, float(errors(rows[1], rows[2]).max(initial=0)))
        if self._in_detail and want.ndim and is_finite.any():
            finite = [np.where(is_finite, each, 0).astype(np.float64) for each in (want, got)]
            self._add_rows(*finite)
            self._add_columns(*finite)
            if want.ndim > 1:
                self._add_classes(want, got)

    def _add_rows(self, want: Array, got: Array) -> None:
        sizes = np.square(want).reshape(len(want), -1).sum(axis=1)
        gaps = np.square(got - want).reshape(len(want), -1).sum(axis=1)
        if sizes.any():
            # A row that is near 0 by chance is judged at the scale of the others.
            scales = np.maximum(sizes, np.median(sizes[sizes > 0]))
            self._row_errors.append(np.minimum(gaps / scales, 1))

    def _add_columns(self, want: Array, got: Array) -> None:
        for axis, width in enumerate(want.shape[1:], start=1):
            tables = [np.moveaxis(each, axis, -1).reshape(-1, width) for each in (want, got)]
            self.columns.setdefault((axis, width), Columns(width)).add(*tables)

    def _add_classes(self, want: Array, got: Array) -> None:
        finite = want[np.isfinite(want)].astype(np.float64)
        if want.shape[-1] == 1:  # The probability or the logit of one class against the other.
            middle = 0.5 if ((finite >= 0) & (finite <= 1)).all() else 0.0
            want, got = (np.concatenate([x, 2 * middle - x], axis=-1) for x in (want, got))
        second, best = np.moveaxis(np.partition(want, -2, axis=-1)[..., -2:], -1, 0)
        # Where the model has several best classes, the file may choose any of them.
        chosen = np.take_along_axis(want, got.argmax(axis=-1)[..., None], axis=-1)[..., 0]
        is_equal = chosen == best
        with np.errstate(invalid="ignore"):
            is_clear = best - second > _CLEAR_LEAD * finite.std()
        self._classes.add(is_equal[~np.isnan(best)])
        self._clear_classes.add(is_equal[is_clear])

    def cosine(self, *, centred: bool = False) -> float | None:
        count, sums = self._products[0, 0], self._products[0, 1:]
        if not count:
            return None
        products = self._products[1:, 1:]
        if centred:
            variances = products - np.outer(sums, sums) / count
            if variances[0, 0] <= 1e-12 * products[0, 0]:  # The output is constant.
                return 1.0
            products = variances
        norms = math.sqrt(max(products[0, 0] * products[1, 1], 0))
        return min(float(products[0, 1] / norms), 1.0) if norms else float(not products.any())

    def losses_in_values(self, bar: Bar) -> Iterator[tuple[float, str]]:
        if self._is_broken:
            yield math.inf, "has another shape or dtype, or NaN or infinity"
            return
        cosine, centred = self.cosine(), self.cosine(centred=True)
        if cosine is None or centred is None:
            return
        room = 1 - bar.cosine
        yield (1 - cosine) / room, f"has a cosine of {cosine:.5f}, under {bar.cosine}"
        text = f"has a cosine of only {centred:.5f} once its mean is taken out"
        yield (1 - centred) / (_SLACK_OF_PARTS * room), text

        # A relative error of e lowers a cosine by e**2 / 2.
        squared_room = 2 * room
        # A cosine does not see a result that is too large or too small throughout.
        ratio = math.sqrt((self._products[2, 2] + 1e-300) / (self._products[1, 1] + 1e-300))
        yield (ratio - 1) ** 2 / squared_room, f"is {ratio:.3g} times as large"
        if self._row_errors:
            squared = float(np.concatenate(self._row_errors).mean())
            text = f"is off by {math.sqrt(squared):.0%} in the average row"
            yield squared / (_SLACK_OF_PARTS * squared_room), text
        for (axis, _), columns in self.columns.items():
            shares = columns.relative_errors()
            text = f"is off by {shares.max():.0%} in column {shares.argmax()} of axis {axis}"
            yield float(shares.max()) ** 2 / (_SLACK_OF_PARTS * squared_room), text

    def losses_in_choices(self, bar: Bar) -> Iterator[tuple[float, str]]:
        labels, classes, clear = self._labels, self._classes, self._clear_classes
        if labels.rows:
            missed = labels.missed / labels.rows
            room = _LABEL_SLACK * (1 - bar.clear_top1)
            yield missed / room, f"differs in {missed:.1%} of its values"
        if clear.rows:
            missed = clear.missed / clear.rows
            text = f"has another best class in {missed:.1%} of the clear rows"
            yield missed / (1 - bar.clear_top1), text
        if classes.rows:
            # However few the rows are, one may be a close call. Flips grow with the root of the
            # squared error, so it is their square that adds up over the layers as other losses do.
            room = (1 - bar.top1) * (_FEATURE_SLACK if self._has_features else 1)
            allowed = max(room * classes.rows, 1)
            text = (
                f"has another best class in {classes.missed / classes.rows:.1%} of the rows (if "
                f"it has no classes, pass min_cosine, such as {bar.cosine})"
            )
            yield (classes.missed / allowed) ** 2, text
