"""The part of a watch that goes into a compiled graph.

The compiler traces twice. Its front end reads Python bytecode, slowly, and all that it reads
becomes a guard that runs at every step. So it is shown little more than one call of `_watch_call`
for each module. The body of that runs in the second trace, for autograd, on stand-ins for the
tensors. There it can tell when modules share a tensor, and so reduces the tensor and its gradient
only once.
"""

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from .._core import torch_private
from .._core.nested import tensors_among
from .._core.stack import frames, running_object
from .._core.values import REDUCIBLE, floats, is_distributed, widened
from .codes import CODE_BITS, CODES_PER_CELL, ROLE_SHIFT, code_of
from .events import INPUT_GRAD, MORE_CONSUMERS, OUTPUT, OUTPUT_GRAD, OUTSIDE, WEIGHT_GRAD, Subject
from .repeats import RemembersReduction

_INPUT_CODE = code_of(OUTSIDE, OUTPUT)
_MOST_GRAPHS_WITH_CONSTANTS = 2  # well below the number that torch.compile keeps for one function

# A module's OUTPUT code: a constant of the graph, or a scalar that the graph takes as an input.
_Code = Tensor | int


class _TracingHistory(NamedTuple):
    """What `_may_be_shared` knows of one watch."""

    module_ids: list[int]  # the model's own comes first
    graphs: set[int]  # a different number for each graph that has been traced


# These go by the key of a report. If each hook held the tensors itself, it would add a slow guard
# that its own are the same as the other hooks'.
_report_tensors: dict[int, tuple[Tensor, Tensor]] = {}
_histories: dict[int, _TracingHistory] = {}
_keys = itertools.count()


class CompiledReport:
    """Scalars, its *cells*, in which compiled code writes its first events. It cannot fill a list.

    `inputs` holds a code if the model got a bad input, and `forward` that of the first bad output.
    `backward` holds up to three codes for the first bad gradient. `weights` holds that of the first
    bad gradient of a weight, under compiled autograd. Each is 0 at first, and keeps its first code.

    All devices write to the same cells, so that "first" holds across them.
    """

    def __init__(self, modules: list[nn.Module], device: torch.device) -> None:
        # Not as decorators, which would load the compiler on import.
        torch.compiler.allow_in_graph([_watch_call, _watch_input, _watch_gradient])
        torch.compiler.assume_constant_result(_may_be_shared)
        torch.compiler.assume_constant_result(_compiles_autograd)
        self.inputs = _scalar(0, device)
        self.forward = _scalar(0, device)
        self.backward = _scalar(0, device)
        self.weights = _scalar(0, device)
        self.key = next(_keys)
        _report_tensors[self.key] = self.forward, self.backward
        _histories[self.key] = _TracingHistory(list(map(id, modules)), set())
        weakref.finalize(self, _forget, self.key)

    def trace_inputs(self, args: Any, kwargs: Any) -> None:
        """Add the test of the model's inputs to the graph."""
        for tensor in tensors_among((*args, *kwargs.values())):
            if tensor.is_floating_point():
                _watch_input(tensor, self.inputs)

    def trace_gradient(self, gradient: Tensor, subjects: list[Subject]) -> None:
        """Add the test of an activation's gradient to a graph of compiled autograd."""
        # The first and the last consumer get the room, as in `CompiledGradientHook`.
        entries = [(code_of(subject.module, OUTPUT), subject.role) for subject in subjects]
        if len(entries) > CODES_PER_CELL:
            entries.insert(CODES_PER_CELL - 1, entries.pop())
        _watch_gradient(gradient, self.backward, _packed(entries))

    def trace_weight_gradient(self, gradient: Tensor, module: int) -> None:
        """Add the test of a weight's gradient to a graph of compiled autograd."""
        _watch_gradient(gradient, self.weights, code_of(module, WEIGHT_GRAD))
        self.weights.add_(0)  # the new version tells eager code that a backward pass has run


def _scalar(value: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # noqa: FBT003 (torch.compile refuses the keyword)
        scalar = torch.full((), value, dtype=torch.int64, device=device)
    # Inductor gives up CUDA graphs for a graph that writes to an input which may move.
    torch_private.mark_static_address(scalar)
    return scalar


def keep_first(cell: Tensor, highest: Tensor, code: _Code) -> None:
    """Write `code` in an empty `cell` if the scalar `highest` is NaN or Inf, with no sync."""
    is_finite = (highest.abs() < math.inf).to(cell.device)
    cell.data.copy_(torch.where(is_finite | (cell != 0), cell, code))


def _forget(key: int) -> None:
    del _report_tensors[key], _histories[key]


class GraphWriter:
    """Traces the watching of one module into the graph."""

    def __init__(self, report: CompiledReport, code: int, depth: int) -> None:
        self.key = report.key
        self.code = code
        self.depth = depth  # how many watched modules enclose this one
        with torch.inference_mode(False):  # noqa: FBT003 (torch.compile refuses the keyword)
            self.code_tensor = report.forward.new_full((), code)

    def trace_call(self, args: Any, kwargs: Any, output: Any) -> None:
        """Add one call of the module. The compiler's front end reads this, so it is kept short."""
        # A constant costs less, but would keep blocks compiled one by one from sharing a graph.
        code = self.code_tensor if _may_be_shared(self.key) else self.code
        inputs = tensors_among((*args, *kwargs.values()))
        outputs = tensors_among((output,))
        cells = _report_tensors[self.key]
        _watch_call(inputs, outputs, *cells, code, self.depth, _compiles_autograd())


def _compiles_autograd() -> bool:
    """Ask during the first trace, since the second turns compiled autograd off."""
    return torch_private.compiles_autograd()


def _may_be_shared(key: int) -> bool:
    """Tell whether the graph being traced may serve several blocks. A wrong guess costs time."""
    (model_id, *part_ids), graphs = _histories[key]
    forward, _ = _report_tensors[key]
    # A graph runs before the next is traced, and each run changes the version.
    graphs.add(torch_private.version(forward))
    if len(graphs) > _MOST_GRAPHS_WITH_CONSTANTS:
        return True
    # If the model is running already, then the compiler was entered for a part of it.
    for frame in frames():
        running = id(running_object(frame))
        if running in part_ids or (running == model_id and frame.f_code.co_name == "forward"):
            return True
    return False


def _watch_call(
    inputs: list[Tensor],
    outputs: list[Tensor],
    forward: Tensor,
    backward: Tensor,
    code: _Code,
    depth: int,
    compiles_autograd: bool,
) -> None:
    """Reduce a call's outputs into `forward`, and have its gradients reduced into `backward`."""
    if torch_private.transforming():
        return
    # Compiled autograd loses a tensor that has this mark, and has no need of it.
    if torch.is_grad_enabled() and not compiles_autograd:
        torch_private.allow_writes_in_backward(backward)

    for tensor in outputs:
        hook = _gradient_hook(tensor, backward)
        if hook:
            hook.set_producer(code, depth)
        if hook is None or hook.needs_reduction(tensor):
            _report_values(tensor, forward, code)

    for tensor in inputs:
        if any(tensor is output for output in outputs):
            continue
        hook = _gradient_hook(tensor, backward)
        if hook:
            hook.consumers.append(_Consumer(code, depth))


def _watch_input(tensor: Tensor, cell: Tensor) -> None:
    if not torch_private.transforming():
        _report_values(tensor, cell, _INPUT_CODE)


def _report_values(tensor: Tensor, cell: Tensor, code: _Code) -> None:
    values = floats(_padded(tensor))
    if values is None:
        return
    # The greatest value is NaN if any is, and is not moved by a -Inf that serves as a mask.
    highest = widened(values).amax()
    keep_first(cell, highest, highest.isnan().to(cell.device) + code)


def _watch_gradient(gradient: Tensor, cell: Tensor, code: _Code) -> None:
    values = floats(_padded(gradient))
    if values is not None:
        keep_first(cell, widened(values).abs().amax(), code)


def _packed(entries: Sequence[tuple[_Code, int]]) -> _Code:
    """Pack as many as fit of these pairs of a module's OUTPUT code and a role."""
    packed: _Code = 0
    for code, role in entries[:CODES_PER_CELL]:
        packed = packed * (1 << CODE_BITS) + code + (role << ROLE_SHIFT)
    if len(entries) > CODES_PER_CELL:
        packed = packed + MORE_CONSUMERS
    return packed


class _Consumer(NamedTuple):
    code: _Code
    depth: int


@unserializable_hook
class CompiledGradientHook(RemembersReduction):
    """The one hook on a tensor's gradient. It knows the modules that return or take the tensor."""

    def __init__(self, backward: Tensor) -> None:
        self.backward = backward
        self.reduced_version = -1
        self.producer: _Code | None = None  # the outermost
        self.consumers: list[_Consumer] = []  # in the order that their calls ended

    def set_producer(self, code: _Code, depth: int) -> None:
        """Note a module that returns the tensor. Consumers inside it count as a part of it."""
        self.producer = code
        while self.consumers and self.consumers[-1].depth > depth:
            self.consumers.pop()

    def __call__(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            _watch_gradient(gradient, self.backward, self._packed_codes())

    def _packed_codes(self) -> _Code:
        """Return what to report if the gradient is bad: the producer, and consumers as fit."""
        entries = []
        if self.producer is not None:
            entries.append((self.producer, OUTPUT_GRAD))
        # The verdict names the module around all listed consumers. What encloses the last and the
        # first also encloses those between, so these two get the room.
        consumers = self._innermost_consumers()
        for code in consumers[-1:] + consumers[:-1]:
            entries.append((code, INPUT_GRAD))
        return _packed(entries)

    def _innermost_consumers(self) -> list[_Code]:
        """Leave out a module that ends right after a deeper one: it only handed the tensor on."""
        codes = []
        previous_depth = 0
        for code, depth in self.consumers:
            if depth >= previous_depth:
                codes.append(code)
            previous_depth = depth
        return codes


def _gradient_hook(tensor: Tensor, backward: Tensor) -> CompiledGradientHook | None:
    """Return the hook on `tensor`, if its gradient can be reduced as it is and on this rank."""
    wanted = tensor.requires_grad and torch.is_grad_enabled() and tensor.dtype in REDUCIBLE
    if not (wanted and _is_plain(tensor) and _padded(tensor).numel() > 0):
        return None
    if tensor.is_leaf and not torch_private.is_traced(tensor):
        return None  # the "eager" backend runs this on real tensors, and the hook would stay
    hooks = torch_private.gradient_hooks(tensor)
    if id(backward) not in hooks:
        hooks[id(backward)] = CompiledGradientHook(backward)
    hook: CompiledGradientHook = hooks[id(backward)]
    return hook


def _padded(tensor: Tensor) -> Tensor:
    """Add a zero to a tensor whose size depends on the data, since `amax` refuses an empty one."""
    size = tensor.numel()
    if isinstance(size, int):
        return tensor
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if statically_known_true(size > 0) or not _is_plain(tensor):
        return tensor
    return torch.cat([tensor.detach().flatten(), tensor.new_zeros(1)])


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not is_distributed(tensor)
