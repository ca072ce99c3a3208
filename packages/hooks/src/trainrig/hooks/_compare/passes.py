"""The forward passes of `compare`: one records the reference, and the others measure against it."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from .._core import torch_private
from .._core.attachment import Site, register
from .._core.nested import Path, map_with_paths, tensors, tensors_by_path
from .._core.restore import same_buffers, same_random_state
from .distance import cast, dense, relative_error
from .ties import Chooser

_Values = dict[Path, Tensor]
_Key = tuple[str, int]  # a module's name, and the number of the call


@dataclass
class _Frame:
    key: _Key
    # For each input that was swapped: the caller's tensor, ours, and the version of ours.
    swapped: list[tuple[Tensor, Tensor, int]] = field(default_factory=list)


class _Run:
    """One forward pass that visits the inputs and outputs of the named modules."""

    def __init__(self, sites: list[Site], chooser: Chooser) -> None:
        self._sites, self.chooser = sites, chooser
        self.calls: dict[str, int] = defaultdict(int)
        self.stack: list[_Frame] = []

    def inputs(self, key: _Key, call: Any) -> Any:
        return None

    def output(self, key: _Key, output: Any) -> Any:
        return None

    def _hooks(self, name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
        def before(module: nn.Module, args: Any, kwargs: Any) -> Any:
            self.stack.append(_Frame((name, self.calls[name])))
            self.calls[name] += 1
            return self.inputs(self.stack[-1].key, (args, kwargs))

        def after(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            result = self.output(self.stack[-1].key, output)
            self.stack.pop()
            return result

        return before, after

    def run(self, model: nn.Module, call: tuple[Any, Any]) -> None:
        with same_random_state(), same_buffers(model), contextlib.ExitStack() as hooks:
            # A model may write to its inputs, or to a cache among them.
            args, kwargs = copy.deepcopy(call, {id(t): t.clone() for t in tensors(call)})
            for site in self._sites:
                if site.names[0]:
                    before, after = self._hooks(site.names[0])
                    hooks.enter_context(register(site.module, before, before=True))
                    hooks.enter_context(register(site.module, after, before=False))
            # By hand, since the model may be TorchScript or have its hooks inside a wrapper.
            self.stack.append(_Frame(("", 0)))
            self.calls[""] = 1
            with self.chooser:
                output = model(*args, **kwargs)
            self.output(("", 0), output)


class Record(_Run):
    def __init__(self, sites: list[Site]) -> None:
        super().__init__(sites, Chooser({}, 0))
        self.seen_inputs: dict[_Key, _Values] = {}
        self.seen_outputs: dict[_Key, _Values] = {}
        self._copies = WeakTensorKeyDictionary()

    def _copy(self, tensor: Tensor) -> Tensor:
        """Copy once a tensor that is one module's output and the next one's input."""
        version, kept = self._copies.get(tensor, (None, None))
        if version != torch_private.version(tensor):
            kept = dense(tensor).clone()
            self._copies[tensor] = torch_private.version(tensor), kept
        return kept  # type: ignore[no-any-return]

    def inputs(self, key: _Key, call: Any) -> None:
        self.seen_inputs[key] = {p: self._copy(t) for p, t in tensors_by_path(call).items()}

    def output(self, key: _Key, output: Any) -> None:
        self.seen_outputs[key] = {p: self._copy(t) for p, t in _outputs(output).items()}


def _outputs(output: Any) -> _Values:
    return {_same_path(path): tensor for path, tensor in tensors_by_path(output).items()}


def _same_path(path: Path) -> Path:
    """Let a tensor match the first of a tuple, as implementations differ in that."""
    return () if path == (0,) else path


def _is_shared(call: Any, path: Path) -> bool:
    """Tell whether an input sits in a list or the like, which must stay the caller's own."""
    container = call[path[0]][path[1]]
    for key in path[2:]:
        if not isinstance(container, tuple):
            return True
        container = container[key]
    return False


class Measure(_Run):
    """Measures outputs against the record.

    Given the `coarsest` dtype of the two models, it then hands on the recorded values, and breaks
    near ties as the record did. With `rounded`, the values pass through that dtype first.
    """

    def __init__(
        self,
        sites: list[Site],
        record: Record,
        coarsest: torch.dtype | None = None,
        *,
        rounded: bool = False,
    ) -> None:
        epsilon = torch.finfo(coarsest).eps if coarsest else 0
        super().__init__(sites, Chooser(record.chooser.made if coarsest else {}, epsilon))
        self._record, self._feed = record, coarsest is not None
        self._via = coarsest if rounded else None
        self.errors: dict[str, float] = {}
        self.compared: set[str] = set()
        self.reshaped: set[str] = set()
        self.dtypes: set[torch.dtype] = set()

    def _measure(self, name: str, got: Tensor, want: Tensor) -> Tensor:
        error = relative_error(dense(got), want)
        self.errors[name] = max(error, self.errors.get(name, 0))
        plain = got.layout == torch.strided and not (got.is_nested or got.is_quantized)
        if not (self._feed and plain) or got.is_floating_point() != want.is_floating_point():
            return got
        if self._via is not None and want.is_floating_point():
            want = cast(want, self._via, want.device)
        fed = cast(want, got.dtype, got.device)
        if torch.equal(fed, got):
            return got  # which keeps any aliasing
        return torch.empty_like(got).copy_(fed)  # in the layout that the next op expects

    def inputs(self, key: _Key, call: Any) -> Any:
        wanted = self._record.seen_inputs.get(key, {})
        *_, caller, frame = self.stack

        def visit(path: Path, got: Tensor) -> Tensor:
            want = wanted.get(path)
            # Implementations pass masks in different forms, which are not theirs to swap.
            if want is None or got.is_nested or want.shape != got.shape:
                return got
            if want.is_floating_point() != got.is_floating_point() or _is_shared(call, path):
                return got
            fed = self._measure(caller.key[0], got, want)  # the caller's code made this input
            if fed is not got:
                frame.swapped.append((got, fed, torch_private.version(fed)))
            return fed

        return map_with_paths(visit, call) if self._feed else None

    def output(self, key: _Key, output: Any) -> Any:
        name, wanted = key[0], self._record.seen_outputs.get(key, {})

        def visit(path: Path, got: Tensor) -> Tensor:
            if (want := wanted.get(_same_path(path))) is None:
                return got
            if want.shape != dense(got).shape:
                self.reshaped.add(name)
                return got
            self.compared.add(name)
            self.dtypes.update([got.dtype, want.dtype])
            fed = self._measure(name, got, want)
            if fed is not got and any(got is t for _, t, _ in self.stack[-1].swapped):
                return got.copy_(fed)  # an in-place module returns its input
            return fed

        result = map_with_paths(visit, output)
        for original, fed, version in self.stack[-1].swapped:
            if (
                torch_private.version(fed) != version
            ):  # the module wrote to its input, for the caller
                original.copy_(fed)
        return result if self._feed else None
