"""What `find_nan` returns."""

import linecache
from dataclasses import dataclass
from pathlib import Path

from .._core.patterns import label
from .._core.stack import Phase
from .cures import MASKED_ROW
from .origins import Origin


@dataclass(frozen=True)
class Link:
    """One op on the way from the root of a fault to the NaN.

    Its `op`, `module`, `phase`, `filename` and `lineno` mean what those of a `Finding` do.

    Attributes:
        value: What the op made: `"Inf"`, `"-Inf"`, `"NaN"`, or a finite number as text, such as
            the one that an Inf turned into.
        note: Details in words, such as how many values went bad, and from which inputs.
    """

    value: str
    op: str
    module: str | None
    phase: Phase
    filename: str
    lineno: int
    note: str

    def __str__(self) -> str:
        where = "outside the model"
        if self.module is not None:
            where = f"in {label(self.module)}"
        line = f"{_shortened(self.filename)}:{self.lineno}"
        heading = f"{self.value} from {self.op} {where} ({self.phase}), {line}"
        source = linecache.getline(self.filename, self.lineno).strip()  # "" if the file is gone
        return "\n    ".join(filter(None, [heading, source, self.note]))


@dataclass(frozen=True, repr=False)
class Finding:
    """The root of a fault. Printing it gives the chain, with its source lines.

    Attributes:
        module: The innermost module that was running. It is `""` for the model's own code, and
            `None` outside it.
        op: The ATen name, such as `"addmm"` for a linear layer or `"_to_copy"` for a cast, or the
            class of a custom `Function`. For values that no op made it is `"input"`, `"weight"`,
            `"buffer"`, `"optimizer state"`, `"custom kernel"`, `"another thread"` or the name of a
            collective. A recorder adds `"compiled code"` and `"a fused kernel"`, and for finite
            growth `"output"` and `"gradient"`.
        phase: `"data"`, `"forward"`, `"backward"`, `"optimizer"` or `"communication"`. For a
            backward fault, the op, module and line are those of the forward op, or of the op in
            your hook on a gradient.
        filename: The file of the innermost line outside torch and trainrig.
        lineno: The number of that line.
        chain: A `Link` for the root, and for each op that changed the kind of value, as from Inf to
            NaN.
        reached: What the value harmed, in words.
        cure: A suggestion if the cause is a well-known one, and otherwise `None`.
    """

    module: str | None
    op: str
    phase: Phase
    filename: str
    lineno: int
    chain: tuple[Link, ...]
    reached: str
    cure: str | None = None

    def __repr__(self) -> str:
        text = "\n-> ".join([*map(str, self.chain), f"reached {self.reached}"])
        if self.cure is None:
            return text
        return f"{text}\ncure: {self.cure}"


def finding_from(origin: Origin, reached: str) -> Finding:
    """Return the finding for the values of `origin`, which harmed what `reached` describes."""
    chain = tuple(map(_link_from, origin.chain))
    root = chain[0]
    # A mask is meant, however its -Inf was made. The fault is the row that it empties.
    cures = [link.cure for link in origin.chain]
    cure = MASKED_ROW if MASKED_ROW in cures else cures[0]
    return Finding(
        root.module, root.op, root.phase, root.filename, root.lineno, chain, reached, cure
    )


def _link_from(origin: Origin) -> Link:
    at = origin.location
    note = ": ".join(filter(None, [at.detail, origin.note]))
    return Link(origin.value, at.op, at.module, at.phase, at.filename, at.lineno, note)


def _shortened(filename: str) -> str:
    """Return the path from the working folder, if the file is inside it."""
    path = Path(filename)
    if path.is_relative_to(Path.cwd()):
        return str(path.relative_to(Path.cwd()))
    return filename
