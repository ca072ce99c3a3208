"""A hook on a tensor's gradient that survives later in-place writes to a view."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from . import torch_private

GradientHook = Callable[[Tensor], Tensor | None]


def on_gradient(tensor: Tensor, fn: GradientHook) -> RemovableHandle:
    """Call `fn` with the gradient of `tensor` as it is now. A returned tensor replaces it."""
    base = torch_private.view_base(tensor)
    if base is None or base.grad_fn is None or not _is_window(tensor, base):
        return _register(tensor, fn)

    # An in-place write cuts a view's node out of the graph, but its base's node stays. The write
    # shows in a version counter, which this alias shares without keeping the memory alive.
    alias = tensor.detach()
    alias.data = alias.new_empty(0)
    version = torch_private.version(alias)
    layout = base.shape, base.stride()
    window = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()

    def on_view(gradient: Tensor) -> Tensor | None:
        return fn(gradient) if torch_private.version(alias) == version else None

    def on_base(gradient: Tensor) -> Tensor | None:
        if torch_private.version(alias) == version:
            return None
        whole = gradient.new_empty_strided(*layout).copy_(gradient)
        if (replacement := fn(whole.as_strided(*window))) is None:
            return None
        whole = whole.clone()
        whole.as_strided(*window).copy_(replacement)
        return whole

    _register(base, on_base)
    return _register(tensor, on_view)


def _is_window(view: Tensor, base: Tensor) -> bool:
    """Tell whether each element of `view` is an element of `base`, and a different one."""
    if type(view) is not Tensor or view.is_nested or view.layout != torch.strided:
        return False
    repeats = any(n > 1 and not step for n, step in zip(view.shape, view.stride(), strict=True))
    return view.dtype == base.dtype and not repeats


def _register(tensor: Tensor, fn: GradientHook) -> RemovableHandle:
    # An unused output of an op that has several gets None for a gradient.
    hook = unserializable_hook(lambda gradient: None if gradient is None else fn(gradient))
    handle: RemovableHandle = tensor.register_hook(hook)
    return handle
