"""What `find_nan` knows of attention masks.

A mask puts -Inf among the scores, and a softmax turns that into 0. It does harm only where it
covers a whole row, which the softmax turns into NaN.
"""

import torch
from torch import Tensor

from .elements import MINUS_INF
from .locations import Location
from .origins import Origin


def is_causal(origin: Origin, input_ids: dict[int, Tensor]) -> bool:
    """Tell a causal or windowed mask, which lets each position see itself and so empties no row.

    With left padding, the first row is covered by the causal mask and the padding mask together.
    The padding mask is the one that hides the diagonal, and so the one to blame.
    """
    if origin.value != MINUS_INF:
        return False
    for ids in input_ids.values():
        masked = torch.atleast_2d(ids == origin.number)
        queries, keys = masked.shape[-2:]
        # With a cache there are more keys than queries, and the queries are the last positions. In
        # other shapes there is no diagonal to go by, and any masked element rules it out.
        if 1 < queries <= keys:
            masked = masked.diagonal(keys - queries, -2, -1)
        if masked.any():
            return False
    return True


def empties_row(location: Location, parent: Origin) -> bool:
    """Tell whether the op at `location` made NaN of the parent's values by a fully masked row."""
    return parent.value == MINUS_INF and "softmax" in location.op and location.phase == "forward"
