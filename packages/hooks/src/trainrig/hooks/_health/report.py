"""How well one step's values would fit a narrower float type."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._core.patterns import label
from .histogram import bin_floors

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DTYPES = torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2
KINDS = ACTIVATION, GRADIENT, WEIGHT_GRADIENT = "activation", "gradient", "weight_gradient"


def _overflows(magnitudes: Tensor, dtype: torch.dtype) -> Tensor:
    # Rounding half the value shows an overflow even where the cast saturates, as e4m3fn's does.
    doubled = (magnitudes / 2).float().to(dtype).double() * 2
    return magnitudes.isfinite() & ~(doubled <= torch.finfo(dtype).max)


def _flushes(magnitudes: Tensor, dtype: torch.dtype) -> Tensor:
    return (magnitudes > 0) & (magnitudes.float().to(dtype).double() == 0)


def _loss_scale(magnitudes: Tensor, dtype: torch.dtype) -> float | None:
    """Lift the smallest gradient into the normal range, unless the largest forbids it."""
    magnitudes = magnitudes[magnitudes.isfinite() & (magnitudes > 0)]
    if not len(magnitudes):
        return None
    info = torch.finfo(dtype)
    needed = math.ceil(math.log2(info.tiny / float(magnitudes.min())))
    # A bin's floor is at least half of any value in it, so this leaves at least some headroom.
    allowed = math.floor(math.log2(info.max / (2 * float(magnitudes.max()))))
    return 2.0 ** min(max(needed, 0), allowed)


def _percent(share: float) -> str:
    return "0" if share == 0 else "<0.1%" if share < 0.001 else f"{share:.1%}"


class Health:
    """What a cast to `dtype` would do to the values of the watch's step number `step`.

    `records` has a dict for each module and kind of tensor. `loss_scale` is the power of two that
    fits the gradients best, or None if there were none.
    """

    dtype: torch.dtype
    step: int

    def __init__(self, counts: dict[tuple[str, str], Tensor], dtype: torch.dtype, step: int):
        self.dtype, self.step = dtype, step
        self._counts = counts
        floors = bin_floors()
        gradients = [bins for (_, kind), bins in counts.items() if kind != ACTIVATION]
        seen = sum(gradients, torch.zeros_like(floors)) > 0
        self.loss_scale = _loss_scale(floors[seen], dtype)
        outcomes = {
            "overflow": _overflows(floors, dtype),
            "flush": _flushes(floors, dtype),
            "zero": floors == 0,
            "non_finite": ~floors.isfinite(),
        }
        self.records: list[dict[str, Any]] = []
        for (module, kind), bins in counts.items():
            total = int(bins.sum())
            shares = {name: int(bins[which].sum()) / total for name, which in outcomes.items()}
            self.records.append({"module": module, "kind": kind, "count": total, **shares})
        lost = _flushes(floors * (self.loss_scale or 1), dtype)
        lost_count = sum(int(bins[lost].sum()) for bins in gradients)
        self._still_flushed = lost_count / max(1, sum(int(bins.sum()) for bins in gradients))

    def __repr__(self) -> str:
        cells = {
            (r["module"], r["kind"]): f"{_percent(r['overflow']):>8} {_percent(r['flush']):>7}"
            for r in self.records
        }
        modules = dict.fromkeys(module for module, _ in cells)
        width = max(len(label(module)) for module in [*modules, ""])
        name = str(self.dtype).removeprefix("torch.")

        def row(first: str, columns: list[str]) -> str:
            return f"{first:<{width}}" + "".join(f"  {column:>16}" for column in columns)

        lines = [
            f"Step {self.step} in {name}",
            row("", [kind.replace("_", " ") for kind in KINDS]),
            row("module", ["overflow   flush"] * len(KINDS)),
            *(row(label(m), [cells.get((m, kind), "") for kind in KINDS]) for m in modules),
        ]
        if bad := list(dict.fromkeys(label(r["module"]) for r in self.records if r["non_finite"])):
            lines.append(f"{len(bad)} modules had Inf or NaN already, such as {bad[0]}.")
        if self.loss_scale is not None:
            lines.append(
                f"Loss scale 2**{math.log2(self.loss_scale):.0f} fits: no gradient overflows, "
                f"and the share that flushes is {_percent(self._still_flushed)}."
            )
        return "\n".join(line.rstrip() for line in lines)

    def plot(self) -> "Figure":
        """Return a layer-by-exponent heat map, with the limits of `dtype` marked."""
        try:
            from .heatmap import heatmap
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                "plotting needs matplotlib; install the extra: pip install 'trainrig-hooks[plot]'"
            ) from error
        return heatmap(self._counts, self.dtype, self.step)
