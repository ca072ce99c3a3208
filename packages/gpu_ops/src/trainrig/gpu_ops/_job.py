"""What a front end hands to a kernel, in terms that belong to no framework.

Every kernel is called as `run(job, seed, offset, operands, ...)`, with options of its own by
keyword, and writes `residual + dropout(x + bias)` to `out`. It trusts all that it is given.
"""

import functools
from typing import NamedTuple

from . import _rule

Strides = tuple[int, ...]

# These two are built at every call. They are plain tuples because building a named one costs as
# much as the kernel does on a small tensor.
#
# An array: the address of its first element, and its strides once broadcast to the job's shape.
Operand = tuple[int, Strides]
# The arrays of a call: out, x, bias and residual. The last two may be absent.
Operands = tuple[Operand, Operand, Operand | None, Operand | None]


class Job(NamedTuple):
    """What stays the same from one call of a layer to the next.

    csrc/module.c reads the fields by position.
    """

    dtype: int  # a position in `_rule.DTYPES`
    shape: tuple[int, ...]
    unit_strides: Strides
    threshold: int
    scale: float


@functools.lru_cache(maxsize=1024)
def describe(dtype: int, shape: tuple[int, ...], axes: tuple[int, ...], p: float) -> Job:
    """Return the job that drops, with probability `p`, units that are row-major over `axes`.

    >>> describe(_rule.DTYPES.index("float32"), (2, 3, 5), axes=(0, 1), p=0.5)
    Job(dtype=2, shape=(2, 3, 5), unit_strides=(3, 1, 0), threshold=32768, scale=2.0)
    """
    return Job(
        dtype=dtype,
        shape=shape,
        unit_strides=_rule.unit_strides(shape, axes),
        threshold=_rule.threshold(p),
        scale=_rule.scale(p),
    )
