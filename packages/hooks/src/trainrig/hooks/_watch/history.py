"""The bad events since the last check, cut down to the few faults that a verdict needs.

A bad gradient may come to nothing, as when a `GradScaler` skips the update. So it must not crowd
out what follows. Any other fault is *lasting*: all that comes after it is taken for its effect.
"""

import bisect
from collections import deque
from dataclasses import dataclass

from .events import GRADIENT_ROLES, MINUS_INF, MODEL_INPUT, OUTPUT, Event

_KEPT_EVENTS = 16  # enough to tell which module a bad gradient came from


@dataclass
class Fault:
    """A lasting bad event, or the bad gradients of an unbroken run of steps."""

    events: list[Event]  # the first few, earliest first
    last_step: int
    # Outputs of the same call with some -Inf among finite values, latest first.
    doubtful: list[Event]
    bad_input: Event | None  # of the same call
    input_is_usual: bool  # whether that input also held NaN or Inf in a call that went well


class History:
    """Takes events in their order, and keeps at most three faults."""

    def __init__(self) -> None:
        self.has_trained = False  # whether any weight has had a gradient
        self._usual_inputs: set[str] = set()
        self._clear()

    def _clear(self) -> None:
        self._lasting: Fault | None = None
        self._gradient_faults: list[Fault] = []  # the first and the latest
        # These count only if a bad event follows, since models mask such values on purpose.
        self._inputs: deque[Event] = deque(maxlen=_KEPT_EVENTS)
        self._doubtful: deque[Event] = deque(maxlen=_KEPT_EVENTS)

    def add(self, event: Event) -> None:
        """Keep the event if a verdict may need it."""
        if self._lasting and event.order >= self._lasting.events[0].order:
            return
        role = event.subject.role
        if role == MODEL_INPUT:
            self._inputs.append(event)
        elif event.kind == MINUS_INF:
            if role == OUTPUT:
                self._doubtful.append(event)
        elif role in GRADIENT_ROLES:
            self._add_gradient(event)
        else:
            self._lasting = self._fault_from(event)

    def take(self) -> list[Fault]:
        """Return the faults, earliest first, and start afresh."""
        faults = self._gradient_faults
        if self._lasting:
            faults.append(self._lasting)
        if not faults:
            self._usual_inputs.update(event.subject.name for event in self._inputs)
        self._clear()
        return faults

    def _add_gradient(self, event: Event) -> None:
        faults = self._gradient_faults
        step = event.moment.step
        # A bad gradient stays in `.grad` while others accumulate, so adjacent steps are one fault.
        if not faults or step > faults[-1].last_step + 1:
            faults[1:] = [self._fault_from(event)]
            return
        latest = faults[-1]
        latest.last_step = max(latest.last_step, step)
        bisect.insort(latest.events, event, key=lambda kept: kept.order)
        del latest.events[_KEPT_EVENTS:]

    def _fault_from(self, first: Event) -> Fault:
        call = first.moment.call
        doubtful = [event for event in reversed(self._doubtful) if event.moment.call == call]
        inputs = [event for event in self._inputs if event.moment.call == call]

        usual = set(self._usual_inputs)
        if not self._gradient_faults:
            usual.update(event.subject.name for event in self._inputs if event.moment.call < call)
        unusual = [event for event in inputs if event.subject.name not in usual]
        bad_input = next(iter(unusual or inputs), None)
        return Fault([first], first.moment.step, doubtful, bad_input, input_is_usual=not unusual)
