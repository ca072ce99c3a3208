"""Breaks near ties as the reference did, so that a router is not blamed for rounding.

A choice such as `topk` turns an error in the last bit into another expert, and so into an error of
any size. A choice between scores that are further apart is left alone, and shows as an error.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from .._core import torch_private

Choices = dict[tuple[str, torch.Size, int], Tensor]  # by op, shape of the scores, and count
_OPS = frozenset({"topk", "sort", "argmax", "argmin", "max", "min"})
_TIE = 8  # in epsilons of the row's largest score; a softmax magnifies the rounding of its logits
_MASK = 9e3  # scores of this size are masks, such as -1e9 or bfloat16's -1e4, and set no scale


class Chooser(torch_private.TorchDispatchMode):
    """Keeps the indices that a pass chooses in `made`, and follows `wanted` in near ties."""

    supports_higher_order_operators = True

    def __init__(self, wanted: Choices, epsilon: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.made: Choices = {}
        self._wanted, self._epsilon = wanted, epsilon
        self._counts: Counter[tuple[str, torch.Size]] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (name := torch_private.op_name(func)) not in _OPS or types:
            return result
        names = [argument for argument, _ in torch_private.op_arguments(func)]
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        scores, dim = args[0], given.get("dim", -1 if name in ("topk", "sort") else None)
        if dim is None or not (scores.is_floating_point() and scores.dim() and scores.numel()):
            return result
        *values, indices = result if isinstance(result, tuple) else (result,)
        key = name, scores.shape, self._counts[name, scores.shape]
        self._counts[key[:2]] += 1
        # These are views, so writing to them changes the result.
        indices, *values = (
            t if t.dim() == scores.dim() else t.unsqueeze(dim) for t in (indices, *values)
        )
        if (wanted := self._wanted.get(key)) is not None and wanted.shape == indices.shape:
            wanted = wanted.to(indices.device)
            tied = self._tied(scores, dim, indices, wanted, ordered=given.get("sorted", True))
            indices.copy_(torch.where(tied, wanted, indices))
            for chosen in values:
                chosen.copy_(scores.gather(dim, indices))
        self.made[key] = indices.clone()
        return result

    def _tied(
        self, scores: Tensor, dim: int, ours: Tensor, theirs: Tensor, *, ordered: bool
    ) -> Tensor:
        """Mark the rows in which their choice scores the same as ours, to within rounding."""
        a, b = (scores.gather(dim, indices).float() for indices in (ours, theirs))
        if not ordered:
            a, b = a.sort(dim).values, b.sort(dim).values
        sizes = scores.abs().float()
        largest = torch.where(sizes < _MASK, sizes, 0).amax(dim, keepdim=True)
        slack = _TIE * self._epsilon * largest.maximum(a.abs().minimum(b.abs()))
        return ((a == b) | ((a - b).abs() <= slack)).all(dim, keepdim=True)
