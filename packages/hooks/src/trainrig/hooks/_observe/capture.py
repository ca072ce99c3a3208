"""`capture` keeps copies of outputs, inputs and gradients."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._core.attachment import Site
from .._core.nested import Path, map_tensors, map_with_paths
from .._core.patterns import Pattern, require_arguments
from .calls import CallAttachment, CallHook, Inputs

_MOST_NAMES_IN_ERROR = 20

# Marks the place of a tensor in an output's structure, without keeping that tensor alive.
_PLACEHOLDER = torch.empty(0, device="meta")

# Keeps one call at the same index in all lists. A capture must pickle, so it cannot own a lock.
_lock = threading.Lock()


class CallsByName(dict[str, list[Any]]):
    """For each module name, one entry per call. Its KeyError says what to do."""

    # The option of `capture` that would have filled this dict, if it was off.
    option: str | None = None

    def __missing__(self, name: str) -> list[Any]:
        if self.option:
            raise KeyError(f"{self.option} were not captured; pass {self.option}=True to capture()")
        matched = list(self)[:_MOST_NAMES_IN_ERROR]
        raise KeyError(f"{name!r} was not captured; the pattern matched {matched}")


class Capture(CallAttachment):
    """What `capture` kept. Each attribute maps a module's name to a list with an entry per call.

    Entry `i` of all three belongs to one call, also with several threads. The lists stay after the
    hooks come off. Looking up what was not captured raises `KeyError`.

    Attributes:
        outputs: What the module returned.
        inputs: With `inputs=True`, its `Inputs` as they were before the call.
        grads: With `grads=True`, the output's gradient from the latest backward pass. It has the
            output's structure, with `None` where no gradient arrived.
    """

    def __init__(
        self,
        model: nn.Module,
        pattern: Pattern,
        grads: bool,
        inputs: bool,
        device: torch.device | str | None,
        reduce: Callable[[Tensor], Any] | None,
    ) -> None:
        if reduce is not None:
            require_arguments(reduce, "tensor")
        self._device = None if device is None else torch.device(device)
        self._reduce = reduce
        # The calls that have not returned, each with its thread. They are the last in `inputs`.
        self._unfinished: dict[Site, list[tuple[int, Inputs]]] = {}
        before = self._keep_inputs if inputs else None
        super().__init__(
            model, pattern, "capture", before=before, after=self._keep_output, gradients=grads
        )
        self.outputs = self._empty_lists("outputs", wanted=True)
        self.inputs = self._empty_lists("inputs", wanted=inputs)
        self.grads = self._empty_lists("grads", wanted=grads)

    def _empty_lists(self, option: str, *, wanted: bool) -> dict[str, list[Any]]:
        lists = CallsByName()
        if not wanted:
            lists.option = option
            return lists
        for site in self._sites:
            for name in site.names:
                lists[name] = []
        return lists

    def _copy(self, tensor: Tensor) -> Tensor:
        """Detaching alone is not enough: a later in-place op would change what we kept."""
        if tensor.requires_grad:
            tensor = tensor.detach()
        if self._device is None:
            return tensor.clone()
        return tensor.to(self._device, copy=True)

    def _keep(self, tensor: Tensor) -> Any:
        """Return what is to be stored for one tensor."""
        if self._reduce is None:
            return self._copy(tensor)
        # The reduction may be a view, which would change with the tensor and keep it all alive.
        return map_tensors(self._copy, self._reduce(tensor.detach()))

    def _keep_inputs(self, hook: CallHook, args: Any, kwargs: Any) -> None:
        kept = map_tensors(self._keep, Inputs(args, dict(kwargs)))
        with _lock:
            self._unfinished.setdefault(hook.site, []).append((threading.get_ident(), kept))
            for name in hook.site.names:
                self.inputs[name].append(kept)

    def _keep_output(self, hook: CallHook, args: Any, kwargs: Any, output: Any) -> None:
        kept = map_tensors(self._keep, output)
        with _lock:
            self._finish_inputs(hook.site)
            for name in hook.site.names:
                self.outputs[name].append(kept)
            store = self._add_gradient_entry(hook.site, output) if self.grads else None
        if store:
            self._on_gradients(hook, output, store)

    def _finish_inputs(self, site: Site) -> None:
        """Move the inputs of the call that returns ahead of those of calls that have not.

        Those run on another thread, enclose this one, or have raised.
        """
        unfinished = self._unfinished.get(site, [])
        threads = [thread for thread, _ in unfinished]
        if threading.get_ident() not in threads:
            return
        from_end = threads[::-1].index(threading.get_ident()) + 1
        count = len(unfinished)
        _, kept = unfinished.pop(-from_end)
        for name in site.names:
            calls = self.inputs[name]
            # The caller may have emptied the list since some of these calls began.
            if len(calls) >= from_end and calls[-from_end] is kept:
                start = max(0, len(calls) - count)
                calls.insert(start, calls.pop(-from_end))

    def _detach(self) -> None:
        self._unfinished = {}
        super()._detach()

    def _add_gradient_entry(self, site: Site, output: Any) -> Callable[[Path, Tensor], None]:
        """Add this call's entry to `grads`, and return the hook that fills in each gradient.

        They arrive in reverse, and some never do. Adding the entry first keeps `grads[name][i]`
        with `outputs[name][i]`.
        """
        structure = map_tensors(lambda tensor: _PLACEHOLDER, output)
        blank_entry = map_tensors(lambda tensor: None, structure)
        places = []  # for each name of the module, its list and the index of this call
        for name in site.names:
            calls = self.grads[name]
            places.append((calls, len(calls)))
            calls.append(blank_entry)

        arrived: dict[Path, Any] = {}

        def store(path: Path, gradient: Tensor) -> None:
            arrived[path] = self._keep(gradient)
            # Tuples cannot be changed, so the entry is built anew.
            entry = map_with_paths(lambda path, _: arrived.get(path), structure)
            for calls, index in places:
                if index < len(calls):  # the caller may have emptied the list
                    calls[index] = entry

        return store


def capture(
    model: nn.Module,
    pattern: Pattern,
    grads: bool = False,
    *,
    inputs: bool = False,
    device: torch.device | str | None = None,
    reduce: Callable[[Tensor], Any] | None = None,
) -> Capture:
    """Keep a detached copy of the output of every call of the matching modules.

    Tensors are copied inside tuples, lists, mappings, dataclasses and Hugging Face outputs, which
    keep their types. Any other object, such as a key-value cache, is kept by reference. Compiled
    code runs eagerly, in the whole process, until the capture ends.

    Args:
        model: The model, which may be compiled or wrapped for distributed training.
        pattern: The modules to hook: a name, a glob, a class, a module, a predicate or a list.
        grads: Whether to keep the gradient of each output too.
        inputs: Whether to keep the arguments of each call too.
        device: Where the copies go, such as `"cpu"`. By default each stays on its tensor's device.
        reduce: A function of one tensor. If given, only its result is kept of each tensor.

    Returns:
        The capture, to close or to use in a `with` block.

    Raises:
        ValueError: If the pattern selects nothing.
        TypeError: If `reduce` does not take one argument, or all the modules are TorchScript.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 3), nn.ReLU(inplace=True))
        >>> with capture(model, "0", grads=True) as run:
        ...     model(torch.ones(2, 4)).sum().backward()
        >>> run.outputs["0"][0].shape, run.grads["0"][0].shape
        (torch.Size([2, 3]), torch.Size([2, 3]))
    """
    return Capture(model, pattern, grads=grads, inputs=inputs, device=device, reduce=reduce)
