"""What the callbacks for `Trainer`, Lightning and Keras share."""

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._files import TraceError, output_path
from .loop import Evidence, Loop
from .window import Window, check_counts

if TYPE_CHECKING:
    from .._analysis.summary import Summary


class TrainerSteps:
    """The loop of a trainer that tells when each step begins.

    A step lasts until the next begins, so that it holds the loading of a batch, or until `pause`.
    """

    def __init__(self, window: Window, framework: str | None) -> None:
        self.window = window
        self._loop = Loop("train", "a step of the trainer", framework, Evidence.TRAINER)
        self._in_step = False

    def begin(self) -> None:
        """A step begins."""
        self._loop.done += self._in_step
        self._in_step = True
        self.window.boundary(self._loop)

    def pause(self) -> None:
        """What comes next is not training."""
        if self._in_step:
            self._loop.done += 1
            self._in_step = False
            self.window.boundary(self._loop, next_begins=False)


class WindowCallback:
    """Records `steps` training steps after the first `skip`, and prints their summary at the end.

    The trace goes to `path`; in a job of several processes, each adds its rank to the name, and
    only the first prints. `memory` is as for `record`. Afterwards, `path` is the file and `summary`
    its `Summary`. If nothing could be recorded, a warning says why, and training goes on.
    """

    # This is the class's default, since a window does not pickle.
    _training: TrainerSteps | None = None

    def __init__(
        self,
        path: str | os.PathLike[str] = "profile.xplane.pb",
        *,
        skip: int = 5,
        steps: int = 20,
        memory: bool = False,
    ) -> None:
        super().__init__()
        check_counts(skip, steps)
        self.path: Path = output_path(path)
        self.summary: Summary | None = None
        self._settings: dict[str, Any] = {
            "path": path,
            "skip": skip,
            "steps": steps,
            "memory": memory,
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_training"}

    def _begin_training(self, framework: str | None) -> None:
        self._abort_training()  # the last one may have raised
        self.summary = None
        self._training = TrainerSteps(Window(**self._settings), framework)

    def _begin_step(self) -> None:
        if self._training is not None:
            self._training.begin()

    def _pause(self) -> None:
        if self._training is not None:
            self._training.pause()

    def _abort_training(self) -> None:
        training, self._training = self._training, None
        if training is not None:
            training.window.close(keep_last=True)

    def _end_training(self) -> None:
        from .._analysis.summary import summarize

        self._pause()
        training, self._training = self._training, None
        if training is None:
            return
        training.window.close()
        try:
            self.path = training.window.result()
            self.summary = summarize(self.path)
        except TraceError as error:
            warnings.warn(f"trainrig.profiler: {error}", RuntimeWarning, stacklevel=2)
            return
        if not training.window.rank:
            print(f"{self.summary.to_text()}\n\nWrote {self.path}")
