"""`Loop`: something that a program repeats."""

import dataclasses
import enum


class Evidence(enum.IntEnum):
    """Why a loop is taken for the training loop, from the weakest reason to the strongest."""

    CALL = 1  # of a model or a compiled function
    GRADIENT = 2
    OPTIMIZER = 3
    TRAINER = 4
    MARK = 5  # the program's own StepTraceContext


@dataclasses.dataclass(eq=False)
class Loop:
    """A loop, and how many of its steps are done."""

    name: str  # of its steps in the trace
    description: str  # completes "a step here is ..."
    framework: str | None  # the one to record, or None for all that are imported
    evidence: Evidence
    size: int = 0  # of the state that it works on, which decides between equal evidence
    done: int = 0
    # The window numbers the boundaries of all loops, and keeps these two in those numbers.
    last_boundary: int = 0
    longest_gap: int = 0

    @property
    def priority(self) -> tuple[int, int]:
        """Of two loops, the one with the higher priority is recorded."""
        return self.evidence, self.size
