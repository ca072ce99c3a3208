"""Follows an Inf that has turned finite, and may yet cause a fault.

Say `exp` overflows, `1 / inf` gives 0, and `log(0)` fails. `find_nan` blames `exp`: without the
overflow, `log` would have worked. The division has *absorbed* the Inf, and no bad value links the
two.

So the division runs a second time, with a large finite number in place of the Inf. Where the
results differ, the second is kept as the *alternative*, and each op downstream runs on the
alternatives too. A later fault goes to the Inf only if that second run is wholly free of it.
"""

import contextlib
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.values import REDUCIBLE, floats
from .elements import pieces
from .ops import Op
from .origins import Origin
from .storages import alongside, storage_length

# An Inf is replaced by the dtype's largest value over this, whose reciprocal is a normal number.
_HEADROOM = 16


class _Alternative(NamedTuple):
    """For one storage: which elements would differ, what they would be, and whose doing it is."""

    differs: Tensor
    values: Tensor
    origin: Origin


class AbsorbedInfs:
    """The alternatives of all storages that an absorbed Inf has affected."""

    def __init__(self) -> None:
        self._alternatives: weakref.WeakKeyDictionary[torch.UntypedStorage, _Alternative]
        self._alternatives = weakref.WeakKeyDictionary()

    def affecting(self, op: Op) -> Origin | None:
        """Return the origin of the earliest absorbed Inf that has affected what `op` reads."""
        if not self._alternatives:
            return None
        origins = []
        for tensor in op.tensors:
            alternative = self._alternative_of(floats(tensor))
            if alternative:
                origins.append(alternative.origin)
        return min(origins, key=lambda origin: origin.rank, default=None)

    def zeroed_by(self, values: Tensor) -> Origin | None:
        """Return the origin of an absorbed Inf without which `values` would not all be zero."""
        alternative = self._alternative_of(values)
        if alternative and alongside(values, alternative.differs).any() and not values.any():
            return alternative.origin
        return None

    def rerun(self, op: Op, infinities: dict[int, Tensor]) -> list[Tensor]:
        """Return the alternative outputs of `op`, or an empty list if they cannot be had.

        `infinities` marks, for inputs by index, further Inf elements that are to be finite.
        """

        def change(index: int, copy: Tensor) -> None:
            values = floats(op.tensors[index])
            alternative = self._alternative_of(values)
            if values is not None and alternative:
                differs = alongside(values, alternative.differs)
                others = alongside(values, alternative.values)
                for piece, marked, other in pieces(copy, differs, others):
                    piece.copy_(torch.where(marked, other, piece))
            if index in infinities:
                for piece, marked in pieces(copy, infinities[index]):
                    large = piece.sign() * (torch.finfo(copy.dtype).max / _HEADROOM)
                    piece.copy_(torch.where(marked, large, piece))

        changed = set(infinities)
        for index, tensor in enumerate(op.tensors):
            if self._alternative_of(floats(tensor)):
                changed.add(index)
        if op.can_rerun() and op.is_repeatable():
            with contextlib.suppress(RuntimeError):  # the op may refuse the changed values
                return op.rerun(change, changed)
        return []

    def write(self, values: Tensor, other: Tensor | None, origin: Origin) -> None:
        """Note that `values`, just written, would have been `other`; None if that is not known."""
        alternative = self._alternative_of(values)
        differs = differing_elements(values, other)
        if other is None or differs is None:
            if alternative:  # whatever it said of these elements has been overwritten
                alongside(values, alternative.differs).zero_()
            return

        if alternative is None:
            length = storage_length(values)
            with torch.inference_mode(mode=False):
                nowhere = values.new_zeros(length, dtype=torch.bool)
                alternative = _Alternative(nowhere, values.new_zeros(length), origin)
            self._alternatives[values.untyped_storage()] = alternative
        alongside(values, alternative.differs).copy_(differs)
        alongside(values, alternative.values).copy_(other)

    def _alternative_of(self, values: Tensor | None) -> _Alternative | None:
        if values is None:
            return None
        storage = values.untyped_storage()
        alternative = self._alternatives.get(storage)
        if alternative is None:
            return None
        # The storage may since have been resized, or be viewed as another dtype.
        kept = alternative.values
        if kept.dtype != values.dtype or kept.nbytes != storage.nbytes():
            return None
        return alternative


def differing_elements(values: Tensor, other: Tensor | None) -> Tensor | None:
    """Mark the elements that are finite in both and unequal, if there are any."""
    if other is None or values.dtype not in REDUCIBLE:
        return None
    differs = values != other
    for marks, piece, other_piece in pieces(differs, values, other):
        marks &= piece.isfinite() & other_piece.isfinite()
    return differs if differs.any() else None
