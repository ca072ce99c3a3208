"""The direct way to the kernel, for plain tensors that nothing is tracing.

Without the dispatcher, what it would do falls to this module: to record the operation for autograd,
and to count an in-place write in the tensor's version.

On a small tensor, each Python call here costs a noticeable share of the whole. So the usual case,
with no residual and not in place, calls no helper that it does not need.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _traced
from ._launch import Mask, launch, launch_fused, readable_seed
from ._private import bare_apply, can_bypass_dispatcher
from ._seeds import draw_eagerly


def apply(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    p: float,
    seed: int | Tensor | None,
    offset: int,
    axes: tuple[int, ...],
    inplace: bool = False,
) -> Tensor:
    """Return residual + dropout(x + bias) for checked arguments, in any of torch's modes.

    There is a bias only where there is a residual.
    """
    direct = not is_dynamo_compiling() and can_bypass_dispatcher(x)
    is_usual = residual is None and not inplace
    if not direct or not (is_usual or _kernel_suffices(x, bias, residual, inplace=inplace)):
        if inplace and x.is_nested:  # torch cannot differentiate a copy into one
            raise TypeError("a nested tensor cannot be dropped in place; pass inplace=False")
        result = _traced.apply(x, bias, residual, p, seed, offset, axes)
        return x.copy_(result) if inplace else result

    needs_grad = x.requires_grad or (residual is not None and _addends_need_grad(bias, residual))
    if seed is None:
        seed = draw_eagerly(x)
    elif not isinstance(seed, int):
        seed = _current_value(seed, x, needs_grad=needs_grad)
    mask = (p, seed, offset, axes)

    if is_usual:
        return bare_apply(SeededDropout)(x, mask) if needs_grad else launch(x, mask)
    record = needs_grad and torch.is_grad_enabled()
    if inplace:
        return _overwrite(x, bias, residual, mask, record=record)
    if record:
        return bare_apply(SeededDropoutAdd)(x, bias, residual, mask, inplace)
    return launch_fused(x, bias, residual, mask)


class SeededDropout(torch.autograd.Function):
    """The gradient in the usual case. It keeps the description of the mask, and no tensor."""

    # `forward` takes ctx, because a separate setup_context costs torch a signature lookup per call.
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Mask) -> Tensor:
        ctx.mask = mask
        return launch(x, mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _drop_gradient(grad, ctx.mask), None


class SeededDropoutAdd(torch.autograd.Function):
    """The same with a residual, or in place. torch takes time over each argument, even a None."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, residual: Tensor | None, mask: Mask, inplace: bool
    ) -> Tensor:
        ctx.mask = mask
        if inplace:
            ctx.mark_dirty(x)  # `_overwrite` does the writing
            return x
        return launch_fused(x, bias, residual, mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_needs_grad, bias_needs_grad, residual_needs_grad = ctx.needs_input_grad[:3]
        x_grad = bias_grad = residual_grad = None
        if x_needs_grad or bias_needs_grad:
            x_grad = _drop_gradient(grad, ctx.mask)
        # Autograd itself sums the gradient of a broadcast bias or residual.
        if bias_needs_grad:
            bias_grad = x_grad
        if residual_needs_grad:
            residual_grad = grad
        return x_grad, bias_grad, residual_grad, None, None


def _drop_gradient(grad: Tensor, mask: Mask) -> Tensor:
    """Dropout is linear, so its gradient is the same dropout.

    Going through `apply` again gives the derivatives of higher order.
    """
    dense = grad.to_dense() if grad.is_sparse else grad
    return apply(dense, None, None, *mask)


def _kernel_suffices(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, *, inplace: bool
) -> bool:
    """Return whether a call on a plain `x` may go direct, given its addends and where it writes."""
    # `copy_` knows when an inference tensor may be written to, and refuses in torch's own words.
    if inplace and x.is_inference():
        return False
    for addend in (bias, residual):
        if addend is None:
            continue
        if not can_bypass_dispatcher(addend):
            return False
        # With `x.T` as the residual, say, the kernel would read what it had already overwritten.
        if inplace and _share_storage(x, addend):
            return False
    return True


def _share_storage(a: Tensor, b: Tensor) -> bool:
    """Return whether the storages overlap, as two made from one NumPy array can."""
    first, second = a.untyped_storage(), b.untyped_storage()
    distance = second.data_ptr() - first.data_ptr()
    return -second.nbytes() < distance < first.nbytes()


def _addends_need_grad(bias: Tensor | None, residual: Tensor) -> bool:
    return residual.requires_grad or (bias is not None and bias.requires_grad)


def _current_value(seed: Tensor, x: Tensor, *, needs_grad: bool) -> int | Tensor:
    """Return a seed tensor's present value, which the caller may advance before `backward`."""
    value = readable_seed(seed, x)
    if needs_grad and not isinstance(value, int):
        return value.clone()
    return value


def _overwrite(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, mask: Mask, *, record: bool
) -> Tensor:
    """Drop in place, once autograd has had its say.

    torch refuses a write to a leaf only after a Function's `forward` has returned. Writing last
    leaves a refused tensor as it was.
    """
    if record:
        inplace = True  # by position, which is all that a Function takes
        x = bare_apply(SeededDropoutAdd)(x, bias, residual, mask, inplace)
    else:
        # An earlier operation may have saved `x`, and has to notice that it changed.
        torch.autograd.graph.increment_version(x)
    return launch_fused(x, bias, residual, mask, inplace=True)
