"""The part of a watch that goes into a compiled graph.

The compiler's front end is slow, and all that it reads becomes a guard that runs at every step. So
it sees little more than one call of `_post` per module, whose body runs when the graph is traced
for autograd. That can tell when modules share a tensor, and reduces it and its gradient once.
"""

import itertools
import math
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from .._core import torch_private
from .._core.nested import tensors_among
from .._core.values import REDUCIBLE, floats, widened
from .._find_nan.locations import frames
from .codes import CODE_BITS, INPUT_GRAD, MORE, OUTPUT_GRAD

PLACES = 3  # how many codes the backward box holds
_GRAPHS_WITH_CONSTANTS = 2  # well below the number that torch.compile keeps for one function
_Code = Tensor | int

# By mailbox. If hooks held the boxes, each would add a slow guard that its own are the others'.
_boxes: dict[int, tuple[Tensor, Tensor]] = {}
_histories: dict[int, tuple[list[int], set[int]]] = {}  # the modules' ids, and a number per graph
_keys = itertools.count()


class Mailbox:
    """Where compiled code, which cannot append to a list, leaves the codes of its first event."""

    def __init__(self, modules: list[nn.Module], device: torch.device) -> None:
        # Not as decorators, which would load the compiler on import.
        torch.compiler.allow_in_graph(_post)
        torch.compiler.assume_constant_result(_may_be_shared)
        with torch.inference_mode(False):
            self.forward = torch.zeros((), dtype=torch.int64, device=device)
            self.backward = self.forward.clone()
        self.key = next(_keys)
        _boxes[self.key] = self.forward, self.backward
        _histories[self.key] = list(map(id, modules)), set()
        weakref.finalize(self, _forget, self.key)


def _forget(key: int) -> None:
    del _boxes[key], _histories[key]


class Sender:
    """Traces the watching of one module into the graph."""

    def __init__(self, mailbox: Mailbox, code: int, depth: int) -> None:
        self.key, self.code = mailbox.key, code
        self.depth = depth  # how many watched modules enclose this one
        with torch.inference_mode(False):
            self.code_tensor = mailbox.forward.new_tensor(code)

    def send(self, args: Any, kwargs: Any, output: Any) -> None:
        # A constant costs less, but would keep blocks compiled one by one from sharing a graph.
        code = self.code_tensor if _may_be_shared(self.key) else self.code
        inputs = tensors_among((*args, *kwargs.values()))
        _post(inputs, tensors_among((output,)), *_boxes[self.key], code, self.depth)


def _may_be_shared(key: int) -> bool:
    """Tell whether the graph being traced may serve several blocks. A wrong guess costs time."""
    (root, *parts), graphs = _histories[key]
    graphs.add(torch_private.version(_boxes[key][0]))  # which changes whenever a graph runs
    if len(graphs) > _GRAPHS_WITH_CONSTANTS:
        return True
    # Otherwise, it depends on whether the compiler was entered from inside the model.
    for frame in frames():
        if frame.f_code.co_varnames[:1] == ("self",):
            running = id(frame.f_locals.get("self"))
            if running in parts or (running == root and frame.f_code.co_name == "forward"):
                return True
    return False


def _post(
    inputs: list[Tensor],
    outputs: list[Tensor],
    forward: Tensor,
    backward: Tensor,
    code: _Code,
    depth: int,
) -> None:
    if torch_private.transforming():
        return
    for tensor in outputs:
        if probe := _probe(tensor, backward):
            probe.maker = code
            while probe.takers and probe.takers[-1][1] > depth:  # they are part of the maker
                probe.takers.pop()
            seen, probe.version = probe.version, torch_private.version(tensor)
            if seen == probe.version and not tensor.is_leaf:
                continue
        if (values := floats(_padded(tensor))) is not None:
            high = widened(values).amax()
            keep = (high.abs() < math.inf) | (forward != 0)
            forward.data.copy_(torch.where(keep, forward, high.isnan() + code))
    for tensor in inputs:
        if not any(tensor is output for output in outputs) and (probe := _probe(tensor, backward)):
            probe.takers.append((code, depth))


def _padded(tensor: Tensor) -> Tensor:
    """Add a zero to a tensor whose size depends on the data, since `amax` refuses an empty one."""
    if isinstance(size := tensor.numel(), int):
        return tensor
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if statically_known_true(size > 0) or not _is_plain(tensor):
        return tensor
    return torch.cat([tensor.detach().flatten(), tensor.new_zeros(1)])


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not hasattr(tensor, "to_local")


class _Probe:
    """The one hook on a tensor's gradient. It knows the modules that return or take the tensor."""

    __torch_unserializable__ = True

    def __init__(self, box: Tensor) -> None:
        self.box = box
        self.version = -1  # of the tensor when it was last reduced
        self.maker: _Code | None = None  # the outermost
        self.takers: list[tuple[_Code, int]] = []  # with their depths, as their calls ended

    def __call__(self, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        entries = [] if self.maker is None else [(self.maker, OUTPUT_GRAD)]
        # A module that ends after a deeper one encloses it, and only handed the tensor on.
        pairs = itertools.pairwise([(0, 0), *self.takers])
        takers = [code for (_, before), (code, depth) in pairs if depth >= before]
        # What encloses the first and the last also encloses those that find no room.
        entries += [(taker, INPUT_GRAD) for taker in takers[-1:] + takers[:-1]]
        packed: _Code = 0
        for code, role in entries[:PLACES]:
            packed = packed * (1 << CODE_BITS) + code + (role << 2)
        keep = (_padded(gradient).detach().abs().amax() < math.inf) | (self.box != 0)
        self.box.data.copy_(torch.where(keep, self.box, packed + MORE * (len(entries) > PLACES)))


def _probe(tensor: Tensor, box: Tensor) -> _Probe | None:
    """Return the probe on `tensor`, if its gradient can be reduced as it is and on this rank."""
    wanted = tensor.requires_grad and torch.is_grad_enabled() and tensor.dtype in REDUCIBLE
    if not (wanted and _is_plain(tensor) and _padded(tensor).numel() > 0):
        return None
    if tensor.is_leaf and not torch_private.is_traced(tensor):
        return None  # the "eager" backend runs this on real tensors, and the hook would stay
    hooks = torch_private.gradient_hooks(tensor)
    if id(box) not in hooks:
        torch_private.allow_writes_in_backward(box)
        hooks[id(box)] = _Probe(box)
    probe: _Probe = hooks[id(box)]
    return probe
