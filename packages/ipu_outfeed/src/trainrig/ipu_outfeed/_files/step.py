"""One recorded step, as streaming functions and files see it."""

from typing import Any, NamedTuple

# The quantities that have an item for each example of the batch, along their first axis.
PER_EXAMPLE = ("row", "per_sample_loss", "x", "y_true", "y_pred", "sample_weight", "mask")
# The quantity that has a few numbers for each layer.
LAYERS = "layers"


class Step(NamedTuple):
    """What a `Recorder` saw in one step."""

    phase: str
    """`"train"` or `"validation"`."""
    epoch: int | None
    """Counted from 0, as Keras counts it; `None` in an `evaluate` outside `fit`."""
    batch: int
    """The position in the epoch, from 0."""
    number: int
    """The position among all of this recorder's steps of this phase, from 0."""
    values: dict[str, Any]
    """The recorded quantities by name, as NumPy arrays or nests of them."""
