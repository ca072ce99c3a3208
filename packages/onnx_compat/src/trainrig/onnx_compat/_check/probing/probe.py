"""A probe, and the notes on what a set of them covered."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..._core.types import Array


class Kind(enum.Enum):
    """How ordinary a probe's inputs are, which decides what a difference on them means."""

    ORDINARY = enum.auto()
    """The samples and others like them. A difference refuses the file."""
    RESIZED = enum.auto()
    """The same at other sizes, where more rounding noise is expected."""
    EXTREME = enum.auto()
    """Values far from the samples. Only the model's finite results count."""
    EDGE = enum.auto()
    """Empty inputs, and integers that overflow. A difference is a warning."""
    NAN = enum.auto()
    """Inputs with NaN. A difference is a warning, unless the model tests for NaN."""


@dataclass(frozen=True)
class Probe:
    """One array per input of a model, and the array that it gave for each output."""

    inputs: list[Array]
    expected: list[Array] | None
    """None if the model has no result. The file must then only not abort."""
    kind: Kind = Kind.ORDINARY
    label: str = ""
    """What is special about the inputs, as in "inputs 30 times as large"."""
    is_derived: bool = False
    """Whether `expected` are rows from a run of the model on another batch."""

    @property
    def outputs(self) -> list[Array]:
        return self.expected or []

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(array.shape for array in self.inputs)

    @property
    def is_finite(self) -> bool:
        """Whether the outputs are free of NaN and infinity, which any file could match."""
        return all_finite(self.outputs)

    def blank_rows(self, count: int) -> int:
        """Count, among that many rows, those in which an output has only NaN and infinity.

        An output whose first axis has another size counts for all rows together.
        """
        is_blank = np.zeros(count, bool)
        for output in self.outputs:
            if output.dtype.kind == "f" and output.size:
                rows = output.reshape(count if output.shape[:1] == (count,) else 1, -1)
                is_blank |= ~np.isfinite(rows).any(axis=1)
        return int(is_blank.sum())

    def __str__(self) -> str:
        shapes = ", ".join(map(str, self.shapes))
        return f"{self.label}, of shape {shapes}" if self.label else f"inputs of shape {shapes}"


def all_finite(arrays: Sequence[Array]) -> bool:
    return all(np.isfinite(array).all() for array in arrays if array.dtype.kind == "f")


@dataclass
class Notes:
    """The lines for the fields of these names in a report."""

    covered: list[str] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def gap(self, text: str, *, warn: bool) -> None:
        """Record what is not covered. `warn` if ordinary use of the file could run into it."""
        self.not_covered.append(text)
        if warn:
            self.warnings.append(f"not verified: {text}")
