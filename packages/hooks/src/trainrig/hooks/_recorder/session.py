"""One recorder's state. The model comes at once in a plain loop, and later under a trainer."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from .monitor import Monitor
from .options import Options
from .reporter import Log
from .training import Training


class Session:
    """The `log` lasts. The `monitor` is replaced when a trainer makes a new optimizer."""

    def __init__(self, log: Log, options: Options) -> None:
        self.log = log
        self.monitor: Monitor | None = None
        self.is_closed = False
        self._options = options

    def attach(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        scaler: torch.amp.GradScaler | None,
    ) -> Monitor:
        """Begin to monitor these, in place of any others."""
        self.detach()
        self.monitor = Monitor(Training(model, optimizer, scaler), self.log, self._options)
        return self.monitor

    def check(self) -> None:
        """Check the weights, if there are any yet."""
        if self.monitor:
            self.monitor.check_weights()

    def detach(self) -> None:
        """Take the hooks off. The monitor stays, for its snapshot."""
        if self.monitor:
            self.monitor.detach()
