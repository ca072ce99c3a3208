"""A diagnosis."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Finding:
    """One reason why the run is slow, or why the trace cannot be trusted.

    `message` states the evidence and `advice` what to do. `cost_us` is the time lost over the
    whole trace, and `evidence` holds the message's figures.
    """

    kind: str
    message: str
    advice: str
    cost_us: float
    evidence: dict[str, Any]
