"""Follows the choices that were made from bad values, which are finite and mean nothing.

The `argmax` of NaN logits is token 0, and `nan > 0.5` is False. No bad value is left to follow, so
the memory of the result is marked, and so is that of everything computed from it.

Two things are no such *decision*. One is a test for bad values, such as `isnan`. The other is a
comparison that serves to mask them away, as in `depth[depth > 0]`.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.nested import tensors
from .elements import NAN, all_finite
from .ops import Op, floats_in
from .origins import Origin, Suspicion
from .storages import storages_of

_TESTS = ("isnan", "isinf", "isposinf", "isneginf", "eq", "ne", "isin", "equal", "allclose")
# An Inf gives the right answer in these, as it would if it were only large.
_SAFE_FOR_INF = ("gt", "ge", "lt", "le", "argmin", "min", "bucketize", "searchsorted")
# These return the chosen values beside their indices.
_CHOICES = ("max", "min", "topk", "sort", "kthvalue", "median", "mode")
_MASKINGS = ("where", "masked_fill", "masked_select", "index", "index_put")


class Decision(NamedTuple):
    """An op that made indices, integers or flags of the bad values of `origin`."""

    op_name: str
    origin: Origin


class Decisions:
    """The decisions of a step, and the memory that each has affected."""

    def __init__(self) -> None:
        self._all: list[Decision] = []
        self._maskings: set[Decision] = set()  # which stands for any repeat of the comparison too
        self._by_storage: weakref.WeakKeyDictionary[torch.UntypedStorage, Decision]
        self._by_storage = weakref.WeakKeyDictionary()

    def add(self, op: Op, result: Any, origins: list[Origin], *, reads_new_memory: bool) -> None:
        """Note an op that has made something other than floats, if its `origins` spoil that."""
        name = op.name.rstrip("_")
        # Such as `zeros_like`, these look at nothing but the shape.
        if name in _TESTS or name.endswith("_like") or name.startswith("new_"):
            return
        # An Inf that the step was given and uses as it is, as a bound or a limit, is meant.
        inf_counts = reads_new_memory and name not in _SAFE_FOR_INF
        for origin in origins:
            is_fault = origin.suspicion in (Suspicion.FAULT, Suspicion.SHARED_MASK)
            if is_fault and (origin.value == NAN or (inf_counts and origin.is_computed_inf)):
                spoiled = [tensor for tensor in tensors(result) if not tensor.is_floating_point()]
                decision = Decision(name, origin)
                # Pooling, dropout and attention return integers that only their backward reads.
                if len(spoiled) == len(tensors(result)) or name in _CHOICES:
                    self._all.append(decision)
                self._mark(spoiled, decision)
                return

    def follow(self, op: Op, result: Any) -> None:
        """Pass the marks of an op's inputs on to what it wrote."""
        decision = self.affecting(op.tensors)
        if decision is None:
            return
        if op.name.rstrip("_") in _MASKINGS:
            masks = [tensor for tensor in op.tensors if tensor.dtype == torch.bool]
            behind_mask = self.affecting(masks)
            if behind_mask and _any_bad(op.inputs()) and not _any_bad(tensors(result)):
                self._maskings.add(behind_mask)
        self._mark([*op.targets, *tensors(result)], decision)

    def affecting(self, found: list[Tensor]) -> Decision | None:
        """Return a decision on which one of these tensors depends."""
        if self._by_storage:
            for decision in map(self._by_storage.get, storages_of(found)):
                if decision and decision not in self._maskings:
                    return decision
        return None

    def first(self) -> Decision | None:
        """Return the step's first decision, whatever became of it."""
        return next((decision for decision in self._all if decision not in self._maskings), None)

    def _mark(self, found: list[Tensor], decision: Decision) -> None:
        for storage in storages_of(found):
            earlier = self._by_storage.get(storage)
            if earlier is None or earlier in self._maskings:
                self._by_storage[storage] = decision


def _any_bad(found: list[Tensor]) -> bool:
    return not all(map(all_finite, floats_in(found)))
