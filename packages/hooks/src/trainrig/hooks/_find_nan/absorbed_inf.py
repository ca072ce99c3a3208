"""Follows an Inf that has turned finite, as in `1 / inf`, and may yet cause a fault, as `log(0)`.

Each op downstream also runs on what its inputs would hold had the Inf been a large finite number.
A later fault goes to the Inf only if that second run is wholly free of it.
"""

import contextlib
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.values import REDUCIBLE, floats
from .ops import Op
from .origins import Origin, alongside

_HEADROOM = 16  # keeps the reciprocal of the stand-in a normal number


class _Echo(NamedTuple):
    """For one storage: which elements would differ, what they would be, and whose doing it is."""

    differs: Tensor
    values: Tensor
    origin: Origin


class Echoes:
    def __init__(self) -> None:
        self._echoes: weakref.WeakKeyDictionary[torch.UntypedStorage, _Echo]
        self._echoes = weakref.WeakKeyDictionary()

    def _of(self, values: Tensor | None) -> _Echo | None:
        echo = None if values is None else self._echoes.get(values.untyped_storage())
        if values is None or echo is None or echo.values.dtype != values.dtype:
            return None
        return echo if echo.values.nbytes == values.untyped_storage().nbytes() else None

    def origin(self, op: Op) -> Origin | None:
        """Return the earliest Inf that has left its mark on what `op` reads."""
        found = (self._of(floats(tensor)) for tensor in op.tensors) if self._echoes else ()
        origins = [echo.origin for echo in found if echo]
        return min(origins, key=lambda origin: origin.rank, default=None)

    def rerun(self, op: Op, infinities: dict[int, Tensor]) -> list[Tensor]:
        """Return what `op` would give without echoes, and with these Inf elements finite."""

        def change(index: int, copy: Tensor) -> None:
            if (values := floats(op.tensors[index])) is not None and (echo := self._of(values)):
                differs, other = (alongside(values, flat) for flat in (echo.differs, echo.values))
                copy.copy_(torch.where(differs, other, copy))
            if index in infinities:
                large = copy.sign() * (torch.finfo(copy.dtype).max / _HEADROOM)
                copy.copy_(torch.where(infinities[index], large, copy))

        if op.can_rerun() and op.is_repeatable():
            with contextlib.suppress(RuntimeError):  # the op may refuse the changed values
                return op.rerun(change)
        return []

    def write(self, values: Tensor, other: Tensor | None, origin: Origin) -> None:
        """Note that `values`, just written, would have been `other`; None if that is not known."""
        echo, differs = self._of(values), difference(values, other)
        if other is None or differs is None:
            if echo:
                alongside(values, echo.differs).fill_(False)
            return
        if echo is None:
            size = values.untyped_storage().nbytes() // values.element_size()
            with torch.inference_mode(False):
                echo = _Echo(
                    values.new_zeros(size, dtype=torch.bool), values.new_zeros(size), origin
                )
            self._echoes[values.untyped_storage()] = echo
        alongside(values, echo.differs).copy_(differs)
        alongside(values, echo.values).copy_(other)


def difference(values: Tensor, other: Tensor | None) -> Tensor | None:
    """Mark the elements that are finite in both and unequal, if there are any."""
    if other is None or values.dtype not in REDUCIBLE:
        return None
    differs = values.isfinite() & other.isfinite() & (values != other)
    return differs if differs.any() else None
