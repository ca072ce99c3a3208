"""Which rows of a batch are at fault. A row is an index into the first dimension of its tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..._core.nested import contains, map_tensors, tensors
from ..._core.values import widened

# Each row costs a binary search of replays.
MOST_SEARCHED_ROWS = 8


def rows_with_bad_values(batch: Any) -> tuple[int, ...] | None:
    """Return the rows with NaN or Inf, or None. A -Inf may be a mask, so it is the last resort."""
    if _is_packed(batch):
        return None
    found = [t for t in tensors(batch) if t.is_floating_point() and _has_rows(t) and t.numel()]
    for is_bad in (lambda t: t.isnan() | t.isposinf(), torch.isneginf):
        rows: set[int] = set()
        for tensor in found:
            bad = is_bad(widened(tensor)).reshape(len(tensor), -1).any(1)
            rows.update(bad.nonzero().flatten().tolist())
        if rows:
            return tuple(sorted(rows))
    return None


def row_count(batch: Any) -> int | None:
    """Return the length that all the batch's tensors share, or None if they differ."""
    found = [tensor for tensor in tensors(batch) if tensor.is_nested or tensor.ndim]
    if _is_packed(batch) or not all(map(_has_rows, found)):
        return None
    lengths = {len(tensor) for tensor in found}
    return lengths.pop() if len(lengths) == 1 else None


def with_only(batch: Any, kept: list[int]) -> Any:
    """Overwrite every other row with one of `kept`.

    The shapes stay, so that nothing compiles again. The kept rows keep their places too, and with
    them their dropout masks.
    """
    kept_rows = set(kept)

    def overwritten(tensor: Tensor) -> Tensor:
        if not tensor.ndim:
            return tensor
        source = [row if row in kept_rows else kept[row % len(kept)] for row in range(len(tensor))]
        values = torch.empty_like(tensor).copy_(tensor.detach()[source])
        return values.requires_grad_(tensor.requires_grad)

    return map_tensors(overwritten, batch)


def search_rows(
    count: int, fails: Callable[[list[int]], bool], most: int = MOST_SEARCHED_ROWS
) -> tuple[int, ...] | None:
    """Return rows that each fail alone and without which the batch is healthy, or else None.

    `fails(rows)` tells whether the step fails with only those rows.

    >>> search_rows(100, lambda rows: 7 in rows or 61 in rows)
    (7, 61)
    """
    remaining = list(range(count))
    if all(fails([row]) for row in sorted({0, count // 2, count - 1})):
        return None  # the data hardly matters
    found: list[int] = []
    while remaining and len(found) < most:
        suspects = remaining
        while len(suspects) > 1:
            half = len(suspects) // 2
            suspects = suspects[:half] if fails(suspects[:half]) else suspects[half:]
        if not fails(suspects):
            return None  # it takes several rows together
        found.append(suspects[0])
        remaining = [row for row in remaining if row != suspects[0]]
        if remaining and not fails(remaining):
            return tuple(sorted(found))
    return None


def _is_packed(batch: Any) -> bool:
    """The first dimension of a packed sequence counts tokens, and not examples."""
    return contains(batch, PackedSequence)


def _has_rows(tensor: Tensor) -> bool:
    return not tensor.is_nested and tensor.layout is torch.strided and tensor.ndim > 0
