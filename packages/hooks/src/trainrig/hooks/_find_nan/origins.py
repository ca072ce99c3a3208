"""Where each non-finite element came from, kept beside the memory that holds it."""

import weakref
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from .._core.values import non_finite, widened
from .locations import Place


class Suspicion(IntEnum):
    """Which of several origins to blame, the first first."""

    FAULT = 0
    MINUS_INF = 1  # computed, as by log(0), which may be meant as a mask
    MASK = 2  # a -Inf that was written on purpose
    SHARED_MASK = 3  # a mask that did harm only together with another
    UNINITIALISED = 4


@dataclass(frozen=True)
class Origin:
    """An op that made non-finite values, or that turned its parent's into another kind."""

    number: int
    place: Place
    value: str
    suspicion: Suspicion
    note: str = ""
    parent: "Origin | None" = None
    literal: bool = False  # the value was written out in the code, and not computed

    @property
    def chain(self) -> list["Origin"]:
        return [*self.parent.chain, self] if self.parent else [self]

    @property
    def rank(self) -> tuple[int, int, bool, int]:
        return self.suspicion, self.chain[0].number, self.parent is None, self.number


def name_values(values: Tensor) -> str:
    """Name the worst of some non-finite values."""
    values = widened(values)
    return "NaN" if values.isnan().any() else "Inf" if values.isposinf().any() else "-Inf"


def alongside(values: Tensor, flat: Tensor) -> Tensor:
    """View `flat`, which has an element for each in the storage of `values`, as `values` does."""
    return flat.as_strided(values.shape, values.stride(), values.storage_offset())


class Origins:
    """Origin numbers per storage element, so that views and partial writes need no care."""

    def __init__(self) -> None:
        self._origins: list[Origin] = []
        self._shadows: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor]
        self._shadows = weakref.WeakKeyDictionary()

    def __getitem__(self, number: int) -> Origin:
        return self._origins[number - 1]

    def add(
        self,
        place: Place,
        value: str,
        suspicion: Suspicion,
        note: str,
        parent: Origin | None = None,
        *,
        literal: bool = False,
    ) -> int:
        number = len(self._origins) + 1
        self._origins.append(Origin(number, place, value, suspicion, note, parent, literal))
        return number

    def among(self, *ids: Tensor) -> list[Origin]:
        """Return the origins that occur in these tensors of numbers, the most suspect first."""
        numbers: set[int] = set()
        for tensor in ids:
            counts = tensor.flatten().clamp(min=0).bincount()
            numbers.update(counts.nonzero().flatten().tolist())
        return sorted((self[number] for number in numbers - {0}), key=lambda origin: origin.rank)

    def _shadow(self, values: Tensor) -> Tensor:
        storage = values.untyped_storage()
        size = storage.nbytes() // values.element_size()
        shadow = self._shadows.get(storage)
        if shadow is None or len(shadow) != size:
            with torch.inference_mode(False):
                shadow = torch.zeros(size, dtype=torch.int32, device=values.device)
            self._shadows[storage] = shadow
        return alongside(values, shadow)

    def read(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return each element's origin number, and which bad elements have none."""
        bad = non_finite(values)
        ids = self._shadow(values) * bad  # a finite overwrite leaves a stale number behind
        return ids, bad & (ids == 0)

    def write(self, values: Tensor, ids: Tensor) -> None:
        shadow = self._shadow(values)
        for dim, stride in enumerate(shadow.stride()):
            if stride == 0:  # copy_ refuses an expanded target
                shadow, ids = shadow.narrow(dim, 0, 1), ids.narrow(dim, 0, 1)
        shadow.copy_(ids)
