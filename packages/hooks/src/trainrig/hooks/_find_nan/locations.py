"""Which module and source line an op belongs to, in the forward and the backward pass."""

import bisect
import gc
import re
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import Literal

import torch
from torch import nn

from .._core import torch_private
from .._core.patterns import named_modules

Phase = Literal["forward", "backward"]


@dataclass(frozen=True)
class Place:
    op: str
    module: str | None
    filename: str
    lineno: int
    phase: Phase = "forward"
    detail: str = ""


def frames(innermost: FrameType | None = None) -> Iterator[FrameType]:
    frame: FrameType | None = innermost or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def backward_calls(thread: int) -> list[FrameType]:
    """Return the frames in which `thread` started the running backward passes, innermost first."""
    # On an accelerator, a pass runs in another thread than the one that started it.
    collecting = gc.isenabled()
    gc.disable()  # in Python 3.11, a collection inside this call can deadlock
    try:
        stack = frames(sys._current_frames().get(thread))
    finally:
        if collecting:
            gc.enable()
    return list(filter(torch_private.starts_backward, stack))


def _is_users(frame: FrameType) -> bool:
    name = f"{frame.f_globals.get('__name__')}."
    return not name.startswith(("torch.", "trainrig.hooks.", "contextlib."))


class Places:
    """Reads places off the Python stack, and remembers that of each autograd node."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {id(module): name for name, module in reversed(named_modules(model).items())}
        self._thread = threading.get_ident()
        self._nodes: dict[tuple[int, int], Place] = {}  # each thread numbers its own nodes
        self._view_writes: list[tuple[int, Place]] = []

    def _locate(self, op: str, stack: Iterator[FrameType]) -> Place:
        module = line = None
        for frame in stack:
            if line is None and _is_users(frame):
                line = frame.f_code.co_filename, frame.f_lineno
            if module is None and frame.f_code.co_varnames[:1] == ("self",):
                module = self._names.get(id(frame.f_locals.get("self")))
            if line is not None and module is not None:
                break
        return Place(op, module, *(line or ("<unknown>", 0)))

    def note(self, op: str, *, writes_view: bool) -> None:
        """Call this for every op. Autograd has made the op's node, if any, just before."""
        key = threading.get_ident(), torch_private.newest_node_number()
        if key in self._nodes:
            return
        place = self.of(op)
        if not torch.is_grad_enabled():
            # This is the first op inside a custom Function, whose node belongs to its caller.
            stack = frames()
            for frame in stack:
                if torch_private.applies_function(frame):
                    place = self._locate(getattr(frame.f_locals.get("cls"), "__name__", op), stack)
                    break
        self._nodes[key] = place
        if writes_view:
            self._view_writes.append((key[1], place))

    def of(self, op: str) -> Place:
        """Return the place of the running op; in a backward pass, that of its forward op."""
        node = torch_private.running_node()
        if node is None:
            return self._locate(op, frames())
        node_name = node.name().rpartition(":")[2]
        forward = self._forward_place(node_name, torch_private.node_number(node))
        own = None  # the innermost line outside torch that the backward pass has called
        for frame in frames():
            if torch_private.starts_backward(frame):
                break
            if torch_private.in_module(frame, "torch.utils.checkpoint"):  # a forward op, recomputed
                place = self._locate(op, frames())
                return replace(place, module=forward.module) if place.module is None else place
            if own and torch_private.applies_function(frame):
                detail = f"{op} in {node_name} at {own[0]}:{own[1]}"
                return replace(forward, phase="backward", detail=detail)
            if not own and _is_users(frame):
                own = frame.f_code.co_filename, frame.f_lineno
        if own:
            return Place(op, forward.module, *own, "backward", "in a hook on a gradient")
        return replace(forward, phase="backward", detail=f"{op} in {node_name}")

    def _forward_place(self, node_name: str, number: int) -> Place:
        if node_name == "CopySlices":  # made after the in-place op that it wraps
            index = bisect.bisect(self._view_writes, number, key=lambda write: write[0])
            place = self._view_writes[index - 1][1] if index else None
        else:
            place = self._nodes.get((self._thread, number))
            place = place or self._nodes.get((threading.get_ident(), number))
        # A node from before the step has no known line, so the call of backward stands in.
        return place or self._locate(re.sub(r"Backward\d*$", "", node_name), frames())
