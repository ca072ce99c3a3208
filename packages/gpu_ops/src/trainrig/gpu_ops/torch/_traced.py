"""The way through torch's dispatcher, for compilers, tracers, transforms and tensor subclasses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _rule
from . import _op, _private, _seeds


class TransformableDropout(torch.autograd.Function):
    """The operator's gradient again, in the only form that `torch.func` can differentiate."""

    generate_vmap_rule = True
    setup_context = staticmethod(_op.setup_context)

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        return _op.dropout(*inputs[:-1], [int(axis) for axis in inputs[-1].split()])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dropped = _transformable(grad, None, None, *ctx.saved_tensors, *ctx.mask)
        return dropped, *[None] * 7


_transformable: Callable[..., Tensor] = TransformableDropout.apply


def _signed(value: int) -> int:
    is_large = not isinstance(value, torch.SymInt) and value >> 32 >= 2**31
    return value - _rule.LIMIT if is_large else value


def apply(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    p: float,
    seed: int | Tensor | None,
    offset: int,
    axes: tuple[int, ...],
) -> Tensor:
    if x.device.type not in ("cpu", "cuda", "meta") or x.layout != torch.strided or x.is_nested:
        kind = "nested" if x.is_nested else x.layout
        raise TypeError(
            f"expected a dense tensor on the CPU or CUDA, got a {kind} tensor on {x.device}; "
            "convert it, or use torch's own dropout here"
        )
    if seed is None:
        seed = _seeds.draw_traced(x)
    # A seed tensor is saved as it is, so that autograd notices a later write to it. Inductor would
    # remove a clone, and the backward pass would then read the new seed with no error.
    seeds = (seed, 0) if isinstance(seed, Tensor) else (None, _signed(seed))
    mask = (*seeds, _signed(offset), p)
    if not _private.in_transform() and not _private.in_forward_mode():
        return _op.dropout(x, bias, residual, *mask, axes)

    if bias is not None:
        x = x + bias
    if torch.compiler.is_compiling() or _private.in_forward_mode() or _private.in_functionalize():
        # Here torch 2.13 ignores or refuses a custom derivative, so it gets a mask to work with.
        keep = _op.dropout(torch.ones_like(x), None, None, *mask, axes) != 0
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        out = torch.where(keep, (wide * _rule.scale(p)).to(x.dtype), 0)
    else:
        # As text, because transforms take a tuple apart and expect a gradient for each item.
        out = _transformable(x, None, None, *mask, " ".join(map(str, axes)))
    return out if residual is None else residual + out
