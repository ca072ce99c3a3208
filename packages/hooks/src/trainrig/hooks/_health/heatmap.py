"""The picture behind `Health.plot`. Only this module imports matplotlib."""

import math

import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import Tensor

from .._core.patterns import label

_MOST_LABELS = 80
_BIAS = 127


def heatmap(counts: dict[tuple[str, str], Tensor], dtype: torch.dtype, step: int) -> Figure:
    modules = list(dict.fromkeys(module for module, _ in counts))
    kinds = list(dict.fromkeys(kind for _, kind in counts))
    shares = torch.zeros(len(kinds), len(modules), 255)
    for (module, kind), bins in counts.items():
        by_exponent = bins.view(256, -1).sum(1)
        by_exponent[0] -= bins[0]  # zeros have no exponent
        shares[kinds.index(kind), modules.index(module)] = by_exponent[:255] / bins.sum()

    info = torch.finfo(dtype)
    limits = {"flush": math.log2(info.tiny * info.eps / 2), "overflow": math.log2(info.max)}
    shown = [*(shares.sum((0, 1)).nonzero().flatten() - _BIAS).tolist(), *limits.values()]
    height = 2 + 0.14 * min(len(modules), _MOST_LABELS)
    figure = Figure(figsize=(2.5 + 3 * len(kinds), height), layout="constrained")
    panels = figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0]
    for panel, kind, share in zip(panels, kinds, shares, strict=True):
        image = panel.imshow(
            share.numpy(),
            norm=LogNorm(1e-4, 1),
            cmap="Blues",
            aspect="auto",
            interpolation="nearest",
            extent=(-_BIAS, 255 - _BIAS, len(modules) - 0.5, -0.5),
        )
        panel.set(xlim=(min(shown) - 3, max(shown) + 3), xlabel="exponent (log2 of magnitude)")
        panel.set_title(kind.replace("_", " "), pad=14)
        for name, limit in limits.items():
            panel.axvline(limit, color="firebrick", linewidth=1)
            place = panel.get_xaxis_transform()
            panel.text(limit, 1, name, transform=place, ha="center", va="bottom", color="firebrick")
    rows = range(0, len(modules), math.ceil(len(modules) / _MOST_LABELS))
    panels[0].set_yticks(rows, [label(modules[i]) for i in rows], fontsize=7, parse_math=False)
    figure.colorbar(image, ax=list(panels), label="share of the layer's values")
    figure.suptitle(f"Step {step} against the range of {str(dtype).removeprefix('torch.')}")
    return figure
