"""`watch`, and the `Watch` that it returns: installing the hooks, and asking what they saw."""

import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._core import self_checks, torch_private
from .._core.attachment import Attachment, SharedSetting
from .._core.errors import NonFiniteError
from .._core.patterns import Pattern, named_modules, select
from .._health.report import Health, check_format
from .._health.sampler import Sampler
from .._health.scaling import Scaling
from . import old_pickles
from .alarm import raise_if_bad
from .compiled import CompiledReport
from .event_log import EventLog
from .history import History
from .module_hooks import ModelHooks
from .step_tracker import StepTracker

_CHECKS = (
    self_checks.backward_ids,
    self_checks.buffers,
    self_checks.weights,
    self_checks.views,
    self_checks.special_tensors,
    self_checks.transforms,
    self_checks.fused_norms,
    self_checks.gradient_hooks,
    self_checks.checkpoint_detection,
    self_checks.compiled_code,
)

_compiler_sees_hooks = SharedSetting(torch_private.guarding_on_hooks)


class Watch(Attachment):
    """What `watch` returns. `check()` and `health()` also work after it is closed."""

    def __init__(self, model: nn.Module, pattern: Pattern, health_every: int) -> None:
        self._sampler = Sampler(health_every)
        super().__init__(select(model, pattern, "watch"))
        self_checks.require("watch", *_CHECKS)
        self._history = History()
        self._device = _device_of(model)
        self._saw_anything = False

        report = CompiledReport(list(named_modules(model, "watch").values()), self._device)
        tracker = StepTracker(EventLog(self._history, self._device), report, self._sampler)
        hooks = ModelHooks(model, pattern, tracker)
        self._numbers = hooks.numbers
        # These two are None once the watch is closed.
        self._tracker: StepTracker | None = tracker
        self._hooks: ModelHooks | None = hooks
        self._log: EventLog | None = tracker.log  # None once a closed watch has read all of it
        self._install(_compiler_sees_hooks, hooks.add)

    def __getstate__(self) -> dict[str, Any]:
        if not self._removed:
            raise TypeError("an open watch does not pickle; close it first")
        self._read_log()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_history" not in state:  # from release 0.1.0
            self._history = old_pickles.history_of(state["_log"])
            self._numbers = {name: number for number, name in enumerate(state["_names"])}
            self._device = vars(state["_log"])["_device"]
            self._tracker = self._hooks = self._log = None

    def check(self, *, group: "dist.ProcessGroup | None" = None, local: bool = False) -> None:
        """Raise for the first NaN or Inf since the last check, or for one in the model's state.

        This reads the weights, their gradients, the buffers and the optimizer's state, and waits
        for the device. A bad weight or state raises at every check until it is repaired. Any thread
        may call this. Once `torch.distributed` is initialised, every rank must, and all raise the
        same error.

        Args:
            group: The ranks that check together; by default, all.
            local: Whether this rank checks itself alone, without communicating.

        Raises:
            NonFiniteError: For the fault, however many steps ago it was.
        """
        if self._tracker:
            self._record_state(self._tracker)
        self._read_log()
        try:
            raise_if_bad(self._history, list(self._numbers), self._device, group, local=local)
        except NonFiniteError:
            if self._tracker:
                self._tracker.after_error()
            raise

    def health(
        self, dtype: torch.dtype = torch.float16, *, scaling: Scaling | None = None
    ) -> Health:
        """Tell how the values of the latest sampled step would fare in `dtype`.

        Args:
            dtype: `torch.float16`, `bfloat16`, `float8_e4m3fn` or `float8_e5m2`.
            scaling: For 8 bits, which values share a scale. `"tensor"` means each tensor. `"block"`
                means each 128 values along the last dimension, or for a weight or its gradient each
                tile of 128 by 128. `"mx"` means each 32 values along the last dimension, with the
                scale rounded down to a power of two. A weight counts as a matrix with a row for
                each index of its first dimension.

        Returns:
            The shares that a real cast would overflow and flush, for each module.

        Raises:
            ValueError: For another dtype or scaling, or a scaling with 16 bits.
            RuntimeError: If no step has been sampled. Compiled code never is.
        """
        check_format(dtype, scaling)
        counts = self._sampler.on_host(list(self._numbers), dtype, scaling)
        return Health(counts, dtype, self._sampler.sampled_step, scaling)

    def _record_state(self, tracker: StepTracker) -> None:
        tracker.before_check(is_last=self._tracker is None)
        if tracker.state.owners and dist.is_available() and dist.is_initialized():
            # The model may have moved, and the collective must follow it.
            self._device = _device_of(tracker.state.owners[0].module)

    def _read_log(self) -> None:
        if self._log:
            self._log.flush()
        if self._removed:
            self._log = None

    def _detach(self) -> None:
        tracker, hooks = self._tracker, self._hooks
        self._tracker = self._hooks = None
        try:
            if tracker:
                self._saw_anything = tracker.saw_anything()
                self._record_state(tracker)  # for a check that comes after the `with` block
        finally:
            if hooks:
                hooks.remove()
            super()._detach()

    def _unfired(self) -> list[str]:
        """Name modules only if none ran: a quiet part is covered by the module around it."""
        return [] if self._saw_anything else super()._unfired()


def _device_of(model: nn.Module) -> torch.device:
    """Return the device for the compiled report and for collectives."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if not tensor.is_meta:
            return tensor.device
    return torch.device("cpu")


def watch(model: nn.Module, pattern: Pattern = "*", *, health_every: int = 200) -> Watch:
    """Watch the matching modules' outputs and gradients, and the model's state, for NaN and Inf.

    Each tensor is reduced to its least and greatest value. The results take fixed memory, and the
    step does not wait for them. They become part of a compiled graph, or of a CUDA graph that is
    captured under the watch. Modules and weights that are added or replaced later are watched from
    the next call.

    Args:
        model: The model, once it is on its device and sharded.
        pattern: The modules to hook: a name, a glob, a class, a module, a predicate or a list.
        health_every: The first step, and then one in so many, also takes the histograms for
            `health()`. 0 turns that off.

    Returns:
        The watch. It raises nothing until you call its `check()`.

    Raises:
        ValueError: If the pattern selects nothing, or `health_every` is negative.
        TypeError: If all the modules are TorchScript.

    Examples:
        >>> model = nn.Sequential(nn.Linear(2, 2), nn.Threshold(9, torch.nan))
        >>> with watch(model) as watcher:
        ...     model(torch.ones(2)).sum().backward()
        ...     watcher.check()
        Traceback (most recent call last):
        trainrig.hooks.NonFiniteError: NaN in the output of 1 (forward pass, step 0); ...
    """
    return Watch(model, pattern, health_every)
