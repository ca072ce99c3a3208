"""The way through torch's dispatcher, for compilers, tracers, transforms and tensor subclasses.

It calls the operator of `_op`, and differs only in where the derivative comes from:

| Where                                              | The derivative                           |
|----------------------------------------------------|------------------------------------------|
| outside `torch.func` and forward mode              | the operator's own                       |
| under `grad`, `vmap` and `jacrev`                  | `TransformableDropout`                   |
| forward mode, `functionalize`, compiled transforms | torch's, of a product with a mask tensor |
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _rule
from . import _op, _private, _seeds

# The operator's arguments from `seed_tensor` to `p`.
_Settings = tuple[Tensor | None, int, int, float]


def apply(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    p: float,
    seed: int | Tensor | None,
    offset: int,
    axes: tuple[int, ...],
) -> Tensor:
    """Return residual + dropout(x + bias) as a new tensor, in operations that torch can follow."""
    _check_dense(x)
    if seed is None:
        seed = _seeds.draw_traced(x)
    settings: _Settings
    if isinstance(seed, Tensor):
        # The tensor is saved as it is, so that autograd notices a later write to it. Inductor would
        # remove a clone, and the backward pass would then read the new seed with no error.
        settings = (seed, 0, _as_int64(offset), p)
    else:
        settings = (None, _as_int64(seed), _as_int64(offset), p)

    if not _private.in_transform() and not _private.in_forward_mode():
        return _op.dropout(x, bias, residual, *settings, axes)

    # Transforms know how to batch and differentiate an addition, so these are left to them.
    if bias is not None:
        x = x + bias
    # In these three, torch 2.13 ignores or refuses a custom derivative.
    if torch.compiler.is_compiling() or _private.in_forward_mode() or _private.in_functionalize():
        out = _drop_with_mask_tensor(x, settings, axes)
    else:
        # As text, because transforms take a tuple apart and expect a gradient for each item.
        axes_text = " ".join(map(str, axes))
        out = _transformable(x, None, None, *settings, axes_text)
    if residual is not None:
        out = residual + out
    return out


class TransformableDropout(torch.autograd.Function):
    """The operator's gradient again, in the only form that `torch.func` can differentiate.

    It takes the operator's arguments, with no bias or residual, and with `axes` as text: "0 1".
    """

    generate_vmap_rule = True
    setup_context = staticmethod(_op.setup_context)

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        *others, axes_text = inputs
        axes = [int(axis) for axis in axes_text.split()]
        return _op.dropout(*others, axes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_grad = _transformable(grad, None, None, *ctx.saved_tensors, *ctx.mask)
        return x_grad, None, None, None, None, None, None, None


_transformable: Callable[..., Tensor] = TransformableDropout.apply


def _drop_with_mask_tensor(x: Tensor, settings: _Settings, axes: tuple[int, ...]) -> Tensor:
    """Give the kernel's result through ordinary operations, at the cost of a whole mask."""
    *_, p = settings
    keep = _op.dropout(torch.ones_like(x), None, None, *settings, axes) != 0
    # Like the kernel, this multiplies 16-bit values in float32.
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    scaled = (wide * _rule.scale(p)).to(x.dtype)
    return torch.where(keep, scaled, 0)


def _check_dense(x: Tensor) -> None:
    """Refuse what the operator has no kernel for, in plainer words than the dispatcher's."""
    if x.device.type not in ("cpu", "cuda", "meta") or x.layout != torch.strided or x.is_nested:
        kind = "nested" if x.is_nested else x.layout
        raise TypeError(
            f"expected a dense tensor on the CPU or CUDA, got a {kind} tensor on {x.device}; "
            "convert it, or use torch's own dropout here"
        )


def _as_int64(value: int) -> int:
    """Return the int64 with the bits of a uint64, since an operator takes no unsigned integer.

    >>> _as_int64(7), _as_int64(2**64 - 1)
    (7, -1)
    """
    # The shift tests `value >= 2**63` in a way that torch.compile can follow; see `_checks`.
    if not isinstance(value, torch.SymInt) and value >> 32 >= 2**31:
        return value - _rule.LIMIT
    return value
