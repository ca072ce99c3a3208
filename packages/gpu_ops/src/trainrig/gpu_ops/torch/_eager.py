"""The short way to the kernel, for plain tensors that nothing is tracing."""

from typing import Any

import torch
from torch import Tensor

from . import _private, _seeds, _traced
from ._launch import launch, readable_seed

Mask = tuple[float, int | Tensor, int, tuple[int, ...]]  # p, seed, offset, axes


class SeededDropout(torch.autograd.Function):
    # `forward` takes ctx, because a separate setup_context costs torch a signature lookup per call.
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, residual: Tensor | None, mask: Mask, inplace: bool
    ) -> Tensor:
        ctx.mask = mask
        if inplace:
            # torch refuses a write to a leaf only after this returns, so the caller writes.
            ctx.mark_dirty(x)
            return x
        return launch(x, bias, residual, *mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd itself sums the gradient of a broadcast bias or residual.
        of_x, of_bias, of_residual = ctx.needs_input_grad[:3]
        dense = grad.to_dense() if grad.is_sparse else grad
        dropped = apply(dense, None, None, *ctx.mask) if of_x or of_bias else None
        return dropped, dropped if of_bias else None, grad if of_residual else None, None, None


_record = _private.bare_apply(SeededDropout)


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
    direct = not torch.compiler.is_compiling() and _private.can_bypass_dispatcher(x)
    needs_grad = x.requires_grad
    if direct and (inplace or residual is not None):
        others = [other for other in (bias, residual) if other is not None]
        needs_grad = needs_grad or any(other.requires_grad for other in others)
        direct = all(map(_private.can_bypass_dispatcher, others))
        if direct and inplace:
            direct = not x.is_inference() and not any(_share_storage(x, other) for other in others)
    if not direct:
        result = _traced.apply(x, bias, residual, p, seed, offset, axes)
        return x.copy_(result) if inplace else result

    if seed is None:
        seed = _seeds.draw_eagerly(x)
    elif not isinstance(seed, int):
        seed = readable_seed(seed, x)
        if needs_grad and not isinstance(seed, int):
            seed = seed.clone()  # the caller may advance it before the backward pass
    if needs_grad and torch.is_grad_enabled():
        x = _record(x, bias, residual, (p, seed, offset, axes), inplace)
        if not inplace:
            return x
    elif inplace:
        torch.autograd.graph.increment_version(x)
    return launch(x, bias, residual, p, seed, offset, axes, inplace)


def _share_storage(a: Tensor, b: Tensor) -> bool:
    first, second = a.untyped_storage(), b.untyped_storage()
    return -second.nbytes() < second.data_ptr() - first.data_ptr() < first.nbytes()
