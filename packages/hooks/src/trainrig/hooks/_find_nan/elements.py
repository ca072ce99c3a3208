"""Looks at the bad elements of a tensor of any size, in little memory.

`isnan` and its kin make a tensor as large as their input. On a language model's logits, a few of
those would double the step's peak. So large tensors are read in pieces.
"""

from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._core import values as plain
from .._core.values import widened

NAN = "NaN"
INF = "Inf"
MINUS_INF = "-Inf"

# The three kinds of bad value, the worst first, each with the function that marks it.
KINDS: dict[str, Callable[[Tensor], Tensor]] = {
    NAN: torch.isnan,
    INF: torch.isposinf,
    MINUS_INF: torch.isneginf,
}

_PIECE_LENGTH = 2**18


def pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split tensors of one shape alike, into small views that cover them."""
    first = tensors[0]
    if first.numel() <= _PIECE_LENGTH:
        yield tensors
        return
    # Along the greatest stride, so that the elements of a piece lie close together.
    dim = max(range(first.dim()), key=lambda dim: (first.shape[dim] > 1, first.stride(dim)))
    size = max(1, first.shape[dim] * _PIECE_LENGTH // first.numel())
    for parts in zip(*(tensor.split(size, dim) for tensor in tensors), strict=True):
        yield from pieces(*parts)


def all_finite(values: Tensor) -> bool:
    """Tell whether `values`, a result of `floats`, are all finite."""
    if values.is_contiguous() or not plain.is_allocated(values):
        return plain.all_finite(values)
    return all(plain.all_finite(piece) for (piece,) in pieces(values))  # which copies its input


def mark_bad(values: Tensor) -> Tensor:
    """Mark the elements that are NaN or Inf."""
    bad = torch.empty(values.shape, dtype=torch.bool, device=values.device)
    for piece, marks in pieces(values, bad):
        marks.copy_(plain.non_finite(piece))
    return bad


def count_bad(values: Tensor) -> Counter[str]:
    """Return how many elements there are of each kind that occurs."""
    counts: Counter[str] = Counter()
    for (piece,) in pieces(values):
        if not plain.all_finite(piece):
            for kind, mark in KINDS.items():
                counts[kind] += int(mark(widened(piece)).count_nonzero())
    return +counts


def worst_kind(counts: Counter[str]) -> str:
    return next(kind for kind in KINDS if counts[kind])


def kind_of(number: float) -> str:
    """Name a non-finite Python number."""
    if number > 0:
        return INF
    if number < 0:
        return MINUS_INF
    return NAN


def count_marked(values: Tensor, marked: Tensor) -> Counter[str]:
    """Like `count_bad`, for the elements that are `marked`."""
    counts: Counter[str] = Counter()
    for piece, keep in pieces(values, marked):
        counts += count_bad(torch.where(keep, widened(piece), 0))
    return counts


def first_bad_index(values: Tensor, marked: Tensor | None = None) -> tuple[int, ...]:
    """Return the index of the first element that is `marked`; by default, that is NaN or Inf."""
    rest = values if marked is None else marked
    index = []
    while rest.dim():
        low, high = 0, len(rest)
        while high - low > 1:
            middle = (low + high) // 2
            half = rest[low:middle]
            if not all_finite(half) if marked is None else half.any():
                high = middle
            else:
                low = middle
        index.append(low)
        rest = rest[low]
    return tuple(index)


def value_range(values: Tensor) -> tuple[float, float]:
    """Return the least and the greatest of `values`; NaN for both if any is NaN."""
    ends = [torch.stack(torch.aminmax(widened(piece))) for (piece,) in pieces(values)]
    low, high = torch.aminmax(torch.cat(ends))
    return float(low), float(high)
