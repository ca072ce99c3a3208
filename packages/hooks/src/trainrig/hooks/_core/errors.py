"""The error that every tool raises when a run meets NaN or Inf."""

from typing import Any

from .stack import Phase


class NonFiniteError(FloatingPointError):
    """A run met NaN or Inf.

    `module` is the module at fault, or None if the cause lies outside the model. `rank` is None
    unless the run is distributed. `step` counts from 0, and is None if it is not known. `incident`
    is a flight recorder's record of what happened, and None from a watch.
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
