"""The operator `torch.ops.trainrig.dropout`, which compilers and tracers record."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _rule
from . import _seeds
from ._launch import DTYPES, launch, readable_seed

_library = torch.library.Library("trainrig", "FRAGMENT")
# `seed_tensor`, if given, replaces `seed`. Both, and `offset`, are uint64 values held as int64.
_library.define(
    "dropout(Tensor x, Tensor? bias, Tensor? residual, Tensor? seed_tensor, SymInt seed, "
    "SymInt offset, float p, int[] axes) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
dropout: Callable[..., Tensor] = torch.ops.trainrig.dropout.default


def _run(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    seed_tensor: Tensor | None,
    seed: int,
    offset: int,
    p: float,
    axes: list[int],
) -> Tensor:
    # An exported program reaches this without the public functions' checks, and the kernel trusts
    # what it is given.
    if x.dtype not in DTYPES:
        raise _rule.dtype_error(x.dtype)
    for other in (bias, residual):
        if other is not None and (other.dtype, other.device) != (x.dtype, x.device):
            raise TypeError(
                f"bias and residual must have x's dtype and device, {x.dtype} on {x.device}, got "
                f"{other.dtype} on {other.device}; convert them"
            )
    if len(set(axes) & set(range(x.ndim))) != len(axes):
        raise ValueError(f"axes must be distinct axes of x, got {axes} for shape {tuple(x.shape)}")
    chosen = seed if seed_tensor is None else readable_seed(_seeds.check_tensor(seed_tensor), x)
    return launch(x, bias, residual, _rule.check_probability(p), chosen, offset, tuple(axes))


def _fake(x: Tensor, *_: object) -> Tensor:
    return torch.empty_like(x)


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[3])
    ctx.mask = inputs[4:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    _, of_bias, of_residual = ctx.needs_input_grad[:3]
    dropped = dropout(grad, None, None, *ctx.saved_tensors, *ctx.mask)
    return dropped, dropped if of_bias else None, grad if of_residual else None, *[None] * 5


def _vmap(info: Any, dims: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
    tensors, (seed, offset, p, axes) = inputs[:4], inputs[4:]
    if dims[0] is not None and dims[1:4] == (None, None, None):
        # One mask for all examples: the new axis is not among those that move the unit.
        x, shifted = tensors[0].movedim(dims[0], 0), [axis + 1 for axis in axes]
        return dropout(x, *tensors[1:], seed, offset, p, shifted), 0
    if not info.batch_size:
        shape = [size for axis, size in enumerate(tensors[0].shape) if axis != dims[0]]
        return tensors[0].new_empty(0, *shape), 0
    examples = (
        [t if dim is None else t.select(dim, i) for t, dim in zip(tensors, dims, strict=False)]
        for i in range(info.batch_size)
    )
    return torch.stack([dropout(*example, *inputs[4:]) for example in examples]), 0


_library.impl("dropout", _run, "CPU")
_library.impl("dropout", _run, "CUDA")
torch.library.register_fake("trainrig::dropout", _fake, lib=_library)
torch.library.register_autograd(
    "trainrig::dropout", _backward, setup_context=setup_context, lib=_library
)
torch.library.register_vmap("trainrig::dropout", _vmap, lib=_library)
