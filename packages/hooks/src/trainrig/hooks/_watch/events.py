"""What a watch writes down: which tensor it looked at, when, and what it found there."""

import math
from typing import NamedTuple

# Roles: what the tensor is to its module. Compiled code packs the first four into two bits.
OUTPUT = 0
OUTPUT_GRAD = 1
INPUT_GRAD = 2
WEIGHT_GRAD = 3
FINAL_GRAD = 4  # a weight's gradient as the optimizer gets it, after communication and clipping
MODEL_INPUT = 5
WEIGHT = 6
OPTIMIZER_STATE = 7
BUFFER = 8

GRADIENT_ROLES = frozenset({OUTPUT_GRAD, INPUT_GRAD, WEIGHT_GRAD, FINAL_GRAD})

# Kinds of bad value. The first two are the values of `isnan`, which a device adds to a code.
INF = 0
NAN = 1
MINUS_INF = 2  # some -Inf among finite values, which may be a mask
MORE_CONSUMERS = 3  # of an INPUT_GRAD: further modules took the tensor, and there was no room

# Modules are numbered from 0, in the order of their names. This one's output is the loss.
OUTSIDE = -1

# What one reduction adds to the clock. The odd times in between are for compiled code.
TICK = 2


class Subject(NamedTuple):
    """A tensor's place in the model."""

    module: int
    role: int
    name: str = ""  # of a weight, a buffer or an input
    may_be_mask: bool = False  # whether a -Inf among finite values can be on purpose


class Moment(NamedTuple):
    """One forward pass, one backward pass, or one reading of the model's state."""

    serial: int  # grows with each moment
    start: int  # the clock when it began
    step: int  # state from before the first step has -1
    call: int  # the number of the forward pass that it is, or follows
    is_counted: bool = True  # False if steps ran with no Python, so that the numbers fall behind


class Event(NamedTuple):
    """A tensor that held NaN or Inf."""

    subject: Subject
    kind: int
    moment: Moment
    time: int

    @property
    def order(self) -> tuple[int, bool, int]:
        """A key that sorts causes before their effects.

        Nothing in a backward pass follows from a weight's gradient, so those go last. That matters
        for a compiled graph, which hands them over before it reports what happened inside it.
        """
        return self.moment.serial, self.subject.role == WEIGHT_GRAD, self.time


def kind_of(low: float, high: float, subject: Subject) -> int | None:
    """Return what is wrong with a tensor that has these extremes, or None if nothing is.

    >>> kind_of(-math.inf, 2.5, Subject(0, OUTPUT, may_be_mask=True)) == MINUS_INF
    True
    """
    if math.isnan(high):
        return NAN
    if math.isinf(high):
        return INF
    if math.isfinite(low):
        return None
    if not subject.may_be_mask:
        return INF
    # An additive mask holds nothing but 0 and -Inf, and is above suspicion.
    return None if high == 0 else MINUS_INF
