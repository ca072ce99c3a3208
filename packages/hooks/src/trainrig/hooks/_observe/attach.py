"""`attach` observes and `edit` replaces."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

from torch import Tensor, nn

from .._core.attachment import Attachment
from .._core.patterns import Pattern, label, require_arguments
from .calls import CallAttachment, CallHook, Inputs

On = Literal["output", "input", "grad"]


class _Callback(CallAttachment):
    def __init__(
        self, model: nn.Module, pattern: Pattern, fn: Callable[..., Any], on: On, *, edits: bool
    ) -> None:
        if on not in get_args(On):
            raise ValueError(f"expected on='output', 'input' or 'grad', got {on!r}")
        require_arguments(fn, "name", on)
        self._fn, self._on, self._edits = fn, on, edits
        before, after = (self._call, None) if on == "input" else (None, self._call)
        super().__init__(model, pattern, before, after)

    def _call(self, hook: CallHook, *call: Any) -> Any:
        name = hook.site.names[0]
        if self._on == "grad":
            self._on_gradients(hook, call[2], lambda path, gradient: self._apply(name, gradient))
            return None
        if self._edits:
            hook.repeat(partial(self._apply_to_call, name), same_for_all_calls=True)
        return self._apply_to_call(name, *call)

    def _apply_to_call(self, name: str, args: Any, kwargs: Any, output: Any = None) -> Any:
        return self._apply(name, Inputs(args, kwargs) if self._on == "input" else output)

    def _apply(self, name: str, value: Any) -> Any:
        if not self._edits:
            self._fn(name, value)
            return None
        # Autograd may hand the same gradient to other branches, which must not see a write to it.
        result = self._fn(name, value.clone() if self._on == "grad" else value)
        if problem := _unfit(self._on, value, result):
            raise TypeError(f"the edit of the {self._on} of {label(name)} {problem}")
        return result


def _unfit(on: On, value: Any, result: Any) -> str | None:
    if result is None and value is not None:
        return "returned None; return the new value, or use attach() to observe"
    if on == "input":
        match result:
            case (tuple(), dict()):
                return None
        return f"returned a {type(result).__name__}; return a pair (args tuple, kwargs dict)"
    if on == "grad" and _describe(result) != _describe(value):
        return f"returned {_describe(result)}; return {_describe(value)}"
    if isinstance(result, Tensor) and isinstance(value, tuple | list | dict):
        return f"returned a tensor, but its caller expects a {type(value).__name__}; return one"
    return None


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)} on {value.device}"
    return f"a {type(value).__name__}"


def attach(
    model: nn.Module, pattern: Pattern, fn: Callable[[str, Any], object], *, on: On = "output"
) -> Attachment:
    """Call `fn(name, value)` once for each call of each matching module, and ignore its result.

    `value` is the module's output; with `on="input"`, a named pair `(args, kwargs)`; with
    `on="grad"`, the gradient of each tensor in the output. It is the live value, which the model
    may overwrite later: to keep it, use `capture`.

    >>> import torch
    >>> model = nn.Sequential(nn.Linear(4, 3), nn.ReLU())
    >>> with attach(model, nn.Linear, lambda name, output: print(name, output.shape)):
    ...     _ = model(torch.ones(2, 4))
    0 torch.Size([2, 3])
    """
    return _Callback(model, pattern, fn, on, edits=False)


def edit(
    model: nn.Module, pattern: Pattern, fn: Callable[[str, Any], Any], *, on: On = "output"
) -> Attachment:
    """Replace each matching module's output, input or gradient with `fn(name, value)`.

    A forward pass keeps its edits through its backward pass, even after `remove()`: gradient
    checkpointing calls `fn` again when it recomputes.

    >>> import torch
    >>> model = nn.Sequential(nn.Linear(4, 3), nn.Sigmoid())
    >>> with edit(model, "0", lambda name, output: output * 0):
    ...     model(torch.ones(4)).tolist()
    [0.5, 0.5, 0.5]
    """
    return _Callback(model, pattern, fn, on, edits=True)
