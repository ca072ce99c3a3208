"""How a watch writes down an event: as one int64, its *key*, so that it can stay on the device.

    | step: 24 bits | tick in the step: 18 | module: 17 | role: 2 | kind: 2 |
    |             time                     |             code               |

Time is in the high bits, so that keys sort by it. A time is kept shifted into place, which makes a
key the plain sum of a time, a code from `code_of`, and a kind. No code is 0, which stands for none.
"""

from typing import NamedTuple

# Roles: what the tensor is to the module.
OUTPUT = 0
OUTPUT_GRAD = 1
INPUT_GRAD = 2
WEIGHT_GRAD = 3

# Kinds of bad value. The first two are the values of `isnan`, so that it can be added to a key.
INF = 0
NAN = 1
MINUS_INF = 2  # some -Inf among finite values, which may be a mask
MORE_CONSUMERS = 3  # of an INPUT_GRAD: further modules took the tensor, and there was no room

# Modules are numbered from 0, in the order of their names. This one's output is the loss.
OUTSIDE = -1

ROLE_SHIFT = 2
_MODULE_SHIFT = 4
_MODULE_OFFSET = 2  # makes the lowest number, OUTSIDE, a 1
_TWO_BITS = 0b11

CODE_BITS = 21
CODE_MASK = (1 << CODE_BITS) - 1
MOST_MODULES = (1 << (CODE_BITS - _MODULE_SHIFT)) - _MODULE_OFFSET

# What one tick, and one step, add to a key.
_TICKS_PER_STEP = 1 << 18
TICK = 1 << CODE_BITS
STEP = TICK * _TICKS_PER_STEP


class Event(NamedTuple):
    """A key, taken apart."""

    tick: int  # counted from the last check, across steps
    module: int
    role: int
    kind: int

    @property
    def step(self) -> int:
        return self.tick // _TICKS_PER_STEP


def code_of(module: int, role: int) -> int:
    """Return the code for a tensor in this role, with room for the kind to be added."""
    return ((module + _MODULE_OFFSET) << _MODULE_SHIFT) | (role << ROLE_SHIFT)


def decode(key: int) -> Event:
    """Take a key apart.

    >>> decode(5 * TICK + code_of(7, INPUT_GRAD) + NAN)
    Event(tick=5, module=7, role=2, kind=1)
    """
    code = key & CODE_MASK
    return Event(
        tick=key >> CODE_BITS,
        module=(code >> _MODULE_SHIFT) - _MODULE_OFFSET,
        role=(code >> ROLE_SHIFT) & _TWO_BITS,
        kind=code & _TWO_BITS,
    )
