"""Which CUDA kernel suits a layout, and its launch geometry. Nothing here needs a GPU.

A *pack* is 16 bytes of elements, which a thread reads or writes in one access. A *run* is eight
steps along one axis. kernels/dropout.cu has six kinds of kernel, each of which cuts the work into
its own kind of *task*:

| Kind       | For example                           | A task                   |
|------------|---------------------------------------|--------------------------|
| flat       | `dropout` on NCHW                     | a pack                   |
| rows       | slices; a bias; `dropout2d` on NCHW   | a pack                   |
| planes     | `dropout2d` on NCHW planes of 7 x 7   | a pack                   |
| channels   | `dropout2d` on channels-last          | a run of packs           |
| transposed | `dropout` on channels-last            | a run of packs           |
| strided    | whatever the others refuse            | a run of single elements |
"""

import enum
import functools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from ._job import Strides
from ._rule import DTYPES, ITEM_SIZES, UNITS_PER_BLOCK, ceil_div

# kernels/dropout.cu has the same five numbers.
THREADS_PER_BLOCK = 256
MAX_RANK = 8
PACK_BYTES = 16
_TASKS_PER_THREAD = 2
_RUN = 8

# Distances below this fit a kernel's 32-bit index, with room for the idle tasks past the end.
MAX_SHORT_DISTANCE = 2**31 - 2**16

# The most thread blocks that CUDA launches at once.
_MAX_GRID = 2**31 - 1

# The positions in an axis's strides, as in kernels/dropout.cu.
_OUT, _X, _BIAS, _RESIDUAL, _UNIT, _POSITION = range(6)
_NO_STEP = (0,) * 6


class Options(enum.IntFlag):
    """What a kernel is compiled for. kernels/dropout.cu describes each."""

    HAS_BIAS = 1
    HAS_RESIDUAL = 2
    GATHER_X = 4
    GATHER_BIAS = 8
    GATHER_RESIDUAL = 16
    SHARED = 32
    STRADDLE = 64
    TAIL = 128


_NO_OPTIONS = Options(0)
_GATHER = {_X: Options.GATHER_X, _BIAS: Options.GATHER_BIAS, _RESIDUAL: Options.GATHER_RESIDUAL}


class Kernel(NamedTuple):
    """One compiled function."""

    kind: str
    dtype: str
    index_bits: int
    rank: int
    options: Options

    @property
    def name(self) -> str:
        """What a profiler shows.

        >>> Kernel("rows", "float32", 32, 2, Options.HAS_BIAS).name
        'dropout_rows_float32_index32_rank2_has_bias'
        """
        options = "".join(f"_{option.name}".lower() for option in self.options)
        return f"dropout_{self.kind}_{self.dtype}_index{self.index_bits}_rank{self.rank}{options}"


class Launch(NamedTuple):
    """How to launch on one layout, whatever the addresses, the seed and `p` are."""

    kernel: Kernel
    grid: int  # thread blocks
    geometry: bytes  # the fields of `Params` from `tasks` on


class _Axis(NamedTuple):
    size: int
    strides: Strides  # by _OUT to _POSITION; the arrays' count elements

    def in_steps_of(self, count: int, *, spare: int = 0) -> "_Axis":
        """Return this axis counted in tasks of `count` elements, with room for `spare` more."""
        strides = tuple(count * stride for stride in self.strides)
        return _Axis(ceil_div(self.size + spare, count), strides)

    def with_position(self) -> "_Axis":
        """Return this axis as the one that runs follow."""
        return _Axis(self.size, (*self.strides[:_POSITION], 1))


class _Layout(NamedTuple):
    """A call's arrays, with the fewest axes, in out's memory order and innermost first."""

    axes: list[_Axis]
    pack: int  # the elements in one
    arrays: list[int]  # those of _OUT to _RESIDUAL that are present
    misaligned: list[int]  # those that start inside a pack
    first_unit: int  # the offset, modulo a block

    @property
    def unit_steps(self) -> list[int]:
        return [axis.strides[_UNIT] for axis in self.axes]

    def is_packed(self, array: int) -> bool:
        """Return whether each row of the array is contiguous, and starts on a whole pack."""
        inner, *outer = self.axes
        if array in self.misaligned or inner.strides[array] != 1:
            return False
        return all(axis.strides[array] % self.pack == 0 for axis in outer)

    def straddle(self, axes: Sequence[_Axis], units: int) -> Options:
        """Return STRADDLE, unless each step along these axes lands on a multiple of `units`."""
        steps = [axis.strides[_UNIT] for axis in axes if axis.size > 1]
        if any(step % units for step in (self.first_unit, *steps)):
            return Options.STRADDLE
        return _NO_OPTIONS


class _Choice(NamedTuple):
    """A kind of kernel, and what it reads from `Params`."""

    kind: str
    options: Options
    axes: list[_Axis]  # counted in tasks
    tasks: int
    length: int = 0
    run_step: Strides = _NO_STEP


@functools.lru_cache(maxsize=1024)
def plan(
    dtype: int,
    shape: tuple[int, ...],
    unit_strides: Strides,
    array_strides: tuple[Strides | None, ...],
    remainders: tuple[int, ...],
    stride_bytes: int,
) -> Launch:
    """Plan a launch on non-empty arrays.

    Args:
        array_strides: Those of out, x, bias and residual, with None for an absent array.
        remainders: Their addresses modulo `PACK_BYTES`, and then the offset modulo a block.
        stride_bytes: The bytes in one step of `array_strides`.

    >>> float32, dense = DTYPES.index("float32"), (1,)
    >>> launch = plan(float32, (4096,), dense, (dense, dense, None, None), (0, 0, 0, 0, 0), 4)
    >>> launch.kernel.name, launch.grid
    ('dropout_flat_float32_index32_rank1', 2)
    """
    layout = _layout(dtype, shape, unit_strides, array_strides, remainders, stride_bytes)
    choice = _flat(layout) or _in_packs(layout) or _planes(layout) or _strided(layout)

    options = choice.options
    if _BIAS in layout.arrays:
        options |= Options.HAS_BIAS
    if _RESIDUAL in layout.arrays:
        options |= Options.HAS_RESIDUAL

    tasks_per_thread = _TASKS_PER_THREAD if choice.kind in ("flat", "rows", "strided") else 1
    grid = ceil_div(choice.tasks, THREADS_PER_BLOCK * tasks_per_thread)
    if Options.TAIL in options:
        grid += 1
    if grid > _MAX_GRID:
        raise ValueError(f"an array of shape {shape} is more than CUDA launches at once; split it")

    index_bits = 32 if _reach(layout, choice) < MAX_SHORT_DISTANCE else 64
    kernel = Kernel(choice.kind, DTYPES[dtype], index_bits, len(choice.axes), options)
    return Launch(kernel, grid, _geometry(choice, layout.axes[0].strides, index_bits))


def _reach(layout: _Layout, choice: _Choice) -> int:
    """Return a bound on the size of every index that the kernel works out."""
    distances = [choice.tasks]
    for coordinate in range(_POSITION):
        within = sum((axis.size - 1) * abs(axis.strides[coordinate]) for axis in layout.axes)
        # A run may begin before its axis does, or after the end of it.
        distances.append(within + 2 * _RUN * abs(choice.run_step[coordinate]))
    return max(distances)


def _layout(
    dtype: int,
    shape: tuple[int, ...],
    unit_strides: Strides,
    array_strides: tuple[Strides | None, ...],
    remainders: tuple[int, ...],
    stride_bytes: int,
) -> _Layout:
    """Gather a call's strides by axis, and refuse what no kernel can run."""
    item_size = ITEM_SIZES[dtype]
    distances = list(remainders[:_UNIT])
    axes = []
    for axis, size in enumerate(shape):
        if size > 1:
            in_bytes = [strides[axis] * stride_bytes if strides else 0 for strides in array_strides]
            in_items = [stride // item_size for stride in in_bytes]
            distances += in_bytes
            axes.append(_Axis(size, (*in_items, unit_strides[axis], 0)))
    # To access a misaligned element would end the whole CUDA context.
    if any(distance % item_size for distance in distances):
        raise ValueError(
            f"on CUDA each {DTYPES[dtype]} must start on a multiple of {item_size} bytes, and an "
            "array's address or strides break that; pass a copy"
        )

    # In this order, neighbouring threads write side by side.
    axes = _merge(sorted(axes, key=lambda axis: abs(axis.strides[_OUT]))) or [_Axis(1, _NO_STEP)]
    if len(axes) > MAX_RANK:
        raise ValueError(
            f"on CUDA a layout may have {MAX_RANK} axes that do not merge, and this one has "
            f"{len(axes)}; make the input contiguous"
        )
    arrays = [array for array, strides in enumerate(array_strides) if strides is not None]
    misaligned = [array for array in arrays if remainders[array]]
    return _Layout(axes, PACK_BYTES // item_size, arrays, misaligned, first_unit=remainders[_UNIT])


def _merge(axes: Sequence[_Axis]) -> list[_Axis]:
    """Return the fewest axes that walk the same elements in the same way, innermost first.

    An axis joins the one before it if all its strides carry on where that one ends.

    >>> _merge([_Axis(5, (4,)), _Axis(3, (20,)), _Axis(2, (100,))])
    [_Axis(size=15, strides=(4,)), _Axis(size=2, strides=(100,))]
    """
    merged: list[_Axis] = []
    for axis in axes:
        if merged and axis.strides == merged[-1].in_steps_of(merged[-1].size).strides:
            merged[-1] = _Axis(merged[-1].size * axis.size, merged[-1].strides)
        else:
            merged.append(axis)
    return merged


def _is_dense(layout: _Layout) -> bool:
    """Return whether all the arrays hold their elements in one order, aligned and with no gaps."""
    step = 1
    for axis in layout.axes:
        if any(axis.strides[array] != step for array in layout.arrays):
            return False
        step *= axis.size
    return not layout.misaligned


def _in_dense_packs(kind: str, layout: _Layout, options: Options, axis: _Axis) -> _Choice:
    count = math.prod(axis.size for axis in layout.axes)
    packs, tail = divmod(count, layout.pack)
    if tail:
        options |= Options.TAIL
    return _Choice(kind, options, [axis], tasks=packs, length=count)


def _flat(layout: _Layout) -> _Choice | None:
    inner, *outer = layout.axes
    if outer or inner.strides[_UNIT] != 1 or not _is_dense(layout):
        return None
    return _in_dense_packs("flat", layout, layout.straddle([], layout.pack), inner)


def _planes(layout: _Layout) -> _Choice | None:
    plane = layout.axes[0]
    if layout.unit_steps not in ([0], [0, 1]) or plane.size < layout.pack or not _is_dense(layout):
        return None
    return _in_dense_packs("planes", layout, Options.STRADDLE, plane)


def _in_packs(layout: _Layout) -> _Choice | None:
    """Choose among the kernels for an `out` whose rows are whole packs, by how the units lie."""
    inner, *outer = layout.axes
    if inner.size % layout.pack or not layout.is_packed(_OUT):
        return None
    options = _NO_OPTIONS
    for array in layout.arrays:
        if not layout.is_packed(array):
            options |= _GATHER[array]
    axes = [inner.in_steps_of(layout.pack), *outer]
    unit_steps = layout.unit_steps

    if unit_steps[0] == 0:
        return _Choice("rows", options | Options.SHARED, axes, _tasks(axes))
    if unit_steps[:2] == [1, 0]:
        options |= layout.straddle(axes, layout.pack)
        return _in_runs("channels", options, axes, along=1)
    if unit_steps[0] == 1:
        return _Choice("rows", options | layout.straddle(axes, layout.pack), axes, _tasks(axes))
    if 1 in unit_steps:
        along = unit_steps.index(1)
        options |= layout.straddle(_without(layout.axes, along), UNITS_PER_BLOCK)
        return _in_runs("transposed", options, axes, along=along)
    return None


def _strided(layout: _Layout) -> _Choice:
    """Choose the axis that runs follow: one along which units are consecutive, or stay the same."""
    # A last axis of one element always qualifies, though seven eighths of each run then idle.
    axes = [*layout.axes, _Axis(1, _NO_STEP)]

    def merit(along: int) -> tuple[bool, int]:
        # Across the innermost axis, neighbouring threads access neighbouring elements.
        return along > 0 and axes[along].size >= _RUN, axes[along].size

    along = max((a for a, axis in enumerate(axes) if axis.strides[_UNIT] in (0, 1)), key=merit)
    if axes[along].strides[_UNIT] == 0:
        return _in_runs("strided", Options.SHARED, axes, along=along)
    options = layout.straddle(_without(axes, along), UNITS_PER_BLOCK)
    return _in_runs("strided", options, axes, along=along, spare=_RUN - 1 if options else 0)


def _in_runs(
    kind: str, options: Options, axes: list[_Axis], *, along: int, spare: int = 0
) -> _Choice:
    """Cut one of the axes into runs."""
    followed = axes[along].with_position()
    axes = [*axes[:along], followed.in_steps_of(_RUN, spare=spare), *axes[along + 1 :]]
    axes = [axis for axis in axes if axis.size > 1]
    return _Choice(kind, options, axes, _tasks(axes), followed.size, run_step=followed.strides)


def _without(axes: list[_Axis], position: int) -> list[_Axis]:
    return axes[:position] + axes[position + 1 :]


def _tasks(axes: list[_Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def _geometry(choice: _Choice, item_step: Strides, index_bits: int) -> bytes:
    """Pack the last fields of `Params`: tasks, length, item_step, run_step and axis."""
    packed = struct.pack("2q 6q 6q", choice.tasks, choice.length, *item_step, *choice.run_step)
    for axis in choice.axes + [_Axis(1, _NO_STEP)] * (MAX_RANK - len(choice.axes)):
        multiplier, shift = reciprocal(axis.size, index_bits)
        packed += struct.pack("q 2Q 6q", axis.size, multiplier, shift, *axis.strides)
    return packed


def reciprocal(size: int, bits: int) -> tuple[int, int]:
    """Return the multiplier and shift that divide any number below 2 ** (bits - 1) by `size`.

    >>> multiplier, shift = reciprocal(7, bits=32)
    >>> ((100 * multiplier >> 32) + 100) >> shift
    14
    """
    shift = (size - 1).bit_length()
    return 2**bits * (2**shift - size) // size + 1, shift
