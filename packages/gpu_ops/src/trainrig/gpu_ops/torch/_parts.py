"""The operator `torch.ops.trainrig.dropout_parts`, for a shard of a tensor or a seed per example.

`x` holds one part for each element of `seeds`, whose shape is that of x's first axes. Each part is
a box cut from a tensor of the shape `whole`, and gets the mask that it has there under its seed.
The units are row-major over `axes` of that tensor, and `offset` is the number of the part's first.

Exported programs store the operator's name and the order of its arguments, so neither may change.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _checks, _job
from . import _launch, _seeds

_library = torch.library.Library("trainrig", "FRAGMENT")
_library.define(
    "dropout_parts(Tensor x, Tensor seeds, SymInt offset, float p, int[] axes, SymInt[] whole) "
    "-> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
dropout: Callable[..., Tensor] = torch.ops.trainrig.dropout_parts.default


def _run(
    x: Tensor, seeds: Tensor, offset: int, p: float, axes: list[int], whole: list[int]
) -> Tensor:
    """Run the kernel once for each part."""
    _check(x, seeds, axes, whole)
    batch_rank = seeds.ndim
    job = _job.describe(_launch.DTYPES[x.dtype], tuple(whole), tuple(axes), _checks.probability(p))
    job = job._replace(shape=tuple(x.shape[batch_rank:]))
    out = torch.empty_like(x)
    if x.numel() == 0:
        return out

    # The CPU kernel needs an axis along which units are consecutive. One column of a matrix has
    # none, so it is dropped as if the next column were the same, and that one is thrown away.
    for axis, size in enumerate(job.shape):
        if job.unit_strides[axis] == 1 and size == 1 and whole[axis] > 1:
            doubled = torch.cat([x, x], batch_rank + axis)
            dropped = _run(doubled, seeds, offset, p, axes, whole)
            return out.copy_(dropped.narrow(batch_rank + axis, 0, 1))

    for index in itertools.product(*map(range, seeds.shape)):
        seed = _launch.readable_seed(seeds[index], x)
        part, out_part = x[index], out[index]
        operands = _launch.operand(out_part), _launch.operand(part), None, None
        _launch.run(x, job, seed, offset, operands, new_output=False)
    return out


def _check(x: Tensor, seeds: Tensor, axes: list[int], whole: list[int]) -> None:
    """Refuse what the kernel would trust. An exported program comes here with nothing checked."""
    if x.dtype not in _launch.DTYPES:
        raise _checks.dtype_error(x.dtype)
    if seeds.dtype != torch.int64 or seeds.shape != x.shape[: seeds.ndim]:
        raise TypeError(
            f"seeds must be int64 in the shape of x's first axes, got {seeds.dtype} of shape "
            f"{tuple(seeds.shape)} for x of shape {tuple(x.shape)}"
        )
    part = tuple(x.shape[seeds.ndim :])
    if len(part) != len(whole) or any(
        size > limit for size, limit in zip(part, whole, strict=True)
    ):
        raise ValueError(f"a part of shape {part} does not fit into a tensor of shape {whole}")
    _checks.distinct_axes(axes, whole)


def _fake(x: Tensor, *_: object) -> Tensor:
    return torch.empty_like(x)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _x, seeds, *ctx.mask = inputs
    _seeds.keep(ctx, seeds)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return dropout(grad, _seeds.kept(ctx), *ctx.mask), None, None, None, None, None


def _vmap(info: Any, dims: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
    """Make the mapped axis one more of those that number the parts."""
    x, seeds, *mask = inputs
    x = batch_first(x, dims[0], info.batch_size)
    seeds = batch_first(seeds, dims[1], info.batch_size)
    return dropout(x, seeds, *mask), 0


def batch_first(tensor: Tensor, dim: int | None, batch_size: int) -> Tensor:
    """Return a view with vmap's axis in front, along which a tensor that has none repeats."""
    if dim is None:
        return tensor.expand(batch_size, *tensor.shape)
    return tensor.movedim(dim, 0)


_library.impl("dropout_parts", _run, "CPU")
_library.impl("dropout_parts", _run, "CUDA")
torch.library.register_fake("trainrig::dropout_parts", _fake, lib=_library)
torch.library.register_autograd(
    "trainrig::dropout_parts", _backward, setup_context=_setup_context, lib=_library
)
torch.library.register_vmap("trainrig::dropout_parts", _vmap, lib=_library)
