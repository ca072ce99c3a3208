"""A hook on a tensor's gradient that survives later in-place writes to a view.

Say a Linear takes a 3-D input, so that its output is a view of a 2-D product, and an in-place ReLU
follows. The write cuts the view's node out of the graph, and a plain hook on the output never
fires. The node of the view's base stays. So both are hooked, and only the right one passes its
gradient on.
"""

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

    # A write shows in the version counter. This alias shares the counter, but not the memory,
    # which the hooks would otherwise keep alive.
    alias = tensor.detach()
    alias.data = alias.new_empty(0)
    first_version = torch_private.version(alias)

    base_shape, base_strides = base.shape, base.stride()
    shape, strides = tensor.shape, tensor.stride()
    offset = tensor.storage_offset() - base.storage_offset()

    def was_written() -> bool:
        return torch_private.version(alias) != first_version

    def on_view(gradient: Tensor) -> Tensor | None:
        if was_written():
            return None
        return fn(gradient)

    def on_base(gradient: Tensor) -> Tensor | None:
        if not was_written():
            return None
        # Laid out as the base was, the gradient has the view's part where the view was.
        whole = gradient.new_empty_strided(base_shape, base_strides).copy_(gradient)
        replacement = fn(whole.as_strided(shape, strides, offset))
        if replacement is None:
            return None
        whole = whole.clone()  # the replacement may be a view of it
        whole.as_strided(shape, strides, offset).copy_(replacement)
        return whole

    _register(base, on_base)
    return _register(tensor, on_view)


def _is_window(view: Tensor, base: Tensor) -> bool:
    """Tell whether each element of `view` is an element of `base`, and a different one."""
    if type(view) is not Tensor or view.is_nested or view.layout != torch.strided:
        return False
    for size, stride in zip(view.shape, view.stride(), strict=True):
        if size > 1 and stride == 0:  # an expanded view repeats elements
            return False
    return view.dtype == base.dtype


def _register(tensor: Tensor, fn: GradientHook) -> RemovableHandle:
    def hook(gradient: Tensor | None) -> Tensor | None:
        # An unused output of an op that has several gets None for a gradient.
        if gradient is None:
            return None
        return fn(gradient)

    # Without this mark, torch warns of the hook whenever the tensor is saved.
    handle: RemovableHandle = tensor.register_hook(unserializable_hook(hook))
    return handle
