"""A diagnosis."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Finding:
    """One reason why the run is slow, or why the trace cannot be trusted.

    Attributes:
        kind: One of "recompile", "input_stall", "host_sync", "launch_bound",
            "exposed_communication", "straggler", "memory_growth", "out_of_memory" and
            "truncated_trace".
        message: A sentence that states the evidence.
        advice: What to do about it.
        cost_us: The time lost over the whole trace, in microseconds. It is 0 for the last three
            kinds.
        evidence: The message's figures, under keys that depend on `kind`.
    """

    kind: str
    message: str
    advice: str
    cost_us: float
    evidence: dict[str, Any]
