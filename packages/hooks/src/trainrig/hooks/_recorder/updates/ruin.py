"""Tells whether an update has left NaN or Inf in a weight or in the optimizer's state."""

import math

from ..._find_nan.finding import Finding, Link
from ..ranks import Ranks
from ..signals.magnitudes import Magnitudes, Place, Sample
from ..training import Training, module_of


class RuinCheck:
    """A weight that was non-finite from the start, such as a learned mask, is never at fault."""

    def __init__(self, training: Training, ranks: Ranks) -> None:
        self._training = training
        self._ranks = ranks
        self._accepted: set[Place] = set()
        self._accepted = set(self._bad_places(self.read()))

    def read(self) -> Magnitudes:
        """Return the magnitudes of the weights and the state. This waits for the device."""
        sample = Sample()
        sample.add_weights(self._training, with_state=True)
        return sample.read()

    def own(self, magnitudes: Magnitudes) -> list[Place]:
        """Return this rank's ruined places, the weights first."""
        return sorted(self._bad_places(magnitudes), key=lambda place: place.kind != "weight")

    def anywhere(self) -> list[Place]:
        """Return the ruined places of all ranks, the weights first."""
        places = []
        for own in self._ranks.gather(self.own(self.read())):
            places += own
        return sorted(dict.fromkeys(places), key=lambda place: place.kind != "weight")

    def accept(self, places: list[Place]) -> None:
        """Stay quiet about these, which have been reported and cannot be mended."""
        self._accepted.update(places)

    def _bad_places(self, magnitudes: Magnitudes) -> list[Place]:
        return [
            place
            for place, magnitude in magnitudes.items()
            if place.kind in ("weight", "state")
            and not math.isfinite(magnitude.size)
            and place not in self._accepted
        ]


def ruin_finding(places: list[Place], filename: str, lineno: int) -> Finding:
    """Return the finding for an update that was not kept, so that no op can be named."""
    kind, name = places[0]
    subject = name if kind == "weight" else f"the optimizer's state for {name}"
    others = len({place.name for place in places}) - 1
    if others:
        subject += f", and {others} more"
    module = module_of(name)
    link = Link("NaN or Inf", kind, module, "optimizer", filename, lineno, "")
    return Finding(module, kind, "optimizer", filename, lineno, (link,), subject)
