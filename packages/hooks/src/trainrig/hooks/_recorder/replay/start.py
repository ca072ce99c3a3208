"""What a step starts from: its batch, the random state and autocast."""

import contextlib
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..._core.nested import map_tensors

StepFunction = Callable[[Any], Any]


class Start(NamedTuple):
    """All that makes `function(batch)` repeat, apart from the model."""

    function: StepFunction
    batch: Any
    random_state: dict[str, Any]
    # The type for each kind of device on which autocast was on around the function.
    autocast: dict[str, torch.dtype]

    @classmethod
    def now(cls, function: StepFunction, batch: Any, device: torch.device) -> "Start":
        """Keep the start of a step on `device`. The step may then change its batch freely."""
        autocast = {}
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            autocast[device.type] = torch.get_autocast_dtype(device.type)
        return cls(function, copied(batch), _random_state(device), autocast)

    def run(self, device: torch.device) -> Any:
        """Run the step again, and return its result. The caller puts the random state back."""
        _set_random_state(self.random_state, device)
        with contextlib.ExitStack() as settings:
            settings.enter_context(torch.enable_grad())
            for device_type, dtype in self.autocast.items():
                settings.enter_context(torch.autocast(device_type, dtype))
            return self.function(self.batch)


def copied(batch: Any) -> Any:
    """Return the batch with new tensors, in new containers."""
    return map_tensors(lambda t: t.detach().clone().requires_grad_(t.requires_grad), batch)


def _random_state(device: torch.device) -> dict[str, Any]:
    state = {"python": random.getstate(), "cpu": torch.get_rng_state()}
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = numpy.random.get_state()
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def _set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["cpu"])
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
