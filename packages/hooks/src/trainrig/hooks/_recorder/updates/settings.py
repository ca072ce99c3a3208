"""Tells a jump in an optimizer's settings from a schedule, which moves a little in each step."""

from torch.optim import Optimizer

_JUMP = 10

# By the index of the group and the setting's name.
_Values = dict[tuple[int, str], float]


class Settings:
    """`jumps` describes those of the running update, or else of the latest."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.jumps: list[str] = []
        self._optimizer = optimizer
        self._usual: _Values = {}
        self._latest: _Values = {}

    def read(self) -> None:
        """Begin an update. The settings of the one before are usual now, unless rejected."""
        for key, latest in self._latest.items():
            is_epsilon = key[1] == "eps"
            self._usual[key] = latest if is_epsilon else max(latest, self._usual.get(key, 0))

        self._latest, self.jumps = {}, []
        for index, group in enumerate(self._optimizer.param_groups):
            for name in "lr", "weight_decay", "eps":
                value = group.get(name)
                if not isinstance(value, float | int):  # to read a tensor would wait for the device
                    continue
                self._latest[index, name] = value
                usual = self._usual.get((index, name), value)
                is_usual = value == usual if name == "eps" else 0 <= value <= _JUMP * usual
                if not is_usual:
                    self.jumps.append(f"{name} went from {usual:.3g} to {value:.3g}")

    def reject(self) -> None:
        """The latest update did harm or was left out, so its settings stay suspect."""
        self._latest = {}
