"""The functions, with the arguments and accepted shapes of `torch.nn.functional`'s.

Like torch's own, each first offers the call to `__torch_function__`. That lets a tensor subclass
keep its type, and `torch.fx` record the call as one node. It then says which axes number its units,
and `drop` does the rest.
"""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from .. import _checks, _memory
from . import _seeds
from ._eager import apply
from ._launch import DTYPES

# An integer below 2**64, a tensor of one int64, or None for torch's generator to draw one.
Seed = int | Tensor | None

# (0, ..., rank - 1) for each usual rank, since making one takes 5% of a small call.
_ALL_AXES = tuple(tuple(range(rank)) for rank in range(8))


def dropout(
    x: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    seed: Seed = None,
    offset: int = 0,
) -> Tensor:
    """Zero each element with probability `p`, and multiply the others by 1 / (1 - p).

    Unlike in torch, a dropped inf or NaN becomes 0, and the backward pass keeps only the seed.

    A jagged batch gets the mask of its packed `values()`. It cannot be dropped in place, by channel
    or by sample.

    A `DTensor` gets the mask of the whole tensor, and keeps its placements, except that a partial
    sum is completed first. Its shards must have the sizes that `torch.chunk` gives, and a strided
    shard is gathered and split again. A given seed must be the same on every rank. A drawn one is
    that of the mesh's first rank, which costs an all-reduce of 8 bytes along each axis of the mesh.

    Args:
        x: A tensor on the CPU or CUDA with any strides, of float16, bfloat16, float32 or float64.
            torch calls this argument `input`.
        p: The probability of dropping, from 0 to 1. It is rounded to a multiple of 1/65536.
        training: If False, return `x` itself.
        inplace: Write the result to `x`.
        seed: An integer from 0 to 2**64 - 1, or a tensor of one int64 whose bits are read as
            unsigned. With None, torch's CPU generator draws one, so `torch.manual_seed` gives the
            same masks on every device. For a CUDA tensor under `torch.compile` or graph capture,
            the CUDA generator draws it.
        offset: The number of the first element. For a shard, the count of elements before it.

    Returns:
        A tensor with x's shape and dtype. It is `x` if `inplace` is set or `p` is 0.

    Raises:
        TypeError: An argument has another type, dtype, layout or device. Or `x` is a `DTensor`
            under `torch.func`, or the call is being exported to ONNX in training mode.
        ValueError: A number is out of range, or `inplace` is set and x's elements share memory. Or
            a `DTensor` has other shards, or needs a drawn seed in compiled code at an
            `activation_memory_budget` of 0.

    Examples:
        >>> dropout(torch.ones(8), 0.5, seed=0)
        tensor([2., 0., 2., 2., 2., 2., 2., 2.])
    """
    if has_torch_function_unary(x):
        return _overridden(dropout, x, p, training, inplace, seed=seed, offset=offset)
    return drop(x, _all_axes(x), p, training, inplace, seed, offset)


def dropout1d(
    x: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    seed: Seed = None,
    offset: int = 0,
) -> Tensor:
    """As `dropout`, for whole channels of (N, C, L) or (C, L); `offset` counts channels.

    Any other rank raises `ValueError`.
    """
    if has_torch_function_unary(x):
        return _overridden(dropout1d, x, p, training, inplace, seed=seed, offset=offset)
    return drop(x, _channel_axes(x, spatial=1), p, training, inplace, seed, offset)


def dropout2d(
    x: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    seed: Seed = None,
    offset: int = 0,
) -> Tensor:
    """As `dropout`, for whole channels of (N, C, H, W); `offset` counts channels.

    As in torch, a 3-D input is read as (N, C, L), with a warning. Any other rank raises
    `ValueError`.
    """
    if has_torch_function_unary(x):
        return _overridden(dropout2d, x, p, training, inplace, seed=seed, offset=offset)
    # torch's own is quick on small tensors, so the usual rank spares the call of a helper.
    axes = (0, 1) if isinstance(x, Tensor) and x.dim() == 4 else _channel_axes(x, spatial=2)
    return drop(x, axes, p, training, inplace, seed, offset)


def dropout3d(
    x: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    seed: Seed = None,
    offset: int = 0,
) -> Tensor:
    """As `dropout`, for whole channels of (N, C, D, H, W) or (C, D, H, W).

    `offset` counts channels. Any other rank raises `ValueError`.
    """
    if has_torch_function_unary(x):
        return _overridden(dropout3d, x, p, training, inplace, seed=seed, offset=offset)
    return drop(x, _channel_axes(x, spatial=3), p, training, inplace, seed, offset)


def drop_path(
    x: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    seed: Seed = None,
    offset: int = 0,
) -> Tensor:
    """As `dropout`, for whole samples of (N, ...); `offset` counts samples."""
    if has_torch_function_unary(x):
        return _overridden(drop_path, x, p, training, inplace, seed=seed, offset=offset)
    _rank(x)  # refuses what is not a tensor
    _checks.has_samples(x.shape)
    return drop(x, (0,), p, training, inplace, seed, offset)


def dropout_add(
    x: Tensor,
    residual: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    bias: Tensor | None = None,
    seed: Seed = None,
    offset: int = 0,
) -> Tensor:
    """Return `residual + dropout(x + bias)`, bit for bit, in one pass over memory.

    Mixed dtypes, as under autocast, promote as in that expression and take its separate passes.

    Args:
        x: As in `dropout`.
        residual: A tensor of floats on x's device, which broadcasts to x's shape.
        p: As in `dropout`.
        training: If False, only add.
        inplace: Write the result to `x`.
        bias: A tensor like `residual`, or None for no bias.
        seed: As in `dropout`.
        offset: As in `dropout`.

    Raises:
        TypeError: As in `dropout`, also for `residual` and `bias`.
        ValueError: As in `dropout`, or one of them is on another device or does not broadcast.

    Examples:
        >>> dropout_add(torch.ones(4), torch.full((4,), 10.0), 0.5, seed=0)
        tensor([12., 10., 12., 12.])
    """
    if has_torch_function_unary(x):
        arguments = (x, residual, p, training, inplace)
        return _overridden(dropout_add, *arguments, bias=bias, seed=seed, offset=offset)
    axes = _all_axes(x)
    can_fuse = _check_addend(residual, "residual", x)
    if bias is not None:
        can_fuse &= _check_addend(bias, "bias", x)
    if can_fuse and training and _checks.probability(p) > 0:
        return drop(x, axes, p, training, inplace, seed, offset, bias, residual)

    # Either nothing is dropped, or torch's own additions must promote a dtype or keep a subclass.
    if x.dtype not in DTYPES:
        raise _checks.dtype_error(x.dtype)
    biased = x if bias is None else x + bias
    out = residual + dropout(biased, p, training, seed=seed, offset=offset)
    if inplace:
        return x.copy_(out)
    return out


def drop(
    x: Tensor,
    axes: tuple[int, ...],
    p: float,
    training: bool,
    inplace: bool,
    seed: Seed,
    offset: int,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Check the arguments, and drop units that are row-major over `axes`.

    `p`, `seed` and `offset` are checked in evaluation too, so that a mistake shows in either mode.
    """
    # On small tensors a call of a check costs as much as the kernel, so the usual case makes none:
    # a float `p`, an offset of 0 and no seed. A compiler's symbolic integer has no value to check.
    if type(p) is not float or not 0.0 <= p <= 1.0:
        p = _checks.probability(p)
    if (type(offset) is not int or offset != 0) and not isinstance(offset, torch.SymInt):
        offset = _checks.offset(offset, x.shape, axes)
    if seed is not None and not isinstance(seed, torch.SymInt):
        if isinstance(seed, Tensor):
            _seeds.check_tensor(seed)
        else:
            seed = _checks.uint64(seed, "seed")

    if not training or not p:
        return x
    if x.dtype not in DTYPES:
        raise _checks.dtype_error(x.dtype)
    # Compiled code writes with `copy_`, which makes this check itself.
    if inplace and not torch.compiler.is_compiling() and _may_overlap_itself(x):
        _check_distinct_elements(x)
    return apply(x, bias, residual, p, seed, offset, axes, inplace)


def warn(message: str) -> None:
    """Warn from a helper of a public function, pointing at the line that called that function."""
    # A warning would break torch.compile's graph.
    if not torch.compiler.is_compiling():
        warnings.warn(message, stacklevel=4)


def _overridden(function: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
    """Hand the call to the `__torch_function__` of its first argument, or of an active mode."""
    result: Tensor = handle_torch_function(function, args[:1], *args, **kwargs)
    return result


def _rank(x: Tensor, name: str = "x") -> int:
    """Return the number of axes of a tensor, and refuse anything else."""
    if not isinstance(x, Tensor):
        raise TypeError(
            f"{name} must be a torch.Tensor, got {type(x).__name__}; for NumPy and CuPy arrays, "
            "use trainrig.gpu_ops"
        )
    return x.dim()


def _all_axes(x: Tensor) -> tuple[int, ...]:
    rank = x.dim() if isinstance(x, Tensor) else _rank(x)
    return _ALL_AXES[rank] if rank < len(_ALL_AXES) else tuple(range(rank))


def _channel_axes(x: Tensor, *, spatial: int) -> tuple[int, ...]:
    """Return the axes of `x` that number its channels: (N, C), or (C,) without a batch axis."""
    rank = _rank(x)
    if rank == spatial + 2:
        return 0, 1
    if rank != spatial + 1:
        _checks.channel_rank(x.shape, spatial=spatial)  # raises, with advice for this rank

    # One axis is missing. torch takes it for the batch, except in dropout2d.
    if spatial == 2:
        warn("dropout2d reads a 3-D input as (N, C, L), as torch does; for one image, pass x[None]")
        return 0, 1
    return (0,)


def _check_addend(addend: Tensor, name: str, x: Tensor) -> bool:
    """Refuse a bias or residual that does not suit `x`. Return whether the kernel can add it."""
    _rank(addend, name)
    if addend.shape != x.shape:
        _checks.broadcasts(name, addend.shape, x.shape)
    if addend.device != x.device:
        raise ValueError(f"{name} is on {addend.device} but x is on {x.device}; move one")
    if addend.dtype not in DTYPES:
        raise _checks.dtype_error(f"a {name} of {addend.dtype}")
    return addend.dtype == x.dtype and not has_torch_function_unary(addend)


def _may_overlap_itself(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested and not x.is_contiguous()


def _check_distinct_elements(x: Tensor) -> None:
    # torch's strides count elements, so in their terms an element has size 1.
    if _memory.overlaps_itself(x.shape, x.stride(), item_size=1):
        raise ValueError("several elements of x share memory, as after expand; pass inplace=False")
