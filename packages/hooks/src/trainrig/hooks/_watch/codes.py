"""How a watch writes down an event: as one int64, so that it can stay on the device.

The high bits hold a tick, so that events sort by time. Below them, a code packs a module's number,
the tensor's role for that module, and the kind of bad value.
"""

from typing import NamedTuple

OUTPUT, OUTPUT_GRAD, INPUT_GRAD, WEIGHT_GRAD = range(4)
INF, NAN, MINUS_INF = range(3)
MORE = 3  # as the kind of an INPUT_GRAD: further modules took the tensor, and found no room
OUTSIDE = -1  # the module whose output is the loss

CODE_BITS = 21
CODE_MASK = (1 << CODE_BITS) - 1
MOST_MODULES = (1 << CODE_BITS - 4) - 2
TICK = 1 << CODE_BITS
STEP = TICK << 18


def code_of(module: int, role: int) -> int:
    return (module + 2) << 4 | role << 2


class Event(NamedTuple):
    tick: int
    module: int
    role: int
    kind: int

    @property
    def step(self) -> int:
        return self.tick * TICK // STEP


def decode(key: int) -> Event:
    code = key & CODE_MASK
    return Event(key >> CODE_BITS, (code >> 4) - 2, code >> 2 & 3, code & 3)
