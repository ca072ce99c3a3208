"""Which module and source line an op belongs to, in the forward and the backward pass.

A forward op's are on the Python stack. A backward op's stack shows only the call of `backward`, but
autograd tells which node is running. So the location of each forward op is kept under the number of
the node that it made.
"""

import bisect
import inspect
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import FrameType

import torch
from torch import Tensor, nn

from .._core import torch_private
from .._core.stack import UNKNOWN_LINE, Phase, first_argument, frames, is_users, running_object
from .._core.torch_private import Node
from .ops import Op
from .phases import GradientData, OptimizerSteps, bucket_in_hook

_NodeKey = tuple[int, int]  # the thread that made a node, and the node's number there


@dataclass(frozen=True)
class Location:
    """An op, the innermost module that was running, and the innermost line of the user's."""

    op: str
    module: str | None
    filename: str
    lineno: int
    phase: Phase = "forward"
    detail: str = ""  # for a backward op, which one it was
    epsilon: float | None = None  # for an optimizer's op, its `eps`


class Locator:
    """Reads locations off the Python stack, and remembers that of each autograd node."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._names: dict[int, str] = {}  # by id; of a module with several names, the first
        self._owners: dict[int, str] = {}  # by the id of a weight, its module's name
        for name, module in modules.items():
            self._names.setdefault(id(module), name)
            for weight in module.parameters(recurse=False):
                self._owners.setdefault(id(weight), name)
        self.optimizer_steps = OptimizerSteps()
        self.gradient_data = GradientData()
        self.works_on_gradients = False  # whether the op last noted does, outside both passes
        self._nodes: dict[_NodeKey, Location] = {}
        # For a node that may be a custom Function's: the result of `_call_sites` at its first op.
        self._call_sites_by_node: dict[_NodeKey, dict[int, Location]] = {}
        # The in-place ops on views, in order, each after its node's number.
        self._view_writes: list[tuple[int, Location]] = []

    def note(self, op: Op) -> None:
        """Call this for every op. Autograd has made the op's node, if any, just before."""
        self.works_on_gradients = self._works_on_gradients(op)
        number = torch_private.newest_node_number()
        key = threading.get_ident(), number
        if key in self._nodes:
            return
        location = self.locate(op.name)
        self._nodes[key] = location
        # A new node with gradients off: this may be the first op in a custom Function's forward.
        if not torch.is_grad_enabled():
            self._call_sites_by_node[key] = self._call_sites()
        if any(torch_private.view_base(target) is not None for target in op.targets):
            self._view_writes.append((number, location))

    def locate(self, op_name: str) -> Location:
        """Return the location of the running op; in a backward pass, that of its forward op."""
        # The frames are walked anew each time. A list of them would hold this one, and that cycle
        # would keep the tensors of all the others alive.
        optimizer = self.optimizer_steps.running(self._frames_of_pass())
        if optimizer is not None:
            return self._in_optimizer(op_name, optimizer)
        if torch_private.backward_id() == torch_private.NO_BACKWARD:
            location = self._from_stack(op_name)
            return replace(location, phase="optimizer") if self.works_on_gradients else location

        if self._is_sending_gradients():
            detail = "while the gradients were being exchanged"
            return replace(self._from_stack(op_name), phase="communication", detail=detail)
        node = torch_private.running_node()
        if node is None:  # in a callback at the end of the pass
            return replace(self._from_stack(op_name), phase="backward")
        return self._in_backward(op_name, node)

    def _is_sending_gradients(self) -> bool:
        if bucket_in_hook(self._frames_of_pass()) is not None:
            return True
        return any(map(torch_private.is_fsdp_frame, self._frames_of_pass()))

    def callers_tensors(self) -> list[Tensor]:
        """Return the tensors in the variables of the innermost function of the user's."""
        for frame in frames():
            if is_users(frame):
                if not frame.f_code.co_flags & inspect.CO_NEWLOCALS:  # a script's are its globals
                    break
                return [value for value in frame.f_locals.values() if type(value) is Tensor]
        return []

    def _frames_of_pass(self) -> Iterator[FrameType]:
        """Yield the frames inside the innermost backward pass or module; with neither, all."""
        entry = torch_private.backward_entry_code()
        for frame in frames():
            if frame.f_code is entry or self._module_running_in(frame) is not None:
                return
            yield frame

    def _works_on_gradients(self, op: Op) -> bool:
        if torch_private.backward_id() != torch_private.NO_BACKWARD:
            return False
        # What autograd records is part of a loss, as a penalty on the gradients is.
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in op.tensors):
            return False
        if not self.gradient_data.is_among(op.tensors):
            return False
        # Updated weights are computed from gradients too, and the next forward pass reads them.
        return all(self._module_running_in(frame) is None for frame in frames())

    def _in_optimizer(self, op_name: str, optimizer: torch.optim.Optimizer) -> Location:
        epsilons = [group.get("eps") for group in optimizer.param_groups]
        return replace(
            self._from_stack(op_name),
            module=None,
            phase="optimizer",
            detail=f"in {type(optimizer).__name__}",
            epsilon=min((eps for eps in epsilons if isinstance(eps, float)), default=None),
        )

    def _from_stack(self, op_name: str) -> Location:
        module = line = None
        for frame in frames():
            if line is None and is_users(frame):
                line = frame.f_code.co_filename, frame.f_lineno
            if module is None:
                module = self._module_running_in(frame)
            if line is not None and module is not None:
                break
        return Location(op_name, module, *(line or UNKNOWN_LINE))

    def _call_sites(self) -> dict[int, Location]:
        """Return where each function on the stack was called from, by the id of its code.

        A custom Function's node belongs to the line that called `apply`. From torch 2.14 `apply` is
        C code and leaves no frame, so we cannot yet tell which frame is the Function's forward. The
        node will tell us, in the backward pass.
        """
        call_sites = {}
        location = Location("", None, *UNKNOWN_LINE)
        for frame in reversed(list(frames())):
            call_sites[id(frame.f_code)] = location
            if is_users(frame):
                location = replace(
                    location, filename=frame.f_code.co_filename, lineno=frame.f_lineno
                )
            module = self._module_running_in(frame)
            if module is not None:
                location = replace(location, module=module)
        return call_sites

    def _module_running_in(self, frame: FrameType) -> str | None:
        return self._names.get(id(running_object(frame)))

    def _in_backward(self, op_name: str, node: Node) -> Location:
        """Locate an op by what lies between it and the start of the backward pass.

        That is a checkpoint's recomputation, a custom Function's backward, a hook on a gradient,
        or, for the derivative of an ordinary op, nothing.
        """
        node_name = node.name().rpartition(":")[2]  # without a C++ namespace
        forward = self._forward_location(node, node_name)
        entry = torch_private.backward_entry_code()
        checkpointing = torch_private.checkpointing_globals()

        users_line = None  # the innermost
        for frame in frames():
            if frame.f_code is entry:
                break
            if frame.f_globals is checkpointing:  # so this is a forward op
                location = self._from_stack(op_name)
                # The checkpointed function may be no module, and its caller has long returned.
                if location.module is None:
                    return replace(location, module=forward.module)
                return location
            if users_line is None and is_users(frame):
                users_line = frame.f_code.co_filename, frame.f_lineno
            # A custom Function's backward gets the node as its `ctx`.
            if users_line and first_argument(frame) is node:
                filename, lineno = users_line
                detail = f"{op_name} in {node_name} at {filename}:{lineno}"
                return replace(forward, phase="backward", detail=detail)

        if users_line:
            detail = "in a hook on a gradient"
            return Location(op_name, forward.module, *users_line, "backward", detail)
        return replace(forward, phase="backward", detail=f"{op_name} in {node_name}")

    def _forward_location(self, node: Node, node_name: str) -> Location:
        """Return the location of the op, or of the call of a custom Function, that made `node`."""
        number = torch_private.node_number(node)
        if torch_private.is_view_write(node):
            # This node is made after the in-place op that it wraps, so that is the last before it.
            earlier = bisect.bisect(self._view_writes, number, key=lambda write: write[0])
            if earlier:
                return self._view_writes[earlier - 1][1]
        elif hasattr(node, "variable") and id(node.variable) in self._owners:
            # This node adds to a weight's `.grad`, and belongs to no op.
            return replace(self._from_stack(node_name), module=self._owners[id(node.variable)])
        elif (key := (threading.get_ident(), number)) in self._nodes:
            return self._noted_location(node, key)
        # A node from before the step has no known line, so the call of backward stands in.
        return self._from_stack(re.sub(r"Backward\d*$", "", node_name))

    def _noted_location(self, node: Node, key: _NodeKey) -> Location:
        first_op = self._nodes[key]
        function = torch_private.custom_function_of(node)
        if function is None:
            return first_op
        # A forward that runs no op was never on the stack. The first op is then one that autograd
        # ran on its result, and has the caller's line already.
        forward_code = getattr(function.forward, "__code__", None)
        call_site = self._call_sites_by_node.get(key, {}).get(id(forward_code), first_op)
        return replace(call_site, op=function.__name__)
