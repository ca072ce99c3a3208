"""The operator `torch.ops.trainrig.dropout`, which compilers and tracers record.

It computes `residual + dropout(x + bias)`, where the units are row-major over `axes`. It draws no
seed, so it is a pure function, which a compiler may repeat or move as it likes.

Exported programs store its name and the order of its arguments, so neither may change.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _checks
from . import _parts, _seeds
from ._launch import DTYPES, launch_fused, readable_seed

_library = torch.library.Library("trainrig", "FRAGMENT")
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
    """Run the kernel on real tensors.

    `seed_tensor`, if given, replaces `seed`. Both, and `offset`, are uint64 values held as int64.
    """
    # An exported program reaches this without the public functions' checks, and the kernel trusts
    # what it is given.
    if x.dtype not in DTYPES:
        raise _checks.dtype_error(x.dtype)
    for addend in (bias, residual):
        if addend is not None and (addend.dtype, addend.device) != (x.dtype, x.device):
            raise TypeError(
                f"bias and residual must have x's dtype and device, {x.dtype} on {x.device}, got "
                f"{addend.dtype} on {addend.device}; convert them"
            )
    _checks.distinct_axes(axes, x.shape)

    chosen_seed: int | Tensor = seed
    if seed_tensor is not None:
        chosen_seed = readable_seed(_seeds.check_tensor(seed_tensor), x)
    mask = (_checks.probability(p), chosen_seed, offset, tuple(axes))
    return launch_fused(x, bias, residual, mask)


def _fake(x: Tensor, *_: object) -> Tensor:
    """Give a compiler the result's shape and layout, which must be those that `launch` gives."""
    return torch.empty_like(x)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Keep what a backward pass needs: the last five arguments, which describe the mask."""
    _x, _bias, _residual, seed_tensor, *ctx.mask = inputs
    _seeds.keep(ctx, seed_tensor)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Return a gradient for each argument. Dropout is linear, so x's is the same dropout."""
    _, bias_needs_grad, residual_needs_grad = ctx.needs_input_grad[:3]
    x_grad = dropout(grad, None, None, _seeds.kept(ctx), *ctx.mask)
    # Autograd itself sums the gradient of a broadcast bias or residual.
    bias_grad = x_grad if bias_needs_grad else None
    residual_grad = grad if residual_needs_grad else None
    return x_grad, bias_grad, residual_grad, None, None, None, None, None


def _vmap(info: Any, dims: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
    """Return the result for a batch of examples, and its batch axis, which is 0.

    `dims` has the batch axis of each argument, or None where the examples share the argument.
    """
    x, bias, residual, seed_tensor, seed, offset, p, axes = inputs
    x_dim, bias_dim, residual_dim, seed_dim = dims[:4]

    def with_examples(addend: Tensor, dim: int | None) -> Tensor:
        """Return an addend that broadcasts to the batch."""
        if dim is None:
            return addend
        missing_axes = (None,) * (batch.ndim - addend.ndim)
        return addend.movedim(dim, 0)[(slice(None), *missing_axes)]

    batch = _parts.batch_first(x, x_dim, info.batch_size)
    bias, residual = with_examples(bias, bias_dim), with_examples(residual, residual_dim)
    if seed_dim is None:
        # One mask for all examples: the new axis is not among those that move the unit.
        shifted_axes = [axis + 1 for axis in axes]
        return dropout(batch, bias, residual, seed_tensor, seed, offset, p, shifted_axes), 0

    if bias is not None:
        batch = batch + bias
    seeds = seed_tensor.movedim(seed_dim, 0).reshape(info.batch_size)
    out = _parts.dropout(batch, seeds, offset, p, axes, batch.shape[1:])
    if residual is not None:
        out = residual + out
    return out, 0


_library.impl("dropout", _run, "CPU")
_library.impl("dropout", _run, "CUDA")
torch.library.register_fake("trainrig::dropout", _fake, lib=_library)
torch.library.register_autograd(
    "trainrig::dropout", _backward, setup_context=_setup_context, lib=_library
)
torch.library.register_vmap("trainrig::dropout", _vmap, lib=_library)
