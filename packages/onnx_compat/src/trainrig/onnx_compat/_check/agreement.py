"""Judges a file of reduced precision, whose results are close to the model's and not equal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._core.types import Array
from .tolerance import errors


class Bar(NamedTuple):
    """What a file has to reach in every output."""

    cosine: float
    clear_top1: float
    """The agreement on the best class, among the rows in which the model has a clear one."""


BARS = {
    "float16": Bar(cosine=0.9999, clear_top1=0.999),
    "int8": Bar(cosine=0.99, clear_top1=0.99),
    "int4": Bar(cosine=0.98, clear_top1=0.97),
}

_CLEAR_LEAD = 0.5  # Over the second best, in standard deviations of the whole output.
# Outputs that share a large offset have a cosine near 1, whatever else they hold. So the cosine
# of their deviations from the mean counts too, and may fall short by this many times as much.
_CENTRED_SLACK = 5
# An integer output has no scores that would tell a close call from a clear one.
_LABEL_SLACK = 5


@dataclass
class _Totals:
    """Sums over all runs, for one output."""

    products: Array
    """For the rows (1, expected, actual), the sum of the products of each two."""
    rows: int = 0
    equal_rows: int = 0
    clear_rows: int = 0
    equal_clear_rows: int = 0
    is_broken: bool = False
    """Whether the file had another shape, or NaN or infinity where the model has none."""

    def cosine(self, *, centred: bool = False) -> float | None:
        count, sums = self.products[0, 0], self.products[0, 1:]
        if not count:
            return None
        products = self.products[1:, 1:]
        if centred:
            variances = products - np.outer(sums, sums) / count
            if variances[0, 0] <= 1e-12 * products[0, 0]:  # The output is constant.
                return 1.0
            products = variances
        norms = math.sqrt(max(products[0, 0] * products[1, 1], 0))
        return min(float(products[0, 1] / norms), 1.0) if norms else float(not products.any())


class Agreement:
    """How close a file's outputs are to the model's, over any number of runs."""

    def __init__(self, names: Sequence[str]) -> None:
        self._totals = {name: _Totals(np.zeros((3, 3))) for name in names}
        self.max_error = 0.0

    def add(self, expected: Sequence[Array], actual: Sequence[Array]) -> None:
        for totals, want, got in zip(self._totals.values(), expected, actual, strict=True):
            if (want.shape, want.dtype) != (got.shape, got.dtype):
                totals.is_broken = True
            elif want.dtype.kind == "f":
                self._add_floats(totals, want, got)
            else:
                totals.rows += want.size
                totals.equal_rows += int((want == got).sum())

    def _add_floats(self, totals: _Totals, want: Array, got: Array) -> None:
        is_finite = np.isfinite(want)
        if not np.isfinite(got[is_finite]).all():
            totals.is_broken = True
            return
        rows = np.stack([np.ones(is_finite.sum()), want[is_finite], got[is_finite]])
        totals.products += rows @ rows.T
        self.max_error = max(self.max_error, float(errors(rows[1], rows[2]).max(initial=0)))
        if want.ndim < 2 or not is_finite.any():
            return

        if want.shape[-1] == 1:  # The probability or the logit of one class against the other.
            middle = 0.5 if ((rows[1] >= 0) & (rows[1] <= 1)).all() else 0.0
            want, got = (np.concatenate([x, 2 * middle - x], axis=-1) for x in (want, got))
        is_equal = want.argmax(axis=-1) == got.argmax(axis=-1)
        second, best = np.moveaxis(np.partition(want, -2, axis=-1)[..., -2:], -1, 0)
        with np.errstate(invalid="ignore"):
            is_clear = best - second > _CLEAR_LEAD * want[np.isfinite(want)].astype(float).std()
        totals.rows += is_equal.size
        totals.equal_rows += int(is_equal.sum())
        totals.clear_rows += int(is_clear.sum())
        totals.equal_clear_rows += int(is_equal[is_clear].sum())

    @property
    def cosine(self) -> float | None:
        """The lowest among the float outputs, or None if there is none."""
        cosines = [totals.cosine() for totals in self._totals.values()]
        return min((cosine for cosine in cosines if cosine is not None), default=None)

    @property
    def top1(self) -> float | None:
        """The lowest share of rows with the same best class, or None if no output has classes."""
        shares = [each.equal_rows / each.rows for each in self._totals.values() if each.rows]
        return min(shares, default=None)

    def worst(self, bar: Bar) -> tuple[float, str]:
        """Return the largest loss as a share of what the bar allows, and what it is about."""
        losses = [(0.0, "")]
        for name, totals in self._totals.items():
            losses += [(loss, f"output {name!r} {text}") for loss, text in _losses(totals, bar)]
        return max(losses)


def _losses(totals: _Totals, bar: Bar) -> list[tuple[float, str]]:
    if totals.is_broken:
        return [(math.inf, "has another shape or dtype, or NaN or infinity")]
    losses = []
    cosine, centred = totals.cosine(), totals.cosine(centred=True)
    if cosine is not None and centred is not None:
        room = 1 - bar.cosine
        losses.append(((1 - cosine) / room, f"has a cosine of {cosine:.5f}, under {bar.cosine}"))
        text = f"has a cosine of only {centred:.5f} once its mean is taken out"
        losses.append(((1 - centred) / (_CENTRED_SLACK * room), text))
        # A cosine does not see a result that is too large or too small throughout.
        ratio = math.sqrt((totals.products[2, 2] + 1e-300) / (totals.products[1, 1] + 1e-300))
        losses.append(((ratio - 1) ** 2 / (2 * room), f"is {ratio:.3g} times as large"))

    room = 1 - bar.clear_top1
    if totals.clear_rows:
        missed = 1 - totals.equal_clear_rows / totals.clear_rows
        losses.append((missed / room, f"has another best class in {missed:.1%} of the clear rows"))
    elif totals.rows and cosine is None:
        missed = 1 - totals.equal_rows / totals.rows
        losses.append((missed / (_LABEL_SLACK * room), f"differs in {missed:.1%} of its values"))
    return losses
