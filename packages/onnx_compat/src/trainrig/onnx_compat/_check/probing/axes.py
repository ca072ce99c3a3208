"""The dynamic axes of a model's inputs, and how to give them other sizes.

A *length* is the size of a dynamic axis that is not the first. *Rows* run along the first.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._core.types import Array

LengthRule = Callable[[int], int]
"""Gives a new length for an old one."""


class Resizing(NamedTuple):
    """New sizes for the dynamic axes."""

    rows: int | None
    """None keeps the batch size."""
    new_length: LengthRule
    apart: bool = False
    """Whether lengths that were equal are to end up different."""
    first_axis_too: bool = False
    """Whether the first axis is one more length, as in a graph's matrix of neighbours."""


@dataclass(frozen=True)
class Axes:
    """The shapes that both the model and the file accept."""

    shapes: Sequence[Sequence[int | None]]
    names: Mapping[tuple[int, int], str]
    """What the file calls each dynamic axis, by input and axis. Equal names mean equal sizes."""

    @property
    def dynamic(self) -> list[tuple[int, int]]:
        """The position of the input and the axis, for each dynamic axis."""
        found = []
        for position, shape in enumerate(self.shapes):
            found += [(position, axis) for axis, size in enumerate(shape) if size is None]
        return found

    def lengths(self, inputs: Sequence[Array]) -> list[int]:
        return [inputs[position].shape[axis] for position, axis in self.dynamic if axis > 0]

    def length(self, inputs: Sequence[Array]) -> int:
        return max(self.lengths(inputs), default=1)

    def row_count(self, inputs: Sequence[Array]) -> int | None:
        """Return the batch size, or None if there is no batch of a size that can change.

        If the first axes differ, as those of a graph's nodes and edges do, they are no batch.
        """
        counts = {len(inputs[position]) for position, axis in self.dynamic if axis == 0}
        return counts.pop() if len(counts) == 1 else None

    @property
    def are_all_batched(self) -> bool:
        return bool(self.shapes) and all(shape and shape[0] is None for shape in self.shapes)

    def with_rows(self, inputs: Sequence[Array], count: int) -> list[Array]:
        """Cut or repeat the rows of each input whose first axis is dynamic."""
        result = list(inputs)
        for position, axis in self.dynamic:
            if axis == 0:
                result[position] = inputs[position].take(np.arange(count), 0, mode="wrap")
        return result

    def candidates(
        self, inputs: Sequence[Array], rows: int | None, rules: Sequence[LengthRule], *, apart: bool
    ) -> Iterator[list[Array]]:
        """Yield inputs with other lengths, by the first rule first, and each set of shapes once."""
        resizings = []
        for batch_size in (rows, None):  # The model may accept a change of the lengths only.
            for rule in rules:
                # Square images and equally long sequences would hide a mix-up of two axes.
                if apart:
                    resizings.append(Resizing(batch_size, rule, apart=True))
                resizings.append(Resizing(batch_size, rule))
        resizings += [Resizing(None, rule, first_axis_too=True) for rule in rules]

        seen = {tuple(array.shape for array in inputs)}
        for resizing in resizings:
            resized = _resampled(inputs, self._new_sizes(inputs, resizing))
            shapes = tuple(array.shape for array in resized)
            if shapes not in seen and self.keeps_names(resized):
                seen.add(shapes)
                yield resized

    def varying(self, inputs: Sequence[Array], position: int, axis: int) -> Iterator[list[Array]]:
        """Yield inputs in which one axis has another size, along with those of the same name."""
        name, old = self.names.get((position, axis)), inputs[position].shape[axis]
        places = {(position, axis), *(place for place, own in self.names.items() if own == name)}
        for size in (2 * old, old + 1):
            yield _resampled(inputs, dict.fromkeys(places, size))

    def _new_sizes(self, inputs: Sequence[Array], resizing: Resizing) -> dict[tuple[int, int], int]:
        sizes = {}
        # For each old length, the names of the axes that have it.
        holders: dict[int, list[object]] = {}
        for position, axis in self.dynamic:
            old = inputs[position].shape[axis]
            if axis == 0 and not resizing.first_axis_too:
                sizes[position, axis] = old if resizing.rows is None else resizing.rows
                continue
            new = resizing.new_length(old)
            if resizing.apart:
                name = self.names.get((position, axis), (position, axis))
                names = holders.setdefault(old, [])
                if name not in names:
                    names.append(name)
                # A model may need multiples of something, so a multiple stays one.
                new += names.index(name) * (old if new % old == 0 else 2)
            sizes[position, axis] = new
        return sizes

    def keeps_names(self, inputs: Sequence[Array]) -> bool:
        """Tell whether axes of the same name have the same size."""
        by_name: dict[str, int] = {}
        for (position, axis), name in self.names.items():
            size = inputs[position].shape[axis]
            if by_name.setdefault(name, size) != size:
                return False
        return True


def _resampled(inputs: Sequence[Array], sizes: Mapping[tuple[int, int], int]) -> list[Array]:
    """Axes that go from the same size to the same size keep the same positions.

    So the rows of several inputs stay together, and so do the tokens and the mask of a sequence.
    Positions keep their order, so that padding stays at the ends.
    """
    result = list(inputs)
    for (position, axis), new in sizes.items():
        old = result[position].shape[axis]
        result[position] = result[position].take(np.arange(new) * old // max(new, 1), axis)
    return result
