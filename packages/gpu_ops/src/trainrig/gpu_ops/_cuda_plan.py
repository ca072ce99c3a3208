"""Which CUDA kernel suits a layout, and its launch geometry. Nothing here needs a GPU."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from ._rule import DTYPES, ITEM_SIZES

BLOCK = 256
MAX_GRID = 2**31 - 1
MAX_RANK = 8
PACK_BYTES = 16

Strides = tuple[int, ...]


class Launch(NamedTuple):
    kernel: str
    grid: int
    geometry: bytes  # the fields of Params from `count` on


def _merge(shape: Sequence[int], *arrays: Sequence[int]) -> list[tuple[int, ...]]:
    """Return (size, a stride per array) for each axis that remains once neighbours have merged.

    Axes come and go innermost first.
    """
    axes: list[tuple[int, ...]] = []
    for size, *strides in zip(shape, *arrays, strict=True):
        if size == 1:
            continue
        if axes and strides == [axes[-1][0] * stride for stride in axes[-1][1:]]:
            axes[-1] = (axes[-1][0] * size, *axes[-1][1:])
        else:
            axes.append((size, *strides))
    return axes


def _dense_kernel(units: list[tuple[int, ...]], pack: int) -> tuple[str, list[int]] | None:
    """Return the 16-byte kernel for these (size, unit stride) axes, and the sizes that it takes."""
    match units:
        case [] | [(_, 1)]:
            return "flat", []
        case [(plane, 0)] | [(plane, 0), (_, 1)]:
            return "planes", [plane]
        case [(width, across), (rows, down), *samples] if width % pack == 0 and len(samples) < 2:
            sample = samples[0][1] if samples else None
            if (across, down) == (1, 0) and sample in (None, width):
                return "channels", [width, rows]
            if (across, down) == (rows, 1) and sample in (None, width * rows):
                return "transposed", [width, rows]
    return None


def _bias_period(axes: list[tuple[int, ...]], item_size: int, count: int) -> int | None:
    """Return after how many elements a bias repeats, if it can be read in whole packs."""
    match axes:
        case [(_, stride)] if stride == item_size:
            return count
        case [(size, stride), (_, 0)] if stride == item_size and size * stride % PACK_BYTES == 0:
            return size
    return None


def alignment_error(dtype: int) -> ValueError:
    return ValueError(
        f"on CUDA each {DTYPES[dtype]} must start on a multiple of {ITEM_SIZES[dtype]} bytes, and "
        "an array's address or strides break that; pass a copy"
    )


@functools.lru_cache(maxsize=1024)
def plan(
    dtype: int,
    shape: tuple[int, ...],
    unit_strides: Strides,
    aligned: bool,
    stride_bytes: int,
    *arrays: Strides | None,
) -> Launch:
    """Plan a launch on non-empty arrays, given the strides of out, x, bias and residual.

    Those count steps of `stride_bytes`. `aligned` says that all four start on a multiple of 16.
    """
    item_size, count = ITEM_SIZES[dtype], math.prod(shape)
    pack = PACK_BYTES // item_size
    out, x, bias, residual = ([stride_bytes * stride for stride in a or ()] for a in arrays)
    order = sorted(range(len(shape)), key=lambda axis: abs(out[axis]))

    def merge(*arrays: Sequence[int]) -> list[tuple[int, ...]]:
        strides = ([array[axis] if array else 0 for axis in order] for array in arrays)
        return _merge([shape[axis] for axis in order], *strides)

    dense = aligned and all(merge(a) == [(count, item_size)] for a in (out, x, residual or x))
    period = _bias_period(merge(bias), item_size, count) if bias else count
    chosen = _dense_kernel(merge(unit_strides), pack) if dense and period else None
    axes = []
    if chosen:
        kind, sizes = chosen
        tasks = -(-count // pack)
        if len(sizes) == 2:  # eight rows to a task
            tasks = count // pack // sizes[1] * -(-sizes[1] // 8)
    else:
        axes = merge(out, x, bias, residual, unit_strides)
        kind, sizes, tasks = "strided", [axis[0] for axis in axes], count
        # A misaligned access is fatal to the whole CUDA context.
        if any(stride % item_size for axis in axes for stride in axis[1:5]):
            raise alignment_error(dtype)
        if len(axes) > MAX_RANK:
            raise ValueError(
                f"on CUDA a layout may have {MAX_RANK} axes that do not merge, and this one has "
                f"{len(axes)}; make the input contiguous"
            )

    fields = [count, tasks, period or count, len(axes)]
    for row in (sizes, *([axis[i] for axis in axes] for i in range(1, 6))):
        fields += row + [0] * (MAX_RANK - len(row))
    grid = min(-(-tasks // BLOCK), MAX_GRID)
    return Launch(f"{kind}_{DTYPES[dtype]}", grid, struct.pack(f"{len(fields)}q", *fields))
