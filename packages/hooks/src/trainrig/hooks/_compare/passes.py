"""The forward passes of `compare`: one records the reference, and the others measure against it."""

import contextlib
import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from .._core import torch_private
from .._core.attachment import Site, register
from .._core.nested import Path, map_with_paths, tensors, tensors_by_path
from .._core.restore import same_buffers, same_random_state
from .._core.stack import inside_compiled_function
from .distance import cast, dense, relative_error
from .pairing import ModelCall
from .ties import TieBreaker


class CallId(NamedTuple):
    """A module's name, and how many of its calls came before this one."""

    name: str
    number: int


class _FedInput(NamedTuple):
    """An input that a module got in place of its caller's tensor."""

    original: Tensor
    fed: Tensor
    version: int  # of `fed` before the call, to tell whether the module wrote to it


@dataclass
class _RunningCall:
    id: CallId
    fed_inputs: list[_FedInput] = field(default_factory=list)


class _Pass:
    """One forward pass that visits the inputs and outputs of the sites, and the model's output.

    It leaves the model, its inputs and the random state as they were.
    """

    def __init__(self, sites: list[Site], ties: TieBreaker) -> None:
        self.ties = ties
        self.calls: Counter[str] = Counter()
        self.ran_compiled_code = False  # eagerly, since hooks and compiled code do not mix
        self._sites = sites
        self._running: list[_RunningCall] = []  # the outermost first

    def run(self, call: ModelCall) -> None:
        with same_random_state(), same_buffers(call.model), contextlib.ExitStack() as hooks:
            args, kwargs = copy_inputs((call.args, call.kwargs))
            for site in self._sites:
                if site.name:
                    before, after = self._hooks(site.name)
                    hooks.enter_context(register(site.module, before, before=True))
                    hooks.enter_context(register(site.module, after, before=False))

            # The model itself gets no hooks: it may be TorchScript, or have them inside a wrapper.
            root = self._begin_call("")
            with torch_private.intercepting_ops(self._run_op):
                output = call.model(*args, **kwargs)
            self._visit_output(root, output)

    def _run_op(self, op: Any, *call: Any) -> Any:
        self.ran_compiled_code = self.ran_compiled_code or inside_compiled_function()
        return self.ties.run_op(op, *call)

    def _begin_call(self, name: str) -> CallId:
        call_id = CallId(name, self.calls[name])
        self.calls[name] += 1
        self._running.append(_RunningCall(call_id))
        return call_id

    def _hooks(self, name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
        def before(module: nn.Module, args: Any, kwargs: Any) -> Any:
            return self._visit_inputs(self._begin_call(name), (args, kwargs))

        def after(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            replacement = self._visit_output(self._running[-1].id, output)
            self._running.pop()
            return replacement

        return before, after

    def _visit_inputs(self, call_id: CallId, inputs: Any) -> Any:
        """See a call's `(args, kwargs)`, and return their replacement or None."""
        raise NotImplementedError

    def _visit_output(self, call_id: CallId, output: Any) -> Any:
        """See a call's output, and return its replacement or None."""
        raise NotImplementedError


def copy_inputs(inputs: Any) -> Any:
    """Copy deeply, since a model may write to its inputs or to a cache among them."""
    # deepcopy refuses a tensor that is part of a graph, so it is handed clones as ready copies.
    clones = {id(tensor): tensor.clone() for tensor in tensors(inputs)}
    return copy.deepcopy(inputs, clones)


class RecordingPass(_Pass):
    """Keeps a copy of the tensors that each call takes and returns, by their paths."""

    def __init__(self, sites: list[Site]) -> None:
        super().__init__(sites, TieBreaker(follow={}, epsilon=0))
        self.inputs: dict[CallId, dict[Path, Tensor]] = {}
        self.outputs: dict[CallId, dict[Path, Tensor]] = {}
        self._copies = WeakTensorKeyDictionary()  # for each live tensor, a version and its copy

    def _copy(self, tensor: Tensor) -> Tensor:
        """Copy once a tensor that is one module's output and the next one's input."""
        version = torch_private.version(tensor)
        copied_version, copied = self._copies.get(tensor, (None, None))
        if copied_version != version:
            copied = dense(tensor).clone()
            self._copies[tensor] = version, copied
        return copied  # type: ignore[no-any-return]

    def _visit_inputs(self, call_id: CallId, inputs: Any) -> None:
        self.inputs[call_id] = {}
        for path, tensor in tensors_by_path(inputs).items():
            self.inputs[call_id][path] = self._copy(tensor)

    def _visit_output(self, call_id: CallId, output: Any) -> None:
        self.outputs[call_id] = {}
        for path, tensor in tensors_by_path(output).items():
            self.outputs[call_id][_output_path(path)] = self._copy(tensor)


def _output_path(path: Path) -> Path:
    """Let `x` match the first item of `(x, weights)`, as implementations differ in that."""
    return () if path == (0,) else path


class MeasuringPass(_Pass):
    """Measures each module's outputs against the record, and keeps its worst error in `errors`.

    With `feed_as`, the coarsest dtype of the two models, it also feeds each layer the recorded
    values, and breaks that dtype's near ties as the record did. If `rounded`, the values pass
    through that dtype first.
    """

    def __init__(
        self,
        sites: list[Site],
        record: RecordingPass,
        *,
        feed_as: torch.dtype | None = None,
        rounded: bool = False,
    ) -> None:
        if feed_as is None:
            ties = TieBreaker(follow={}, epsilon=0)
        else:
            ties = TieBreaker(follow=record.ties.choices, epsilon=torch.finfo(feed_as).eps)
        super().__init__(sites, ties)
        self._record = record
        self.unmatched_outputs: list[Path] = []  # of the reference model itself
        self._feeds = feed_as is not None
        self._round_to = feed_as if rounded else None
        self.errors: dict[str, float] = {}
        # The modules with some output of the recorded shape, and those with some of another shape.
        self.compared: set[str] = set()
        self.reshaped: set[str] = set()
        self.dtypes: set[torch.dtype] = set()  # of the compared outputs, in both models

    def _visit_inputs(self, call_id: CallId, inputs: Any) -> Any:
        if not self._feeds:
            return None
        recorded = self._record.inputs.get(call_id, {})
        *_, caller, call = self._running

        def visit(path: Path, got: Tensor) -> Tensor:
            want = recorded.get(path)
            if want is None or not _same_form(got, want) or _in_mutable_container(inputs, path):
                return got
            # The caller's code made this input, so any error in it is the caller's.
            self._note_error(caller.id.name, got, want)
            fed = self._replacement(got, want)
            if fed is not got:
                call.fed_inputs.append(_FedInput(got, fed, torch_private.version(fed)))
            return fed

        return map_with_paths(visit, inputs)

    def _visit_output(self, call_id: CallId, output: Any) -> Any:
        recorded = self._record.outputs.get(call_id, {})
        fed_inputs = self._running[-1].fed_inputs

        def visit(path: Path, got: Tensor) -> Tensor:
            want = recorded.get(_output_path(path))
            if want is None:
                return got
            if want.shape != dense(got).shape:
                self.reshaped.add(call_id.name)
                return got
            self.compared.add(call_id.name)
            self.dtypes.update([got.dtype, want.dtype])
            self._note_error(call_id.name, got, want)
            fed = self._replacement(got, want)
            # An in-place module returns its input. Its caller may read either, so both are fed.
            if fed is not got and any(got is entry.fed for entry in fed_inputs):
                return got.copy_(fed)
            return fed

        if not call_id.name:
            self.unmatched_outputs = _unmatched(recorded, output)
        replacement = map_with_paths(visit, output)
        # A module that wrote to its input meant that for the caller, whose tensor it did not get.
        for original, fed, version in fed_inputs:
            if torch_private.version(fed) != version:
                original.copy_(fed)
        return replacement if self._feeds else None

    def _note_error(self, name: str, got: Tensor, want: Tensor) -> None:
        error = relative_error(dense(got), want)
        self.errors[name] = max(error, self.errors.get(name, 0))

    def _replacement(self, got: Tensor, want: Tensor) -> Tensor:
        """Return `want` in the form of `got`, or `got` itself if it is to stay."""
        is_plain = got.layout == torch.strided and not (got.is_nested or got.is_quantized)
        if not (self._feeds and is_plain) or got.is_floating_point() != want.is_floating_point():
            return got
        if self._round_to is not None and want.is_floating_point():
            want = cast(want, self._round_to, want.device)
        fed = cast(want, got.dtype, got.device)
        if torch.equal(fed, got):
            return got  # which keeps any aliasing
        return torch.empty_like(got).copy_(fed)  # in the layout that the next op expects


def _unmatched(recorded: dict[Path, Tensor], output: Any) -> list[Path]:
    """Return the paths at which `output` has a tensor of another shape than the record."""
    found = {_output_path(path): dense(got) for path, got in tensors_by_path(output).items()}
    return [path for path, got in found.items() if recorded.get(path, got).shape != got.shape]


def _same_form(got: Tensor, want: Tensor) -> bool:
    """Tell whether one input can stand for the other.

    One attention layer may take a boolean mask where another takes an additive one of more
    dimensions.
    """
    if got.is_nested or got.shape != want.shape:
        return False
    return got.is_floating_point() == want.is_floating_point()


def _in_mutable_container(inputs: Any, path: Path) -> bool:
    """Tell whether an input sits in a list or the like, which must stay the caller's own.

    A U-Net's blocks append to a list of skip connections. In a copy, those would be lost.
    """
    args_or_kwargs, argument, *inner_keys = path
    container = inputs[args_or_kwargs][argument]
    for key in inner_keys:
        if not isinstance(container, tuple):
            return True
        container = container[key]
    return False
