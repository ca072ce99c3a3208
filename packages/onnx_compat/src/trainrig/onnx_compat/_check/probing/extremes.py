"""Invents inputs that are unlike the samples, from what the graph says the model does with them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._core.types import Array
from ..facts import Facts
from .probe import Kind

_SCALE = 30
_MARGIN = 0.01  # How far from a threshold its two sides are tried, relatively.
_MOST_BRANCH_PROBES = 96


class Request(NamedTuple):
    """A probe that the model has yet to run on."""

    inputs: list[Array]
    kind: Kind
    label: str
    is_optional: bool = False
    """Whether it is left out if it would take a slow run of its own."""


@dataclass(frozen=True)
class Extremes:
    """Variations of one set of finite inputs."""

    facts: Facts
    key_inputs: Collection[int]
    """The inputs that index tables, whose values have to stay within those."""
    thresholds: Mapping[float, bool]
    """Like those of `Facts`, with the file's added."""
    rng: np.random.Generator

    def free_floats(self, inputs: Sequence[Array]) -> list[int]:
        return self._free(inputs, "f")

    def of_floats(self, inputs: Sequence[Array]) -> Iterator[Request]:
        floats = self.free_floats(inputs)
        if not floats:
            return

        def request(label: str, change: Callable[[Array], Array], *, optional: bool) -> Request:
            return Request(_changed(inputs, floats, change), Kind.EXTREME, label, optional)

        yield request(f"inputs {_SCALE} times as large", lambda x: x * _SCALE, optional=False)
        yield request(f"inputs {_SCALE} times as small", lambda x: x / _SCALE, optional=True)
        yield request("zeros", np.zeros_like, optional=True)
        if any((inputs[position] >= 0).all() for position in floats):
            yield request("inputs of both signs", self._with_random_signs, optional=True)
        if any(self.thresholds):
            yield request("values around thresholds", self._around_thresholds, optional=False)
        yield Request(self._with_nan(inputs, floats), Kind.NAN, "inputs with NaN")

    def of_integers(self, inputs: Sequence[Array]) -> Iterator[Request]:
        integers = self._free(inputs, "iu")
        computes_in_integers = not all(path.has_floats for path in self.facts.paths)
        # Beside ids, the other integers are masks, on which such values would show nothing.
        if not integers or (self.key_inputs and not computes_in_integers):
            return
        larger = _changed(inputs, integers, lambda x: x * _SCALE)
        yield Request(larger, Kind.EXTREME, f"integers {_SCALE} times as large")
        if any(self.thresholds):
            around = _changed(inputs, integers, self._around_thresholds)
            yield Request(around, Kind.EXTREME, "integers around thresholds")
        signed = _changed(inputs, self._free(inputs, "i"), self._with_random_signs)
        yield Request(signed, Kind.EDGE, "negative integers")
        if computes_in_integers:
            yield Request(_changed(inputs, integers, self._wide), Kind.EDGE, "huge integers")

    def for_branches(self, inputs: Sequence[Array], chosen: Collection[int]) -> Iterator[Request]:
        """Push the `chosen` inputs to each side of whatever a branch may ask, as a whole.

        A condition is one boolean for a whole batch, such as whether a mean is over a threshold.
        """
        chosen = [position for position in chosen if inputs[position].dtype.kind in "fiub"]
        groups = [[position] for position in chosen]
        if len(chosen) > 1:
            groups.append(chosen)

        count = 0
        for change in self._pushes():
            for group in groups:
                pushed = _changed(inputs, group, change)
                if count < _MOST_BRANCH_PROBES and self._is_harmless(inputs, pushed):
                    count += 1
                    yield Request(pushed, Kind.EXTREME, "inputs that steer branches")

    def _pushes(self) -> Iterator[Callable[[Array], Array]]:
        def scaled(factor: float) -> Callable[[Array], Array]:
            return lambda x: np.abs(x.astype(np.float64)) * factor

        def shifted(centre: float, side: int) -> Callable[[Array], Array]:
            def change(x: Array) -> Array:
                if x.dtype.kind != "f":
                    return np.full(x.shape, round(centre) + side)
                spread = self.rng.uniform(1, 2, x.shape)
                return centre + side * _MARGIN * (abs(centre) or 1) * spread

            return change

        for factor in (0, 1, -1, _SCALE, -_SCALE, _SCALE**-2):
            yield scaled(factor)
        for centre in dict.fromkeys([*self.thresholds, *range(self.facts.branch_count)]):
            yield shifted(centre, 1)
            yield shifted(centre, -1)
            if self.thresholds.get(centre, True):
                yield shifted(centre, 0)

    def _is_harmless(self, before: Sequence[Array], after: Sequence[Array]) -> bool:
        """Tell whether the inputs that decide a size or a loop are still within their range."""
        for position in self.facts.sizing_inputs:
            old, new = before[position], after[position]
            if new is not old and not old.min() <= new.min() <= new.max() <= old.max():
                return False
        return True

    def _free(self, inputs: Sequence[Array], kinds: str) -> list[int]:
        """Return the inputs of these kinds of dtype that can take any value."""
        free = []
        for position, array in enumerate(inputs):
            is_bound = position in self.key_inputs or position in self.facts.sizing_inputs
            if array.dtype.kind in kinds and not is_bound:
                free.append(position)
        return free

    def _with_random_signs(self, array: Array) -> Array:
        return np.where(self.rng.random(array.shape) < 0.5, -array, array)

    def _wide(self, array: Array) -> Array:
        limits = np.iinfo(array.dtype)
        # The lowest value has no negative, and dividing it by -1 aborts a process.
        return self.rng.integers(limits.min + 1, limits.max, array.shape, array.dtype)

    def _around_thresholds(self, array: Array) -> Array:
        values = []
        for number, is_direct in self.thresholds.items():
            step = abs(number) * _MARGIN if array.dtype.kind == "f" else 1
            values += [number - step, number + step, 2 * number]
            if is_direct or array.dtype.kind != "f":
                values.append(number)
        # Each in turn, so that even a small input gets many of them.
        return np.resize(self.rng.permutation(np.unique(values)), array.shape)

    def _with_nan(self, inputs: Sequence[Array], floats: Sequence[int]) -> list[Array]:
        """Put one NaN in every other row, and in a different input from row to row."""
        result = list(inputs)
        for turn, position in enumerate(floats):
            result[position] = inputs[position].copy()
            rows = result[position].reshape(len(np.atleast_1d(inputs[position])), -1)
            chosen = np.arange(2 * turn % len(rows), len(rows), 2 * len(floats))
            rows[chosen, self.rng.integers(rows.shape[1], size=len(chosen))] = np.nan
        return result


def _changed(
    inputs: Sequence[Array], positions: Sequence[int], change: Callable[[Array], Array]
) -> list[Array]:
    result = list(inputs)
    with np.errstate(all="ignore"):
        for position in positions:
            result[position] = np.asarray(change(inputs[position])).astype(inputs[position].dtype)
    return result
