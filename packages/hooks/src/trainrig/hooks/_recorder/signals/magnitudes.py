"""A sample: the largest magnitude in the batch, in each output and gradient, and in each weight."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from ..._core import self_checks, torch_private
from ..._core.attachment import Hook, sites_of, takes_hooks
from ..._core.gradients import on_gradient
from ..._core.nested import tensors
from ..._core.patterns import can_run
from ..._core.values import floats, is_allocated, widened
from ..training import Training

Kind = Literal["input", "output", "gradient", "weight", "state", "norm"]


class Place(NamedTuple):
    """`name` is a module's for an output or its gradient, and a weight's for a weight or state."""

    kind: Kind
    name: str = ""


class Magnitude(NamedTuple):
    """The largest absolute value, which may be NaN or Inf, and the type that must hold it."""

    size: float
    dtype: torch.dtype


# In the order in which the step reached each place.
Magnitudes = dict[Place, Magnitude]


class Sample:
    """Collects extremes on the device. `numbers` goes to the host, and `parse` reads it there."""

    def __init__(self) -> None:
        self._places: list[tuple[Place, torch.dtype]] = []
        self._extremes: list[Tensor] = []

    def add(self, place: Place, tensor: Tensor) -> None:
        """Note the extremes of `tensor`, if it has floating-point values."""
        values = floats(tensor)
        if values is not None and is_allocated(values):
            self._places.append((place, values.dtype))
            self._extremes += torch.aminmax(widened(values))

    def add_weights(self, training: Training, *, with_state: bool = False) -> None:
        """Note each weight that is trained, and `with_state` what its optimizer keeps for it."""
        trained = set(map(id, training.trained_weights()))
        for name, weight in training.named_weights().items():
            if id(weight) not in trained:
                continue
            self.add(Place("weight", name), weight)
            if not with_state:
                continue
            for optimizer in training.optimizers:
                for state in tensors(optimizer.state.get(weight)):
                    if state.ndim or not weight.ndim:  # the others only count the updates
                        self.add(Place("state", name), state)

    @contextlib.contextmanager
    def of_step(
        self, modules: dict[str, nn.Module], batch: Any, *, thorough: bool = False
    ) -> Iterator[None]:
        """Note the batch, and the outputs and their gradients while the block runs.

        Only a `thorough` sample pays for the gradients of views that are later changed in place.
        """
        self_checks.require("FlightRecorder", *_CHECKS)
        for tensor in tensors(batch):
            self.add(Place("input"), tensor)
        with contextlib.ExitStack() as hooks:
            gradient_hooks = _GradientHooks(self, thorough=thorough)
            hooks.callback(gradient_hooks.release_graph)
            for site in sites_of(modules):
                if can_run(site.module) and takes_hooks(site.module):
                    hook = _OutputHook(self, site.name, gradient_hooks)
                    hooks.enter_context(site.module.register_forward_hook(hook))
            yield

    def numbers(self) -> Tensor:
        """Return all extremes in one tensor."""
        if not self._extremes:
            return torch.empty(0, device="cpu")
        device = self._extremes[-1].device
        return torch.stack([e if e.device == device else e.to(device) for e in self._extremes])

    def parse(self, numbers: list[float], loss_scale: float = 1.0) -> Magnitudes:
        """Return the magnitudes. A place that was met several times gets its largest."""
        found: Magnitudes = {}
        lows, highs = numbers[::2], numbers[1::2]
        for (place, dtype), low, high in zip(self._places, lows, highs, strict=True):
            size = max(-low, high)
            if place.kind in ("input", "output") and low <= torch.finfo(dtype).min:
                size = max(high, 0.0)  # the lowest value is a mask's, and says nothing
            if place.kind == "gradient":
                size /= loss_scale or math.nan
            if place not in found or math.isnan(size) or size > found[place].size:
                found[place] = Magnitude(size, dtype)
        return found

    def read(self) -> Magnitudes:
        """Return the magnitudes at once. This waits for the device."""
        return self.parse(self.numbers().tolist())


_CHECKS = (self_checks.views, self_checks.special_tensors, self_checks.transforms)


class _GradientHooks:
    """Hooks each output's gradient once, under the innermost module that returned it."""

    def __init__(self, sample: Sample, *, thorough: bool) -> None:
        self._sample = sample
        self._thorough = thorough
        self._hooked: set[tuple[object, int]] = set()

    def release_graph(self) -> None:
        self._hooked.clear()

    def add(self, name: str, output: Tensor) -> None:
        edge = output.grad_fn, output.output_nr
        if output.grad_fn is None or edge in self._hooked:
            return
        self._hooked.add(edge)
        sample, place = self._sample, Place("gradient", name)

        def note(gradient: Tensor | None) -> None:
            if gradient is not None:
                sample.add(place, gradient)

        # These hooks end with the step's graph.
        if self._thorough:
            on_gradient(output, note)
        else:
            torch_private.gradient_hooks(output)[id(sample)] = unserializable_hook(note)


class _OutputHook(Hook):
    def __init__(self, sample: Sample, name: str, gradient_hooks: _GradientHooks) -> None:
        self._sample = sample
        self._name = name
        self._gradient_hooks = gradient_hooks

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        # Compiled code must stay as it is, so its modules go unseen.
        if not torch.compiler.is_compiling():
            self._note(output)

    def _note(self, output: Any) -> None:
        if torch_private.transforming():
            return
        for tensor in tensors(output):
            self._sample.add(Place("output", self._name), tensor)
            self._gradient_hooks.add(self._name, tensor)


def keep_hooks_uncompiled() -> None:
    """Between two compiled graphs, the compiler would otherwise make a graph of each hook."""
    torch_private.never_compile_alone(_OutputHook.__call__.__code__)
