"""A diagnosis, and the way that times and names are written in one."""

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


def time_text(us: float) -> str:
    """Write microseconds to three figures.

    >>> time_text(0.5), time_text(999.9), time_text(41_260), time_text(1.5e9)
    ('0.5 us', '1 ms', '41.3 ms', '1500 s')
    """
    for unit, size in (("us", 1), ("ms", 1e3)):
        if abs(us) / size < 999.5:
            return f"{us / size:.3g} {unit}"
    return f"{us / 1e6:.3g} s" if abs(us) < 999.5e6 else f"{us / 1e6:.0f} s"


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot steer a terminal or hide text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."
