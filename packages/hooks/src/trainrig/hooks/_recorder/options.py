"""The recorder's options, checked once."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

OnFault = Literal["raise", "skip"]


@dataclass(frozen=True)
class Options:
    """See `FlightRecorder`."""

    on_fault: OnFault
    snapshot_every: int | None
    group: Any

    def __post_init__(self) -> None:
        if self.on_fault not in get_args(OnFault):
            raise ValueError(f"expected on_fault='raise' or 'skip', got {self.on_fault!r}")
        every = self.snapshot_every
        if every is not None and (type(every) is not int or every < 1):
            raise ValueError(
                f"expected a number of updates from 1 up, or None, as snapshot_every; got {every!r}"
            )

    @property
    def raises(self) -> bool:
        """Whether a non-finite step ends the run."""
        return self.on_fault == "raise"
