"""Tells the ops of the optimizer and of communication from those of the two passes.

The optimizer's phase is all that turns gradients into new weights. Inside `Optimizer.step` the
stack shows that. Clipping, unscaling and hand-written updates can be any code, so they are told by
their data: outside both passes, they read a gradient or something computed from one.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .._core.stack import frames, running_object
from .storages import storages_of


class OptimizerSteps:
    """Finds the optimizer whose own code is running, as opposed to that of its closure."""

    def __init__(self) -> None:
        self._optimizers_by_frame: dict[FrameType, Optimizer] = {}

    def before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A step pre-hook. The frame that calls it stays on the stack for the whole step."""
        caller = next(itertools.islice(frames(), 1, None))
        self._optimizers_by_frame[caller] = optimizer
        if callable(kwargs.get("closure")):
            kwargs = kwargs | {
                "closure": functools.partial(call_outside_optimizer, kwargs["closure"])
            }
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], functools.partial(call_outside_optimizer, args[1]), *args[2:])
        return args, kwargs

    def close(self) -> None:
        """Let go of the frames, and so of the tensors in their variables."""
        self._optimizers_by_frame.clear()

    def running(self, stack: Iterable[FrameType]) -> Optimizer | None:
        """Return the optimizer that these frames, innermost first, are working for."""
        for frame in stack:
            if frame.f_code is call_outside_optimizer.__code__:
                return None
            if frame in self._optimizers_by_frame:
                return self._optimizers_by_frame[frame]
            # Some update in methods other than `step`, as sharpness-aware ones do.
            owner = running_object(frame)
            if isinstance(owner, Optimizer) and not torch.is_grad_enabled():
                return owner
        return None


def call_outside_optimizer(closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Leave a frame on the stack that marks where the optimizer's own code ends."""
    return closure(*args, **kwargs)


class GradientData:
    """The memory that holds the weights' gradients, and whatever was computed from them."""

    def __init__(self) -> None:
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def add(self, tensors: Iterable[Tensor]) -> None:
        self._storages.update(storages_of(tensors))

    def is_among(self, tensors: Iterable[Tensor]) -> bool:
        if not self._storages:
            return False
        return any(storage in self._storages for storage in storages_of(tensors))


def bucket_in_hook(stack: Iterable[FrameType]) -> Tensor | None:
    """Return the gradients that DDP has given a communication hook in these frames to send."""
    if not dist.is_available():
        return None
    for frame in stack:
        code = frame.f_code
        if "bucket" in code.co_varnames[: code.co_argcount]:  # DDP insists on that name
            bucket = frame.f_locals.get("bucket")
            if isinstance(bucket, dist.GradBucket):  # type: ignore[attr-defined]
                return bucket.buffer()
    return None
