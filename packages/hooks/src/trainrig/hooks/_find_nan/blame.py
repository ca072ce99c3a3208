"""Which input made each non-finite output element of an op, found by running it again.

Asking the op itself needs no table of how each of torch's two thousand ops moves elements.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._core.values import non_finite

# Runs the op on copies of its inputs, after `change(index, values)` has been applied to each.
Rerun = Callable[[Callable[[int, Tensor], object]], list[Tensor]]

OWN = -1  # the op made the value itself
JOINT = -2  # no origin is enough alone, as when two masks together cover a row
_MOST_ORIGINS = 6  # each costs a run; those beyond it count as JOINT
_HARMLESS = (0.5, 2.0)  # every op's domain holds one of them


def blame(
    rerun: Rerun,
    bad: list[Tensor],
    inputs: dict[int, Tensor],
    origins: Sequence[int],
    masks: set[int],
) -> list[Tensor]:
    """Return, for each output, the origin of each element: 0 if finite, OWN, JOINT or its number.

    `bad` marks the outputs' non-finite elements. `inputs` holds, by input index, the origin of each
    element. `origins` lists them, the most suspect first, and `masks` are those written on purpose.
    """

    def bad_with(origin: int, fill: float = _HARMLESS[0], *, blank: bool = False) -> list[Tensor]:
        """Keep the values of one origin; heal the other bad ones, or with `blank` all others."""

        def change(index: int, values: Tensor) -> None:
            if (ids := inputs.get(index)) is not None:
                kept = (ids == origin) & (ids != 0)
                healed = ~kept if blank else (ids != 0) & ~kept
                values.copy_(torch.where(healed, fill, values))
            elif blank:
                values.fill_(fill)

        outputs = rerun(change)
        if [output.shape for output in outputs] != [mask.shape for mask in bad]:
            raise RuntimeError("the shape of the result depends on the values")
        return [non_finite(output) for output in outputs]

    own = [a & b for a, b in zip(bad, bad_with(0), strict=True)]
    has_own = any(mask.any() for mask in own)
    rest = origins[0] if len(origins) == 1 else JOINT
    result = [torch.where(o, OWN, b * rest).int() for o, b in zip(own, bad, strict=True)]
    for origin in reversed(origins[:_MOST_ORIGINS]):
        if len(origins) > 1:
            for ids, alone, b, o in zip(result, bad_with(origin), bad, own, strict=True):
                ids.masked_fill_(alone & b & ~o, origin)
        if has_own and origin not in masks:
            # An element that would have been bad anyway still goes to an earlier fault that
            # reaches it. Blanking the finite inputs takes the op's own fault out of the picture.
            for fill in _HARMLESS:
                runs = bad_with(origin, fill, blank=True), bad_with(0, fill, blank=True)
                for ids, o, reached, always in zip(result, own, *runs, strict=True):
                    ids.masked_fill_(o & reached & ~always, origin)
    return result
