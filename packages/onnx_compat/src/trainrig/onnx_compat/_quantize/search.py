"""Finds the layers that lose too much precision, with few trials.

A **loss** is how far a file is from the model, as a share of what is allowed, so up to 1 passes.
The errors of different layers are nearly independent, so their losses add up.
"""

import math
from collections.abc import Callable, Iterator, Sequence

# After a choice has failed, the next one aims this much lower.
_STEP = 0.7
# One half's loss is the rest of the whole's, unless it is so small a rest that it may be anything.
_MOST_TO_SUBTRACT = 0.7


def choices(
    layers: Sequence[str], loss_of: Callable[[Sequence[str]], float]
) -> Iterator[list[str]]:
    """Yield ever smaller sets of layers to reduce, for as long as the caller asks for another.

    `loss_of` measures a file in which only the given layers are reduced. The worst group is halved
    until it is one layer, which then stays in float. So a few bad layers among hundreds take a few
    dozen trials.

    >>> losses = {"a": 0.1, "b": 7.0, "c": 0.2}
    >>> list(choices("abc", lambda group: sum(map(losses.get, group))))
    [['a', 'b', 'c'], ['a', 'c'], ['a']]
    """
    if not layers:
        return
    yield list(layers)

    groups = {tuple(layers): loss_of(layers)}
    target = min(1.0, _STEP * groups[tuple(layers)])
    while groups:
        # By the loss for each layer, or a large group would be split though all of it is fine.
        worst = max(groups, key=lambda group: groups[group] / len(group) ** 0.5)
        total = groups.pop(worst)
        if len(worst) > 1:
            first, second = worst[: len(worst) // 2], worst[len(worst) // 2 :]
            groups[first] = loss_of(first)
            is_rest_known = groups[first] < _MOST_TO_SUBTRACT * total < math.inf
            groups[second] = total - groups[first] if is_rest_known else loss_of(second)
        elif groups and sum(groups.values()) <= target:
            remaining = {layer for group in groups for layer in group}
            yield [layer for layer in layers if layer in remaining]
            target = _STEP * sum(groups.values())
