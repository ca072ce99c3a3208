"""One recorded step, as streaming functions and files see it."""

from typing import Any, NamedTuple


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
