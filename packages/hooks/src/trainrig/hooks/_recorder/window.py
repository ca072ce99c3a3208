"""The steps whose gradients accumulate for one update."""

from collections import deque

from .replay.start import Start

# Each kept step holds a copy of its batch.
_MOST_KEPT_STEPS = 256


class Window:
    """`starts` has the steps that are in the gradients. A spoiled window's update is left out."""

    def __init__(self) -> None:
        self.starts: deque[Start] = deque(maxlen=_MOST_KEPT_STEPS)
        self.length = 0
        self.is_spoiled = False
        self.has_gradients = False
        self._usual_length: int | None = None
        self._loss_scale: float | None = None

    def add(self, start: Start, loss_scale: float) -> None:
        """Take in a step that has run."""
        # A window can end with no update. A scaler that skips one changes its scale, and a loop
        # that skips one itself goes on to a step more than its windows have.
        is_overlong = self.is_spoiled and self.length >= (self._usual_length or float("inf"))
        if loss_scale != self._loss_scale or is_overlong:
            self._clear()
        self._loss_scale = loss_scale
        self.starts.append(start)
        self.length += 1

    def drop(self, *, spoil: bool) -> None:
        """Forget the steps, whose gradients are gone. With `spoil`, the rest are to go too."""
        self.starts.clear()
        self.is_spoiled = spoil
        if not spoil:
            self.length = 0

    def end(self) -> None:
        """Begin a new window, after an update."""
        if self.length:
            self._usual_length = max(self.length, self._usual_length or 0)
        self._clear()

    def _clear(self) -> None:
        self.drop(spoil=False)
        self.has_gradients = False
