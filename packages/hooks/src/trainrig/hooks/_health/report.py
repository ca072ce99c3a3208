"""`Health`: how well one step's values would fit a narrower float type."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._core.patterns import label
from .._core.values import dtype_name
from .histogram import bin_floors
from .scaling import SCALINGS, Scaling

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FP8_DTYPES = torch.float8_e4m3fn, torch.float8_e5m2
_DTYPES = torch.float16, torch.bfloat16, *_FP8_DTYPES

ACTIVATION = "activation"
GRADIENT = "gradient"
WEIGHT_GRADIENT = "weight_gradient"
WEIGHT = "weight"
KINDS = ACTIVATION, GRADIENT, WEIGHT_GRADIENT, WEIGHT

_SMALLEST_SHARE_SHOWN = 0.001
_COLUMN_WIDTH = 16


def check_format(dtype: torch.dtype, scaling: Scaling | None) -> None:
    """Raise a ValueError unless `Health` can judge this dtype with this scaling."""
    if dtype not in _DTYPES:
        raise ValueError(f"expected one of {', '.join(map(str, _DTYPES))}, got {dtype!r}")
    if scaling is None:
        return
    if scaling not in SCALINGS:
        expected = ", ".join(map(repr, SCALINGS))
        raise ValueError(f"expected None or one of {expected} as the scaling, got {scaling!r}")
    if dtype not in _FP8_DTYPES:
        raise ValueError(
            f"scaling is for {' and '.join(map(str, _FP8_DTYPES))}, got {dtype}; "
            "for 16 bits, leave it out and read loss_scale"
        )


class Health:
    """What a cast would do to the values of one step. Printing it gives a table.

    Attributes:
        records: A dict for each `module` and `kind`, which is `"weight"`, `"activation"`,
            `"gradient"` or `"weight_gradient"`. It has the `count` of values, and the shares of
            them that `overflow`, `flush` to zero, are `zero` or are `non_finite` already. A cast
            that saturates counts as an overflow.
        loss_scale: The smallest power of two, from 1 up, that lifts every gradient into the normal
            range, lowered until the largest fits with room to spare. It comes on top of any scale
            that the step used. It is `None` without gradients, or with a `scaling`.
        step: Which call of the model was sampled, from 1.
        dtype: The type that was asked about.
        scaling: The scaling that was asked about, or `None`.
    """

    dtype: torch.dtype
    step: int
    scaling: Scaling | None = None  # the default serves pickles of release 0.1.0

    def __init__(
        self,
        counts: dict[tuple[str, str], Tensor],
        dtype: torch.dtype,
        step: int,
        scaling: Scaling | None = None,
    ) -> None:
        self.dtype = dtype
        self.step = step
        self.scaling = scaling
        self._counts = counts  # a histogram for each module name and kind
        self.records: list[dict[str, Any]] = _records(counts, dtype)

        floors = bin_floors()
        gradient_bins = torch.zeros_like(floors, dtype=torch.int64)
        for (_, kind), bins in counts.items():
            if kind in (GRADIENT, WEIGHT_GRADIENT) and scaling is None:
                gradient_bins += bins
        self.loss_scale = _loss_scale(floors[gradient_bins > 0], dtype)

        # The share of the gradients that would flush even with that scale.
        flushed = _flushes(floors * (self.loss_scale or 1), dtype)
        self._still_flushed = int(gradient_bins[flushed].sum()) / max(1, int(gradient_bins.sum()))

    def __repr__(self) -> str:
        lines = [f"Step {self.step} in {self._format_name()}", *_table(self.records)]
        bad = [label(record["module"]) for record in self.records if record["non_finite"]]
        if bad:
            lines.append(f"{len(set(bad))} modules had Inf or NaN already, such as {bad[0]}.")
        if self.loss_scale is not None:
            lines.append(
                f"Loss scale 2**{math.log2(self.loss_scale):.0f} fits: no gradient overflows, "
                f"and the share that flushes is {_percent(self._still_flushed)}."
            )
        return "\n".join(lines)

    def plot(self) -> "Figure":
        """Return a heat map of exponents by layer, with the limits of `dtype` marked.

        It needs the `plot` extra, and raises `ImportError` without it.
        """
        try:
            from .heatmap import heatmap
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                "plotting needs matplotlib; install the extra: pip install 'trainrig-hooks[plot]'"
            ) from error
        title = f"Step {self.step} against the range of {self._format_name()}"
        return heatmap(self._counts, self.dtype, title)

    def _format_name(self) -> str:
        name = dtype_name(self.dtype)
        return f"{name} with {self.scaling} scaling" if self.scaling else name


def _records(counts: dict[tuple[str, str], Tensor], dtype: torch.dtype) -> list[dict[str, Any]]:
    """Return the share of each outcome in each histogram. All of a bin fares as its floor does."""
    floors = bin_floors()
    bins_by_outcome = {
        "overflow": _overflows(floors, dtype),
        "flush": _flushes(floors, dtype),
        "zero": floors == 0,
        "non_finite": ~floors.isfinite(),
    }
    records = []
    for (module, kind), bins in counts.items():
        total = int(bins.sum())
        record: dict[str, Any] = {"module": module, "kind": kind, "count": total}
        for outcome, chosen in bins_by_outcome.items():
            record[outcome] = int(bins[chosen].sum()) / total
        records.append(record)
    return records


def _overflows(magnitudes: Tensor, dtype: torch.dtype) -> Tensor:
    # A cast to float8_e4m3fn saturates: 500 becomes 448, with no Inf to show for it. Half the value
    # is in range and rounds in the same way, to 256, and twice that is over the limit.
    rounded = (magnitudes / 2).float().to(dtype).double() * 2
    fits = rounded <= torch.finfo(dtype).max
    return magnitudes.isfinite() & ~fits


def _flushes(magnitudes: Tensor, dtype: torch.dtype) -> Tensor:
    return (magnitudes > 0) & (magnitudes.float().to(dtype).double() == 0)


def _loss_scale(floors: Tensor, dtype: torch.dtype) -> float | None:
    """Lift the smallest gradient into the normal range, unless the largest forbids it.

    `floors` are those of the bins that hold any gradient.
    """
    floors = floors[floors.isfinite() & (floors > 0)]
    if not len(floors):
        return None
    limits = torch.finfo(dtype)
    needed_power = math.ceil(math.log2(limits.tiny / float(floors.min())))
    # A bin's floor is at least half of any value in it, so this leaves at least some headroom.
    allowed_power = math.floor(math.log2(limits.max / (2 * float(floors.max()))))
    return 2.0 ** min(max(needed_power, 0), allowed_power)


def _table(records: list[dict[str, Any]]) -> list[str]:
    """Return the lines of a table with a row per module, and a pair of columns per kind."""
    rows: dict[str, dict[str, str]] = {}
    for record in records:
        cells = rows.setdefault(record["module"], dict.fromkeys(KINDS, ""))
        cells[record["kind"]] = f"{_percent(record['overflow']):>8} {_percent(record['flush']):>7}"
    width = max(len(label(module)) for module in [*rows, ""])

    def line(heading: str, cells: list[str]) -> str:
        text = f"{heading:<{width}}"
        for cell in cells:
            text += f"  {cell:>{_COLUMN_WIDTH}}"
        return text.rstrip()

    lines = [
        line("", [kind.replace("_", " ") for kind in KINDS]),
        line("module", ["overflow   flush"] * len(KINDS)),
    ]
    for module, cells in rows.items():
        lines.append(line(label(module), list(cells.values())))
    return lines


def _percent(share: float) -> str:
    if share == 0:
        return "0"
    if share < _SMALLEST_SHARE_SHOWN:
        return f"<{_SMALLEST_SHARE_SHOWN:.1%}"
    return f"{share:.1%}"
