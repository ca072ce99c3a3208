"""Checks a model's compiled code, which the passes have run eagerly for the sake of their hooks.

Nothing shows from outside which layer the compiler got wrong, so only the output is compared.
"""

import math
from typing import Any

import torch

from .._core.attachment import eager
from .._core.nested import tensors, tensors_by_path
from .._core.restore import same_buffers, same_random_state
from .distance import dense, relative_error
from .pairing import ModelCall
from .passes import copy_inputs

_CPU = torch.device("cpu")


def compiled_error(call: ModelCall) -> float | str:
    """Return how far the compiled output is from the eager one, or why that cannot be told."""
    if eager.is_held:
        return "attach, edit or capture has turned the compiler off"
    with eager:
        want, again = _output(call, draws=0), _output(call, draws=1)
    # The compiler has a generator of its own.
    if _distance(again, want) > 0:
        return "its output is random; call eval() on it"
    return _distance(_output(call, draws=0), want)


def _output(call: ModelCall, *, draws: int) -> Any:
    """Run the model once its generators have moved on by `draws` numbers."""
    with same_random_state(), same_buffers(call.model), torch.no_grad():
        # Not by seeding, which would also reach the devices that have yet to start.
        for device in {tensor.device for tensor in tensors((call.args, call.kwargs))} | {_CPU}:
            torch.rand(draws, device=device)
        args, kwargs = copy_inputs((call.args, call.kwargs))
        return call.model(*args, **kwargs)


def _distance(output: Any, wanted_output: Any) -> float:
    found, errors = tensors_by_path(output), [0.0]
    for path, want in tensors_by_path(wanted_output).items():
        if path not in found or dense(found[path]).shape != dense(want).shape:
            return math.inf
        errors.append(relative_error(dense(found[path]), dense(want)))
    return max(errors)
