"""The loss and gradient norm of a whole run, in fixed memory."""

import math
from array import array
from typing import Any

RECENT_STEPS = 10_000
_MOST_SPANS = 1000
_COLUMNS = 4


class History:
    """The latest steps one by one, and earlier ones as equal spans that keep their worst values."""

    def __init__(self) -> None:
        # Both have rows of (step, steps, loss, gradient norm), and all their memory from the start.
        self._recent = array("d", [0.0]) * (_COLUMNS * RECENT_STEPS)
        self._spans = array("d", [0.0]) * (_COLUMNS * _MOST_SPANS)
        self._count = 0
        self._span_count = 0
        self._span_length = 1

    def add(self, step: int, loss: float, gradient_norm: float | None) -> None:
        """Append a step."""
        index = self._count % RECENT_STEPS
        if self._count >= RECENT_STEPS:
            self._archive(_row(self._recent, index))
        # No norm is negative, so -1 can stand for a step that left no gradient.
        norm = -1 if gradient_norm is None else gradient_norm
        _set_row(self._recent, index, [step, 1, loss, norm])
        self._count += 1

    def records(self) -> list[dict[str, Any]]:
        """Return a dict for each span and each recent step, the oldest first."""
        rows = [_row(self._spans, index) for index in range(self._span_count)]
        for count in range(max(self._count - RECENT_STEPS, 0), self._count):
            rows.append(_row(self._recent, count % RECENT_STEPS))
        return [
            {
                "step": int(step),
                "steps": int(steps),
                "loss": loss,
                "grad_norm": None if norm < 0 else norm,
            }
            for step, steps, loss, norm in rows
        ]

    def _archive(self, row: list[float]) -> None:
        if self._span_count:
            last = _row(self._spans, self._span_count - 1)
            if last[1] < self._span_length:
                _set_row(self._spans, self._span_count - 1, _merged(last, row))
                return
        if self._span_count == _MOST_SPANS:
            self._span_count //= 2
            self._span_length *= 2
            for index in range(self._span_count):
                pair = _row(self._spans, 2 * index), _row(self._spans, 2 * index + 1)
                _set_row(self._spans, index, _merged(*pair))
        _set_row(self._spans, self._span_count, row)
        self._span_count += 1


def _row(rows: "array[float]", index: int) -> list[float]:
    return rows[_COLUMNS * index : _COLUMNS * (index + 1)].tolist()


def _set_row(rows: "array[float]", index: int, row: list[float]) -> None:
    rows[_COLUMNS * index : _COLUMNS * (index + 1)] = array("d", row)


def _merged(first: list[float], second: list[float]) -> list[float]:
    return [first[0], first[1] + second[1], *map(_worse, first[2:], second[2:])]


def _worse(first: float, second: float) -> float:
    if not math.isfinite(first):
        return first
    return second if not math.isfinite(second) else max(first, second)
