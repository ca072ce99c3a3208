"""What `find_nan` returns."""

import linecache
from dataclasses import dataclass
from pathlib import Path

from .._core.patterns import label
from .locations import Phase
from .origins import Origin


@dataclass(frozen=True)
class Link:
    """An op that made `value`: "Inf", "-Inf", "NaN", or the number that an Inf turned into."""

    value: str
    op: str
    module: str | None
    phase: Phase
    filename: str
    lineno: int
    note: str

    def __str__(self) -> str:
        where = "outside the model" if self.module is None else f"in {label(self.module)}"
        lines = [
            f"{self.value} from {self.op} {where} ({self.phase}), "
            f"{_short(self.filename)}:{self.lineno}",
            linecache.getline(self.filename, self.lineno).strip(),
            self.note,
        ]
        return "\n    ".join(filter(None, lines))


@dataclass(frozen=True, repr=False)
class Finding:
    """The root of a failure, the `chain` from it to the NaN, and where that `reached`."""

    module: str | None
    op: str
    phase: Phase
    filename: str
    lineno: int
    chain: tuple[Link, ...]
    reached: str

    def __repr__(self) -> str:
        return "\n-> ".join([*map(str, self.chain), f"reached {self.reached}"])


def _short(filename: str) -> str:
    path = Path(filename)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else filename


def finding_from(origin: Origin, reached: str) -> Finding:
    chain = []
    for step in origin.chain:
        at = step.place
        note = ": ".join(filter(None, [at.detail, step.note]))
        chain.append(Link(step.value, at.op, at.module, at.phase, at.filename, at.lineno, note))
    root = chain[0]
    return Finding(
        root.module, root.op, root.phase, root.filename, root.lineno, tuple(chain), reached
    )
