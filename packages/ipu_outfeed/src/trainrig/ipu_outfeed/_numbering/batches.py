"""The size of a batch, or of a whole data set that is held in arrays."""

from typing import Any

from .._keras import support


def count_examples(x: Any) -> int:
    """Return the length that all the arrays of a nest have along their first axis."""
    counts = set()
    for leaf in support.load().tree.flatten(x):
        if leaf is None:
            continue
        if not len(getattr(leaf, "shape", ())):
            raise TypeError(
                "expected arrays with an axis of examples, a tf.data.Dataset, a PyDataset, or a "
                f"torch DataLoader or Dataset, but found {type(leaf).__name__}; for a list of "
                "examples, pass numpy.array(x)"
            )
        counts.add(leaf.shape[0])
    if len(counts) != 1 or None in counts:
        raise ValueError(f"the inputs must have one known number of examples, got {list(counts)}")
    return int(counts.pop())
