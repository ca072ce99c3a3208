"""The error that every tool raises when a run meets NaN or Inf."""

from typing import Any

from .stack import Phase


class NonFiniteError(FloatingPointError):
    """A run met NaN or Inf. `FlightRecorder` and `Watch.check` raise it.

    Attributes:
        module: The module at fault. It is `""` for the model's own code, and `None` outside it.
        phase: `"data"`, `"forward"`, `"backward"`, `"optimizer"` or `"communication"`.
        rank: The rank at fault. It is `None` in a run with one process, and for a recorder's fault
            that is no one rank's.
        step: The step, from 0, or `None` if it is not known.
        incident: The recorder's `Incident`, or `None` from a watch.
    """

    module: str | None
    phase: Phase
    rank: int | None
    step: int | None
    incident: Any

    def __init__(
        self,
        message: str,
        module: str | None,
        phase: Phase,
        rank: int | None = None,
        *,
        step: int | None = None,
        incident: Any = None,
    ) -> None:
        # Unpickling calls us with these again, and then restores all attributes.
        super().__init__(message, module, phase, rank)
        self.module = module
        self.phase = phase
        self.rank = rank
        self.step = step
        self.incident = incident

    def __str__(self) -> str:
        return str(self.args[0])


NonFiniteError.__module__ = "trainrig.hooks"
