"""The picture behind `Health.plot`. Only this module imports matplotlib."""

import math

import torch
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import Tensor

from .._core.patterns import label
from .histogram import EXPONENT_BIAS, EXPONENTS

_FINITE_EXPONENTS = EXPONENTS - 1  # the last one is that of Inf and NaN
_MOST_LABELS = 80  # a deeper model gets a label on every second row, or fewer
_FAINTEST_SHARE = 1e-4
_MARGIN_EXPONENTS = 3


def heatmap(counts: dict[tuple[str, str], Tensor], dtype: torch.dtype, title: str) -> Figure:
    """Draw a panel per kind of tensor, with a row per module and a column per exponent."""
    modules = list(dict.fromkeys(module for module, _ in counts))
    kinds = list(dict.fromkeys(kind for _, kind in counts))
    shares = torch.zeros(len(kinds), len(modules), _FINITE_EXPONENTS, device="cpu")
    for (module, kind), bins in counts.items():
        shares[kinds.index(kind), modules.index(module)] = _shares_by_exponent(bins)

    limits = _exponent_limits(dtype)
    occupied = shares.sum((0, 1)).nonzero().flatten() - EXPONENT_BIAS
    shown = [*occupied.tolist(), *limits.values()]
    x_range = min(shown) - _MARGIN_EXPONENTS, max(shown) + _MARGIN_EXPONENTS

    inches = 2.5 + 3 * len(kinds), 2 + 0.14 * min(len(modules), _MOST_LABELS)
    figure = Figure(figsize=inches, layout="constrained")
    panels = figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0]
    for panel, kind, share in zip(panels, kinds, shares, strict=True):
        image = panel.imshow(
            share.numpy(),
            norm=LogNorm(_FAINTEST_SHARE, 1),
            cmap="Blues",
            aspect="auto",
            interpolation="nearest",
            extent=(-EXPONENT_BIAS, _FINITE_EXPONENTS - EXPONENT_BIAS, len(modules) - 0.5, -0.5),
        )
        panel.set(xlim=x_range, xlabel="exponent (log2 of magnitude)")
        panel.set_title(kind.replace("_", " "), pad=14)
        _mark_limits(panel, limits)

    rows = range(0, len(modules), math.ceil(len(modules) / _MOST_LABELS))
    row_labels = [label(modules[row]) for row in rows]
    panels[0].set_yticks(rows, row_labels, fontsize=7, parse_math=False)  # a name may hold a "$"
    figure.colorbar(image, ax=list(panels), label="share of the layer's values")
    figure.suptitle(title)
    return figure


def _shares_by_exponent(bins: Tensor) -> Tensor:
    by_exponent = bins.view(EXPONENTS, -1).sum(1)
    by_exponent[0] -= bins[0]  # zeros have no exponent
    return by_exponent[:_FINITE_EXPONENTS] / bins.sum()


def _exponent_limits(dtype: torch.dtype) -> dict[str, float]:
    info = torch.finfo(dtype)
    smallest_subnormal = info.tiny * info.eps
    return {"flush": math.log2(smallest_subnormal / 2), "overflow": math.log2(info.max)}


def _mark_limits(panel: Axes, limits: dict[str, float]) -> None:
    # In this transform x is an exponent, and y is 1 at the panel's top edge.
    transform = panel.get_xaxis_transform()
    for name, limit in limits.items():
        panel.axvline(limit, color="firebrick", linewidth=1)
        panel.text(limit, 1, name, transform=transform, ha="center", va="bottom", color="firebrick")
