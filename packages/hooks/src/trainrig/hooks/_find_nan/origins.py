"""Where each bad element came from, kept beside the memory that holds it.

Origins are numbered from 1. For any tensor, its *ids* are an int32 tensor of the same shape, with
the origin's number at each bad element and 0 elsewhere.

Ids take as much memory as the tensor, and are seldom needed: as a rule all NaNs in a tensor have
one origin, and so have all Infs. Such a tensor is described *by kind*, with a small dict.
"""

import weakref
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.values import non_finite, widened
from .elements import KINDS, NAN, count_bad, pieces
from .locations import Location
from .storages import alongside, storage_length, whole_storage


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


@dataclass(frozen=True, eq=False)
class Origin:
    """An op that made non-finite values, or that turned its parent's into another kind."""

    number: int
    location: Location
    value: str  # one of `KINDS`, or the finite number that an Inf turned into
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

    @property
    def is_computed_inf(self) -> bool:
        """Tell an overflow or a division by zero from a NaN, and from an Inf that was meant."""
        return self.value != NAN and self.suspicion < Suspicion.MASK and not self.literal


ByKind = dict[str, Origin]


def most_suspect_first(origins: set[Origin]) -> list[Origin]:
    return sorted(origins, key=lambda origin: origin.rank)


class Labels(NamedTuple):
    """The origins of the bad elements of one tensor, as they were when it was read."""

    origins: set[Origin]
    is_complete: bool  # whether each bad element has one
    stored: ByKind | Tensor

    def ids(self, values: Tensor) -> Tensor:
        """Return the ids, given the values that the tensor held."""
        if isinstance(self.stored, Tensor):
            return self.stored
        return _ids_by_kind(values, self.stored)


def _ids_by_kind(values: Tensor, by_kind: ByKind) -> Tensor:
    ids = torch.zeros(values.shape, dtype=torch.int32, device=values.device)
    for piece, its_ids in pieces(values, ids):
        for kind, origin in by_kind.items():
            its_ids.masked_fill_(KINDS[kind](widened(piece)), origin.number)
    return ids


def _numbers_in(ids: Tensor) -> set[int]:
    numbers: set[int] = set()
    for (piece,) in pieces(ids):
        counts = piece.flatten().clamp(min=0).bincount()  # `blame` marks elements with negatives
        numbers.update(counts.nonzero().flatten().tolist())
    return numbers - {0}


class Origins:
    """All origins of a run by number, and those of every tensor that has held bad values.

    They are kept per storage and not per tensor, so that views and partial writes need no care:
    after `x[0] = nan`, both `x` and `x.t()` read the same number.
    """

    def __init__(self) -> None:
        self.latest_fault: Origin | None = None
        self._all: list[Origin] = []
        self._stored: weakref.WeakKeyDictionary[torch.UntypedStorage, ByKind | Tensor]
        self._stored = weakref.WeakKeyDictionary()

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
        origin = Origin(len(self._all) + 1, location, value, suspicion, note, parent, literal, cure)
        self._all.append(origin)
        if suspicion == Suspicion.FAULT and not literal:
            self.latest_fault = origin
        return origin

    def among(self, ids: Tensor) -> set[Origin]:
        """Return the origins that occur in `ids`."""
        return {self._all[number - 1] for number in _numbers_in(ids)}

    def read(self, values: Tensor) -> Labels:
        """Return the origins of the bad elements of `values`."""
        stored = self._stored_for(values)
        if isinstance(stored, dict):
            kinds = count_bad(values).keys()
            known = {kind: stored[kind] for kind in kinds & stored.keys()}
            return Labels(set(known.values()), known.keys() == kinds, known)

        ids = alongside(values, stored).clone()
        is_complete = True
        for piece, its_ids in pieces(values, ids):
            bad = non_finite(piece)
            its_ids.masked_fill_(~bad, 0)  # a finite overwrite leaves a stale number behind
            is_complete = is_complete and not (bad & (its_ids == 0)).any()
        return Labels(self.among(ids), is_complete, ids)

    def write(self, values: Tensor, ids: Tensor) -> None:
        """Store the ids of `values`."""
        by_kind = {}
        for kind, mark in KINDS.items():
            origins = set()
            for piece, its_ids in pieces(values, ids):
                origins |= self.among(its_ids * mark(widened(piece)))
            if len(origins) > 1:
                self._write_ids(values, ids)
                return
            if origins:
                by_kind[kind] = origins.pop()
        self.write_by_kind(values, by_kind)

    def write_by_kind(self, values: Tensor, by_kind: ByKind) -> None:
        """Store an origin for each kind of bad element in `values`."""
        stored, storage = self._stored_for(values), values.untyped_storage()
        if values.numel() == storage_length(values):
            self._stored[storage] = by_kind
        elif isinstance(stored, dict) and _suit_whole_storage(values, by_kind, stored):
            self._stored[storage] = stored | by_kind
        else:
            self._write_ids(values, _ids_by_kind(values, by_kind))

    def forget(self, values: Tensor) -> None:
        """Drop the origins of `values`, which something that we do not see will overwrite."""
        if isinstance(self._stored_for(values), dict) and values.numel() == storage_length(values):
            self._stored.pop(values.untyped_storage(), None)
        elif values.untyped_storage() in self._stored:
            self._write_ids(values, values.new_zeros((), dtype=torch.int32).expand(values.shape))

    def _write_ids(self, values: Tensor, ids: Tensor) -> None:
        flat = self._stored_for(values)
        if isinstance(flat, dict):
            with torch.inference_mode(mode=False):
                flat = _ids_by_kind(whole_storage(values), flat)
            self._stored[values.untyped_storage()] = flat
        stored = alongside(values, flat)
        for dim, stride in enumerate(stored.stride()):
            if stride == 0:  # copy_ refuses an expanded target
                stored, ids = stored.narrow(dim, 0, 1), ids.narrow(dim, 0, 1)
        stored.copy_(ids)

    def _stored_for(self, values: Tensor) -> ByKind | Tensor:
        stored = self._stored.get(values.untyped_storage(), {})
        # The storage may since have been resized, or be viewed as another dtype.
        if isinstance(stored, Tensor) and len(stored) != storage_length(values):
            return {}
        return stored


def _suit_whole_storage(values: Tensor, by_kind: ByKind, stored: ByKind) -> bool:
    """Tell whether the origins for a view can stand for the rest of its storage too."""
    new_kinds = [kind for kind, origin in by_kind.items() if stored.get(kind) is not origin]
    if not new_kinds:
        return True
    if 0 in values.stride():  # its elements would be counted more than once
        return False
    inside, everywhere = count_bad(values), count_bad(whole_storage(values))
    return all(inside[kind] == everywhere[kind] for kind in new_kinds)
