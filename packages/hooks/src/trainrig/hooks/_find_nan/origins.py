"""Where each bad element came from, kept beside the memory that holds it.

Origins are numbered from 1. For any tensor, its *ids* are an int32 tensor of the same shape, with
the origin's number at each bad element and 0 elsewhere.
"""

import weakref
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.values import non_finite, widened
from .locations import Location

NAN = "NaN"
INF = "Inf"
MINUS_INF = "-Inf"


class Suspicion(IntEnum):
    """Which of several origins to blame: the one with the lowest value."""

    FAULT = 0
    MINUS_INF = 1  # computed, as by log(0), which may be meant as a mask
    MASK = 2  # a -Inf that was written on purpose
    SHARED_MASK = 3  # a mask that did harm only together with another
    UNINITIALISED = 4


class Rank(NamedTuple):
    """Sorts the origin to blame first."""

    suspicion: Suspicion
    root_number: int  # the earlier root goes first
    is_root: bool  # and of two with the same root, the one whose chain says more
    number: int


@dataclass(frozen=True)
class Origin:
    """An op that made non-finite values, or that turned its parent's into another kind."""

    number: int
    location: Location
    value: str  # NAN, INF, MINUS_INF, or the finite number that an Inf turned into
    suspicion: Suspicion
    note: str = ""
    parent: "Origin | None" = None
    literal: bool = False  # the value was written out in the code, and not computed
    cure: str | None = None

    @property
    def chain(self) -> list["Origin"]:
        """The origins from the root to this one."""
        if self.parent is None:
            return [self]
        return [*self.parent.chain, self]

    @property
    def root(self) -> "Origin":
        return self.chain[0]

    @property
    def rank(self) -> Rank:
        return Rank(self.suspicion, self.root.number, self.parent is None, self.number)


def name_values(values: Tensor) -> str:
    """Name the worst of some non-finite values."""
    values = widened(values)
    if values.isnan().any():
        return NAN
    if values.isposinf().any():
        return INF
    return MINUS_INF


def name_number(number: float) -> str:
    """Name a non-finite Python number."""
    if number > 0:
        return INF
    if number < 0:
        return MINUS_INF
    return NAN


def storage_length(values: Tensor) -> int:
    """Return how many elements the whole storage of `values` has."""
    return values.untyped_storage().nbytes() // values.element_size()


def alongside(values: Tensor, flat: Tensor) -> Tensor:
    """View `flat`, which has an element for each in the storage of `values`, as `values` does."""
    return flat.as_strided(values.shape, values.stride(), values.storage_offset())


class Origins:
    """All origins of a run by number, and the ids of every tensor that has held bad values.

    Ids are kept per storage and not per tensor, so that views and partial writes need no care:
    after `x[0] = nan`, both `x` and `x.t()` read the same number.
    """

    def __init__(self) -> None:
        self._origins: list[Origin] = []
        self._ids_by_storage: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor]
        self._ids_by_storage = weakref.WeakKeyDictionary()

    def add(
        self,
        location: Location,
        value: str,
        suspicion: Suspicion,
        *,
        note: str = "",
        parent: Origin | None = None,
        literal: bool = False,
        cure: str | None = None,
    ) -> Origin:
        """Return a new origin, with the next number."""
        number = len(self._origins) + 1
        origin = Origin(number, location, value, suspicion, note, parent, literal, cure)
        self._origins.append(origin)
        return origin

    def among(self, *all_ids: Tensor) -> list[Origin]:
        """Return the origins that occur in these ids, the most suspect first."""
        numbers: set[int] = set()
        for ids in all_ids:
            counts = ids.flatten().clamp(min=0).bincount()  # `blame` marks elements with negatives
            numbers.update(counts.nonzero().flatten().tolist())
        origins = [self._origins[number - 1] for number in numbers - {0}]
        return sorted(origins, key=lambda origin: origin.rank)

    def read(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ids of `values`, and a mask of the bad elements that have no origin yet."""
        bad = non_finite(values)
        ids = self._stored_ids(values) * bad  # a finite overwrite leaves a stale number behind
        return ids, bad & (ids == 0)

    def write(self, values: Tensor, ids: Tensor) -> None:
        """Store the ids of `values`."""
        stored = self._stored_ids(values)
        for dim, stride in enumerate(stored.stride()):
            if stride == 0:  # copy_ refuses an expanded target
                stored, ids = stored.narrow(dim, 0, 1), ids.narrow(dim, 0, 1)
        stored.copy_(ids)

    def _stored_ids(self, values: Tensor) -> Tensor:
        storage, length = values.untyped_storage(), storage_length(values)
        flat = self._ids_by_storage.get(storage)
        # The storage may since have been resized, or be viewed as another dtype.
        if flat is None or len(flat) != length:
            with torch.inference_mode(mode=False):
                flat = torch.zeros(length, dtype=torch.int32, device=values.device)
            self._ids_by_storage[storage] = flat
        return alongside(values, flat)
