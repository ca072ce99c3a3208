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
from . import _seeds
from ._launch import DTYPES, launch, readable_seed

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
    distinct_valid_axes = set(axes) & set(range(x.ndim))
    if len(distinct_valid_axes) != len(axes):
        raise ValueError(f"axes must be distinct axes of x, got {axes} for shape {tuple(x.shape)}")

    chosen_seed: int | Tensor = seed
    if seed_tensor is not None:
        chosen_seed = readable_seed(_seeds.check_tensor(seed_tensor), x)
    mask = (_checks.probability(p), chosen_seed, offset, tuple(axes))
    return launch(x, bias, residual, mask)


def _fake(x: Tensor, *_: object) -> Tensor:
    """Give a compiler the result's shape and layout, which must be those that `launch` gives."""
    return torch.empty_like(x)


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Keep what a backward pass needs: the last five arguments, which describe the mask."""
    _x, _bias, _residual, seed_tensor, *constants = inputs
    ctx.save_for_backward(seed_tensor)
    ctx.mask = tuple(constants)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Return a gradient for each argument. Dropout is linear, so x's is the same dropout."""
    _, bias_needs_grad, residual_needs_grad = ctx.needs_input_grad[:3]
    x_grad = dropout(grad, None, None, *ctx.saved_tensors, *ctx.mask)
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

    if x_dim is not None and (bias_dim, residual_dim, seed_dim) == (None, None, None):
        # One mask for all examples: the new axis is not among those that move the unit.
        batch = x.movedim(x_dim, 0)
        shifted_axes = [axis + 1 for axis in axes]
        return dropout(batch, bias, residual, seed_tensor, seed, offset, p, shifted_axes), 0

    if info.batch_size == 0:  # `torch.stack` refuses an empty list
        example_shape = list(x.shape)
        if x_dim is not None:
            del example_shape[x_dim]
        return x.new_empty(0, *example_shape), 0

    # The kernel takes one seed, so here each example gets a call of its own.
    results = []
    for index in range(info.batch_size):
        tensors = [x, bias, residual, seed_tensor]
        for position, dim in enumerate(dims[:4]):
            if dim is not None:
                tensors[position] = tensors[position].select(dim, index)
        results.append(dropout(*tensors, seed, offset, p, axes))
    return torch.stack(results), 0


_library.impl("dropout", _run, "CPU")
_library.impl("dropout", _run, "CUDA")
torch.library.register_fake("trainrig::dropout", _fake, lib=_library)
torch.library.register_autograd(
    "trainrig::dropout", _backward, setup_context=setup_context, lib=_library
)
torch.library.register_vmap("trainrig::dropout", _vmap, lib=_library)
