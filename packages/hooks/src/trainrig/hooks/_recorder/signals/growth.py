"""The rules for a spike and for drift, and the choice of the steps to sample."""

import math
from collections import deque
from typing import NamedTuple

import torch

from .magnitudes import Magnitude, Magnitudes, Place

SPIKE_FACTOR = 5
_SPIKE_HISTORY = 256
_LEAST_SPIKE_HISTORY = 16
# A spike within this many steps of another belongs to the same event.
_SPIKE_EVENT_STEPS = 8

SAMPLE_EVERY = 50
_QUICK_SAMPLE_EVERY = 3
_QUICK_SAMPLES = 8
# Smaller values are far from any overflow, and double often early in a healthy run.
_LEAST_NOTABLE_SIZE = 16

_SAMPLES_IN_TREND = 6
_TIME_SCALES = 12
# Variances, norms and Adam all square their values, so these types fail at the root of their range.
_LARGEST_SQUARABLE = math.sqrt(torch.finfo(torch.float32).max)


class SpikeRule:
    """A spike is a gradient norm over `SPIKE_FACTOR` times the largest recent one."""

    def __init__(self) -> None:
        self._norms: deque[float] = deque(maxlen=_SPIKE_HISTORY)
        self._steps_since_spike = _SPIKE_EVENT_STEPS

    def add(self, norm: float) -> float | None:
        """Take the next step's norm. If it starts a spike, return the largest norm before it."""
        self._steps_since_spike += 1
        has_history = len(self._norms) >= _LEAST_SPIKE_HISTORY
        # The first test is quick, and most steps end there.
        if has_history and norm > SPIKE_FACTOR * self._norms[-1]:
            largest = max(self._norms)
            if norm > SPIKE_FACTOR * largest > 0:
                is_new_event = self._steps_since_spike > _SPIKE_EVENT_STEPS
                self._steps_since_spike = 0
                if is_new_event:
                    return largest  # it stays out of the history, where it would hide the next
        self._norms.append(norm)
        return None


class Schedule:
    """Samples are rare, until something doubles its record. Then several follow quickly."""

    def __init__(self) -> None:
        # Not the first step, in which a model compiles and lazy modules take shape.
        self._steps_to_sample = 2
        self._quick_samples_left = 0
        self._records: dict[Place, float] = {}

    def is_due(self) -> bool:
        """Count a step, and tell whether to sample it."""
        self._steps_to_sample -= 1
        if self._steps_to_sample > 0:
            return False
        self._quick_samples_left = max(self._quick_samples_left - 1, 0)
        self._steps_to_sample = _QUICK_SAMPLE_EVERY if self._quick_samples_left else SAMPLE_EVERY
        return True

    def doubles_record(self, place: Place, size: float) -> bool:
        """Tell whether `size` is twice that of the last time that this was true of `place`."""
        record = self._records.setdefault(place, size)
        if size < _LEAST_NOTABLE_SIZE or not size > 2 * record:
            return False
        self._records[place] = size
        return True

    def hurry(self) -> None:
        """Take the next samples soon."""
        self._quick_samples_left = _QUICK_SAMPLES
        self._steps_to_sample = min(self._steps_to_sample, _QUICK_SAMPLE_EVERY)


class Drift(NamedTuple):
    """`place` has grown steadily since the magnitudes were `before`."""

    place: Place
    before: Magnitudes
    steps_to_overflow: int


class _Sampled(NamedTuple):
    step: int
    magnitudes: Magnitudes


class DriftRule:
    """Looks for steady growth in the last six samples, in every second one, every fourth, ..."""

    def __init__(self) -> None:
        self._scales = [deque[_Sampled](maxlen=_SAMPLES_IN_TREND) for _ in range(_TIME_SCALES)]
        self._count = 0
        # The size at which a place was part of a reported drift.
        self._reported: dict[Place, float] = {}

    def usual(self) -> Magnitudes:
        """Return the largest of each place in the latest samples."""
        return _largest(list(self._scales[0]))

    def add(self, step: int, magnitudes: Magnitudes) -> Drift | None:
        """Take the next sample, and return a drift that has not been reported yet."""
        for place, size in list(self._reported.items()):
            if place in magnitudes and magnitudes[place].size < size / 16:
                del self._reported[place]  # it has recovered, so that new growth is news

        drifts = []
        for power, samples in enumerate(self._scales):
            if self._count % 2**power == 0:
                samples.append(_Sampled(step, magnitudes))
                if len(samples) == _SAMPLES_IN_TREND:
                    drifts += self._drifts_in(list(samples))
        self._count += 1
        if not drifts:
            return None

        drift = min(drifts, key=lambda drift: drift.steps_to_overflow)
        # One cause makes everything after it grow, and deserves one report.
        oldest = next(samples for samples in reversed(self._scales) if len(samples) > 1)[0]
        for place, now in magnitudes.items():
            earlier = [found[place].size for found in (oldest[1], drift.before) if place in found]
            if earlier and now.size > 1.5 * min(earlier):
                self._reported.setdefault(place, now.size)
        self._reported[drift.place] = magnitudes[drift.place].size
        return drift

    def _drifts_in(self, samples: list[_Sampled]) -> list[Drift]:
        drifts = []
        for place, now in samples[-1].magnitudes.items():
            if now.size < _LEAST_NOTABLE_SIZE or place.kind == "state" or place in self._reported:
                continue
            if all(place in sample.magnitudes for sample in samples):
                steps = _steps_to_overflow(samples, place)
                if steps is not None:
                    drifts.append(Drift(place, _largest(samples[:2]), steps))
        return drifts


def overflow_size(magnitude: Magnitude) -> float:
    """Return the size at which values of this type, or their squares in float32, overflow."""
    return min(torch.finfo(magnitude.dtype).max, _LARGEST_SQUARABLE)


def _steps_to_overflow(samples: list[_Sampled], place: Place) -> int | None:
    """Extrapolate, if the growth is steady and either fast or near its end.

    The growth that counts is the least from any sample to the next but one. Noise seldom keeps that
    up four times in a row, and a single jump never does.
    """
    sizes = [sample.magnitudes[place].size for sample in samples]
    if not all(0 < size < math.inf for size in sizes):
        return None
    doublings = min(math.log2(late / early) for early, late in zip(sizes, sizes[2:], strict=False))
    if doublings <= 0:
        return None

    doublings_left = math.log2(overflow_size(samples[-1].magnitudes[place]) / sizes[-1])
    is_near = doublings_left <= min(4 * doublings, 5)
    is_fast = doublings >= 2 and sizes[-1] >= 1024
    if not (is_near or is_fast):
        return None
    steps_per_doubling = (samples[-1].step - samples[-3].step) / math.log2(sizes[-1] / sizes[-3])
    return max(round(doublings_left * steps_per_doubling), 0)


def _largest(samples: list[_Sampled]) -> Magnitudes:
    largest: Magnitudes = {}
    for sample in samples:
        for place, magnitude in sample.magnitudes.items():
            if place not in largest or magnitude.size > largest[place].size:
                largest[place] = magnitude
    return largest
