"""`attach` observes a module's outputs, inputs or gradients, and `edit` replaces them."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

from torch import Tensor, nn

from .._core.attachment import Attachment
from .._core.patterns import Pattern, label, require_arguments
from .calls import CallAttachment, CallHook, Inputs

On = Literal["output", "input", "grad"]


def attach(
    model: nn.Module, pattern: Pattern, fn: Callable[[str, Any], object], *, on: On = "output"
) -> Attachment:
    """Call `fn(name, value)` once for each call of each matching module, and ignore its result.

    `value` is the live value, which the model may overwrite later. To keep it, use `capture`.
    Compiled code runs eagerly, in the whole process, until the attachment ends.

    Args:
        model: The model, which may be compiled or wrapped for distributed training.
        pattern: The modules to hook: a name, a glob, a class, a module, a predicate or a list.
        fn: A function of the module's name and the value.
        on: What `value` is. `"output"` gives what the module returned, and `"input"` its `Inputs`
            before the call. `"grad"` gives the gradient of the output, in one call of `fn` for each
            tensor in it.

    Returns:
        The attachment, to close or to use in a `with` block.

    Raises:
        ValueError: If the pattern selects nothing, or `on` is none of the three.
        TypeError: If `fn` does not take two arguments, or all the modules are TorchScript.

    Examples:
        >>> import torch
        >>> model = nn.Sequential(nn.Linear(4, 3), nn.ReLU())
        >>> with attach(model, nn.Linear, lambda name, output: print(name, output.shape)):
        ...     _ = model(torch.ones(2, 4))
        0 torch.Size([2, 3])
    """
    return Callback(model, pattern, fn, on, edits=False)


def edit(
    model: nn.Module, pattern: Pattern, fn: Callable[[str, Any], Any], *, on: On = "output"
) -> Attachment:
    """Replace each matching module's output, input or gradient with `fn(name, value)`.

    A forward pass keeps its edits through its backward pass, even after `remove()`. Gradient
    checkpointing calls `fn` again when it recomputes, so `fn` must give the same result both times.
    Compiled code runs eagerly, in the whole process, until the attachment ends.

    Args:
        model: The model, which may be compiled or wrapped for distributed training.
        pattern: The modules to hook: a name, a glob, a class, a module, a predicate or a list.
        fn: A function of the module's name and the value, which returns the new value. For an input
            that is an `Inputs` or a plain pair `(args, kwargs)`. A new gradient must have the old
            one's shape, dtype and device.
        on: `"output"`, `"input"` or `"grad"`, as for `attach`.

    Returns:
        The attachment, to close or to use in a `with` block.

    Raises:
        ValueError: As for `attach`.
        TypeError: As for `attach`. The model's call raises one if `fn` returns `None`, or anything
            else that cannot take the value's place.

    Examples:
        >>> import torch
        >>> model = nn.Sequential(nn.Linear(4, 3), nn.Sigmoid())
        >>> with edit(model, "0", lambda name, output: output * 0):
        ...     model(torch.ones(4)).tolist()
        [0.5, 0.5, 0.5]
    """
    return Callback(model, pattern, fn, on, edits=True)


class Callback(CallAttachment):
    """Calls `fn(name, value)`. If it `edits`, the result is checked and replaces the value."""

    def __init__(
        self, model: nn.Module, pattern: Pattern, fn: Callable[..., Any], on: On, *, edits: bool
    ) -> None:
        if on not in get_args(On):
            raise ValueError(f"expected on='output', 'input' or 'grad', got {on!r}")
        require_arguments(fn, "name", on)
        self._fn = fn
        self._on = on
        self._edits = edits
        tool = "edit" if edits else "attach"
        if on == "input":
            super().__init__(model, pattern, tool, before=self._on_call, edits=edits)
        elif on == "output":
            super().__init__(model, pattern, tool, after=self._on_call, edits=edits)
        else:
            super().__init__(model, pattern, tool, after=self._expect_gradients, gradients=True)

    def _expect_gradients(self, hook: CallHook, args: Any, kwargs: Any, output: Any) -> None:
        name = hook.site.name
        self._on_gradients(hook, output, lambda path, gradient: self._apply(name, gradient))

    def _on_call(self, hook: CallHook, *call: Any) -> Any:
        name = hook.site.name
        if self._edits:
            hook.replay(partial(self._apply_to_call, name), same_for_all_calls=True)
        return self._apply_to_call(name, *call)

    def _apply_to_call(self, name: str, args: Any, kwargs: Any, output: Any = None) -> Any:
        if self._on == "input":
            return self._apply(name, Inputs(args, kwargs))
        return self._apply(name, output)

    def _apply(self, name: str, value: Any) -> Any:
        """Call the user's function, and return what torch should get from the hook."""
        if not self._edits:
            self._fn(name, value)
            return None
        # Autograd may hand the same gradient to other branches, which must not see a write to it.
        result = self._fn(name, value.clone() if self._on == "grad" else value)
        problem = _replacement_problem(self._on, value, result)
        if problem:
            raise TypeError(f"the edit of the {self._on} of {label(name)} {problem}")
        return result


def _replacement_problem(on: On, value: Any, result: Any) -> str | None:
    """Say why `result` cannot take the place of `value`, if it cannot."""
    # torch would take None to mean "no change", and so hide a forgotten `return`.
    if result is None and value is not None:
        return "returned None; return the new value, or use attach() to observe"
    if on == "input":
        match result:
            case (tuple(), dict()):
                return None
        return f"returned a {type(result).__name__}; return a pair (args tuple, kwargs dict)"
    if on == "grad" and _describe(result) != _describe(value):
        return f"returned {_describe(result)}; return {_describe(value)}"
    # A caller that reads `output[0]` would get the tensor's first row, and carry on.
    if isinstance(result, Tensor) and isinstance(value, tuple | list | dict):
        return f"returned a tensor, but its caller expects a {type(value).__name__}; return one"
    return None


def _describe(value: Any) -> str:
    """Put in words all that must stay the same when a gradient is replaced."""
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)} on {value.device}"
    return f"a {type(value).__name__}"
