"""Which CUDA kernel suits a layout, and its launch geometry. Nothing here needs a GPU.

A *task* is the work of one thread, and a *pack* is 16 bytes of elements, which a thread reads or
writes in one access. The four dense kernels of kernels/dropout.cu work on packs:

| Kernel     | For example                   | A task                |
|------------|-------------------------------|-----------------------|
| flat       | `dropout` on NCHW             | a pack                |
| planes     | `dropout2d` on NCHW           | a pack                |
| channels   | `dropout2d` on channels-last  | a pack in eight rows  |
| transposed | `dropout` on channels-last    | a pack in eight rows  |
| strided    | whatever the others refuse    | an element            |
"""

import functools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from ._job import Strides
from ._rule import DTYPES, ITEM_SIZES, ceil_div

# kernels/dropout.cu has the same four numbers.
THREADS_PER_BLOCK = 256
MAX_RANK = 8
PACK_BYTES = 16
_ROWS_PER_TASK = 8

# The most thread blocks that CUDA launches at once. Beyond it, a thread takes several tasks.
MAX_GRID = 2**31 - 1


class Launch(NamedTuple):
    """How to launch on one layout, whatever the addresses, the seed and `p` are."""

    kernel: str  # such as "flat_float32"
    grid: int  # thread blocks
    geometry: bytes  # the fields of `Params` from `count` on


class _Layout(NamedTuple):
    """A call's sizes and strides, with the axes in out's memory order, innermost first.

    The arrays' strides are in bytes, and are None for an absent array.
    """

    dtype: int
    shape: Sequence[int]
    units: Strides
    out: Strides | None
    x: Strides | None
    bias: Strides | None
    residual: Strides | None


class _Axis(NamedTuple):
    size: int
    strides: Strides  # one for each array that was merged


class _Choice(NamedTuple):
    """A kind of kernel, and what it reads from `Params`."""

    kind: str
    tasks: int
    sizes: Sequence[int]
    strides: Sequence[Strides] = ()  # for each size, those of the four arrays and the units


@functools.lru_cache(maxsize=1024)
def plan(
    dtype: int,
    shape: tuple[int, ...],
    unit_strides: Strides,
    array_strides: tuple[Strides | None, ...],
    *,
    aligned: bool,
    stride_bytes: int,
) -> Launch:
    """Plan a launch on non-empty arrays.

    Args:
        array_strides: Those of out, x, bias and residual, with None for an absent array.
        aligned: All the arrays start on a multiple of `PACK_BYTES`.
        stride_bytes: The bytes in one step of `array_strides`.

    >>> float32, dense = DTYPES.index("float32"), (1,)
    >>> strides = (dense, dense, None, None)
    >>> plan(float32, (4096,), dense, strides, aligned=True, stride_bytes=4)[:2]
    ('flat_float32', 4)
    """
    layout = _in_memory_order(dtype, shape, unit_strides, array_strides, stride_bytes)
    count = math.prod(shape)
    bias_period = _bias_period(layout, count)

    choice = None
    if aligned and bias_period is not None and _is_dense(layout, count):
        choice = _dense_kernel(layout, count)
    if choice is None:
        choice = _strided_kernel(layout, count)

    return Launch(
        kernel=f"{choice.kind}_{DTYPES[dtype]}",
        grid=min(ceil_div(choice.tasks, THREADS_PER_BLOCK), MAX_GRID),
        geometry=_geometry(choice, count, bias_period or count),
    )


def alignment_error(dtype: int) -> ValueError:
    """Return the error for a misaligned element. To access it would end the whole CUDA context."""
    return ValueError(
        f"on CUDA each {DTYPES[dtype]} must start on a multiple of {ITEM_SIZES[dtype]} bytes, and "
        "an array's address or strides break that; pass a copy"
    )


def _in_memory_order(
    dtype: int,
    shape: tuple[int, ...],
    unit_strides: Strides,
    array_strides: tuple[Strides | None, ...],
    stride_bytes: int,
) -> _Layout:
    """Order the axes as `out` stores them, so that neighbouring threads write side by side."""
    out_strides = array_strides[0] or ()
    order = sorted(range(len(shape)), key=lambda axis: abs(out_strides[axis]))

    def ordered(values: Sequence[int], factor: int = 1) -> tuple[int, ...]:
        return tuple(values[axis] * factor for axis in order)

    def in_bytes(strides: Strides | None) -> Strides | None:
        return None if strides is None else ordered(strides, stride_bytes)

    return _Layout(dtype, ordered(shape), ordered(unit_strides), *map(in_bytes, array_strides))


def _merge(shape: Sequence[int], *arrays: Strides | None) -> list[_Axis]:
    """Return the fewest axes that walk all of `arrays` in the same way, innermost first.

    An axis joins the one before it if, in every array, it carries on where that one ends. Axes of
    size 1 go. An absent array counts as one that never moves.

    >>> _merge((5, 3, 1, 2), (4, 20, 7, 100))
    [_Axis(size=15, strides=(4,)), _Axis(size=2, strides=(100,))]
    """
    merged: list[_Axis] = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        strides = tuple(0 if array is None else array[axis] for array in arrays)
        if merged:
            inner = merged[-1]
            inner_ends = tuple(inner.size * stride for stride in inner.strides)
            if strides == inner_ends:
                merged[-1] = _Axis(inner.size * size, inner.strides)
                continue
        merged.append(_Axis(size, strides))
    return merged


def _is_dense(layout: _Layout, count: int) -> bool:
    """Return whether out, x and any residual hold their elements in one order, with no gaps."""
    one_run = [_Axis(count, (ITEM_SIZES[layout.dtype],))]
    for strides in (layout.out, layout.x, layout.residual):
        if strides is not None and _merge(layout.shape, strides) != one_run:
            return False
    return True


def _bias_period(layout: _Layout, count: int) -> int | None:
    """Return after how many elements the bias repeats, or None if it cannot be read in packs.

    A float32 bias of 768 values on (N, 768) has the period 768. One of 7 values has none, since
    its end would fall inside a pack.
    """
    if layout.bias is None:
        return count
    item_size = ITEM_SIZES[layout.dtype]
    match _merge(layout.shape, layout.bias):
        case [_Axis(_, (stride,))] if stride == item_size:  # as large as x
            return count
        case [_Axis(size, (stride,)), _Axis(_, (0,))] if stride == item_size:  # one row, repeated
            if size * item_size % PACK_BYTES == 0:
                return size
    return None


def _dense_kernel(layout: _Layout, count: int) -> _Choice | None:
    """Choose among the kernels that work on packs, by how the units lie in memory."""
    pack = PACK_BYTES // ITEM_SIZES[layout.dtype]
    packs = ceil_div(count, pack)
    unit_axes = _merge(layout.shape, layout.units)
    match unit_axes:
        case [_Axis(_, (1,))]:
            return _Choice("flat", tasks=packs, sizes=[])
        case [_Axis(plane, (0,))] | [_Axis(plane, (0,)), _Axis(_, (1,))]:
            return _Choice("planes", tasks=packs, sizes=[plane])
        case [_, _] | [_, _, _]:
            return _channels_last_kernel(unit_axes, count, pack)
    return None


def _channels_last_kernel(unit_axes: list[_Axis], count: int, pack: int) -> _Choice | None:
    """Read two or three axes as channels, rows and samples, if the units lie that way.

    A row is one pixel, with all its channels side by side.
    """
    (channels, (channel_step,)), (rows, (row_step,)) = unit_axes[:2]
    if channels % pack:
        return None

    if (channel_step, row_step) == (1, 0):  # a unit is a channel
        kind, units_per_sample = "channels", channels
    elif (channel_step, row_step) == (rows, 1):  # a unit is an element, numbered as in NCHW
        kind, units_per_sample = "transposed", channels * rows
    else:
        return None
    has_samples = len(unit_axes) == 3
    if has_samples and unit_axes[2].strides != (units_per_sample,):
        return None

    samples = count // (channels * rows)
    tasks = samples * (channels // pack) * ceil_div(rows, _ROWS_PER_TASK)
    return _Choice(kind, tasks, sizes=[channels, rows])


def _strided_kernel(layout: _Layout, count: int) -> _Choice:
    """Choose the kernel that follows each array's strides, or refuse what even it cannot run."""
    axes = _merge(layout.shape, layout.out, layout.x, layout.bias, layout.residual, layout.units)
    sizes, strides = [], []
    for axis in axes:
        *byte_strides, _unit_stride = axis.strides
        if any(stride % ITEM_SIZES[layout.dtype] for stride in byte_strides):
            raise alignment_error(layout.dtype)
        sizes.append(axis.size)
        strides.append(axis.strides)
    if len(axes) > MAX_RANK:
        raise ValueError(
            f"on CUDA a layout may have {MAX_RANK} axes that do not merge, and this one has "
            f"{len(axes)}; make the input contiguous"
        )
    return _Choice("strided", tasks=count, sizes=sizes, strides=strides)


def _geometry(choice: _Choice, count: int, bias_period: int) -> bytes:
    """Pack the last fields of `Params`: count, tasks, bias_period, rank, size and stride."""
    rank = len(choice.strides)
    fields = [count, choice.tasks, bias_period, rank, *_padded(choice.sizes)]
    for array in range(5):  # out, x, bias, residual and the units
        fields += _padded([axis_strides[array] for axis_strides in choice.strides])
    return struct.pack(f"{len(fields)}q", *fields)


def _padded(values: Sequence[int]) -> list[int]:
    return [*values, *[0] * (MAX_RANK - len(values))]
