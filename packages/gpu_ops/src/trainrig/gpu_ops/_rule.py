"""The mask rule: which units a seed keeps. It never changes, since users store their seeds.

The seed is the key of Philox4x32-10, and a block's number is the counter. The 128 bits that come
out are eight 16-bit *fields*, one for each unit of the block. A unit is dropped if its field is
below the threshold.

Say p is 0.5, so the threshold is 0x8000. With seed 0, the first word of block 0 is 0x6627E8D5.
Unit 0 takes its low half, 0xE8D5, and is kept. Unit 1 takes 0x6627, and is dropped.
"""

# A kernel knows a dtype by its position here.
DTYPES = ("float16", "bfloat16", "float32", "float64")
ITEM_SIZES = (2, 2, 4, 8)

# Seeds and unit numbers are below this.
LIMIT = 2**64

UNITS_PER_BLOCK = 8
FIELD_VALUES = 2**16

# From Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011). kernels/philox.h has
# the same numbers for C and CUDA.
PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def threshold(p: float) -> int:
    """Return the value of a field below which a unit is dropped.

    >>> threshold(0.5), threshold(1.0), threshold(1e-6)
    (32768, 65536, 0)
    """
    return round(p * FIELD_VALUES)


def scale(p: float) -> float:
    """Return the factor for kept values, which preserves the mean.

    >>> scale(0.75)
    4.0
    """
    if p < 1:
        return 1 / (1 - p)
    return 0.0  # nothing is kept, so any finite factor will do


def unit_strides(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    """Return each axis's step in the unit number, when units are row-major over `axes`.

    For the channels of an NHWC array, a step in H or W stays within one unit:

    >>> unit_strides((2, 5, 5, 3), axes=(0, 3))
    (3, 0, 0, 1)
    """
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(axes):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def ceil_div(count: int, group: int) -> int:
    """Return how many groups it takes to hold `count` things.

    >>> ceil_div(17, UNITS_PER_BLOCK)
    3
    """
    return (count + group - 1) // group
