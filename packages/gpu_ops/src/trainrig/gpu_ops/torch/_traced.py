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
from . import _op, _private, _seeds, _shards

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
    _check_served(x)
    if seed is None:
        seed = draw_seed(x)
    if x.is_nested or _shards.is_dtensor(x):
        biased = x if bias is None else x + bias
        drop = _drop_jagged if x.is_nested else _drop_sharded
        out = drop(biased, p, seed, offset, axes)
        return out if residual is None else residual + out

    settings: _Settings
    if isinstance(seed, Tensor):
        settings = (seed, 0, _seeds.as_int64(offset), p)
    else:
        settings = (None, _seeds.as_int64(seed), _seeds.as_int64(offset), p)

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


def draw_seed(x: Tensor) -> Tensor:
    """Draw the seed of a call that was given none."""
    if _shards.is_dtensor(x):
        return _shards.draw_seed(x)
    return _seeds.draw_traced(x)


def is_exporting() -> bool:
    """Return whether `torch.export` or `torch.jit.trace` is recording the call."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


class TransformableDropout(torch.autograd.Function):
    """The operator's gradient again, in the only form that `torch.func` can differentiate.

    It takes the operator's arguments, with no bias or residual, and with `axes` as text: "0 1".
    """

    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _x, _bias, _residual, seed_tensor, *ctx.mask = inputs
        ctx.save_for_backward(seed_tensor)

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


def _drop_jagged(
    x: Tensor, p: float, seed: int | Tensor, offset: int, axes: tuple[int, ...]
) -> Tensor:
    """Drop the elements of a jagged batch as those of its packed `values()`."""
    if len(axes) != x.dim():
        raise TypeError(
            "a jagged batch has no channels or samples of one size to drop; use dropout, or pad it"
        )
    return _private.jagged_like(x, apply(x.values(), None, None, p, seed, offset, axes[:-1]))


def _drop_sharded(
    x: Tensor, p: float, seed: int | Tensor, offset: int, axes: tuple[int, ...]
) -> Tensor:
    if _private.in_transform() or _private.in_forward_mode():
        raise TypeError(
            "our dropout takes no DTensor under torch.func or forward-mode derivatives; use "
            "torch's own dropout here"
        )
    if not isinstance(seed, Tensor):
        seed = torch.full((), _seeds.as_int64(seed), dtype=torch.int64, device="cpu")
    return _shards.apply(x, seed, offset, p, axes)


def _check_served(x: Tensor) -> None:
    """Refuse what the operator cannot serve, in plainer words than torch would find later."""
    if is_exporting() and torch.onnx.is_in_onnx_export():
        raise TypeError(
            "ONNX has no dropout with our masks; export in evaluation mode, or use torch's own "
            "dropout here"
        )

    # torch.compile takes no sparse tensor, and forbids a look at `layout` in a custom backward.
    layout = torch.strided
    if x.is_nested or not torch.compiler.is_dynamo_compiling():
        layout = x.layout
    served_layout = torch.jagged if x.is_nested else torch.strided
    if x.device.type not in ("cpu", "cuda", "meta") or layout != served_layout:
        kind = f"nested {layout}" if x.is_nested else layout
        raise TypeError(
            f"expected a dense tensor or a jagged batch on the CPU or CUDA, got a {kind} tensor on "
            f"{x.device}; convert it, or use torch's own dropout here"
        )
