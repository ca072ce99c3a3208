"""`capture` keeps copies of outputs, inputs and gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._core.nested import Path, map_tensors, map_with_paths
from .._core.patterns import Pattern, require_arguments
from .calls import CallAttachment, CallHook, Inputs


class _ByName(dict[str, list[Any]]):
    """A dict whose KeyError says what to do."""

    option: str | None = None

    def __missing__(self, name: str) -> list[Any]:
        if self.option:
            raise KeyError(f"{self.option} were not captured; pass {self.option}=True to capture()")
        raise KeyError(f"{name!r} was not captured; the pattern matched {list(self)[:20]}")


class Capture(CallAttachment):
    """`outputs`, `inputs` and `grads`: for each module name, a list with one entry per call."""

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
        super().__init__(model, pattern, self._before if inputs else None, self._after)
        self.outputs = self._lists("outputs", True)
        self.inputs = self._lists("inputs", inputs)
        self.grads = self._lists("grads", grads)

    def _lists(self, option: str, wanted: bool) -> dict[str, list[Any]]:
        lists = _ByName()
        if wanted:
            lists.update({name: [] for site in self._sites for name in site.names})
        else:
            lists.option = option
        return lists

    def _copy(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            tensor = tensor.detach()
        return tensor.clone() if self._device is None else tensor.to(self._device, copy=True)

    def _keep(self, tensor: Tensor) -> Any:
        if self._reduce is None:
            return self._copy(tensor)
        # The reduction may be a view, which would change with the tensor and keep it all alive.
        return map_tensors(self._copy, self._reduce(tensor.detach()))

    def _before(self, hook: CallHook, args: Any, kwargs: Any) -> None:
        kept = map_tensors(self._keep, Inputs(args, dict(kwargs)))
        for name in hook.site.names:
            self.inputs[name].append(kept)

    def _after(self, hook: CallHook, args: Any, kwargs: Any, output: Any) -> None:
        kept = map_tensors(self._keep, output)
        for name in hook.site.names:
            self.outputs[name].append(kept)
        if self.grads:
            self._expect_gradients(hook, output)

    def _expect_gradients(self, hook: CallHook, output: Any) -> None:
        shape = map_tensors(lambda tensor: _PLACEHOLDER, output)
        arrived: dict[Path, Any] = {}
        entry = map_tensors(lambda tensor: None, shape)
        slots = [(self.grads[name], len(self.grads[name])) for name in hook.site.names]
        for calls, _ in slots:
            calls.append(entry)

        def store(path: Path, gradient: Tensor) -> None:
            arrived[path] = self._keep(gradient)
            entry = map_with_paths(lambda path, _: arrived.get(path), shape)
            for calls, index in slots:
                if index < len(calls):  # the caller may have emptied the list
                    calls[index] = entry

        self._on_gradients(hook, output, store)


_PLACEHOLDER = torch.empty(0, device="meta")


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

    `grads` also keeps each output's gradient, in the same structure, with None where none came.
    `inputs` also keeps `(args, kwargs)` as they were before the call. `reduce` is applied to each
    tensor on the spot and only its result is kept, on `device` if one is given.

    >>> model = nn.Sequential(nn.Linear(4, 3), nn.ReLU(inplace=True))
    >>> with capture(model, "0", grads=True) as run:
    ...     model(torch.ones(2, 4)).sum().backward()
    >>> run.outputs["0"][0].shape, run.grads["0"][0].shape
    (torch.Size([2, 3]), torch.Size([2, 3]))
    """
    return Capture(model, pattern, grads, inputs, device, reduce)
