"""All the hooks that one request needs."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ..._backends.dispatch import send
from ..._backends.keras_private import compiled_loss, has_own_step
from ..._backends.tensorflow.private import no_autograph
from ..._core import rows
from ..._core.patching import Patch, patched
from .. import support
from .losses import LossHooks
from .metrics import MetricHooks
from .names import OF_OPTIMIZERS, SINKS, SOURCES, Request
from .optimizers import OptimizerHooks


class QuantityHooks:
    """Wrappers for methods of a model, its losses, metrics and optimizers, that send quantities.

    They are made once and installed for each execution, since `torch.compile` would retrace the
    step for new functions. A runner calls `begin_step` and `end_step` around each step.
    """

    def __init__(self, model: Any, kind: str, request: Request) -> None:
        self._model = model
        self._wants_rows = "row" in request.names
        # Sorted, so that every process makes its all-reduces in the same order.
        names = sorted(request.names)
        # A guard needs the loss. On torch it is only kept, as sending it would slow a small model.
        keeps_loss = request.guard is not None and support.backend() == "torch"
        sends_loss = request.guard is not None and not keeps_loss
        of_losses = sorted({*names, "loss"}) if sends_loss else names
        rankings = sorted(request.margins, key=str)
        self._losses = LossHooks(model, of_losses, rankings, keeps=keeps_loss)
        self._patches = self._losses.patches()

        if of_optimizers := [name for name in names if name in OF_OPTIMIZERS]:
            self._patches += OptimizerHooks(model, of_optimizers).patches()

        # A custom step may compute its loss by itself, and report it only through a tracker.
        of_metrics = [name for name in names if name not in SOURCES]
        if "loss" in names and has_own_step(model, kind):
            of_metrics.append("loss")
        self._metrics = MetricHooks(model, of_metrics, self._losses) if of_metrics else None

        self._needs_built_losses = self._losses.hooks_outputs or self._metrics is not None
        self._late_patches: list[Patch] | None = None

    @property
    def kept_losses(self) -> list[Any]:
        """On torch under a guard, what `compute_loss` has returned in this step."""
        return self._losses.kept

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Have the hooks in place for the length of a block."""
        with patched(self._patches):
            if not self._needs_built_losses:
                yield
                return
            with contextlib.ExitStack() as cleanup:
                self._install_once_built(cleanup)
                yield

    def _install_once_built(self, cleanup: contextlib.ExitStack) -> None:
        """Hook the outputs' losses and the metrics. `cleanup` removes the hooks."""
        compiled = compiled_loss(self._model)
        if compiled is None or compiled.built:
            if self._late_patches is None:
                self._late_patches = self._losses.output_patches() + self._metric_patches()
            cleanup.enter_context(patched(self._late_patches))
            return

        # On TensorFlow, Keras resolves the losses within the first step, and makes their trackers.
        build = compiled.build

        def build_and_hook(*args: Any) -> None:
            build(*args)
            cleanup.enter_context(patched(self._losses.output_patches() + self._metric_patches()))

        cleanup.enter_context(patched(self._metric_patches()))
        cleanup.enter_context(patched([Patch(compiled, "build", build_and_hook)]))

    def _metric_patches(self) -> list[Patch]:
        return [] if self._metrics is None else self._metrics.patches()

    @no_autograph
    def begin_step(self, data: Any) -> Any:
        """Return a batch as the model's step must get it, which is without its row numbers."""
        self._losses.computed = False
        self._losses.kept.clear()
        data, encoded = rows.take(data)
        if self._wants_rows:
            send(SINKS["row"], encoded)
        return data

    @no_autograph
    def end_step(self, logs: Any) -> None:
        """Send what only the logs that the step returned can tell."""
        if self._metrics is not None:
            self._metrics.send_logs(logs)
