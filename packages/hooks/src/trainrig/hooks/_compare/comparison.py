"""What `compare` returns."""

from typing import Any, NamedTuple

from .._core.patterns import label

_ROWS = 10


class Layer(NamedTuple):
    module: str
    own_error: float
    total_error: float
    tolerance: float


class Comparison:
    """`records` has a dict per layer, in the order they finished. `culprit` is the worst one.

    `skipped` names the modules that could not be paired. Their error counts as their caller's.
    """

    def __init__(self, layers: list[Layer], skipped: list[str]) -> None:
        self.records: list[dict[str, Any]] = [layer._asdict() for layer in layers]
        self.skipped = skipped
        self._ranked = sorted(layers, key=lambda x: -x.own_error / max(x.tolerance, 1e-300))
        worst = self._ranked[0]
        self.culprit = worst.module if worst.own_error > worst.tolerance else None

    def __repr__(self) -> str:
        shown = self._ranked[:_ROWS]
        width = max(len(label(layer.module)) for layer in shown)
        verdict = "No culprit" if self.culprit is None else f"Culprit: {label(self.culprit)}"
        lines = [
            f"{verdict} (the worst {len(shown)} of {len(self._ranked)} layers)",
            f"{'module':<{width}}  own error  tolerance  total error",
            *(
                f"{label(name):<{width}}  {own:9.1e}  {tolerance:9.1e}  {total:11.1e}"
                for name, own, total, tolerance in shown
            ),
        ]
        if self.skipped:
            lines.append(f"Not paired: {len(self.skipped)}, such as {', '.join(self.skipped[:3])}")
        return "\n".join(lines)
