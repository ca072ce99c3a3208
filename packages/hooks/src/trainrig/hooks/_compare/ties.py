"""Breaks near ties as the reference did, so that a router is not blamed for rounding.

Say two experts score 0.3001 and 0.3002. In bfloat16 those are equal, `topk` may pick the other
expert, and an error in the last bit becomes one of any size. So such a choice is overruled. A
choice between scores that are further apart is left alone, and shows as an error.
"""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import torch_private
from .._core.operators import arguments_by_name

# The ops that choose, each with the dimension that it uses if given none. With None, it then
# reduces the whole tensor, which is no choice among a row's scores.
_DEFAULT_DIMS = {"topk": -1, "sort": -1, "argmax": None, "argmin": None, "max": None, "min": None}

# Scores tie within this many epsilons of the row's largest. It is more than one because a softmax
# magnifies the rounding of its logits.
_TIE_EPSILONS = 8
# Scores of this size are masks, such as -1e9 or bfloat16's -1e4, and do not count as the largest.
_MASK_SIZE = 9e3


class ChoiceId(NamedTuple):
    """Identifies a choice across passes: the `number`-th of this op on scores of this shape."""

    op: str
    shape: torch.Size
    number: int


class TieBreaker:
    """Keeps the indices that a pass chooses in `choices`. In near ties it uses `follow`'s."""

    def __init__(self, follow: dict[ChoiceId, Tensor], epsilon: float) -> None:
        self.choices: dict[ChoiceId, Tensor] = {}
        self._follow = follow
        self._epsilon = epsilon
        self._counts: Counter[tuple[str, torch.Size]] = Counter()

    def run_op(self, op: Any, subclasses: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run any op of the pass, and amend its result if it is a choice."""
        result = op(*args, **kwargs)
        name = torch_private.op_name(op)
        if name not in _DEFAULT_DIMS or subclasses:
            return result
        given = arguments_by_name(op, args, kwargs)
        scores, dim = args[0], given.get("dim", _DEFAULT_DIMS[name])
        if dim is None or not (scores.is_floating_point() and scores.dim() and scores.numel()):
            return result

        choice = ChoiceId(name, scores.shape, self._counts[name, scores.shape])
        self._counts[name, scores.shape] += 1
        values, indices = _views_of_result(result, scores, dim)
        theirs = self._follow.get(choice)
        if theirs is not None and theirs.shape == indices.shape:
            theirs = theirs.to(indices.device)
            tied = self._tied(scores, dim, indices, theirs, ordered=given.get("sorted", True))
            indices.copy_(torch.where(tied, theirs, indices))
            if values is not None:
                values.copy_(scores.gather(dim, indices))
        self.choices[choice] = indices.clone()
        return result

    def _tied(
        self, scores: Tensor, dim: int, ours: Tensor, theirs: Tensor, *, ordered: bool
    ) -> Tensor:
        """Mark the rows in which their choice scores the same as ours, to within rounding."""
        our_scores = scores.gather(dim, ours).float()
        their_scores = scores.gather(dim, theirs).float()
        if not ordered:
            our_scores = our_scores.sort(dim).values
            their_scores = their_scores.sort(dim).values

        sizes = scores.abs().float()
        largest_unmasked = torch.where(sizes < _MASK_SIZE, sizes, 0).amax(dim, keepdim=True)
        # If both chosen scores are larger still, they are rounded at their own size.
        scale = largest_unmasked.maximum(our_scores.abs().minimum(their_scores.abs()))
        near = (our_scores - their_scores).abs() <= _TIE_EPSILONS * self._epsilon * scale
        equal = our_scores == their_scores  # for two -Inf, whose difference is NaN
        return (equal | near).all(dim, keepdim=True)


def _views_of_result(result: Any, scores: Tensor, dim: int) -> tuple[Tensor | None, Tensor]:
    """Return the chosen values, if the op gives them, and their indices, with `dim` kept.

    These are views, so writing to them changes the op's result.
    """

    def with_dim(tensor: Tensor) -> Tensor:
        return tensor if tensor.dim() == scores.dim() else tensor.unsqueeze(dim)

    if not isinstance(result, tuple):
        return None, with_dim(result)
    values, indices = result
    return with_dim(values), with_dim(indices)
